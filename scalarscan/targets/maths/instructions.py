"""Machine-level scalar Ops, and helpers for writing mathematical functions in them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scalarscan._compat import Variable, ps
from scalarscan.ops.algebra import call, cast, constant
from scalarscan.ops.primitives import Dtypes, Primitive


class Fma(Primitive):
    """``a * b + c`` with exactly one rounding, in software if need be."""

    nin = 3


class FastFma(Primitive):
    """``a * b + c``, rounded once or twice, whichever the target does faster."""

    nin = 3


class CopySign(Primitive):
    nin = 2


class Scale(Primitive):
    """``x * 2**floor(n)`` for a float `n` of any size, rounded once."""

    nin = 2


class Exponent(Primitive):
    """``floor(log2(abs(x)))`` as a float, also for subnormals, zero and infinity."""

    nin = 1


class Mantissa(Primitive):
    """``x / 2**Exponent(x)``: 1 for zero and infinity, and NaN for a negative `x`."""

    nin = 1


class Lookup(Primitive):
    """Choose one of the 16 `entries` by the lowest four bits of a float."""

    __props__ = ("entries",)
    nin = 1

    def __init__(self, entries: Sequence[float]) -> None:
        self.entries = tuple(entries)
        super().__init__()


class ShiftLeft(Primitive):
    nin = 2


class ShiftRight(Primitive):
    """A shift that is arithmetic for signed integers and logical for unsigned ones."""

    nin = 2


class TruncatedDiv(Primitive):
    """C's integer division. The divisor must not be 0 or -1."""

    nin = 2


class Bitcast(Primitive):
    __props__ = ("dtype",)
    nin = 1

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        super().__init__()

    def resolve_dtypes(self, input_dtypes: Sequence[Any]) -> tuple[Dtypes, Dtypes]:
        return tuple(input_dtypes), (self.dtype,)


class LibraryCall(Primitive):
    """A call to C's maths library. `function` is the name of the float64 version."""

    __props__ = ("function",)

    def __init__(self, function: str) -> None:
        self.function = function
        super().__init__()

    def name_for(self, dtype: str) -> str:
        return self.function + "f" * (dtype == "float32")


def _typed(*operands: Any) -> list[Variable]:
    dtype = next(x.dtype for x in operands if isinstance(x, Variable))
    return [x if isinstance(x, Variable) else constant(x, dtype) for x in operands]


def fma(a: Any, b: Any, c: Any) -> Variable:
    return call(Fma(), *_typed(a, b, c))


def madd(a: Any, b: Any, c: Any) -> Variable:
    return call(FastFma(), *_typed(a, b, c))


def copysign(size: Any, sign: Variable) -> Variable:
    return call(CopySign(), *_typed(size, sign))


def shift_left(x: Variable, count: int) -> Variable:
    return call(ShiftLeft(), *_typed(x, count))


def shift_right(x: Variable, count: int) -> Variable:
    return call(ShiftRight(), *_typed(x, count))


def bits_of(x: Variable) -> Variable:
    return call(Bitcast(x.dtype.replace("float", "uint")), x)


def from_bits(bits: Variable) -> Variable:
    return call(Bitcast(bits.dtype.replace("uint", "float")), bits)


def library(function: str) -> Callable[..., Variable]:
    def define(*operands: Variable) -> Variable:
        [kind] = ps.upgrade_to_float(*(x.type for x in operands))
        return call(LibraryCall(function), *(cast(x, kind.dtype) for x in operands))

    return define


def where(condition: Variable, a: Any, b: Any) -> Variable:
    return ps.switch(condition, *_typed(a, b))


def at_most(x: Variable, limit: float) -> Variable:
    """``min(x, limit)``, keeping a NaN."""
    return where(x > limit, limit, x)


def at_least(x: Variable, limit: float) -> Variable:
    """``max(x, limit)``, keeping a NaN."""
    return where(x < limit, limit, x)


def widened(function: Callable[..., Variable]) -> Callable[..., Variable]:
    """Run `function` in float64, and round its result to the dtype of the last operand."""

    def either(*operands: Variable) -> Variable:
        wide = [x.astype("float64") if x.dtype == "float32" else x for x in operands]
        return function(*wide).astype(operands[-1].dtype)

    return either


def rounder(dtype: str) -> float:
    """A constant that, added to a moderate float, rounds it to an integer held in the low bits."""
    return 1.5 * 2.0 ** np.finfo(dtype).nmant


def evaluate_polynomial(coefficients: Sequence[float], x: Variable) -> Variable:
    """Use Horner's rule. The even and odd terms of a long polynomial form two parallel chains."""
    if len(coefficients) > 8:
        square, rest = call(ps.mul, x, x), coefficients[2:]
        tail = madd(_horner(rest[1::2], square), x, _horner(rest[::2], square))
        return madd(madd(tail, x, coefficients[1]), x, coefficients[0])
    return _horner(coefficients, x)


def evaluate_ratio(polynomials: Sequence[Sequence[float]], x: Variable) -> Variable:
    top, bottom = polynomials
    return evaluate_polynomial(top, x) / evaluate_polynomial(bottom, x)


def _horner(coefficients: Sequence[float], x: Variable) -> Variable:
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = madd(total, x, coefficient)
    return total
