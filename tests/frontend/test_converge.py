import mpmath
import numpy as np
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import close, derivatives, each, run


def test_square_root_and_its_derivatives(mode):
    k = pt.dvector("k")
    ks = np.array([7, 1, 1e6, 1e-4])
    results = run(derivatives(ss.converge(lambda s: (s + k / s) / 2, 1.0), k, 3), {k: ks}, mode)
    close(results, [ks**0.5, ks**-0.5 / 2, -(ks**-1.5) / 4, 3 * ks**-2.5 / 8], rtol=1e-12)
    assert results[1][0] == pytest.approx(0.188982236504614, rel=1e-10)


def binomial_series(a, x):
    def step(state):
        total, term, n = state
        term = term * (a - n) * x / (n + 1)
        return total + term, term, n + 1

    return ss.converge(step, (1.0, 1.0, 0))


def test_derivatives_go_on_after_a_series_has_ended(mode):
    a, exponents = pt.dvector("a"), np.array([1, 0, 2.5])
    total, _, n = binomial_series(a, 0.5)
    *results, steps = run([*derivatives(total, a, 2), n], {a: exponents}, mode)
    close(results, [1.5**exponents * np.log(1.5) ** order for order in range(3)], rtol=1e-12)
    assert results[1][0] == pytest.approx(0.608197662162247, rel=1e-10)
    assert steps[:2].tolist() == [2, 1]


def test_a_derivative_may_tend_to_zero(mode):
    start = pt.dscalar("start")
    value, slope = run(derivatives(ss.converge(pt.cos, start), start), {start: 1.0}, mode)
    close(value, 0.739085133215161, rtol=1e-10)
    close(slope, 0, atol=1e-12)


def test_watch_and_tolerances_for_each_element(mode):
    def reference(rtol, atol):
        steps, s = 0, 0.0
        while True:
            steps, old, s = steps + 1, s, s / 2 + 4
            if abs(s - old) <= atol + rtol * abs(s):
                return steps

    rtol, atol = pt.dvectors("rtol", "atol")
    step = lambda s: {"steps": s["steps"] + 1, "s": s["s"] / 2 + 4}  # noqa: E731
    final = ss.converge(step, {"steps": 0, "s": 0.0}, watch=lambda s: s["s"], rtol=rtol, atol=atol)
    values = np.array([0, 1e-3, 0, 0.1]), np.array([0, 0, 1e-6, 0.5])
    got = run(final["steps"], {rtol: values[0], atol: values[1]}, mode)
    assert got.tolist() == each(reference, *values).tolist()


def test_nan_ends_the_loop_at_once(mode):
    x = pt.dvector("x")
    value, steps = ss.converge(lambda s: (pt.sqrt(s[0]), s[1] + 1), (x, 0), on_max_steps="raise")
    value, steps = run([value, steps], {x: [-1.0, 1.0]}, mode)
    close(value, [np.nan, 1])
    assert steps.tolist() == [1, 1]


def test_a_derivative_that_never_settles_is_nan_and_spares_the_others(mode):
    a, b = pt.dvectors("a", "b")
    y = ss.converge(lambda s: s + a, b, max_steps=50)
    results = run([y, *pt.grad(y.sum(), [a, b])], {a: [0.0, 1.0], b: [3.0, 3.0]}, mode)
    close(results, [[3, np.nan], [np.nan, np.nan], [1, np.nan]])


def test_integer_state_settles_when_it_repeats(mode):
    n = pt.lvector("n")
    y = ss.converge(lambda s: pt.minimum(s, (s + n // s) // 2), n)
    assert run(y, {n: [1, 15, 16, 10**12]}, mode).tolist() == [1, 3, 4, 10**6]


def test_zero_steps_cannot_settle(mode):
    x = pt.dvector("x")
    close(run(ss.converge(lambda s: s, x, max_steps=0), {x: [1.0]}, mode), [np.nan])


def test_float32_settles_at_its_own_precision(mode):
    k = pt.fvector("k")
    results = run(derivatives(ss.converge(lambda s: (s + k / s) / 2, 1.0), k), {k: [2, 9]}, mode)
    assert results[0].dtype == "float32"
    close(results, [[2**0.5, 3], [2**-1.5, 1 / 6]], rtol=1e-6)


def test_warm_start_of_a_state_whose_members_take_turns(mode):
    x = pt.dvector("x")
    y, _ = ss.converge(lambda s: (s[1] / 2, s[0] / 2 + x), (2.0, 4.0))
    close(run(derivatives(y, x), {x: [3.0]}, mode), [[2], [2 / 3]])


def test_a_small_derivative_settles_although_the_value_flips_its_last_bit(mode):
    def limit(k):
        gain = 0.25 * mpmath.cos(1 - mpmath.sigmoid(2 * k))
        return mpmath.findroot(lambda s: 2 + gain * mpmath.sin(s + mpmath.tanh(k)) - s, 2)

    k, at = pt.dvector("k"), 1.5796521913882406
    angle = 1 - pt.sigmoid(k / 0.5)
    y = ss.converge(lambda s: 2 + 0.25 * pt.sin(s + pt.tanh(k)) * pt.cos(angle), 2 + pt.sin(k) / 4)
    with mpmath.workdps(30):
        close(run(pt.grad(y.sum(), k), {k: [at]}, mode), [float(mpmath.diff(limit, at))], 1e-11)


@pytest.mark.float64
def test_overflow_is_no_limit(mode):
    x = pt.dvector("x")
    squares = ss.converge(lambda s: s * s + x, 2 * x)
    falling = ss.converge(lambda s: -s * s, x - 3)
    # The sum of 0.99**n, whose terms are 0 from where their denominator overflows.
    series, *_ = ss.converge(lambda s: (s[0] + s[1] / s[2], s[1] * 1.98 * x, s[2] * 2), (0, 1, 1))
    results = run([squares, falling, series], {x: [1.0, 0.25, 3]}, mode)
    close(results, [[np.nan, 0.5, np.nan], [np.nan, np.nan, 0], [np.nan, 1 / 0.7525, np.nan]])


def test_a_divisor_may_overflow_to_either_infinity(mode):
    x = pt.dvector("x")
    series, *_ = ss.converge(lambda s: (s[0] + s[1] / s[2], s[1] * 1.98, s[2] * 2), (0, 1, x))
    close(run(series, {x: [1.0, -1.0]}, mode), [np.nan, np.nan])


def test_a_divisor_may_overflow_only_where_it_meets_float32(mode):
    def step(state):
        total, power, factorial, n = state
        return total + power / factorial, power * x, factorial * n, n + 1

    x = pt.fvector("x")
    total, *_ = ss.converge(step, (0, pt.exp(-x), 1.0, 1.0))
    close(run(total, {x: np.float32([5, 20])}, mode), [1, np.nan], rtol=1e-6)


def test_overflow_raises_if_asked_to():
    x = pt.dvector("x")
    with pytest.raises(RuntimeError, match="overflows"):
        run(ss.converge(lambda s: s * s + 1, x, on_max_steps="raise"), {x: [2.0]})


def test_an_infinity_that_is_no_overflow_may_be_a_limit(mode):
    x = pt.dvector("x")
    log_sum, _ = ss.converge(lambda s: (pt.logaddexp(*s), s[1] + pt.log(x)), (-np.inf, 0.0))
    stays = ss.converge(lambda s: s / 2 + 1, pt.log(x))
    close(run([log_sum, stays], {x: [0.0, 0.5]}, mode), [[0, np.log(2)], [-np.inf, 2]])


def test_a_derivative_that_overflows_is_nan_but_an_infinite_one_stays():
    k = pt.dvector("k")
    repelling = ss.converge(lambda s: s * s * k + s - 4 * k * k * k * k, 2.0)
    steep = ss.converge(lambda s: pt.tanh(s) / 2 + pt.sqrt(k - 1), 0.0)
    close(run([pt.grad(y.sum(), k) for y in (repelling, steep)], {k: [1.0]}), [[np.nan], [np.inf]])
