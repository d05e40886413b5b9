"""Second derivatives in the tails and at tiny shapes, where the plain formulas cancel."""

import itertools

import mpmath
import numpy as np
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import close, run
from tests.special.helpers import with_derivatives


def upper_gamma(k, x):
    return mpmath.gammainc(k, x, regularized=True)


def lower_gamma(k, x):
    return mpmath.gammainc(k, 0, x, regularized=True)


def lower_beta(a, b, x):
    return mpmath.betainc(a, b, 0, x, regularized=True)


def log_of(function):
    return lambda *point: mpmath.log(function(*point))


#: Each function's arguments, its definition, and points at which to compare them.
CASES = {
    "log_gammaincc": (
        "kx",
        log_of(upper_gamma),
        [(2.5, 1e9), (0.3, 1e14), (40.5, 1e7), (1e-15, 1.1), (1e-12, 1e-3), (1e-9, 30.0)],
    ),
    "log_gammainc": ("kx", log_of(lower_gamma), [(2.5, 1e-12), (1e-14, 0.7), (3e3 + 0.5, 2.0)]),
    "gammaincc": ("kx", upper_gamma, [(1e-15, 1.1), (1 + 2**-30, 1e-12), (2.5, 300.0)]),
    "log_betainc": (
        "abx",
        log_of(lower_beta),
        [(2.5, 3.5, 1e-14), (3.5, 1e-14, 0.4), (2.5, 1e-12, 0.95), (1e9, 2.5, 0.3)],
    ),
    "log_betaincc": (
        "abx",
        log_of(lambda a, b, x: lower_beta(b, a, 1 - x)),
        [(1e-14, 3.5, 0.1), (2.5, 1e7, 0.75), (1e-13, 0.2, 0.3)],
    ),
}


def exactly(function, point, key, arguments):
    """Differences in relative steps, which stay inside the domain."""
    orders = [key.count(letter) for letter in arguments]

    def scaled(*factors):
        return function(*(factor * value for factor, value in zip(factors, point, strict=True)))

    with mpmath.workdps(90):
        slope = mpmath.diff(scaled, [1] * len(point), orders, h=mpmath.mpf(10) ** -25)
        return float(slope / mpmath.fprod(map(mpmath.power, point, orders)))


@pytest.mark.parametrize("name", CASES)
def test_every_second_derivative_in_both_orders(name):
    arguments, exact, points = CASES[name]
    pairs = list(itertools.combinations_with_replacement(arguments, 2))
    keys = [*arguments, *map("".join, itertools.product(arguments, repeat=2))]
    function = with_derivatives(getattr(ss.special, name), arguments, keys)
    for point, (first, second) in itertools.product(points, pairs):
        got, expected = function(*point), exactly(exact, point, first + second, arguments)
        np.testing.assert_allclose(
            [got[first + second], got[second + first]],
            expected,
            rtol=1e-7,
            err_msg=f"{first}{second} at {point}",
        )


def test_the_upper_gamma_tail_on_every_target(mode):
    k, x = pt.dvectors("k", "x")
    slope = pt.grad(ss.special.log_gammaincc(k, x).sum(), x)
    in_x, in_k = run(pt.grad(slope.sum(), [x, k]), {k: [2.5, 1e-15], x: [1e9, 1.1]}, mode)
    close([in_x[0], in_k[1]], [-1.499999997e-18, 0.687154842684757], rtol=1e-9)
