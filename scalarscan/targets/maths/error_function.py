"""The error function and its complements."""

from scalarscan._compat import Variable, ps
from scalarscan.ops.branch import where_unlikely
from scalarscan.targets.maths import coefficients
from scalarscan.targets.maths.instructions import (
    at_most,
    copysign,
    evaluate_polynomial,
    fma,
    madd,
    where,
    widened,
)


def _positive_erfcx(x: Variable) -> Variable:
    """``erfcx(x)`` for ``x >= 0``, by the mapping of Shepherd and Laframboise (1981).

    ``(1 + 2x) erfcx(x)`` is close to 1 everywhere, and a polynomial in ``(x - K) / (x + K)``.
    """
    pivot = coefficients.ERFCX_PIVOT
    finite = at_most(x, 1e300)
    t = (finite - pivot) / (finite + pivot)
    return madd(evaluate_polynomial(coefficients.ERFCX, t), 0.5, 0.5) / (x + 0.5)


def _exp_square(x: Variable, sign: int) -> Variable:
    """``exp(sign * x**2)``, corrected for the rounding error of the square."""
    x = at_most(abs(x), 28)
    square = x * x
    return ps.exp(sign * square) * madd(fma(x, x, -square), sign, 1)


@widened
def erfcx(x: Variable) -> Variable:
    scaled = _positive_erfcx(abs(x))
    return where_unlikely(x < 0, 2 * _exp_square(x, 1) - scaled, scaled)


def _erfc_of_abs(x: Variable) -> Variable:
    return _exp_square(x, -1) * _positive_erfcx(abs(x))


@widened
def erfc(x: Variable) -> Variable:
    return where(x < 0, 2 - _erfc_of_abs(x), _erfc_of_abs(x))


@widened
def erf(x: Variable) -> Variable:
    near_zero = madd(x, evaluate_polynomial(coefficients.ERF, x * x), x)
    return where(abs(x) < 1, near_zero, copysign(1 - _erfc_of_abs(x), x))
