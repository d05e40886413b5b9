import math

import numpy as np
import pytensor.tensor as pt
import pytest
import scipy.special

import scalarscan as ss
from tests.helpers import close, derivatives, run


def test_derivatives_are_implicit_even_if_no_step_is_taken(mode):
    k, x0 = pt.dvectors("k", "x0")
    y = ss.root(lambda x: x**2 - k, x0)
    outputs = [*derivatives(y, k, 2), pt.grad(y.sum(), x0)]
    results = run(outputs, {k: [4.0, 9.0], x0: [2.0, -1.0]}, mode)
    close(results, [[2, -3], [0.25, -1 / 6], [-1 / 32, 1 / 108], [0, 0]])


def test_lambert_w_with_two_parameters(mode):
    z, c = pt.dvector("z"), pt.dscalar("c")
    y = ss.root(lambda w: w * pt.exp(w) - c * z, pt.log1p(z))
    zs = np.geomspace(1e-3, 1e6, 40)
    value, in_z, in_c = run([y, *pt.grad(y.sum(), [z, c])], {z: zs, c: 2.0}, mode)
    w = scipy.special.lambertw(2 * zs).real
    close([value, in_z], [w, w / (zs * (1 + w))])
    close(in_c, np.sum(w / (2 * (1 + w))))


def test_bracket_rescues_newton_where_it_diverges(mode):
    a, x0 = pt.dvectors("a", "x0")
    f = lambda x: pt.arctan(x - a)  # noqa: E731
    values = {a: [0.5, -3.0, 20.0, 1.0], x0: [15.0, 9.0, 0.0, 1e9]}
    outputs = [ss.root(f, x0), *derivatives(ss.root(f, x0, bracket=(20, -50)), a)]
    plain, bracketed, slope = run(outputs, values, mode)
    assert np.isnan(plain).all()
    close([bracketed, slope], [values[a], [1] * 4])


def test_infinite_end_of_a_bracket(mode):
    p = pt.dvector("p")
    y = ss.root(lambda x: pt.tanh(x / 100) - p, 1e4, bracket=(0, np.inf))
    close(run(y, {p: [0.1, 0.9]}, mode), 100 * np.arctanh([0.1, 0.9]))


def test_bracket_without_a_root_follows_on_max_steps(mode):
    k = pt.dvector("k")
    values = {k: [4.0, 100.0, -1.0]}

    def solve(**options):
        return ss.root(lambda x: x * x - k, 1.0, bracket=(0, 5), **options)

    results = run([*derivatives(solve(), k), solve(on_max_steps="last")], values, mode)
    close(results, [[2, np.nan, np.nan], [0.25, np.nan, np.nan], [2, 1, 1]])
    with pytest.raises(RuntimeError, match="bracket at whose ends f has opposite signs"):
        run(solve(on_max_steps="raise"), values, mode)


def test_a_pole_is_not_a_root():
    a = pt.dvector("a")
    assert np.isnan(run(ss.root(lambda x: 1 / (x - a), 0.0, bracket=(-1, 2)), {a: [0.3]}))


def test_rounding_noise_in_the_function_does_not_exhaust_it():
    a, shifts = pt.dvector("a"), np.random.default_rng(0).uniform(0.1, 1, 500)
    y = ss.root(lambda x: (x + 1e4) ** 2 - 1e8 - 2e4 * a - a * a, 1.0)
    close(run(y, {a: shifts}), shifts, rtol=1e-9)


def test_function_with_a_loop_inside(mode):
    p = pt.dvector("p")
    cube = lambda x: ss.fori_loop(0, 3, lambda i, s: s * x, 1.0)  # noqa: E731
    results = run(derivatives(ss.root(lambda x: cube(x) - p, 1.0), p), {p: [8.0, 27.0]}, mode)
    close(results, [[2, 3], [1 / 12, 1 / 27]])


def test_float32_stays_float32(mode):
    k = pt.fvector("k")
    y = ss.root(lambda x: x * x - k, 1, bracket=(0, 100))
    assert y.dtype == "float32"
    close(run(y, {k: [2, 9]}, mode), [2**0.5, 3], rtol=1e-6)


def test_newton_never_returns_a_point_that_is_no_root():
    k, c = pt.dvector("k"), pt.fvector("c")
    infinite_slope = ss.root(lambda x: pt.sqrt(x) - k, 0.0)
    no_root = ss.root(lambda x: (x - 10_000) ** 2 + c, 10_003.0)
    close(
        run([infinite_slope, no_root], {k: [2, 3, 0], c: [1, 2, 5]}),
        [[4, 9, 0], [np.nan] * 3],
    )
    with pytest.raises(RuntimeError, match="root of"):
        run(ss.root(lambda x: pt.log(x) - k, 10.0, on_max_steps="raise"), {k: [0.0]})


def test_bracket_that_spans_many_orders_of_magnitude():
    k, logs = pt.dvector("k"), np.array([-200.0, 0.3, 200])
    positive = ss.root(lambda x: pt.log(x) - k, 1.0, bracket=(0, np.inf))
    anywhere = ss.root(lambda x: pt.arcsinh(x) - k, 1.0, bracket=(-np.inf, np.inf))
    close(run([positive, anywhere], {k: logs}), [np.exp(logs), np.sinh(logs)], rtol=1e-12)


#: A function, the start, the bracket, `rtol` and `atol`, and the root or NaN.
HARD = [
    (lambda t: pt.tan(t) - 2, np.pi / 2, (0, np.pi / 2), 1e-15, 0, np.arctan(2)),
    (lambda r: pt.log(r) - 1, 1e-12, (1e-12, 100), 0, 1e-8, np.e),
    (lambda r: pt.exp(r - 2000) - 1, 2100, (1900, 2100), 1e-3, 0, 2000),
    (lambda r: 1 / (r - 1) - 1 / r, 0.1, (0, 3), 1e-15, 0, np.nan),
    (lambda r: (r - 1) * pt.exp(-r), 0.9, (0, 1000), 1e-15, 0, 1),
    (lambda r: (r - 1) * pt.exp(-r), 5, (0, np.inf), 1e-15, 0, 1),
    (lambda r: pt.exp(-r), 1, (0, 1000), 1e-15, 0, np.nan),
    (lambda r: r * r, 0.5, (0, 1), 1e-15, 0, 0),
    (lambda r: r**3, 0.5, (-1, 2), 1e-15, 1e-100, 0),  # The cube underflows below 1e-108.
    (lambda r: r**3 - r - 24, 0, (-np.inf, np.inf), 1e-15, 0, 3),
    (lambda r: r / (1 + abs(r)) - 0.5, -7, (-np.inf, np.inf), 1e-15, 0, 1),
    (lambda r: pt.floor(r) - 1.5, 0.5, (-5, 9), 1e-15, 0, 2),
    (lambda r: pt.exp(-2 * r) * 1e-10 - pt.exp(-r) * 1e-10, 800, (730, 1000), 1e-15, 0, np.nan),
]
HARD_WITHOUT_BRACKET = [
    (lambda r: pt.arctan(r - 1.7e9 - 1), 1.7e9 + 2.5, None, 1e-15, 0, 1.7e9 + 1),
    (lambda r: pt.tan(r) - 2, np.pi / 2, None, 1e-15, 0, np.arctan(2)),
    (lambda r: pt.log(r) - 1, 1e-12, None, 0, 1e-8, np.e),
    (lambda r: pt.exp(-r), 700, None, 1e-15, 0, np.nan),
    (lambda r: (r - 1e4) ** 2 + 1, 3, None, 1e-3, 0, np.nan),
    (lambda r: (r * r - 2) ** 2, 3, None, 1e-15, 0, 2**0.5),
    (lambda r: r**4, 1, None, 0, 1e-8, 0),
]


@pytest.mark.float64
@pytest.mark.parametrize("cases", [HARD, HARD_WITHOUT_BRACKET], ids=["bracket", "none"])
def test_a_pole_an_end_a_flat_tail_or_a_small_step_is_no_root(cases, mode):
    functions, x0, brackets, rtol, atol, expected = zip(*cases, strict=True)
    which = pt.lvector("which")

    def f(x):
        return sum(pt.switch(pt.eq(which, k), g(x), 0) for k, g in enumerate(functions))

    bracket = np.transpose(brackets) if brackets[0] else None
    x = ss.root(f, np.array(x0), bracket=bracket, rtol=np.array(rtol), atol=np.array(atol))
    for got, *wanted in zip(
        run(x, {which: range(len(cases))}, mode), expected, rtol, atol, strict=True
    ):
        close(got, *wanted)


@pytest.mark.float64
@pytest.mark.parametrize("bracket", [(-5, 4), None])
def test_a_range_of_zeros_holds_roots(mode, bracket):
    width, x0 = pt.dvectors("width", "x0")
    x = ss.root(lambda x: x - pt.clip(x, -width, width), x0, bracket=bracket)
    widths, starts = np.repeat([1, 1e-3], 3), [3, -2.5, 0.5 if bracket else 1.5] * 2
    assert (abs(run(x, {width: widths, x0: starts}, mode)) <= widths * (1 + 1e-15)).all()


def test_the_median_of_a_mixture_whose_parts_lie_far_apart():
    def excess(x):
        return (pt.erf(x) + pt.erf(x - 100)) / 4

    x0 = pt.dvector("x0")
    median = run(ss.root(excess, x0, bracket=(-10, 110)), {x0: [-3.0, 1, 50, 104]})
    assert [math.erf(x) + math.erf(x - 100) for x in median] == pytest.approx([0] * 4, abs=3e-16)


def test_steps_that_only_confirm_a_root_are_not_counted():
    k = pt.dvector("k")

    def solve(max_steps, **options):
        return ss.root(lambda x: x * x - k, 1.0, max_steps=max_steps, **options)

    # Newton's sixth step from 1 is the first that is within the default tolerance.
    results = run(
        [solve(6), solve(4, atol=1e-5), solve(3), solve(2, on_max_steps="last")], {k: [2]}
    )
    close(results, [[2**0.5], [2**0.5], [np.nan], [17 / 12]])


def test_a_bracket_may_be_an_array_or_a_tensor():
    ends = pt.vector("ends", shape=(2,), dtype="float64")
    roots = [ss.root(pt.cos, 1.0, bracket=bracket) for bracket in (np.array([0, 2.0]), ends)]
    close(run(roots, {ends: [4, 5]}), [np.pi / 2, 3 * np.pi / 2])
