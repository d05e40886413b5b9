import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import close, derivatives, each, run


def test_fori_loop_with_bounds_for_each_element(mode, rng):
    def reference(lower, upper, s):
        for i in range(lower, upper):
            s = math.cos(s) + i
        return s

    lower, upper, x = pt.ivector("lower"), pt.lvector("upper"), pt.dvector("x")
    values = rng.integers(-3, 5, 99, dtype="int32"), rng.integers(-3, 9, 99), rng.normal(size=99)
    y = ss.fori_loop(lower, upper, lambda i, s: pt.cos(s) + i, x)
    got = run(y, dict(zip((lower, upper, x), values, strict=True)), mode)
    close(got, each(reference, *values), atol=1e-14)


def test_while_loop_with_integer_and_boolean_state(mode):
    def reference(n):
        steps, peaked = 0, False
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps, peaked = steps + 1, peaked or n > 100
        return n, steps, peaked

    def step(state):
        n, steps, peaked = state
        n = pt.switch(pt.eq(n % 2, 0), n // 2, 3 * n + 1)
        return n, steps + 1, peaked | (n > 100)

    n, starts = pt.ivector("n"), np.arange(1, 200, dtype="int32")
    results = ss.while_loop(lambda s: pt.neq(s[0], 1), step, (n, 0, False))
    assert [y.dtype for y in results] == ["int32", "int64", "bool"]
    for got, expected in zip(run(results, {n: starts}, mode), each(reference, starts), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_square_roots_by_while_loop(mode):
    k = pt.dvector("k")
    y = ss.while_loop(lambda s: abs(s * s - k) > 1e-14 * k, lambda s: (s + k / s) / 2, 1.0)
    close(run(y, {k: [1, 7, 1e6]}, mode), [1, 2.64575131106459, 1000], rtol=1e-10)


class Pair(NamedTuple):
    low: Any
    high: Any


@dataclass(frozen=True)
class State:
    pair: Pair
    rest: dict


def test_structured_state_comes_back_at_the_full_shape(mode):
    def body(i, state):
        low, high = state.pair
        return State(Pair(high, low + high), {"fixed": state.rest["fixed"], "count": (i,)})

    x = pt.dcol("x")
    init = State(Pair(0, x), {"count": (0,), "fixed": [1.0, 2.0, 3.0]})
    final = ss.fori_loop(0, 6, body, init)
    assert type(final) is State
    assert type(final.pair) is Pair
    outputs = [*final.pair, *final.rest["count"], final.rest["fixed"]]
    low, high, count, fixed = run(outputs, {x: [[1.0], [2.0]]}, mode)
    close(low, [[8.0] * 3, [16.0] * 3])
    close(high, [[13.0] * 3, [26.0] * 3])
    close(count, np.full((2, 3), 5))
    close(fixed, [[1.0, 2, 3]] * 2)


def test_closures_over_inputs_shared_variables_and_reductions(mode, rng):
    x, m = pt.dvector("x"), pt.dmatrix("m")
    scale = pytensor.shared(np.array(0.5))
    y = ss.fori_loop(0, 3, lambda i, s: s * scale + m.sum(axis=0) + pt.exp(x[::-1])[:, None], 0.0)
    xs, ms = rng.normal(size=2), rng.normal(size=(4, 3))
    value, in_m = run([y, pt.grad(y.sum(), m)], {x: xs, m: ms}, mode)
    close(value, 1.75 * (ms.sum(axis=0) + np.exp(xs[::-1])[:, None]))
    close(in_m, np.full((4, 3), 3.5))


def test_nested_loops_and_branches(mode, rng):
    def reference(x, n):
        total = 0.0
        for i in range(n):
            if x > i:
                s = x + total
                while s > 1:
                    s /= i + 2
                total += s
            else:
                for j in range(i):
                    total += x * j / 16
        return total

    x, n = pt.dvector("x"), pt.lvector("n")

    def body(i, total):
        return ss.cond(
            x > i,
            lambda: total + ss.while_loop(lambda s: s > 1, lambda s: s / (i + 2), x + total),
            lambda: ss.fori_loop(0, i, lambda j, t: t + x * j / 16, total),
        )

    xs, ns = rng.uniform(0, 6, 150), rng.integers(0, 7, 150)
    value, slope = run(derivatives(ss.fori_loop(0, n, body, 0.0), x), {x: xs, n: ns}, mode)
    close(value, each(reference, xs, ns))
    difference = (each(reference, xs + 1e-7, ns) - each(reference, xs - 1e-7, ns)) / 2e-7
    close(slope, difference, rtol=1e-6)


def test_counter_as_a_result_of_a_loop_whose_length_varies(mode):
    x = pt.dvector("x")
    _, steps = ss.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))
    assert run(steps, {x: [0.5, 2, 9, 1000]}, mode).tolist() == [0, 1, 4, 10]


def test_loop_with_no_tensor_at_all(mode):
    assert run(ss.fori_loop(0, 5, lambda i, s: s + i, 0), {}, mode) == 10
    assert run(ss.while_loop(lambda s: s < 9, lambda s: s * 2, 1.0), {}, mode) == 16


def test_symbolic_elementwise_functions_and_stop_gradient(mode):
    x = pt.dvector("x")
    frozen = pytensor.gradient.disconnected_grad
    y = ss.fori_loop(0, 1, lambda i, s: pt.logaddexp(s, 2 * x) + frozen(s * s), x)
    xs = np.array([-1.0, 0.5, 800])
    value, slope = run(derivatives(y, x), {x: xs}, mode)
    close(value, np.logaddexp(xs, 2 * xs) + xs**2)
    close(slope, 1 + 1 / (1 + np.exp(-xs)))


def test_bodies_are_stabilised(mode):
    x = pt.dvector("x")
    forms = lambda i, s: (pt.log(1 + s[0]), pt.log(1 + pt.exp(s[1])), pt.exp(s[2]) - 1)  # noqa: E731
    results = run(ss.fori_loop(0, 1, forms, (x, 1000 + x, x)), {x: [1e-20]}, mode)
    close(results, [[1e-20], [1000], [1e-20]])


class TestRunningOutOfSteps:
    x, limit = pt.dvector("x"), pt.lvector("limit")

    def halve(self, **options):
        body = lambda s: (s[0] / 2, s[1] + 1)  # noqa: E731
        return ss.while_loop(lambda s: s[0] > 1, body, (self.x, 0), max_steps=self.limit, **options)

    def values(self):
        return {self.x: [8.0, 8, 8, 8, 1], self.limit: [4, 3, 2, 0, 0]}

    def test_nan(self, mode):
        y, steps = self.halve()
        *floats, counts = run([*derivatives(y, self.x, 2), steps], self.values(), mode)
        nan = np.nan
        close(floats, [[1, 1, nan, nan, 1], [0.125, 0.125, nan, nan, 1], [0, 0, nan, nan, 0]])
        assert counts.tolist() == [3, 3, 2, 0, 0]

    def test_last(self, mode):
        y, _ = self.halve(on_max_steps="last")
        results = run(derivatives(y, self.x), self.values(), mode)
        close(results, [[1, 1, 2, 8, 1], [0.125, 0.125, 0.25, 1, 1]])

    def test_raise_names_the_loop_and_leaves_the_function_usable(self, mode):
        function = pytensor.function(
            [self.x, self.limit], self.halve(on_max_steps="raise")[0], mode
        )
        with pytest.raises(RuntimeError, match=r"while_loop of .*halve.* max_steps"):
            np.asarray(function(*self.values().values()))
        close(function([8.0], [3]), [1])

    def test_a_state_without_floats_raises(self, mode):
        y = ss.while_loop(lambda n: n > 0, lambda n: n - 1, self.limit, max_steps=3)
        with pytest.raises(RuntimeError, match="max_steps"):
            run(y, {self.limit: [2, 4]}, mode)


def test_max_steps_may_be_as_large_as_uint64():
    x = pt.dvector("x")
    result = ss.while_loop(lambda s: s < 100, lambda s: s + 1, x, max_steps=2**64 - 1)
    assert run(result, {x: [0.5]}).tolist() == [100.5]


def test_bounds_whose_difference_wraps_around(mode):
    lower, upper = pt.lvectors("lower", "upper")
    steps = ss.fori_loop(lower, upper, lambda i, s: s + 1, 0)
    values = {lower: [2**63 - 1, 2**63 - 3], upper: [-5, 2**63 - 1]}
    assert run(steps, values, mode).tolist() == [0, 2]


def test_an_unsigned_bound_beyond_the_largest_count_raises():
    upper = pt.vector("upper", dtype="uint64")
    function = pytensor.function([upper], ss.fori_loop(0, upper, lambda i, s: s + i, 0))
    assert function(np.uint64([4])).tolist() == [6]
    with pytest.raises(RuntimeError, match="largest count"):
        function(np.uint64([2**63]))
