"""The kernel is slow to compile, so these tests share three functions."""

from fractions import Fraction
from itertools import accumulate
from math import gamma
from operator import mul

import mpmath
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from scalarscan.special.hypergeometric import hyp2f1
from tests.helpers import close
from tests.special.helpers import table, with_derivatives

INF, NAN = np.inf, np.nan
TABLE = table("hyp2f1")


@pytest.fixture(scope="module")
def first(second):
    in_parameters = with_derivatives(hyp2f1, "abcz", "abc")
    return lambda *args: in_parameters(*args) | {"z": second(*args)["z"]}


@pytest.fixture(scope="module")
def second():
    return with_derivatives(hyp2f1, "abcz", ["a", "z", "aa", "ab", "az", "zz"])


def exact(point, order=""):
    """By mpmath and central differences, at a precision that outlasts any cancellation."""

    def derivative(point, order):
        if not order:
            return mpmath.hyp2f1(*point, zeroprec=2000)
        step = mpmath.matrix([name == order[0] for name in "abcz"]) * mpmath.mpf("1e-40")
        ends = derivative(point + step, order[1:]), derivative(point - step, order[1:])
        return (ends[0] - ends[1]) / mpmath.mpf("2e-40")

    with mpmath.workdps(130):
        return float(derivative(mpmath.matrix(point), order))


@pytest.mark.parametrize("region", np.unique(TABLE["region"]).tolist())
def test_reference_table(first, region):
    def column(name):
        return TABLE[name][TABLE["region"] == region]

    got = first(*map(column, "abcz"))
    close(got[""], column("F"), rtol=1e-11)
    for name in "abc":
        close(got[name], column(f"dF_d{name}"), rtol=1e-10)


@pytest.mark.parametrize(
    ("point", "expected"),
    [
        ((12, 10, 3, -0.9), 8.39283011638503e-6),
        ((0, 2, 3, 0.5), 0.420558458320164),
        ((1.25, 2.5, 4, -3), -0.273974064561294),
        ((1.25, 2.5, 4, 1), 77.0161913966563),
    ],
)
def test_derivatives_that_pytensor_gets_wrong(first, point, expected):
    close(first(*point)["a"], expected, rtol=1e-10)


HARD = {
    "nearly one": (1.25, 2.5, 4, 1 - 1e-15),
    "c - a - b = 0": (1.25, 2.5, 3.75, 1 - 1e-15),
    "c - a - b = 2": (0.5, 1.5, 4, 0.999),
    "c - a - b = -3": (2.5, 4.25, 3.75, 1 - 1e-9),
    "c - a - b nearly 1": (1.25, 2.5, 4.75 - 1e-11, 1 - 1e-6),
    "c - a - b = 1/2": (1.25, 2.5, 4.25, 0.99),
    "a = b": (1.5, 1.5, 2.25, -1e12),
    "a - b = 3": (3.75, 0.75, 2.5, -1e5),
    "a - b nearly 2": (2.5 + 1e-12, 0.5, 1.25, -1e40),
    "constant": (0, 7.5, 1.25, 1 - 1e-9),
    "oscillating polynomial": (-20, 9.5, 0.25, 0.85),
    "recessive polynomial": (-25, 60.5, 1.25, 1 - 1e-6),
    "recessive polynomial, z < 0": (7.5, -4, 2.25, -1e8),
    "recessive polynomial times a power": (5.5, -8.25, 2.5, 1 - 1e-7),
    "polynomial, c < 0": (-1, 192.25, -62.4375, -0.83),
    "nearly a polynomial": (-3 + 1e-10, 11.5, 0.75, 0.9999),
    "c - a an integer only after rounding": (2.3, -6.5, 0.3, 1 - 1e-6),
    "a Taylor term half of the last": (4, 14, 4.000001, 0.984),
    "large and oscillating": (-150.5, 210.25, 30.5, 0.6),
    "large with a huge result": (120.5, 95.25, 3.5, 0.9),
    "large c": (2.5, 1.25, 1e6, 0.9999),
    "large a and c": (1902.5, 1.25, 1903.5, 0.9995),
    "terms that fade and return": (1.5, 2.25, -120.5, 0.55),
    "terms that fade for good": (1.5, 2.25, -1e6 - 0.5, 0.25),
    "c < 0 and z < 0": (11.75, 48.5, -79.25, -0.85),
    "c < 0 near one": (5.75, -16.5, -9.4375, 0.9999),
}


@pytest.mark.parametrize("point", HARD.values(), ids=HARD)
def test_hard_points(first, point):
    atol = 1e-14 * abs(exact(point))
    for order, got in first(*point).items():
        close(got, exact(point, order), rtol=1e-10, atol=atol)


@pytest.mark.parametrize(
    "point",
    [
        (1.25, 2.5, 4, 0.3),
        (-6.5, 9.25, 0.5, 0.7),
        (0, 2, 3, 0.5),
        (1.25, 2.5, 4, 0),
        HARD["c - a - b = 0"],
        HARD["a - b = 3"],
        HARD["recessive polynomial"],
        HARD["recessive polynomial times a power"],
    ],
    ids=str,
)
def test_second_derivatives(second, point):
    for order, got in second(*point).items():
        close(got, exact(point, order), rtol=1e-9, atol=1e-40)


def test_closed_forms_over_the_whole_domain(first):
    z = np.concatenate([-np.logspace(-20, 300, 200), 1 - np.logspace(-15, -1e-3, 100)])
    close(first(1, 1, 2, z)[""], -np.log1p(-z) / z, rtol=1e-12)
    close(first(0.75, 3, 3, z)[""], (1 - z) ** -0.75, rtol=1e-12)
    close(first(0.75, 3, 3, z)["a"], -np.log1p(-z) * (1 - z) ** -0.75, rtol=1e-12)


def test_at_zero(first):
    assert first(1.5, -2.5, 4, 0) == {"": 1, "a": 0, "b": 0, "c": 0, "z": -0.9375}


def test_at_a_zero_of_the_function(first):
    got = first(-1, 2, 1, 0.5)
    close(np.array([got[name] for name in ("", *"bcz")]), [0, -0.5, 1, -2], atol=1e-15)


@pytest.mark.parametrize("abc", [(0.5, 1.25, 4), (0.5, 1.5, 4), (-3, 2.5, 1.75), (4, -5.5, 2)])
def test_gauss_sum_at_one(first, second, abc):
    a, b, c = abc
    got = first(*abc, 1)
    for order in ("", *"abc"):
        close(got[order], exact((*abc, 1), order), rtol=1e-11, atol=1e-14)
    close(got["z"], a * b / c * exact((a + 1, b + 1, c + 1, 1)), rtol=1e-11, atol=1e-14)
    close(second(*abc, 1)["aa"], exact((*abc, 1), "aa"), rtol=1e-10)


@pytest.mark.parametrize(
    ("point", "value", "slope"),
    [
        ((1.25, 2.5, 4, 1), gamma(4) * gamma(0.25) / (gamma(2.75) * gamma(1.5)), INF),
        ((1, 1, 2, 1), INF, INF),
        ((-0.5, 3, 1, 1), -INF, -INF),
        ((-2, 7, 1, 1), 15, 42),
        ((0, 7, 1, 1), 1, 0),
        ((1.5, 2.25, 3, -INF), 0, 0),
        ((1.5, 1.5, 3, -INF), 0, 0),
        ((0, 2, 3, -INF), 1, 0),
        ((-0.5, 2, 3, -INF), INF, 0),
        ((-1, 2, -4.5, -INF), -INF, 2 / 4.5),
        ((-0.5, 2, 2, -INF), INF, 0),
        ((1.5, 2, INF, 0.5), 1, 0),
    ],
    ids=str,
)
def test_limits(first, point, value, slope):
    got = first(*point)
    close(got[""], value, rtol=1e-12)
    close(got["z"], slope, rtol=1e-12)


def test_a_limit_of_zero_has_derivatives_of_zero(first):
    assert not any(first(1.5, 2.25, 3, -INF).values())


def test_a_pole_in_c_is_infinite(first):
    got = first([1.5, 1.5, -3], 2.5, [0, -2, -2], 0.5)
    assert np.isposinf(got[""]).all()
    assert np.isnan(got["c"]).all()


@pytest.mark.parametrize("z", [-1e6, -3, 0.5, 0.999, 1])
@pytest.mark.parametrize("c", [-2, -5])
def test_a_polynomial_ends_before_a_pole(first, c, z):
    b = 1.5
    got, swapped = first(-2, b, c, z), first(b, -2, c, z)
    close(got[""], 1 - 2 * b * z / c + b * (b + 1) * z**2 / (c * (c + 1)), rtol=1e-11)
    close(got["b"], -2 * z / c + (2 * b + 1) * z**2 / (c * (c + 1)), rtol=1e-11)
    close(got["z"], -2 * b / c + 2 * b * (b + 1) * z / (c * (c + 1)), rtol=1e-11)
    assert np.isnan(got["a"])
    assert (swapped[""], swapped["a"]) == (got[""], got["b"])


@pytest.mark.parametrize(
    "point",
    [
        (1, 2, 3, 1.5),
        (0, 2, 3, 1.5),
        (1, 2, 3, NAN),
        (NAN, 2, 3, 0),
        (1, INF, 3, 0.5),
        (1, 2, NAN, 0.5),
        (1, 2, -INF, 0.5),
        (-1e7 - 0.5, 1e7, 1.5, 0.5),
    ],
    ids=str,
)
def test_nan_outside_the_domain_and_beyond_reach(first, second, point):
    assert np.isnan([*first(*point).values(), *second(*point).values()]).all()


def test_never_a_wrong_number(first):
    rng = np.random.default_rng(0)
    points = rng.uniform([-150, -150, -150, -2], [150, 150, 0, 1], (60, 4))
    points = np.vstack([points, (1, 1, -2000.5, 0.52)])
    got = first(*points.T)[""]
    is_given = ~np.isnan(got)
    assert is_given.mean() > 0.9
    close(got[is_given], [exact(point.tolist()) for point in points[is_given]], rtol=1e-9)


def test_polynomials_with_a_huge_c(first):
    close(first([-30, -3], 1, [1e15, 1e12], -1e8)[""], [1.0000030000087, 1.000300060006])


def test_polynomials_with_parameters_of_any_size(first, rng):
    def signed(low, high):
        return rng.choice([-1, 1], 150) * 10 ** rng.uniform(low, high, 150)

    z = np.concatenate([rng.uniform(-1, 1, 50), -(10 ** rng.uniform(0, 8, 100))])
    points = np.stack([-rng.integers(1, 13, 150), signed(-6, 15), signed(-6, 15), z], 1)

    def polynomial(a, b, c, z):
        ratios = [(a + n) * (b + n) / (c + n) * z / (n + 1) for n in range(12)]
        return sum(accumulate(ratios, mul, initial=1))

    expected = [polynomial(*map(Fraction, point)) for point in points]
    close(first(*points.T)[""], np.array(expected, float), rtol=1e-9)


def test_never_a_wrong_derivative_in_the_degree(first):
    for point in (-12, -25.1898, -53.9781, 0.9257), (0, -8, -11.5, 1 - 5e-12):
        got = first(*point)
        close(got[""], exact(point), rtol=1e-9)
        assert np.isnan(got["a"]) or got["a"] == pytest.approx(exact(point, "a"), rel=1e-7)


@pytest.mark.parametrize(
    "point",
    [
        (-2, 0.62, 4.2e7, -1e6),
        (0.62, -2, 4.2e7, -1e6),
        (-29, 0.09, -72.04, -3.3e9),
        (-12, -25.1898, -53.9781, 0.9257),
        (0, -8, -11.5, 1 - 5e-12),
    ],
)
def test_never_a_wrong_mixed_derivative_in_the_degree(second, point):
    got = second(*point)["ab"]
    assert np.isnan(got) or got == pytest.approx(exact(point, "ab"), rel=1e-6)


def test_float32_is_computed_in_float64_and_broadcasts():
    a, z = pt.fcol("a"), pt.frow("z")
    values = np.float32([[-12.5], [1.25]]), np.float32([[-300, 0.4, 0.9999]])
    got = pytensor.function([a, z], hyp2f1(a, 9.5, 4, z))(*values)
    assert got.dtype == "float32"
    close(
        got,
        np.vectorize(lambda a, z: exact((a, 9.5, 4, z)))(
            *np.array(np.broadcast_arrays(*values), float)
        ),
        rtol=1e-6,
    )
