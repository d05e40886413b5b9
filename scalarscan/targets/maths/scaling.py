"""The exponential and the logarithm for a processor that can take floats apart and scale them.

Those instructions handle zeros, infinities and subnormals, so the functions here need no branch.
"""

import math

import numpy as np

from scalarscan._compat import Variable, ps
from scalarscan.ops.algebra import call, constant
from scalarscan.targets.maths import coefficients
from scalarscan.targets.maths.instructions import (
    Exponent,
    Lookup,
    Mantissa,
    Scale,
    bits_of,
    copysign,
    evaluate_polynomial,
    fma,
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


def log(x: Variable, error: Variable | None = None) -> Variable:
    """``log(x + error)``, with no division. `error` must be below the last place of `x`.

    With ``x = m * 2**n``, a table gives a factor c for which ``r = c m - 1`` is small and exact.
    The result is ``n log(2) - log(c) + log1p(r)``. If x is 0 or infinite, n is already that.
    """
    mantissa, n = call(Mantissa(), x), call(Exponent(), x)
    rounded = madd(mantissa, 15, rounder(x.dtype) - 15)
    factor, high, low = (call(Lookup(table), rounded) for table in coefficients.LOG_STEPS[x.dtype])
    r = fma(mantissa, factor, -1)
    ln2_high, ln2_low = coefficients.LN2[x.dtype]
    low = madd(n, ln2_low, low)
    if error is not None:
        scaled = call(Scale(), error, -n) * factor
        low = where(ps.isnan(scaled), low, low + madd(-scaled, r, scaled))
    rest = madd(r * r, evaluate_polynomial(coefficients.LOG_NEAR_ONE[x.dtype], r), low)
    return madd(n, ln2_high, high) + (r + rest)


def log1p(x: Variable) -> Variable:
    rounded = 1 + x
    return copysign(log(rounded, x - (rounded - 1)), x)
