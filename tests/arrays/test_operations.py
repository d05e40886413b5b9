"""Each Op that a step may hold, with its gradient, against PyTensor's own in Python."""

from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

import scalarscan as ss
from scalarscan._compat import toposort
from scalarscan.arrays import unroll
from scalarscan.arrays.loop import ArrayLoop
from tests.helpers import compiled

pytestmark = pytest.mark.float64
linalg = pt.linalg
#: Unrolling is the same for every target, and the tests of loops compile its results.
IN_PYTHON = Mode("py", RewriteDatabaseQuery(["minimum_compile"], exclude=["scalarscan_scan"]))


def positive(a):
    return a @ a.T + pt.eye(a.shape[0])


#: Functions of a square matrix, a vector and an index. Those of a group are compiled together.
GROUPS = {
    "products": {
        "matrix by vector": lambda a, v, i: a @ v,
        "vector by matrix": lambda a, v, i: v @ a,
        "inner": lambda a, v, i: v @ v,
        "transposes": lambda a, v, i: a.T @ a.T + a @ a,
        "outer": lambda a, v, i: pt.outer(v, v[1:]),
        "batch": lambda a, v, i: pt.stack([a, a * 2]) @ a[:, :2],
        "einsum": lambda a, v, i: pt.einsum("ij,j->ji", a, v),
    },
    "reductions": {
        "sums": lambda a, v, i: a.sum(0) * a.sum(1) + a.sum() + v.mean(),
        "extremes": lambda a, v, i: a.max(0) + a.min(1) + v.max(),
        "product": lambda a, v, i: a.prod(0),
        "logsumexp": lambda a, v, i: pt.logsumexp(a + v[:, None], 0) * pt.logsumexp(a, 1),
        "softmax": lambda a, v, i: (
            pt.special.softmax(a, axis=1) + pt.special.log_softmax(v, axis=0)
        ),
        "argmax": lambda a, v, i: v[a.argmax(0)] + a.ravel()[a.argmax()],
        "tests": lambda a, v, i: v * (a > 0).any(0) + (a > -1).all(1) + (a > 0).sum(),
        "cumulative": lambda a, v, i: a.cumsum(0) + v.cumprod(),
    },
    "indices": {
        "entry": lambda a, v, i: v[i] * a[i, -1] + a[i] + a[:, i],
        "slices": lambda a, v, i: a[1:, ::-2].sum(1) * v[:-1] + a[-2::-1, 0],
        "set": lambda a, v, i: a[i].set(v)[:, i].inc(v * 2)[1:, :1].set(v[0]),
        "gather": lambda a, v, i: a[[0, -1, 0]][:, pt.stack([i, 1])] + a[[1, 1], [0, 2]],
        "scatter": lambda a, v, i: a[pt.stack([i, 1, 1])].inc(v)[[0, 2], [1, 0]].set(v[:2]),
        "mask": lambda a, v, i: v[v > 0].set(0) + a[v < 0].inc(1),
    },
    "shapes": {
        "joins": lambda a, v, i: pt.concatenate([a, v[None], pt.stack([v, -v])]),
        "blocks": lambda a, v, i: linalg.block_diag(a[:2], v[:1, None]),
        "stack": lambda a, v, i: pt.stack([v[0], a[0, 1], i]),
        "reshapes": lambda a, v, i: a.T.reshape((-1,))[1:] * a.flatten()[:-1],
        "diagonals": lambda a, v, i: pt.diag(v) * pt.trace(a) + pt.diag(pt.diag(a, 1), -1),
        "triangles": lambda a, v, i: pt.tril(a) + pt.triu(a, 1) * pt.eye(v.shape[0], k=1),
        "roll": lambda a, v, i: pt.roll(a, 1, 0) * pt.arange(v.shape[0]),
        "repeats": lambda a, v, i: pt.tile(v, 2) * pt.repeat(v, 2) + pt.ones_like(v).sum(),
    },
    "factors": {
        "cholesky": lambda a, v, i: linalg.cholesky(positive(a)),
        "upper factor": lambda a, v, i: linalg.cholesky(positive(a), lower=False),
        "triangular": lambda a, v, i: linalg.solve_triangular(positive(a), v, lower=True),
        "unit": lambda a, v, i: linalg.solve_triangular(a, a[:, 1:] * 2, unit_diagonal=True),
        "cho_solve": lambda a, v, i: linalg.cho_solve((linalg.cholesky(positive(a)), True), v),
    },
    "solves": {
        "general": lambda a, v, i: linalg.solve(a, v),
        "positive": lambda a, v, i: linalg.solve(positive(a), a[:, :2], assume_a="pos"),
        "symmetric": lambda a, v, i: linalg.solve(a + a.T, v, assume_a="sym"),
        "factored": lambda a, v, i: linalg.lu_solve(linalg.lu_factor(a), v, trans=True),
        "order": lambda a, v, i: v[pt.argsort(pt.arange(v.shape[0]) * 7 % 11 * i, kind="stable")],
        "inverse": lambda a, v, i: linalg.inv(a),
        "determinant": lambda a, v, i: (
            linalg.det(a / 10 + pt.eye(v.shape[0])) + linalg.slogdet(a)[1]
        ),
    },
}


def with_gradients(results, a, v):
    """Each function has its own weight, so that two faults are unlikely to cancel."""
    cost = sum(pt.sin(y + j).sum() for j, y in enumerate(results))
    return [*results, *pytensor.grad(cost, [a, v], disconnected_inputs="ignore")]


@cache
def expected_of(group):
    a, v, i = pt.matrix(), pt.vector(), pt.lscalar()
    results = [function(a, v, i) for function in GROUPS[group].values()]
    return compiled([a, v, i], with_gradients(results, a, v), "FAST_COMPILE")


def in_a_loop(group, n):
    """The results for each of several matrices, vectors and indices, which a loop steps over."""
    xs = pt.tensor3(shape=(None, n, n)), pt.matrix(shape=(None, n)), pt.lvector()

    def step(state, x):
        return tuple(function(*x) for function in GROUPS[group].values())

    first = step(None, [x[0] for x in xs])
    if n:  # PyTensor loses the static shape of some results.
        first = expected_of(group)(np.eye(n), np.ones(n), 0)[:-2]
    init = tuple(pt.zeros(y.shape) for y in first)
    results = ss.accumulate(step, init, xs, axis=0, elementwise=False)
    return xs, with_gradients(results, *xs[:2])


def check(group, function, n, rng):
    values = rng.normal(size=(2, n, n)), rng.normal(size=(2, n)), np.array([-2, 2])
    expected = zip(*map(expected_of(group), *values), strict=True)
    names = [*GROUPS[group], "gradient in the matrix", "gradient in the vector"]
    for name, got, want in zip(names, function(*values), expected, strict=True):
        scale = np.abs(want).max()
        np.testing.assert_allclose(got, want, 1e-9, 1e-9 * scale, err_msg=name, strict=True)


def has_whole_arrays(outputs):
    return any(isinstance(node.op, ArrayLoop) for node in toposort(outputs))


@pytest.mark.parametrize("group", GROUPS)
def test_unrolled(group, rng, monkeypatch):
    for limit in ("MAX_COST", "MAX_STATE_ENTRIES", "MAX_OTHER_ENTRIES"):
        monkeypatch.setattr(unroll, limit, 10_000)
    xs, outputs = in_a_loop(group, 3)
    assert not has_whole_arrays(outputs)
    check(group, compiled(xs, outputs, IN_PYTHON), 3, rng)


@pytest.mark.parametrize("group", GROUPS)
def test_whole_arrays_of_a_static_shape(group, rng):
    """The length is more than the widest vector of doubles, and leaves part of one."""
    xs, outputs = in_a_loop(group, 37)
    assert has_whole_arrays(outputs)
    check(group, compiled(xs, outputs), 37, rng)


@pytest.mark.parametrize("group", GROUPS)
def test_whole_arrays_of_any_shape(group, rng):
    function = compiled(*in_a_loop(group, None))
    for n in (3, 8, 11, 14):
        check(group, function, n, rng)
