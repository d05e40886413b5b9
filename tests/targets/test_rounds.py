"""Elements keep their own values when a branch or a round of a loop moves them between lanes."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import close, each, run

RNG = np.random.default_rng(0)
n, x = pt.lvector("n"), pt.dvector("x")
#: Most are short, and some end at each step up to far beyond the first rounds.
N = RNG.permutation([*range(-2, 700), *RNG.integers(0, 6, 4000), 5000])
X = RNG.uniform(0.5, 1, N.size)


def collatz(value, limit):
    steps = peak = 0
    while value > 1 and steps < limit:
        value = 3 * value + 1 if value % 2 else value // 2
        steps, peak = steps + 1, max(peak, value)
    return value, steps, peak


def collatz_loop(**options):
    def step(state):
        value, steps, peak = state
        value = pt.switch(pt.eq(value % 2, 1), 3 * value + 1, value // 2)
        return value, steps + 1, pt.maximum(peak, value)

    return ss.while_loop(lambda state: state[0] > 1, step, (n, 0, 0), **options)


@pytest.mark.parametrize("limit", [1, 32, 33, 64, 100, 1000])
def test_a_while_loop_with_a_shared_counter(limit):
    results = run(collatz_loop(max_steps=limit, on_max_steps="last"), {n: N})
    np.testing.assert_array_equal(results, each(collatz, N, limit))


def test_each_element_has_its_own_limit(rng):
    limit = pt.lvector("limit")
    limits = rng.integers(0, 120, N.size)
    results = run(collatz_loop(max_steps=limit, on_max_steps="last"), {n: N, limit: limits})
    np.testing.assert_array_equal(results, each(collatz, N, limits))


def test_a_step_count_that_is_also_the_initial_state():
    count = pt.switch(x > 0.7, n, 0)
    results = run(ss.fori_loop(0, count, lambda i, s: s + i, count), {n: N, x: X})
    expected = each(lambda count: count + sum(range(count)), np.where(X > 0.7, N, 0))
    np.testing.assert_array_equal(results, expected)


def test_exhaustion_in_a_late_round():
    _, steps, _ = each(collatz, N, 1000)
    limit = pt.lscalar("limit")
    function = pytensor.function([n, limit], collatz_loop(max_steps=limit)[1])
    np.testing.assert_array_equal(function(N, steps.max()), steps)
    with pytest.raises(RuntimeError, match="did not finish"):
        function(N, steps.max() - 1)


def test_bounds_for_each_element_and_a_gradient():
    def series(n, x):
        terms = range(1, n + 1)
        return sum(x**i / i for i in terms) + 0.0, sum(x ** (i - 1) for i in terms) + 0.0

    total, _ = ss.fori_loop(1, n + 1, lambda i, s: (s[0] + s[1] / i, s[1] * x), (0.0, x))
    function = pytensor.function([n, x], [total, pt.grad(total.sum(), x)])
    results = np.array(function(N, X))
    close(results, each(series, N, X), rtol=1e-12)
    for chosen in (np.argsort(N), np.flatnonzero(N == 5000), np.flatnonzero(N > 300)):
        np.testing.assert_array_equal(function(N[chosen], X[chosen]), results[:, chosen])


def test_a_limit_and_its_derivative_settle_in_different_rounds(rng):
    y = ss.converge(lambda s: 1 + x * s, 0.0)
    ratios = 1 - np.exp(rng.uniform(-5, 0, 3000))
    results = run([y, pt.grad(y.sum(), x)], {x: ratios})
    close(results, [1 / (1 - ratios), 1 / (1 - ratios) ** 2], rtol=1e-11)


@pytest.mark.parametrize("otherwise", [0, 3], ids=["one costly arm", "two costly arms"])
def test_every_dtype_inside_a_branch(otherwise, rng):
    dtypes = ["bool", "int8", "uint16", "int32", "float32", "float64"]
    members = tuple(pt.vector(dtype=dtype) for dtype in dtypes)
    values = [rng.integers(0, 2 if t == "bool" else 100, N.size).astype(t) for t in dtypes]
    chosen = pt.vector(dtype="bool")

    def step(i, state):
        return ~state[0], *(member + np.ones((), member.dtype) for member in state[1:])

    state = ss.cond(
        chosen,
        lambda: ss.fori_loop(0, n, step, members),
        lambda: ss.fori_loop(0, otherwise, step, members) if otherwise else members,
    )
    function = pytensor.function([chosen, n, *members], list(state))
    for share in (0, 0.02, 0.6, 1):
        flags = rng.random(N.size) < share
        results, steps = function(flags, N, *values), np.where(flags, np.maximum(N, 0), otherwise)
        np.testing.assert_array_equal(results[0], values[0] ^ (steps % 2 == 1))
        for got, start in zip(results[1:], values[1:], strict=True):
            np.testing.assert_array_equal(got, start + steps.astype(start.dtype))


def test_inputs_that_are_read_in_place_are_left_alone():
    arrays = N.copy(), X.copy()
    y = ss.cond(x > 0, lambda: ss.fori_loop(0, n, lambda i, s: s + x, x), lambda: x)
    close(run(y, dict(zip((n, x), arrays, strict=True))), (np.maximum(N, 0) + 1) * X, rtol=1e-12)
    np.testing.assert_array_equal(arrays, (N, X))
