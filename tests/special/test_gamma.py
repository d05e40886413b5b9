import mpmath
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from scalarscan._compat import weak_python_numbers
from tests.helpers import close, run
from tests.special.helpers import table

INF, NAN = np.inf, np.nan
k, x = pt.dvectors("k", "x")

TABLE = table("gamma")
IN_TAIL = np.isin(TABLE["region"], ["shoulder", "upper_tail", "lower_tail"])


def d(y, wrt):
    return pt.grad(y.sum(), wrt)


def columns():
    p, q = ss.special.gammainc(k, x), ss.special.gammaincc(k, x)
    log_p, log_q = ss.special.log_gammainc(k, x), ss.special.log_gammaincc(k, x)
    return {
        "P": p,
        "Q": q,
        "logP": log_p,
        "logQ": log_q,
        "dQ_dk": d(q, k),
        "dlogP_dk": d(log_p, k),
        "dlogQ_dk": d(log_q, k),
        "dP_dx": d(p, x),
        "dlogP_dx": d(log_p, x),
        "dlogQ_dx": d(log_q, x),
    }


@pytest.fixture(scope="module")
def at():
    """All columns at the given points, on the CPU."""
    function = pytensor.function([k, x], list((named := columns()).values()))
    return lambda *points: dict(zip(named, function(*np.array(points, float).T), strict=True))


def check_against_table(results):
    for name in results.keys() & TABLE.dtype.names:
        bound = np.where(IN_TAIL, 2e-12, 1e-13) * np.abs(TABLE[name]) + 1e-290
        assert (np.abs(results[name] - TABLE[name]) <= bound).all(), name


def test_values_and_shape_derivatives(at):
    check_against_table(at(*zip(TABLE["k"], TABLE["x"], strict=True)))


@pytest.mark.parametrize(
    "point", [(7.999, 9.498), (0.499, 1.999), (1e-9, 2), (0.5, 2), (0.9, 2.4), (200, 59.9)]
)
def test_the_slowest_points_get_enough_terms(at, point):
    def exact(shape):
        return mpmath.log(mpmath.gammainc(shape, 0, point[1], regularized=True))

    with mpmath.workdps(50):
        expected = [[float(mpmath.diff(exact, point[0], order))] for order in (0, 1)]
    results = at(point)
    close([results["logP"], results["dlogP_dk"]], expected, rtol=5e-14, atol=0)


def test_a_huge_shape_has_the_slope_of_the_exponent(at):
    results = at((1e200, 2e200), (1e200, 5e199))
    close([results["dlogQ_dk"][0], results["dlogP_dk"][1]], np.log([2, 0.5]), rtol=1e-14)


def test_to_second_order_on_every_target(mode):
    q = ss.special.gammaincc(k, x)
    outputs = [q, d(q, k), d(d(q, k), k), d(d(q, k), x)]
    values = {k: [2.5, *TABLE["k"]], x: [1.75, *TABLE["x"]]}
    case, (value, slope, *second) = np.split(np.array(run(outputs, values, mode)), [1], axis=1)
    close(case[1:3, 0], [0.268941112825706, -0.102814511154674], rtol=1e-10)
    check_against_table({"Q": value, "dQ_dk": slope})
    for got, name, wrt in zip(second, ["d2Q_dk2", "d2Q_dkdx"], "kx", strict=True):
        scale = np.abs(TABLE[name]) + np.abs(TABLE["dQ_dk"]) / np.sqrt(1 + TABLE[wrt])
        assert (np.abs(got - TABLE[name]) <= 1e-8 * scale + 1e-290).all(), name


def test_derivatives_in_x(at):
    points = [(0.01, 0.5), (0.3, 1e-200), (2, 1e-200), (3, 2), (3, 900), (3, 1e17), (50, 49)]
    points += [(50, 5), (400, 20), (1e4, 1.1e4), (1e-9, 3)]
    got = at(*points)
    for i, point in enumerate(points):
        with mpmath.workdps(60):
            a, z = map(mpmath.mpf, point)
            density = mpmath.exp((a - 1) * mpmath.log(z) - z - mpmath.loggamma(a))
            q = mpmath.gammainc(a, z, regularized=True)
            p = mpmath.gammainc(a, 0, z, regularized=True) if z < a else 1 - q
            expected = [float(density), float(density / p), float(-density / q)]
        close([got[name][i] for name in ("dP_dx", "dlogP_dx", "dlogQ_dx")], expected, rtol=1e-12)


def test_huge_shape_below_the_mean(at):
    close(at((1e8, 99950000))["P"], [2.85464213995863e-7], rtol=1e-10)


def test_tiny_shape_and_huge_argument(at):
    got = at((1e-20, 1e300), (1e-300, 1e155))
    close([got["logQ"], got["dlogQ_dk"]], [[-1e300, -1e155], [1e20, 1e300]])


def test_end_points_have_their_limits(at):
    got = at((0.5, 0), (1, 0), (3, 0), (3, INF), (INF, 2), (0, 2))
    close(got["P"], [0, 0, 0, 1, 0, 1])
    close(got["Q"], [1, 1, 1, 0, 1, 0])
    close(got["logP"], [-INF, -INF, -INF, 0, -INF, 0])
    close(got["logQ"], [0, 0, 0, -INF, 0, -INF])
    close(got["dQ_dk"], [0, 0, 0, 0, 0, 0.0489005107080611], rtol=1e-10)
    close(got["dlogP_dk"], [-INF, -INF, -INF, 0, -INF, -0.0489005107080611], rtol=1e-10)
    close(got["dlogQ_dk"], [0, 0, 0, INF, 0, INF])
    close(got["dP_dx"], [INF, 1, 0, 0, 0, 0])
    close(got["dlogQ_dx"][:5], [-INF, -1, 0, -1, 0])


def test_outside_the_domain_everything_is_nan(at):
    got = at((-1, 2), (2, -1), (0, 0), (INF, INF), (NAN, 0), (NAN, 1), (1, NAN), (-INF, INF))
    assert {name for name, values in got.items() if not np.isnan(values).all()} == set()


def test_float32_is_computed_in_float64():
    a, z = pt.fvectors("a", "z")
    q = ss.special.gammaincc(a, z)
    shapes, points = np.float32([1e-6, 2.5, 1e6]), np.float32([0.5, 30, 1.002e6])
    exact = [
        mpmath.gammainc(*map(float, p), regularized=True) for p in zip(shapes, points, strict=True)
    ]
    got = run(q, {a: shapes, z: points})
    assert got.dtype == "float32"
    close(got, np.array(exact, float), rtol=1e-7)


@pytest.mark.parametrize(
    "args",
    [(2, 3), (2.0, pt.fvector()), (pt.lvector(), pt.fvector()), (pt.bvector(), pt.fvector())],
)
@pytest.mark.float64
def test_dtype_is_that_of_pytensors_function(args):
    with weak_python_numbers():
        expected = pt.gammainc(*args).dtype
    assert ss.special.gammainc(*args).dtype == expected
