"""The logarithm of the gamma function and its derivatives (DLMF chapter 5)."""

import math

from scalarscan._compat import Variable, ps
from scalarscan.ops.algebra import constant
from scalarscan.ops.branch import where_unlikely
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.scope import Scope
from scalarscan.targets.maths import coefficients
from scalarscan.targets.maths.instructions import (
    at_most,
    evaluate_polynomial,
    madd,
    where,
    widened,
)

ASYMPTOTIC = coefficients.GAMMA_ASYMPTOTIC_FROM


def _offset_from_integer(x: Variable) -> Variable:
    return x - ps.round_half_to_even(x)


def _positive_gammaln(x: Variable) -> Variable:
    # Below the asymptotic range, the recurrence DLMF 5.5.1 moves x to 2 + t with |t| <= 1/2.
    t = _offset_from_integer(x)
    product = constant(1, x.dtype)
    for n in range(2, ASYMPTOTIC):
        product = where(x - t > n, product * (t + n), product)
    is_low = x - t < 2
    product = where(is_low, where(x - t < 1, madd(x, x, x), x), product)
    logarithm = ps.log(where(x < ASYMPTOTIC, product, x))
    reduced = madd(
        t, evaluate_polynomial(coefficients.GAMMALN, t), where(is_low, -logarithm, logarithm)
    )

    inverse = 1 / x  # A large x takes Stirling's series (DLMF 5.11.1).
    correction = evaluate_polynomial(coefficients.STIRLING, inverse * inverse)
    rest = madd(inverse, correction, 0.5 * math.log(2 * math.pi) - 0.5)
    return where(x < ASYMPTOTIC, reduced, madd(x - 0.5, logarithm - 1, rest))


@widened
def gammaln(x: Variable) -> Variable:
    positive = _positive_gammaln(abs(x))
    sine = ps.sin(math.pi * abs(_offset_from_integer(x)))
    reflected = -ps.log(sine / math.pi) - ps.log(-x) - positive  # DLMF 5.5.3
    return where_unlikely(x < 0, where(ps.eq(x, -math.inf), math.inf, reflected), positive)


def _positive_psi(x: Variable) -> Variable:
    # Below the asymptotic range, DLMF 5.5.2 moves x into [1, 2). Its terms share one division.
    whole = ps.floor(x)
    fraction = x - whole
    top, bottom = constant(0, x.dtype), constant(1, x.dtype)
    for n in range(1, ASYMPTOTIC - 1):
        top = where(whole > n, madd(top, fraction + n, bottom), top)
        bottom = where(whole > n, bottom * (fraction + n), bottom)
    is_small = (x >= 1) & (x < ASYMPTOTIC)
    quotient = where(is_small, top, 1) / where(is_small, bottom, x)
    root_high, root_low = coefficients.PSI_ROOT_MINUS_ONE
    slope = evaluate_polynomial(coefficients.PSI, fraction - 0.5)
    reduced = madd(fraction - root_high - root_low, slope, where(x < 1, -quotient, quotient))

    # For a large x, `quotient` is 1 / x, the variable of the asymptotic series (DLMF 5.11.2).
    correction = evaluate_polynomial(coefficients.PSI_ASYMPTOTIC, quotient * quotient)
    large = madd(-quotient, madd(quotient, correction, 0.5), ps.log(x))
    return where(x < ASYMPTOTIC, reduced, large)


@widened
def psi(x: Variable) -> Variable:
    positive = _positive_psi(where(x < 0, 1 - x, x))
    offset = _offset_from_integer(x)
    cotangent = ps.sin(math.pi * (0.5 - abs(offset))) / ps.sin(math.pi * offset)
    reflected = where(ps.eq(offset, 0), math.nan, positive - math.pi * cotangent)  # DLMF 5.5.4
    return where_unlikely(x < 0, reflected, positive)


def _positive_zeta(s: Variable, x: Variable) -> Variable:
    """Hurwitz's zeta function by the Euler-Maclaurin formula (DLMF 25.11.43)."""
    start = 10 + s  # For x >= start, the Bernoulli terms fall below rounding, whatever s is.
    n_steps = where(x < start, ps.ceil(at_most(start - x, 1e4)), 0).astype("int64")
    scope = Scope()
    total, y = scope.carry(constant(0, "float64")), scope.carry(x)
    update = [total + y ** scope.capture(-s), y + 1]
    head, shifted = ScalarLoop.from_scope(n_steps, scope, update, "zeta")
    inverse = 1 / shifted
    rising, series = s * inverse, constant(0.5, "float64")
    for j, bernoulli in enumerate(coefficients.EULER_MACLAURIN):
        series = madd(rising, bernoulli, series)
        rising = rising * ((s + (2 * j + 1)) * (s + (2 * j + 2))) * (inverse * inverse)
    return head + shifted ** (1 - s) * madd(series, inverse, 1 / (s - 1))


@widened
def polygamma(n: Variable, x: Variable) -> Variable:
    """``(-1)**(n + 1) * n! * zeta(n + 1, x)`` (DLMF 25.11.12)."""
    s = n.astype("float64") + 1
    sign = where(ps.eq(n % 2, 1), constant(1, "float64"), -1)
    positive = _positive_zeta(s, where(x < 0, 1 - x, x))
    # For x < 0, zeta is the sum of (x + j)**-s over all integers j, minus the terms with j < 0.
    fraction = x - ps.floor(x)
    reflected = _positive_zeta(s, fraction) + sign * (_positive_zeta(s, 1 - fraction) - positive)
    zeta = where_unlikely(x < 0, reflected, positive)
    return where_unlikely(n < 1, where(n < 0, math.nan, ps.psi(x)), sign * ps.gamma(s) * zeta)


def trigamma(x: Variable) -> Variable:
    return polygamma(constant(1, "int64"), x)
