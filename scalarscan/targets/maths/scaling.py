"""The exponential and the logarithm for a processor that can take floats apart and scale them.

Those instructions handle zeros, infinities and subnormals, so the functions here need no branch.
"""

import math

import numpy as np

from scalarscan._compat import Variable, ps
from scalarscan.ops.algebra import call, constant
from scalarscan.targets.maths import coefficients
from scalarscan.targets.maths.exponential import log_of_parts, one_plus
from scalarscan.targets.maths.instructions import (
    Exponent,
    Lookup,
    Mantissa,
    Scale,
    bits_of,
    copysign,
    evaluate_polynomial,
    from_bits,
    madd,
    rounder,
    where,
)


def exp(x: Variable) -> Variable:
    """``2**n * exp(r)``, with n a multiple of 1/16 and 2**(n % 1) from a table (Tang 1989)."""
    magic = rounder(x.dtype) / 16
    rounded = madd(x, 1 / math.log(2), magic)
    n = rounded - magic
    ln2_high, ln2_low = coefficients.LN2[x.dtype]
    # For a huge x, r is noise. On (-2, 2) the polynomial is positive, so 2**n still gives 0 or inf.
    r = _below_two(madd(n, -ln2_low, madd(n, -ln2_high, x)))
    power, error = (call(Lookup(table), rounded) for table in coefficients.SIXTEENTHS[x.dtype])
    e = madd(r * r, evaluate_polynomial(coefficients.EXP_NEAR_ZERO[x.dtype], r), r + error)
    return call(Scale(), madd(power, e, power), n)


def _below_two(x: Variable) -> Variable:
    """Clear the top bit of the exponent, which makes ``|x| < 2`` and leaves such an x alone."""
    bits, size = bits_of(x), np.finfo(x.dtype).bits
    return from_bits(bits & constant(2**size - 1 - 2 ** (size - 2), bits.dtype))


def _split_log(x: Variable) -> tuple[Variable, Variable]:
    """The `f, n` of `log_of_parts`. If x is 0, infinite or negative, f + n is already log(x)."""
    mantissa, n = call(Mantissa(), x), call(Exponent(), x)
    is_high = mantissa >= math.sqrt(2)
    return where(is_high, mantissa * 0.5, mantissa) - 1, where(is_high, n + 1, n)


def log(x: Variable) -> Variable:
    return log_of_parts(*_split_log(x))


def log1p(x: Variable) -> Variable:
    rounded, error = one_plus(x)
    return copysign(log_of_parts(*_split_log(rounded), where(ps.isnan(error), 0, error)), x)
