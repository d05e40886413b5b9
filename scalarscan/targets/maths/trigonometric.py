"""Sine, cosine and arctangent."""

import math

from scalarscan._compat import Variable, ps
from scalarscan.ops.algebra import constant
from scalarscan.ops.branch import where_unlikely
from scalarscan.targets.maths import coefficients
from scalarscan.targets.maths.instructions import (
    bits_of,
    copysign,
    evaluate_polynomial,
    fma,
    from_bits,
    library,
    madd,
    rounder,
    shift_left,
    where,
    widened,
)

#: For larger arguments, three floats hold too few digits of pi / 2, so the C library is called.
MAX_REDUCED = 2.0**30


def _sine(x: Variable, quarter_turns: int) -> Variable:
    """``sin(x + quarter_turns * pi / 2)``, by Cody and Waite's reduction."""
    magic = rounder(x.dtype)
    rounded = madd(x, 2 / math.pi, magic)
    r = x
    for part in coefficients.HALF_PI:
        r = fma(rounded - magic, -part, r)
    z = r * r
    sine = madd(r * z, evaluate_polynomial(coefficients.SIN, z), r)
    cosine = madd(z, madd(z, evaluate_polynomial(coefficients.COS, z), -0.5), 1)
    quadrant = bits_of(rounded) + quarter_turns
    result = where(ps.eq(quadrant & 1, 0), sine, cosine)
    return from_bits(bits_of(result) ^ shift_left(quadrant & 2, 62))


@widened
def sin(x: Variable) -> Variable:
    return where_unlikely(
        abs(x) > MAX_REDUCED, library("sin")(x), where(ps.eq(x, 0), x, _sine(x, 0))
    )


@widened
def cos(x: Variable) -> Variable:
    return where_unlikely(abs(x) > MAX_REDUCED, library("cos")(x), _sine(x, 1))


@widened
def arctan(x: Variable) -> Variable:
    """An angle of 0, pi/4 or pi/2 plus ``arctan(r)`` with ``|r| <= 5/8``."""
    size = abs(x)

    def by_range(low: Variable | float, middle: Variable, high: Variable | float) -> Variable:
        return where(size > 2, high, where(size > 0.625, middle, low))

    r = by_range(size, size - 1, -1) / by_range(1, size + 1, size)
    turns = by_range(0, constant(0.5, x.dtype), 1)
    high, low, _ = coefficients.HALF_PI
    rest = madd(r * (r * r), evaluate_polynomial(coefficients.ARCTAN, r * r), turns * low)
    return copysign(madd(turns, high, r + rest), x)
