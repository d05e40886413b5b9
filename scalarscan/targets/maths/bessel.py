"""The modified Bessel functions of the first kind, of orders 0 and 1 (DLMF chapter 10)."""

import math

from scalarscan._compat import Variable, ps
from scalarscan.ops.algebra import constant
from scalarscan.targets.maths import coefficients
from scalarscan.targets.maths.instructions import (
    at_most,
    copysign,
    evaluate_polynomial,
    madd,
    where,
    widened,
)


def _series(order: int, x: Variable) -> Variable:
    """``I(x)`` for a small ``x >= 0``, in the form of DLMF 10.25.2."""
    even = madd(x * x, evaluate_polynomial(coefficients.BESSEL[order], x * x), 1)
    return 0.5 * even * x if order else even


def _asymptotic(order: int, x: Variable) -> Variable:
    """``I(x) * exp(-x)`` for a large `x`, in the form of DLMF 10.40.1."""
    t = 2 * coefficients.BESSEL_ASYMPTOTIC_FROM / x - 1
    return evaluate_polynomial(coefficients.BESSEL_ASYMPTOTIC[order], t) / ps.sqrt(x)


def _scaled(order: int, x: Variable) -> Variable:
    is_small = x < coefficients.BESSEL_ASYMPTOTIC_FROM
    small = _series(order, x) * ps.exp(-at_most(x, coefficients.BESSEL_ASYMPTOTIC_FROM))
    return where(is_small, small, _asymptotic(order, x))


def _unscaled(order: int, x: Variable) -> Variable:
    # The exponential overflows at 709.8 and the function at 714, so a factor is held back there.
    x = at_most(x, 720)
    held = where(x > 700, constant(math.exp(16), x.dtype), 1)
    large = _asymptotic(order, x) * ps.exp(where(x > 700, x - 16, x)) * held
    return where(x < coefficients.BESSEL_ASYMPTOTIC_FROM, _series(order, x), large)


@widened
def i0(x: Variable) -> Variable:
    return _unscaled(0, abs(x))


@widened
def i1(x: Variable) -> Variable:
    return copysign(_unscaled(1, abs(x)), x)


@widened
def i0e(x: Variable) -> Variable:
    return _scaled(0, abs(x))


@widened
def i1e(x: Variable) -> Variable:
    return copysign(_scaled(1, abs(x)), x)
