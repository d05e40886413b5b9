"""NumPy's arithmetic, with its rules for NaN, signs and division, in machine instructions."""

import numpy as np

from scalarscan._compat import Constant, Variable, ps
from scalarscan.ops.algebra import call, constant, placeholder
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import is_float
from scalarscan.targets.maths.instructions import (
    TruncatedDiv,
    copysign,
    library,
    shift_right,
    where,
)


def _is_signed(x: Variable) -> bool:
    return np.dtype(x.dtype).kind in "if"


def maximum(a: Variable, b: Variable) -> Variable:
    return a | b if a.dtype == "bool" else _keep_nan(a, where(a > b, a, b))


def minimum(a: Variable, b: Variable) -> Variable:
    return a & b if a.dtype == "bool" else _keep_nan(a, where(a < b, a, b))


def _keep_nan(x: Variable, result: Variable) -> Variable:
    return where(ps.isnan(x), x, result) if is_float(x.dtype) else result


def clip(x: Variable, low: Variable, high: Variable) -> Variable:
    return where(x < low, low, where(x > high, high, x))


def absolute(x: Variable) -> Variable | None:
    if is_float(x.dtype):
        return None
    return where(x < 0, -x, x) if _is_signed(x) else x


def sign(x: Variable) -> Variable:
    negative = where(x < 0, -1, x) if _is_signed(x) else x
    return where(x > 0, 1, negative)


def isnan(x: Variable) -> Variable:
    return ps.neq(x, x) if is_float(x.dtype) else constant(False, "bool")


def isinf(x: Variable) -> Variable:
    return ps.eq(abs(x), float("inf")) if is_float(x.dtype) else constant(False, "bool")


def round_half_away(x: Variable) -> Variable:
    whole = ps.trunc(x)
    return where(abs(x - whole) >= 0.5, whole + copysign(1, x), whole)


def floor_divide(a: Variable, b: Variable) -> Variable:
    if not is_float(a.dtype):
        return _integer_divmod(a, b)[0]
    remainder = library("fmod")(a, b)
    quotient = (a - remainder) / b - _opposes(remainder, b).astype(a.dtype)
    rounded = where(ps.eq(quotient, 0), copysign(0, a / b), ps.round_half_to_even(quotient))
    return where(ps.eq(b, 0), a / b, rounded)


def modulo(a: Variable, b: Variable) -> Variable:
    if not is_float(a.dtype):
        return _integer_divmod(a, b)[1]
    remainder = library("fmod")(a, b)
    wrapped = where(_opposes(remainder, b), remainder + b, remainder)
    return where(ps.eq(remainder, 0), copysign(0, b), wrapped)


def _opposes(remainder: Variable, divisor: Variable) -> Variable:
    """Whether C's remainder must be corrected, as Python's has the sign of the divisor."""
    return ps.neq(remainder, 0) & ((remainder < 0) ^ (divisor < 0))


def _integer_divmod(a: Variable, b: Variable) -> tuple[Variable, Variable]:
    """As in NumPy, both results are 0 for a divisor of 0, and nothing traps."""
    dtype = a.dtype
    if dtype == "bool":
        return a & b, constant(False, dtype)
    by_zero = ps.eq(b, 0)
    by_minus_one = ps.eq(b, -1) if _is_signed(b) else constant(False, "bool")
    divisor = where(by_zero | by_minus_one, 1, b)
    quotient = call(TruncatedDiv(), a, divisor)
    remainder = a - quotient * divisor
    if _is_signed(a):
        opposes = _opposes(remainder, divisor)
        quotient = where(by_minus_one, -a, quotient - opposes.astype(dtype))
        remainder = where(opposes, remainder + divisor, remainder)
    return where(by_zero, 0, quotient), remainder


def by_power_of_two(op: ps.ScalarOp, a: Variable, b: Variable) -> Variable | None:
    """Integer ``a // b`` or ``a % b`` as a shift or a mask, if the constant `b` allows."""
    if isinstance(b, Constant) and np.dtype(b.dtype).kind in "iu":
        divisor = int(b.data)
        if divisor > 0 and divisor.bit_count() == 1:
            if isinstance(op, ps.IntDiv):
                return shift_right(a, divisor.bit_length() - 1)
            return call(ps.and_, a, constant(divisor - 1, b.dtype))
    return None


def integer_power(base: Variable, exponent: Variable) -> Variable:
    """Raise by repeated squaring. A negative exponent gives the reciprocal, truncated as in C."""
    total, square, remaining = (placeholder(base.dtype) for _ in range(3))
    power, *_ = ScalarLoop.build(
        constant(np.iinfo(base.dtype).bits, "int64"),
        [constant(1, base.dtype), base, exponent],
        [total, square, remaining],
        [where(ps.eq(remaining & 1, 1), total * square, total), square * square, remaining // 2],
        ps.eq(remaining // 2, 0),
        "pow",
    )
    return where((exponent < 0) & ps.neq(abs(base), 1), 0, power) if _is_signed(base) else power
