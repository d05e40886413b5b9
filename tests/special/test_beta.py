"""The incomplete beta functions."""

from functools import cache
from itertools import combinations_with_replacement

import mpmath as mp
import numpy as np
import pytensor.tensor as pt
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from scalarscan.special.beta import betainc, betaincc, log_beta_tail, log_betainc, log_betaincc
from tests.helpers import derivatives, mode_for, run
from tests.special.helpers import keyed, table, with_derivatives

TABLE = table("beta")
POINTS = TABLE["a"], TABLE["b"], TABLE["x"]

OUTSIDE = [
    (-1, 2, 0.5), (2, -1, 0.5), (2, 3, -0.1), (2, 3, 1.1), (-1, 2, 0), (2, -1, 1), (2, 3, inf),
    (nan, 2, 0), (2, nan, 1), (2, 3, nan), (0, 0, 0.5), (inf, inf, 0.5),
]  # fmt: skip


@cache
def probability():
    second = map("".join, combinations_with_replacement("abx", 2))
    return with_derivatives(betainc, "abx", [*"abx", *second])


@cache
def log_tail():
    """log I from `log_beta_tail`, with its derivatives in x taken along ``x + y = 1``."""
    a, b, x, y = pt.dvectors("abxy")
    value = log_beta_tail(b, a, y, x, upper=True)
    in_a, in_b, in_x, in_y = pt.grad(value.sum(), [a, b, x, y])
    again = pt.grad((in_x - in_y).sum(), [x, y])
    outputs = {"": value, "a": in_a, "b": in_b, "x": in_x - in_y, "xx": again[0] - again[1]}
    return keyed([a, b, x, y], {**outputs, "y alone": in_y})


def reference_log(a, b, x):
    """log I by the continued fraction DLMF 8.17.22, at mpmath's working precision."""
    if x > (a + 1) / (a + b + 2):
        return mp.log1p(-mp.exp(reference_log(b, a, 1 - x)))
    fraction = 1
    for m in range(300, 0, -1):
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m - 1) * (a + b + m - 1) * x / ((a + 2 * m - 2) * (a + 2 * m - 1))
        fraction = 1 + odd / (1 + even / fraction)
    log_beta = mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)
    return a * mp.log(x) + b * mp.log1p(-x) - log_beta - mp.log(a * fraction)


def reference_slope(function, at):
    return float((function(at * (1 + mp.mpf("1e-40"))) - function(at)) / at * 1e40)


@pytest.mark.parametrize("key, column", [("", "I"), ("a", "dI_da"), ("b", "dI_db")])
def test_table(key, column):
    assert_allclose(probability()(*POINTS)[key], TABLE[column], rtol=1e-12, atol=1e-290)


@pytest.mark.parametrize("key, column", [("aa", "d2I_da2"), ("ab", "d2I_dadb"), ("bb", "d2I_db2")])
def test_table_second_derivatives(key, column):
    assert_allclose(probability()(*POINTS)[key], TABLE[column], rtol=1e-9, atol=1e-290)


@pytest.mark.parametrize("key, column", [("", "logI"), ("a", "dlogI_da"), ("b", "dlogI_db")])
def test_table_of_logarithms(key, column):
    assert_allclose(log_tail()(*POINTS, 1 - TABLE["x"])[key], TABLE[column], rtol=1e-12)


def test_known_shape_derivatives():
    result = probability()([2.5, 3e5], [4, 7e5], 0.3)
    assert_allclose(result["a"], [-0.216321435738721, -6.09394749929693e-4], rtol=1e-10)
    assert_allclose(result["aa"][0], 0.0936953082314443, rtol=1e-10)


@pytest.mark.float64
def test_second_derivative_under_jax():
    a = pt.dscalar("a")
    result = run(derivatives(betainc(a, 4, 0.3), a, 2)[1:], {a: 2.5}, mode_for("jax"))
    assert_allclose(result, [-0.216321435738721, 0.0936953082314443], rtol=1e-10)


@pytest.mark.parametrize("point", [(2.5, 4, 0.3), (2.5, 4, 0.9), (0.1, 3, 0.01), (600, 900, 0.41)])
def test_derivatives_in_x(point):
    def density(a, b, x):
        return x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b)

    orders = {"x": (0, 0, 0), "ax": (1, 0, 0), "bx": (0, 1, 0), "xx": (0, 0, 1)}
    result, logs = probability()(*point), log_tail()(*point, 1 - point[2])
    with mp.workdps(40):
        for key, order in orders.items():
            assert_allclose(result[key], float(mp.diff(density, point, order)), rtol=1e-11)
        a, b, x = map(mp.mpf, point)
        _, slope, curvature = mp.diffs(lambda x: reference_log(a, b, x), x, 2)
    assert_allclose([logs["x"], logs["xx"]], [float(slope), float(curvature)], rtol=1e-11)


@pytest.mark.parametrize(
    "point",
    [
        pytest.param((3e12, 7e12, 0.2999997), id="huge, near the mean"),
        pytest.param((3e12, 7e12, 0.300002), id="huge, in a tail"),
        pytest.param((500, 500, 0.453), id="inside the uniform expansion's corner"),
        pytest.param((499, 500, 0.499), id="just too small for the uniform expansion"),
        pytest.param((3.5, 1e12, 4e-12), id="one huge"),
        pytest.param((1e12, 0.5, 1 - 3e-12), id="one huge, x near 1"),
        pytest.param((2e11, 1.7, 0.5), id="one huge, far tail"),
        pytest.param((0.2, 1e190, 1e-190), id="square of b overflows"),
        pytest.param((1e-15, 3, 0.1), id="one tiny"),
        pytest.param((1e-12, 1e-17, 0.7), id="both tiny"),
        pytest.param((0.4999, 0.01, 0.56), id="slowest power series"),
        pytest.param((3, 2, 0.4), id="fraction that terminates"),
        pytest.param((0.7, 3.3, 1e-320), id="subnormal x"),
    ],
)
def test_extreme_arguments_in_both_tails(point):
    with mp.workdps(400):
        a, b, x = map(mp.mpf, point)
        for p, q, u in [(a, b, x), (b, a, 1 - x)]:
            result = log_tail()(float(p), float(q), float(u), float(1 - u))
            expected = [
                float(reference_log(p, q, u)),
                reference_slope(lambda p, q=q, u=u: reference_log(p, q, u), p),
                reference_slope(lambda q, p=p, u=u: reference_log(p, q, u), q),
            ]
            assert_allclose([result[key] for key in ("", "a", "b")], expected, rtol=1e-12)


def test_gradient_of_bin_probabilities():
    edges = probability()(2.5, 4, [0, 0.5, 1])
    gradient = [np.sum(np.diff(edges[key]) / np.diff(edges[""])) for key in "ab"]
    assert_allclose(gradient, [0.383116481886591, -0.293841695615336], rtol=1e-10)


def test_end_points():
    shapes = [0.5, 1, 1.5, 2, 3]
    density, its_slope = np.array([[inf, 4, 0, 0, 0], [-inf, -12, inf, 20, 0]])
    low, high = probability()(shapes, 4, 0), probability()(4, shapes, 1)
    assert_array_equal([low[""], low["x"], low["xx"]], [[0] * 5, density, its_slope])
    assert_array_equal([high[""], high["x"], high["xx"]], [[1] * 5, density, -its_slope])
    for key in ("a", "b", "aa", "ab", "bb"):
        assert_array_equal([low[key], high[key]], 0)


def test_logarithm_at_end_points():
    low, high = log_tail()(2, 3, 0, 1), log_tail()(2, [0.5, 1, 3], 1, 0)
    assert_allclose([low[key] for key in ("", "a", "x", "xx")], [-inf, -inf, inf, -inf])
    assert_allclose(low["b"], 1 / 3 + 1 / 4)  # psi(a + b) - psi(b)
    assert_array_equal([high[""], high["a"], high["b"]], 0)
    assert_array_equal(high["x"], [inf, 2, 0])


def test_limits_of_the_shapes():
    a, b = [0, 1, inf, 2], [1, 0, 2, inf]
    result, logs = probability()(a, b, 0.25), log_tail()(a, b, 0.25, 0.75)
    # I(a, 1, x) = x**a and I(1, b, x) = 1 - y**b.
    assert_array_equal(result[""], [1, 0, 0, 1])
    assert_allclose(result["a"], [np.log(0.25), 0, 0, 0])
    assert_allclose(result["b"], [0, -np.log(0.75), 0, 0])
    assert_array_equal([result["x"], result["xx"]], 0)
    assert_array_equal(logs[""], [0, -inf, -inf, 0])
    assert_allclose(logs["a"][[0, 2, 3]], [np.log(0.25), np.log(0.25), 0])
    assert np.isfinite(logs["a"][1])
    assert_array_equal(logs["b"], [0, inf, inf, 0])


def test_end_points_win_over_a_shape_of_zero():
    a, b, x = [0, 2], [2, 0], np.array([0.0, 1])
    assert_array_equal(probability()(a, b, x)[""], [0, 1])
    assert_array_equal(log_tail()(a, b, x, 1 - x)[""], [-inf, 0])


@pytest.mark.parametrize("point", OUTSIDE)
def test_outside_the_domain(point):
    logs = log_tail()(*point, 1 - point[2])
    del logs["y alone"]
    assert np.isnan([*probability()(*point).values(), *logs.values()]).all()


def test_derivative_goes_to_the_smaller_of_x_and_y():
    result = log_tail()(2, 1, [0.25, 1], [0.75, 1e-30])
    assert_allclose(result[""], [2 * np.log(0.25), -2e-30], rtol=1e-13)
    assert_allclose(result["y alone"], [0, -2], rtol=1e-13)


def test_student_t_from_both_of_its_arguments():
    nu, t = 4, np.array([-5e9, -1e-9])
    total = nu + t * t
    result = log_tail()(nu / 2, 0.5, nu / total, t * t / total)
    value = result[""] - np.log(2)
    in_nu = result["a"] / 2 + result["x"] * t * t / total**2
    in_t = result["x"] * -2 * nu * t / total**2
    # The density at 0 is 3/8, and the derivative of its logarithm in nu is 17/24 - log(2).
    assert_allclose(value, [-88.2322027088539, np.log(0.5 - 0.375e-9)], rtol=1e-13)
    assert_allclose(in_nu, [-21.2493704160472, 0.75e-9 * (np.log(2) - 17 / 24)], rtol=1e-8)
    assert_allclose(in_t, [4 / 5e9, 0.375 / (0.5 - 0.375e-9)], rtol=1e-12)


def test_variants_in_float32():
    a, x = pt.fvectors("ax")
    shapes, points = np.float32(np.meshgrid([0.25, 30, 1e6], [1e-20, 0.3, 0.999999])).reshape(2, -1)
    outputs = [function(a, 1, x) for function in (betaincc, log_betainc, log_betaincc)]
    assert all(var.dtype == "float32" for var in outputs)
    logs = np.float64(shapes) * np.log(np.float64(points))  # I(a, 1, x) = x**a
    expected = [-np.expm1(logs), logs, [float(mp.log1p(-mp.exp(log))) for log in logs]]
    assert_allclose(run(outputs, {a: shapes, x: points}), expected, rtol=1e-7, atol=1e-38)
