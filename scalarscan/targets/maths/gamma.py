"""The logarithm of the gamma function and its derivatives (DLMF chapter 5)."""

import math

from scalarscan._compat import Variable, ps
from scalarscan.ops.algebra import constant
from scalarscan.ops.branch import Branch, where_unlikely
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.scope import Scope
from scalarscan.targets.maths import coefficients
from scalarscan.targets.maths.instructions import (
    at_most,
    evaluate_polynomial,
    evaluate_ratio,
    madd,
    where,
    widened,
)


def _reflect(x: Variable) -> Variable:
    return where(x < 0, 1 - x, x)


def _factor(x: Variable) -> Variable:
    """Below 3, the factor in the step of DLMF 5.5.1 that moves `x` into [1, 2). Otherwise `x`.

    `gammaln` and `psi` both take its logarithm and its reciprocal, so a kernel does that once.
    """
    return where(ps.eq(ps.floor(x), 2), x - 1, x)


def _by_size(x: Variable, small: Variable, large: Variable) -> Variable:
    """`small` below 3, where a lane needs it. `large` is the cheaper, and is always computed."""
    return Branch.build(x < 3, [small], [large], eager=[large])[0]


def _positive_gammaln(x: Variable) -> Variable:
    t, step = x - ps.floor(x), ps.floor(x) - 1
    logarithm, inverse = ps.log(_factor(x)), 1 / _factor(x)
    zeros = t * (t - 1)
    small = madd(zeros, evaluate_ratio(coefficients.GAMMALN, t), madd(zeros, 0.5, step * logarithm))
    correction = evaluate_ratio(coefficients.STIRLING, inverse * inverse)  # DLMF 5.11.1
    rest = madd(inverse, correction, 0.5 * math.log(2 * math.pi) - 0.5)
    return _by_size(x, small, madd(x - 0.5, logarithm - 1, rest))


def _positive_psi(x: Variable) -> Variable:
    t, step = x - ps.floor(x), ps.floor(x) - 1
    logarithm, inverse = ps.log(_factor(x)), 1 / _factor(x)
    root_high, root_low = coefficients.PSI_ROOT_MINUS_ONE
    from_root = t - root_high - root_low
    small = madd(step, inverse, madd(from_root, evaluate_ratio(coefficients.PSI, t), from_root))
    correction = evaluate_ratio(coefficients.PSI_ASYMPTOTIC, inverse * inverse)  # DLMF 5.11.2
    return _by_size(x, small, madd(-inverse, madd(inverse, correction, 0.5), logarithm))


def _offset_from_integer(x: Variable) -> Variable:
    return x - ps.round_half_to_even(x)


def _sine_over_pi(r: Variable) -> Variable:
    """``sin(pi * r) / pi`` for ``|r| <= 1/2``."""
    return madd(r * (r * r), evaluate_polynomial(coefficients.SIN_PI, r * r), r)


@widened
def gammaln(x: Variable) -> Variable:
    positive = _positive_gammaln(_reflect(x))
    reflected = -ps.log(_sine_over_pi(abs(_offset_from_integer(x)))) - positive  # DLMF 5.5.3
    return where_unlikely(x < 0, where(ps.eq(ps.floor(x), x), math.inf, reflected), positive)


@widened
def psi(x: Variable) -> Variable:
    positive, offset = _positive_psi(_reflect(x)), _offset_from_integer(x)
    cotangent = _sine_over_pi(0.5 - abs(offset)) / _sine_over_pi(offset)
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
    positive = _positive_zeta(s, _reflect(x))
    # For x < 0, zeta is the sum of (x + j)**-s over all integers j, minus the terms with j < 0.
    fraction = x - ps.floor(x)
    reflected = _positive_zeta(s, fraction) + sign * (_positive_zeta(s, 1 - fraction) - positive)
    zeta = where_unlikely(x < 0, reflected, positive)
    return where_unlikely(n < 1, where(n < 0, math.nan, ps.psi(x)), sign * ps.gamma(s) * zeta)


def trigamma(x: Variable) -> Variable:
    return polygamma(constant(1, "int64"), x)
