"""`converge` with ``elementwise=False``, unrolled and whole, against closed forms."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg

import scalarscan as ss
from scalarscan._compat import toposort
from scalarscan.arrays.limit import Limit
from tests.arrays.test_loops import MATRIX, VECTOR, n, operands, slopes  # noqa: F401
from tests.helpers import close, compiled, run

# ruff: noqa: F811
pytestmark = pytest.mark.float64


def converge(*args, **kwargs):
    return ss.converge(*args, **kwargs, elementwise=False)


def solution(a, v=VECTOR):
    return np.linalg.solve(np.eye(len(a)) - a, v)


def test_the_gradient_is_that_of_the_limit_from_any_start(n, mode):
    (a, v), start = operands(n), pt.vector(shape=(n,))
    x, steps = converge(lambda s: (a @ s[0] + v, s[1] + 1), (start, 0))
    assert any(isinstance(node.op, Limit) for node in toposort([x])) == (n is None)
    function = compiled([a, v, start], [x, steps, *pt.grad(x @ x, [a, start])], mode)
    matrix = np.array([[0.5, 0.25], [0, 0.5]])
    for first, is_warm in [(VECTOR, False), (solution(matrix, VECTOR * 3), True)]:
        value, steps, in_a, in_start = function(matrix, VECTOR * 3, first)
        close(value, solution(matrix, VECTOR * 3), atol=1e-13)
        assert (steps == 1) == is_warm
        expected = slopes(lambda a: (solution(a, VECTOR * 3) ** 2).sum(), matrix)
        close(in_a, expected, 1e-12, 1e-11)
        close(in_start, [0, 0], atol=1e-12)


def exponential(a, v):
    def step(state):
        total, term, k = state
        term = a @ term / k
        return total + term, term, k + 1

    return converge(step, (v, v, 1))[0]


def test_derivatives_go_on_after_a_series_has_ended(n):
    (a, v), t = operands(n), pt.scalar()
    results = [exponential(a * t, v)[0]]
    for _ in range(2):
        results.append(pt.grad(results[-1], t))
    function = compiled([a, v, t], results)
    for time in (0, 1.5):
        powers = [np.linalg.matrix_power(MATRIX, order) for order in range(3)]
        expected = [(each @ linalg.expm(MATRIX * time) @ VECTOR)[0] for each in powers]
        close(function(MATRIX, VECTOR, time), expected, 1e-12)


def test_jax_differentiates_the_limit(n):
    jax = pytest.importorskip("jax")
    (a, v), t = operands(n), pt.scalar()
    x = converge(lambda x: t * t * (a @ x) + v, v, max_steps=50)
    function = pytensor.function([t, a, v], x[0], mode="JAX").vm.jit_fn
    curvature = jax.hessian(lambda t: function(t, MATRIX, VECTOR)[0])(0.0)
    close(curvature, 2 * (MATRIX @ VECTOR)[0])


def test_every_entry_must_settle_and_a_nan_has(n):
    _, v = operands(n)
    state = {"steps": 0, "x": pt.ones_like(v)}
    final = converge(
        lambda s: {"steps": s["steps"] + 1, "x": s["x"] * v},
        state,
        watch=lambda s: s["x"],
        rtol=0,
        atol=2.0**-10,
    )
    function = compiled([v], final["steps"])
    rates = [0.5, 0], [0, 0.5], [np.nan, 0.5], [np.nan, 1]
    assert [function(np.array(each)) for each in rates] == [10, 10, 10, 1]


def test_exhaustion_and_overflow(n):
    _, v = operands(n)
    nan, last = (
        converge(lambda x: x * v + 1, v, max_steps=2000, on_max_steps=x) for x in ("nan", "last")
    )
    # The terms are 0 from where their denominator overflows.
    series, *_ = converge(lambda s: (s[0] + s[1] / s[2], s[1] * 1.98, s[2] * 2), (0 * v, 1.0, v))
    function = compiled([v], [nan, last, pt.grad(last.sum(), v), series])
    close(function([0.5, 0.5])[:3], [[2, 2], [2, 2], [4, 4]])
    close(function([0.5, 1])[:2], [[np.nan, np.nan], [2, 2001]])
    assert np.isnan(function([0.5, 1])[2][1])
    close(function([0.5, 4])[:2], [[np.nan, np.nan], [2, np.inf]])
    assert np.isnan(function([-1.0, -1.0])[3]).all()
    with pytest.raises(RuntimeError, match="overflows"):
        run(converge(lambda x: x * x, v, on_max_steps="raise"), {v: [0.5, 2]})


def test_a_slope_may_be_infinite_at_the_start():
    _, v = operands(None)
    x = converge(lambda x: pt.sqrt(x) + v, pt.zeros_like(v))
    value, gradient = run([x, pt.grad(x.sum(), v)], {v: [2.0, 6]})
    close(value, [4, 9])
    close(gradient, [4 / 3, 6 / 5])


def test_a_batch_and_a_loop_around_it(n, rng):
    a, vs = operands(n)[0], pt.matrix(shape=(None, n))

    def solved(v):
        return converge(lambda x: a @ x + v, v, atol=1e-15)

    batch = pt.vectorize(solved, "(n)->(n)")(vs).sum(0)
    folded = ss.fold(lambda x, v: x + solved(v), 0 * vs[0], vs, axis=0, elementwise=False)
    vectors = rng.normal(size=(3, 2))
    got = run([pt.grad(x[0], a) for x in (batch, folded)], {a: MATRIX, vs: vectors})
    close(got, [slopes(lambda a: solution(a, vectors.sum(0))[0], MATRIX)] * 2, 1e-11)


def test_a_tolerance_has_no_axes():
    with pytest.raises(TypeError, match="`atol` of converge has 1 dimensions"):
        converge(pt.cos, pt.vector(), atol=pt.vector())


def test_derivatives_settle_although_the_entries_shake_each_other(n, rng):
    """The power method gives the eigenvector of a positive matrix."""
    a, v = operands(n and 3)
    x = converge(lambda x: a @ x / (a @ x).sum(), v, rtol=1e-14)
    function = compiled([a, v], pt.grad(x[0], a))

    def exact(a):
        x = np.linalg.matrix_power(a / a.real.sum(), 128).sum(1)
        return x[0] / x.sum()

    for matrix in rng.uniform(size=(100, 3, 3)):
        close(function(matrix, np.ones(3)), slopes(exact, matrix), 1e-9, 1e-12)


def test_a_gradient_keeps_float32(n):
    v = pt.fvector(shape=(n,))
    assert pt.grad(converge(lambda x: pt.cos(x) * v, v).sum(), v).dtype == "float32"
