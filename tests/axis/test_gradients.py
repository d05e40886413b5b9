import math
from functools import cache, reduce
from itertools import accumulate

import mpmath
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special
from pytensor.gradient import NullTypeGradError
from pytensor.graph.replace import vectorize_graph

import scalarscan as ss
from tests.axis import reference
from tests.helpers import close, run

LENGTH = 5


def mixed(state, x, k, m):
    """A step in which each member reads the other; `m` is `pt` or mpmath."""
    return k * state[0] + m.sin(x * state[1]), m.exp(-(state[0] ** 2)) + x


def matmul(a, b):
    """Products of 2 x 2 triangular matrices."""
    return a[0] * b[0], a[0] * b[1] + a[1] * b[2], a[2] * b[2]


def log_sum(xs):
    return mpmath.log(sum(map(mpmath.exp, xs)))


def moments(xs):
    mean = sum(xs) / len(xs)
    return [mean, sum((x - mean) ** 2 for x in xs) / len(xs)]


#: From a row `x` and a parameter `k`: our results, and the same from Python lists.
CASES = {
    "fold": (
        lambda x, k: pt.stack(ss.fold(lambda s, x: mixed(s, x, k, pt), (k * k, 1), x)),
        lambda x, k: reduce(lambda s, x: mixed(s, x, k, mpmath), x, (k * k, 1)),
    ),
    "accumulate in reverse": (
        lambda x, k: ss.accumulate(lambda s, x: mixed(s, x, k, pt), (k, 1), x, reverse=True)[1],
        lambda x, k: [
            s[1] for s in accumulate(x[::-1], lambda s, x: mixed(s, x, k, mpmath), initial=(k, 1))
        ][:0:-1],
    ),
    "a loop in the step": (
        lambda x, k: ss.accumulate(lambda s, x: ss.root(lambda y: y * y - s - k * x, 1.0), 1, x),
        lambda x, k: list(accumulate(x, lambda s, x: mpmath.sqrt(s + k * x), initial=1))[1:],
    ),
    "associative_scan": (
        lambda x, k: ss.associative_scan(matmul, (x, k * x, k))[1],
        lambda x, k: [s[1] for s in accumulate([(v, k * v, k) for v in x], matmul)],
    ),
    "associative_reduce": (
        lambda x, k: ss.associative_reduce(lambda a, b: a + b + k * a * b, 0, x)[None],
        lambda x, k: [reduce(lambda a, b: a + b + k * a * b, x)],
    ),
    "linear_recurrence": (
        lambda x, k: ss.linear_recurrence(k * x, x, k),
        lambda x, k: list(accumulate(x, lambda h, x: k * x * h + x, initial=k))[1:],
    ),
    "logcumsumexp": (
        lambda x, k: ss.logcumsumexp(k * x),
        lambda x, k: [log_sum([k * v for v in x[: n + 1]]) for n in range(LENGTH)],
    ),
    "mean_var": (
        lambda x, k: pt.stack(ss.mean_var(k * x)),
        lambda x, k: moments([k * v for v in x]),
    ),
    "softmax and its kin": (
        lambda x, k: (
            ss.special.softmax(k * x) + ss.special.log_softmax(x) * ss.special.logsumexp(x)
        ),
        lambda x, k: [
            mpmath.exp(k * v - log_sum([k * v for v in x])) + (v - log_sum(x)) * log_sum(x)
            for v in x
        ],
    ),
}


#: Each holds a row and then the parameter.
POINT, DIRECTION = np.random.default_rng(0).uniform(0.5, 1.5, (2, LENGTH + 1))
POINT[:2] = POINT[:LENGTH].max()  # A tie for the maximum.


@cache
def exact_derivatives(case):
    _, exact = CASES[case]
    return reference.exact_derivatives(
        lambda p: sum(map(mpmath.sin, exact(p[:-1], p[-1]))), POINT, DIRECTION
    )


@pytest.mark.parametrize("case", CASES)
def test_gradient_and_hessian(mode, case):
    ours, _ = CASES[case]
    x, k, dx, dk = pt.dvector("x"), pt.dscalar("k"), pt.dvector("dx"), pt.dscalar("dk")
    in_x, in_k = pt.grad(pt.sin(ours(x, k)).sum(), [x, k])
    again = pt.grad(None, [x, k], known_grads={in_x: dx, in_k: dk})
    values = {x: POINT[:-1], k: POINT[-1], dx: DIRECTION[:-1], dk: DIRECTION[-1]}
    got = np.hstack(run([in_x, in_k, *again], values, mode))
    close(got, np.hstack(exact_derivatives(case)), rtol=1e-10, atol=1e-12)


def test_long_rows_and_shared_parameters(kernel_mode, rng):
    a, b, init = pt.dvector("a"), pt.dmatrix("b"), pt.dscalar("init")
    values = {a: rng.uniform(0.9, 1, 3), b: rng.normal(size=(3, 2500)), init: 2.0}
    weights = rng.normal(size=2500)
    h = ss.linear_recurrence(a[:, None], b, init)
    got = run(pt.grad((h * weights).sum(), list(values)), values, kernel_mode)

    def step(h, x):
        return [values[a] * h[0] + x[0]]

    [states] = reference.accumulate(step, [2.0], values[b])
    [adjoint] = reference.accumulate(step, [0.0], np.tile(weights, (3, 1)), reverse=True)
    before = np.column_stack([np.full(3, 2.0), states[:, :-1]])
    expected = [(adjoint * before).sum(1), adjoint, values[a] @ adjoint[:, 0]]
    for pair in zip(got, expected, strict=True):
        close(*pair, rtol=1e-9, atol=1e-12)


def test_zeros_ties_and_minus_infinity(mode):
    x, y, z = pt.dvectors("x", "y", "z")
    values = {x: [1.5, 0, 2, 5], y: [1.0, 3, 3, 2], z: [-np.inf, -np.inf, 0, math.log(3)]}
    slope = pt.grad(ss.special.logsumexp(z), z)
    outputs = [
        pt.grad(ss.cumprod(x).sum(), x),
        pt.grad(ss.cummax(y).sum(), y),
        slope,
        pt.grad(slope[2], z),
        pt.grad(ss.logcumsumexp(z)[2:].sum(), z),
        pt.grad(ss.special.softmax(z)[2], z),
        pt.grad(ss.special.log_softmax(z)[2], z),
    ]
    expected = [
        [1, 19.5, 0, 0],
        [1, 3, 0, 0],
        [0, 0, 1 / 4, 3 / 4],
        [0, 0, 3 / 16, -3 / 16],
        [0, 0, 5 / 4, 3 / 4],
        [0, 0, 3 / 16, -3 / 16],
        [0, 0, 3 / 4, -3 / 4],
    ]
    with np.errstate(all="ignore"):
        close(run(outputs, values, mode), expected, atol=1e-15)


@pytest.mark.float64
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_pullback_of_a_softmax(mode, name, rng):
    """A row with no cotangent may hold anything, and the cotangent may need the value."""
    x, seed = pt.dmatrices("x", "seed")
    values, seeds = rng.normal(size=(2, 37, 4))
    values[:, 1], values[[3, 20], 2], values[5, 3] = values[0, 1], 9, 12  # Ties, and a dominant.
    y = getattr(ss.special, name)(x, axis=0)
    outputs = [y, *(pt.grad(None, x, known_grads={y: g}) for g in (seed, seed * y))]

    def pulled_back(g):
        shares = scipy.special.softmax(values, 0)
        return (
            g - shares * g.sum(0) if name == "log_softmax" else shares * (g - (shares * g).sum(0))
        )

    seeds[:, 0], exact = 0, getattr(scipy.special, name)(values, 0)
    expected = np.array([exact, pulled_back(seeds), pulled_back(seeds * exact)])
    values[7, 0], expected[0, :, 0] = np.nan, np.nan
    with np.errstate(all="ignore"):
        got = np.array(run(outputs, {x: values, seed: seeds}, mode))
    close(got[:2], expected[:2], atol=1e-14)
    close(got[2, :, 1:], expected[2, :, 1:], atol=1e-14)


@pytest.mark.float64
def test_a_softmax_beside_a_batch_of_its_pullbacks(mode, rng):
    x, seed, row, seeds = *pt.dvectors("x", "seed"), pt.drow("row"), pt.dmatrix("seeds")
    y, values = ss.special.softmax(x), rng.normal(size=(1, 4))
    outputs = vectorize_graph([y, pt.grad(None, x, known_grads={y: seed})], {x: row, seed: seeds})
    shares = scipy.special.softmax(values)
    got, jacobian = run(outputs, {row: values, seeds: np.eye(4)}, mode)
    close(got, shares)
    close(jacobian, np.diag(shares[0]) - np.outer(shares, shares))


def test_a_softmax_and_its_pullback_are_one_kernel():
    x, seed = pt.dmatrices("x", "seed")
    y = ss.special.softmax(x)
    function = pytensor.function([x, seed], [y, pt.grad(None, x, known_grads={y: seed})], "NUMBA")
    assert ss.explain(function).count("Kernel ") == 1


def test_a_row_of_minus_infinity_spoils_no_other_gradient(mode):
    x = pt.dmatrix("x")
    total = ss.special.logsumexp(ss.special.logsumexp(x))
    with np.errstate(all="ignore"):
        got = run(pt.grad(total, x), {x: [[-np.inf, -np.inf], [1.0, 1.0]]}, mode)
    close(got, [[0, 0], [0.5, 0.5]])


def test_an_untaken_arm_puts_no_nan_in_a_gradient(mode):
    x = pt.dvector("x")
    total = ss.fold(lambda s, x: s + pt.switch(x > 0, pt.sqrt(x), 0), 0, x)
    with np.errstate(all="ignore"):
        close(run(pt.grad(total, x), {x: [4.0, -1.0, 0.0]}, mode), [0.25, 0, 0])


@pytest.mark.parametrize(
    "case", ["fold", "associative_scan", "linear_recurrence", "softmax and its kin"]
)
@pytest.mark.float64
def test_jax_differentiates_the_function_itself(case, rng):
    jax = pytest.importorskip("jax")
    ours, exact = CASES[case]
    p, point = pt.dvector("p"), rng.uniform(0.5, 1.5, LENGTH + 1)
    function = pytensor.function([p], ours(p[:-1], p[-1]).sum(), mode="JAX").vm.jit_fn
    expected, _ = reference.exact_derivatives(lambda p: sum(exact(p[:-1], p[-1])), point, point)
    close(jax.grad(lambda p: function(p)[0])(point), expected, rtol=1e-10, atol=1e-13)


@pytest.mark.float64
def test_jax_differentiates_a_tree_of_several_levels(rng):
    jax = pytest.importorskip("jax")
    x, value = pt.dvector("x"), rng.uniform(0.9, 1.1, 53)
    function = pytensor.function([x], ss.cumprod(x).sum(), mode="JAX").vm.jit_fn
    expected = value.cumprod()[::-1].cumsum()[::-1] / value
    close(jax.grad(lambda x: function(x)[0])(value), expected, rtol=1e-12)


def test_a_derivative_that_does_not_exist_is_refused():
    x, n = pt.dvector("x"), pt.lvector("n")
    with pytest.raises(NullTypeGradError, match="It is int64"):
        pt.grad(ss.fold(lambda s, e: s + e[0] * e[1], 0, (x, n)), n)
    with pytest.raises(NullTypeGradError, match="has no gradient"):
        pt.grad(ss.fold(lambda s, x: s + pt.jv(x, 2.0), 0, x), x)


def test_an_infinite_slope_after_the_steps_that_count_puts_no_nan_in_a_gradient(mode):
    x = pt.dvector("x")
    states = ss.accumulate(lambda s, x: pt.sqrt(s * x), 1, x)
    with np.errstate(all="ignore"):
        close(run(pt.grad(states[0], x), {x: [4.0, 0.0, 1.0]}, mode), [0.25, 0, 0])
