"""The gamma and beta quantiles."""

from functools import cache

import mpmath as mp
import numpy as np
import pytensor.tensor as pt
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from scalarscan.special.quantiles import betaincinv, gammainccinv, gammaincinv
from tests.helpers import close, run
from tests.special.helpers import table, with_derivatives

FUNCTIONS = {
    "gamma": (gammaincinv, "kp", ["kk", "kp", "pp"]),
    "upper gamma": (gammainccinv, "kq", []),
    "beta": (betaincinv, "abp", ["aa", "ap", "pp"]),
}


@cache
def compiled(name):
    function, arguments, second_derivatives = FUNCTIONS[name]
    return with_derivatives(function, arguments, [*arguments, *second_derivatives])


def quantile(name, *args):
    return compiled(name)(*args)


@pytest.mark.parametrize("name, shapes", [("gamma", "k"), ("beta", "ab")])
def test_table(name, shapes):
    rows = table(f"{name}_inverse")
    result = quantile(name, *(rows[shape] for shape in shapes), rows["p"])
    assert_allclose(result[""], rows["x"], rtol=2e-12)
    for shape in shapes:
        assert_allclose(result[shape], rows[f"dx_d{shape}"], rtol=2e-12)


def test_known_derivatives():
    assert_allclose(quantile("gamma", 2.5, 0.3)["k"], 0.817780011776016, rtol=1e-10)
    assert_allclose(quantile("gamma", 200, 0.3)["p"], 39.6340330685169, rtol=1e-10)
    assert_allclose(quantile("beta", 2.5, 4, 0.3)["a"], 0.105018357550337, rtol=1e-10)


@pytest.mark.parametrize("point", [(2.5, 0.3), (0.2, 0.9), (3, 0.999), (40, 0.6)])
def test_gamma_second_derivatives(point):
    result = quantile("gamma", *point)

    def exact(k, p):
        return mp.findroot(lambda x: mp.gammainc(k, 0, x, regularized=True) - p, result[""])

    with mp.workdps(20):
        for key, order in {"kk": (2, 0), "kp": (1, 1), "pp": (0, 2)}.items():
            assert_allclose(result[key], float(mp.diff(exact, point, order)), rtol=1e-9)


@pytest.mark.parametrize("a, p", [(2.5, 0.3), (0.2, 0.6), (0.7, 0.999), (1e9, 0.1), (3, 1e-90)])
def test_beta_against_a_power(a, p):
    result = quantile("beta", a, 1, p)
    orders = {"": (0, 0), "a": (1, 0), "p": (0, 1), "aa": (2, 0), "ap": (1, 1), "pp": (0, 2)}
    with mp.workdps(150):
        for key, order in orders.items():
            expected = mp.diff(lambda a, p: p ** (1 / a), (mp.mpf(a), mp.mpf(p)), order)
            assert_allclose(result[key], float(expected), rtol=1e-10, err_msg=key)


def test_second_derivatives_at_nearly_flat_densities():
    """The quantiles are p ** (1 / a) and -log(1 - p)."""
    a, p = 1 + 2**-33, np.array([0.3, 1 - 1e-12])
    close(quantile("beta", a, 1, p)["pp"], (1 - a) / a**2 * p ** (1 / a - 2), rtol=1e-7)
    close(quantile("gamma", 1, [1e-30, 1e-12, 0.5])["pp"], [1, 1, 4], rtol=1e-10)


def test_beta_derivatives_where_the_quantile_rounds_to_one():
    result = quantile("beta", 1, 0.01, 0.5)  # 1 - x = (1 - p)**(1 / b)
    assert result[""] == 1
    assert_allclose(result["b"], 2.0**-100 * np.log(0.5) * 1e4, rtol=1e-11)


@pytest.mark.parametrize(
    "k, q", [(1, 1e-300), (2.5, 1e-40), (1e-20, 1e-21), (1e4, 1e-200), (3, 0.9)]
)
def test_upper_gamma(k, q):
    result = quantile("upper gamma", k, q)
    with mp.workdps(60):
        k, x = mp.mpf(k), mp.mpf(result[""])
        density = x ** (k - 1) * mp.exp(-x) / mp.gamma(k)
        tail, in_k = mp.diffs(lambda k: mp.gammainc(k, x, regularized=True), k, 1)
        assert abs(tail - q) / density < 1e-13 * x
        assert_allclose(result["k"], float(in_k / density), rtol=1e-11)
        assert_allclose(result["q"], float(-1 / density), rtol=1e-11)


def test_huge_shapes():
    # The medians, to within a relative error of the order of 1 / k**2.
    k = np.array([1e10, 1e14, 1e31, 1e300])
    assert_allclose(quantile("gamma", k, 0.5)[""], k - 1 / 3, rtol=1e-15)
    assert_allclose(quantile("beta", k, 3 * k, 0.5)[""], (k - 1 / 3) / (4 * k - 2 / 3), rtol=1e-15)


def test_tiny_beta_shapes():
    # Nearly all the mass is at the ends, and I = 1/2 + a log(x / (1 - x)) / 2 between them.
    a = 2.0**-27
    result = quantile("beta", a, a, [0.25, 0.5 - 8 * a, 0.5, 0.75])
    assert_allclose(result[""], [0, 1 / (1 + np.exp(16)), 0.5, 1], rtol=1e-5)


def test_search_ends_for_any_shapes():
    rng = np.random.default_rng(0)
    a, b = 10 ** (rng.uniform(-1, 1, (2, 5000)) * rng.choice([2, 35, 300], 5000))
    p = 10 ** (-rng.random(5000) * rng.choice([1, 300], 5000))
    for x in (quantile("gamma", a, p), quantile("upper gamma", a, p), quantile("beta", a, b, p)):
        assert (x[""] >= 0).all()


def test_gamma_limits():
    low = quantile("gamma", [0.5, 1, 2, 0, 1e-3], [0, 0, 0, 0.5, 0.1])
    assert_array_equal([low[""], low["k"], low["p"]], [[0] * 5, [0] * 5, [0, 1, inf, 0, 0]])
    high = quantile("gamma", [2, inf], [1, 0.5])
    assert_array_equal([high[""], high["k"], high["p"]], [[inf, inf], [inf, 1], [inf, inf]])
    upper = quantile("upper gamma", 1, [0, 1])
    assert_array_equal([upper[""], upper["q"]], [[inf, 0], [-inf, -1]])


def test_beta_limits():
    low, high = quantile("beta", [0.5, 1, 2], 4, 0), quantile("beta", 4, [0.5, 1, 2], 1)
    for result, x in ((low, 0), (high, 1)):
        assert_array_equal(result[""], x)
        assert_array_equal([result["a"], result["b"]], 0)
        assert_array_equal(result["p"], [0, 0.25, inf])
    result = quantile("beta", [0, 2, inf, 2], [2, 0, 2, inf], 0.3)
    assert_array_equal(result.pop(""), [0, 1, 1, 0])
    assert_array_equal(list(result.values()), 0)


@pytest.mark.parametrize(
    "name, point",
    [
        *(("gamma", point) for point in [(-1, 0.5), (2, -0.1), (2, 1.1), (nan, 0), (2, nan)]),
        ("upper gamma", (-1, 1)),
        *(("beta", (*shapes, 0.5)) for shapes in [(-1, 2), (2, -1), (0, 0), (inf, inf)]),
        *(("beta", point) for point in [(2, 3, -0.1), (2, 3, 1.1), (2, nan, 1), (2, 3, nan)]),
    ],
)
def test_outside_the_domain(name, point):
    assert np.isnan(list(quantile(name, *point).values())).all()


def test_float32():
    p = pt.fvector("p")
    assert betaincinv(2, 1, p).dtype == gammainccinv(1, p).dtype == "float32"
    points = np.float32([1e-30, 0.3, 0.999999])
    x = run(gammaincinv(1, p), {p: points})
    assert x.dtype == "float32"
    assert_allclose(x, -np.log1p(-np.float64(points)), rtol=1e-7)
