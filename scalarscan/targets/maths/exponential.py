"""The exponential, the logarithm, and the functions that are built from them."""

import math

import numpy as np

from scalarscan._compat import Variable, ps
from scalarscan.ops.algebra import constant
from scalarscan.ops.branch import Unlikely, where_unlikely
from scalarscan.ops.primitives import is_float
from scalarscan.targets.maths import coefficients
from scalarscan.targets.maths.arithmetic import integer_power
from scalarscan.targets.maths.instructions import (
    at_least,
    at_most,
    bits_of,
    copysign,
    evaluate_polynomial,
    fma,
    from_bits,
    madd,
    rounder,
    shift_left,
    shift_right,
    where,
    widened,
)


def _power_of_two(rounded: Variable) -> Variable:
    """``2**n``, from ``rounded = n + rounder + bias``, whose low bits are its exponent field."""
    return from_bits(shift_left(bits_of(rounded), np.finfo(rounded.dtype).nmant))


def _exponential(x: Variable, low: Variable | None, *, minus_one: bool) -> Variable:
    """``exp(x + low)``, minus 1 if `minus_one`. `low` must be far smaller than `x`."""
    info = np.finfo(x.dtype)
    magic = rounder(x.dtype) + (info.maxexp - 1)
    rounded = madd(x, 1 / math.log(2), magic)
    n = rounded - magic
    ln2_high, ln2_low = coefficients.LN2[x.dtype]
    r = madd(n, -ln2_high, x)
    r = madd(n, -ln2_low, r) if low is None else r + madd(n, -ln2_low, low)
    e = madd(r * r, evaluate_polynomial(coefficients.EXP[x.dtype], r), r)
    scale = _power_of_two(rounded)
    usual = madd(e, scale, scale - 1 if minus_one else scale)

    # For subnormal and the largest results, 2**n is out of range, so it is applied as two factors.
    half = madd(n, 0.5, magic)
    extreme = (e + 1) * _power_of_two(half) * _power_of_two(n - (half - magic) + magic)
    limit = 1.5 * info.maxexp * math.log(2)
    extreme = where(x > limit, math.inf, where(x < -limit, 0, extreme))
    is_extreme = abs(x) > (-info.minexp - 1) * math.log(2)
    return where_unlikely(is_extreme, extreme - 1 if minus_one else extreme, usual)


def exp(x: Variable, low: Variable | None = None) -> Variable:
    return _exponential(x, low, minus_one=False)


def expm1(x: Variable) -> Variable:
    return copysign(_exponential(x, None, minus_one=True), x)


def _split_normal(x: Variable) -> tuple[Variable, Variable]:
    """``f, n`` with ``x = (1 + f) * 2**n`` and ``1 + f`` between sqrt(1/2) and sqrt(2)."""
    info = np.finfo(x.dtype)
    as_bits = f"uint{info.bits}"
    one, lowest, big = (
        int(np.array(value, x.dtype).view(as_bits))
        for value in (1, math.sqrt(0.5), 2.0**info.nmant)
    )
    shifted = bits_of(x) + (one - lowest)
    mantissa = from_bits((shifted & (2**info.nmant - 1)) + lowest)
    exponent = from_bits(shift_right(shifted, info.nmant) | big)
    return mantissa - 1, exponent - (2.0**info.nmant + info.maxexp - 1)


def _split_log(x: Variable, *corrections: Variable) -> list[Variable]:
    """The arguments of `log_of_parts` for any `x`. If ``log(x)`` is not finite, `n` is that."""
    info = np.finfo(x.dtype)
    is_rare = ~((x >= float(info.tiny)) & (x < math.inf))
    usual = [*_split_normal(x), *corrections]
    f, n = _split_normal(x * 2.0**info.nmant)
    n = where(x > 0, where(x < 1, n - info.nmant, x), where(ps.eq(x, 0), -math.inf, x + math.nan))
    rare = [f, n, *(constant(0, x.dtype) for _ in corrections)]
    return Unlikely.build(is_rare, rare, usual, eager=[is_rare, *usual])


def log_of_parts(
    f: Variable,
    n: Variable,
    correction: Variable | None = None,
    series: dict[str, tuple[float, ...]] = coefficients.LOG,
) -> Variable:
    """``log((1 + f) * 2**n) + correction``, for an `f` in the range that `series` was fitted on."""
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2s = f - f**2 / 2 + s f**2 / 2.
    s = f / (2 + f)
    half_square = 0.5 * f * f
    rest = madd(s * s, evaluate_polynomial(series[f.dtype], s * s), half_square)
    ln2_high, ln2_low = coefficients.LN2[f.dtype]
    small = n * ln2_low if correction is None else madd(n, ln2_low, correction)
    return madd(n, ln2_high, f - (half_square - madd(s, rest, small)))


def log(x: Variable) -> Variable:
    return log_of_parts(*_split_log(x))


def one_plus(x: Variable) -> tuple[Variable, Variable]:
    """``1 + x``, and its relative rounding error."""
    rounded = 1 + x
    return rounded, (x - (rounded - 1)) / rounded


def log1p(x: Variable) -> Variable:
    return copysign(log_of_parts(*_split_log(*one_plus(x))), x)


def tanh(x: Variable) -> Variable:
    e = ps.expm1(2 * at_most(abs(x), 20))
    return copysign(e / (e + 2), x)


# All the costly work of the next two depends on |x| alone, so they share it at x and at -x.


def sigmoid(x: Variable) -> Variable:
    e = ps.exp(-abs(x))
    smaller = e / (1 + e)
    return where(x > 0, 1 - smaller, smaller)


def softplus(x: Variable) -> Variable:
    # As e is at most 1, 1 + e splits exactly into (1 + f) * 2**n with -1/4 <= f <= 1/2.
    e = ps.exp(-abs(x))
    f, n = where(e > 0.5, madd(e, 0.5, -0.5), e), (e > 0.5).astype(x.dtype)
    return at_least(x, 0) + log_of_parts(f, n, series=coefficients.LOG1P)


def log1mexp(x: Variable) -> Variable:
    """One logarithm serves both ``log1p(-exp(x))`` and, near zero, ``log(-expm1(x))``."""
    is_far = x < -math.log(2)
    rounded, error = one_plus(-exp(x))
    parts = _split_log(where(is_far, rounded, -expm1(x)), where(is_far, error, 0))
    return copysign(log_of_parts(*parts), constant(-1, x.dtype))


def _fast_two_sum(big: Variable, small: Variable) -> tuple[Variable, Variable]:
    """The rounded sum and its error (Dekker 1971). `big` must be zero or the larger in size."""
    total = big + small
    return total, small - (total - big)


def _precise_log(f: Variable, n: Variable) -> tuple[Variable, Variable]:
    """``log((1 + f) * 2**n)`` as a sum of two float64, good to about 2**-64."""
    divisor, divisor_low = _fast_two_sum(ps.constant(2.0), f)
    inverse = 1 / divisor
    s = f * inverse
    s_low = fma(-s, divisor_low, fma(-s, divisor, f)) * inverse
    # 2 atanh(s) = 2s + (2/3) s**3 + s**5 P(s**2), whose second term needs two floats as well.
    square = s * s
    cube = square * s
    cube_low = madd(fma(s, s, -square), s, fma(square, s, -cube))
    third_high, third_low = coefficients.TWO_THIRDS
    term = cube * third_high
    term_low = madd(cube, third_low, madd(cube_low, third_high, fma(cube, third_high, -term)))
    tail = madd(cube * square, evaluate_polynomial(coefficients.PRECISE_LOG, square), term_low)
    tail = madd(2 * s_low, madd(square, square, square) + 1, tail)
    ln2_high, ln2_low = coefficients.LN2["float64"]
    high, first_error = _fast_two_sum(2 * s, term)
    high, second_error = _fast_two_sum(n * ln2_high, high)
    return _fast_two_sum(high, madd(n, ln2_low, tail + first_error + second_error))


@widened
def _float_power(x: Variable, y: Variable) -> Variable:
    f, n = _split_log(abs(x))
    high, low = _precise_log(f, n)
    high = where(abs(n) < math.inf, high, n)
    exponent = y * high
    exponent_low = madd(y, low, fma(y, high, -exponent))
    result = exp(exponent, where(abs(exponent) < 800, exponent_low, 0))

    is_whole = ps.eq(ps.trunc(y), y)
    is_odd = is_whole & ps.neq(ps.trunc(y * 0.5), y * 0.5)
    signed = where(is_odd, copysign(result, x), result)
    signed = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)
    is_one = ps.eq(y, 0) | ps.eq(x, 1) | (ps.eq(x, -1) & ps.isinf(y))
    return where_unlikely(~(x > 0) | ps.isnan(exponent), where(is_one, 1, signed), result)


def power(x: Variable, y: Variable) -> Variable:
    return _float_power(x, y) if is_float(x.dtype) else integer_power(x, y)
