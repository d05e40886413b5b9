"""Build scalar nodes in normal form.

Nodes are PyTensor's interned `FrozenApply`, so equal expressions are one object. In normal form
sums and products are binary, every conversion is an explicit `Cast`, and constants are folded.
Nothing here reassociates: a compensated sum stays as it was written.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import is_
from typing import Any

import numpy as np

from scalarscan._compat import Apply, Constant, FrozenApply, Variable, ps, resolve_dtypes
from scalarscan.ops.primitives import (
    ARITHMETIC,
    COMPARISONS,
    ELEMENTARY,
    TRANSCENDENTAL,
    Chain,
    Dtypes,
    MulAdd,
    NanIf,
    Polynomial,
    RaiseIf,
    is_float,
)

#: Above this, repeated multiplication loses more accuracy than `pow`.
MAX_UNROLLED_POWER = 16


def placeholder(dtype: str) -> Variable:
    return ps.ScalarVariable(ps.get_scalar_type(dtype), None)


def constant(value: Any, dtype: str) -> Variable:
    number = np.dtype(dtype).type(value)
    if is_float(dtype) and number == 0 and np.signbit(number):
        # PyTensor would intern the constant -0.0 as 0.0, so it is written as a negation.
        return _intern(ps.neg, [constant(0, dtype)], (dtype,))[0]
    return _constant(number.tobytes(), dtype)


@lru_cache(maxsize=4096)
def _constant(data: bytes, dtype: str) -> Variable:
    return ps.ScalarConstant(ps.get_scalar_type(dtype), np.frombuffer(data, dtype)[0])


def is_constant(var: Variable, value: float) -> bool:
    return isinstance(var, Constant) and bool(var.data == value)


def op_of(var: Variable) -> Any:
    return var.owner.op if var.owner else None


def cast(var: Variable, dtype: str) -> Variable:
    if var.dtype == dtype:
        return var
    if isinstance(var, Constant):
        with np.errstate(all="ignore"):
            return constant(np.asarray(var.data).astype(dtype), dtype)
    return _intern(ps.Cast(ps.get_scalar_type(dtype)), [var], (dtype,))[0]


def apply(op: ps.ScalarOp, *inputs: Variable) -> list[Variable]:
    given = tuple(var.dtype for var in inputs)
    if type(op) in ARITHMETIC and len(set(given)) == 1 and is_float(given[0]):
        return build(op, inputs, given[:1])  # Most calls end here, and promotion is slow.
    return build(op, inputs, tuple(resolve_dtypes(op, given)[1]))


def call(op: ps.ScalarOp, *inputs: Variable) -> Variable:
    [output] = apply(op, *inputs)
    return output


def is_normal(node: Apply) -> bool:
    """Whether `node` is known to be in normal form, because this module built it."""
    return hasattr(node.tag, "is_normal")


def rebuild(node: Apply, inputs: Sequence[Variable]) -> list[Variable]:
    """The outputs of `node` on other inputs."""
    if is_normal(node) and all(map(is_, inputs, node.inputs)):
        return list(node.outputs)
    return build(node.op, inputs, tuple(var.dtype for var in node.outputs))


def _intern(op: ps.ScalarOp, inputs: Sequence[Variable], dtypes: Dtypes) -> list[Variable]:
    node = FrozenApply(op, tuple(inputs), tuple(map(ps.get_scalar_type, dtypes)))
    node.tag.is_normal = True  # PyTensor interns nodes too, such as those of a `Composite`.
    return list(node.outputs)


def build(op: ps.ScalarOp, inputs: Sequence[Variable], dtypes: Dtypes) -> list[Variable]:
    """Apply `op` to `inputs`, giving outputs of `dtypes`."""
    kind = RaiseIf if isinstance(op, RaiseIf) else type(op)
    if kind in COMPARISONS and (exact := _compare_across_signs(op, *inputs)) is not None:
        return [exact]
    operand_dtypes = _operand_dtypes(op, tuple(var.dtype for var in inputs), dtypes[0])
    inputs = [cast(var, dtype) for var, dtype in zip(inputs, operand_dtypes, strict=True)]
    if kind in _SHORTCUTS and (shortcut := _SHORTCUTS[kind](op, *inputs)) is not None:
        return [shortcut]
    if kind in ELEMENTARY and all(isinstance(var, Constant) for var in inputs):
        with np.errstate(all="ignore"):
            return [constant(op.impl(*(var.data for var in inputs)), dtypes[0])]
    return _intern(op, inputs, dtypes)


def _operand_dtypes(op: ps.ScalarOp, given: Dtypes, result: str) -> Dtypes:
    kind = type(op)
    if kind is ps.Switch:
        return "bool", result, result
    if kind is ps.PolyGamma:
        return "int64", result
    if kind in ARITHMETIC or kind in TRANSCENDENTAL:
        return (result,) * len(given)
    if kind in COMPARISONS:
        return (np.result_type(*given).name,) * 2
    return getattr(op, "input_dtypes", given)


def _compare_across_signs(op: ps.ScalarOp, a: Variable, b: Variable) -> Variable | None:
    """No dtype holds both a uint64 and a signed integer. A float64 would round them."""
    for signed, other in ((a, b), (b, a)):
        if signed.dtype.startswith("int") and other.dtype == "uint64":
            if_negative = op.impl(*(-1 if var is signed else 0 for var in (a, b)))
            unsigned = call(op, cast(a, "uint64"), cast(b, "uint64"))
            is_negative = call(ps.lt, signed, constant(0, signed.dtype))
            return call(ps.switch, is_negative, constant(if_negative, "bool"), unsigned)
    return None


def _sum(op: ps.ScalarOp, *terms: Variable) -> Variable | None:
    if len(terms) != 2:
        return reduce(lambda a, b: call(op, a, b), terms)
    return call(ps.or_, *terms) if terms[0].dtype == "bool" else None


def _product(op: ps.ScalarOp, *factors: Variable) -> Variable | None:
    if len(factors) != 2:
        # A sign is applied last, which rounds alike and shares the product without it.
        signs_last = sorted(factors, key=lambda var: is_constant(var, -1))
        return reduce(lambda a, b: call(op, a, b), signs_last)
    if factors[0].dtype == "bool":
        return call(ps.and_, *factors)
    for a, b in (factors, factors[::-1]):
        if is_constant(a, 1):
            return b
        if is_constant(a, -1):
            return call(ps.neg, b)
    return None


def _mul_add(op: ps.ScalarOp, a: Variable, b: Variable, c: Variable) -> Variable | None:
    product = _product(ps.mul, a, b)
    return None if product is None else call(ps.add, product, c)


def _quotient(op: ps.ScalarOp, a: Variable, b: Variable) -> Variable | None:
    if isinstance(b, Constant) and abs(np.frexp(b.data)[0]) == 0.5 and 1e-30 < abs(b.data) < 1e30:
        return call(ps.mul, a, constant(1 / b.data, b.dtype))
    return None


def _power(op: ps.ScalarOp, base: Variable, exponent: Variable) -> Variable | None:
    if not isinstance(exponent, Constant):
        return None
    n, floating = float(exponent.data), is_float(base.dtype)
    if n == 0.5:
        return call(ps.sqrt, base)
    if n < 0 and not floating:
        # NumPy refuses negative powers of integers, so this one must not be folded.
        return _intern(op, [base, exponent], (base.dtype,))[0]
    if not n.is_integer() or abs(n) > MAX_UNROLLED_POWER:
        return None
    if n < 0:
        return call(ps.reciprocal, call(op, base, constant(-n, base.dtype)))
    if n < 2:
        return base if n else constant(1, base.dtype)
    square = call(ps.sqr, call(op, base, constant(n // 2, base.dtype)))
    return call(ps.mul, square, base) if n % 2 else square


def _switch(op: ps.ScalarOp, condition: Variable, a: Variable, b: Variable) -> Variable | None:
    if isinstance(condition, Constant):
        return a if condition.data else b
    # A gradient masks its terms again and again with the same condition.
    if op_of(a) == op and a.owner.inputs[0] is condition:
        return call(op, condition, a.owner.inputs[1], b)
    if op_of(b) == op and b.owner.inputs[0] is condition:
        return call(op, condition, a, b.owner.inputs[2])
    return a if a is b else None


def _involution(op: ps.ScalarOp, x: Variable) -> Variable | None:
    return x.owner.inputs[0] if op_of(x) == op else None


def _magnitude(op: ps.ScalarOp, x: Variable) -> Variable | None:
    return call(op, x.owner.inputs[0]) if op_of(x) == ps.neg and is_float(x.dtype) else None


def _logical(op: ps.ScalarOp, a: Variable, b: Variable) -> Variable | None:
    for known, other in ((a, b), (b, a)):
        if isinstance(known, Constant) and known.dtype == "bool":
            return other if known.data == (op == ps.and_) else known
    return a if a is b else None


def _chain(op: ps.ScalarOp, seed: Variable, partial: Variable) -> Variable | None:
    if is_constant(seed, 0):
        return seed
    if isinstance(seed, Constant) or (isinstance(partial, Constant) and np.isfinite(partial.data)):
        return call(ps.mul, seed, partial)
    return None


def _check(op: ps.ScalarOp, failed: Variable, value: Variable) -> Variable | None:
    return value if is_constant(failed, False) else None


def _polynomial(op: Polynomial, x: Variable) -> Variable | None:
    return constant(op.coefficients[0], x.dtype) if len(op.coefficients) == 1 else None


#: For each Op, ``shortcut(op, *inputs)`` gives a simpler equal expression, or None.
_SHORTCUTS: dict[type, Any] = {
    ps.Add: _sum,
    ps.Mul: _product,
    ps.TrueDiv: _quotient,
    ps.Pow: _power,
    ps.Switch: _switch,
    ps.Neg: _involution,
    ps.Abs: _magnitude,
    ps.Invert: _involution,
    ps.AND: _logical,
    ps.OR: _logical,
    ps.Sqr: lambda op, x: call(ps.mul, x, x),
    ps.Reciprocal: lambda op, x: call(ps.true_div, constant(1, x.dtype), x),
    ps.Cast: lambda op, x: cast(x, op.o_type.dtype),
    ps.Identity: lambda op, x: x,
    ps.Second: lambda op, _, x: x,
    ps.Real: lambda op, x: x,
    ps.Conj: lambda op, x: x,
    ps.Imag: lambda op, x: constant(0, x.dtype),
    MulAdd: _mul_add,
    Chain: _chain,
    NanIf: _check,
    RaiseIf: _check,
    Polynomial: _polynomial,
}
