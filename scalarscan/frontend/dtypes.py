"""Weak dtypes: Python numbers, the loop counter, and what is computed from those alone.

A weak value takes the dtype of the float that it meets. Until then it is held as int64 or float64.
PyTensor types a traced body by its own rule, in which ``1 / (i + 1)`` widens a float32 state, so
the body is typed again here.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pytensor import config

from scalarscan._compat import Apply, Constant, Variable, ps, resolve_dtypes
from scalarscan.ops.algebra import call, cast, op_of
from scalarscan.ops.base import BodyOp
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import inline
from scalarscan.ops.primitives import ARITHMETIC, TRANSCENDENTAL, Dtypes, is_float
from scalarscan.ops.subgraph import Subgraph

_FLOAT_FUNCTIONS = (ARITHMETIC | TRANSCENDENTAL) - {ps.PolyGamma} | {ps.Cast}
_SAME_IN_FLOATS = (
    ps.Add, ps.Sub, ps.Mul, ps.Pow, ps.Neg, ps.Abs, ps.Maximum, ps.Minimum, ps.Clip, ps.Switch,
)  # fmt: skip


class Kind(NamedTuple):
    """The dtype in which a value is held, and whether it is weak."""

    dtype: str
    weak: bool = False

    @classmethod
    def weak_like(cls, dtype: str) -> "Kind":
        if dtype == "bool":
            return cls(dtype)
        return cls("float64" if is_float(dtype) else "int64", weak=True)

    @property
    def settled(self) -> str:
        """The dtype of a value that never meets a float."""
        return config.floatX if self.weak and is_float(self.dtype) else self.dtype


def join(*kinds: Kind) -> Kind:
    """The narrowest kind that holds all of `kinds`."""
    if len(set(kinds)) == 1:
        return kinds[0]
    return _resolve(ps.add, kinds, [False] * len(kinds))[1][0]


def kind_of(var: Variable) -> Kind:
    """The kind of a tensor, as its dtype and its tag state it."""
    return Kind(var.dtype, getattr(var.tag, "weak", False))


def kind_of_literal(var: Constant) -> Kind:
    is_weak = not hasattr(var.tag, "weak") and var.dtype in ("int64", config.floatX)
    return Kind.weak_like(var.dtype) if is_weak else kind_of(var)


def signature(
    node: Apply, kinds: Sequence[Kind], literals: Sequence[Constant | None]
) -> tuple[Dtypes, list[Kind]]:
    """The dtypes that an `Elemwise` node reads its operands as, and the kinds of its outputs.

    `literals` has the constant for each operand that is a number written in a callable.
    """
    literal = [var is not None for var in literals]
    op = node.op.scalar_op
    own = tuple(kind.dtype for kind in kinds)
    if isinstance(op, BodyOp | ps.Cast):
        return own, list(map(kind_of, node.outputs))
    if isinstance(op, ps.Second):
        model, value = node.inputs
        # The result of `zeros_like(model)` has the kind of `model`, weak or not.
        kind = kinds[0] if literal[1] and value.dtype == model.dtype else kinds[1]
        return (own[0], kind.dtype), [kind]

    kinds, python = list(kinds), [False] * len(kinds)
    for i, var in enumerate(literals):
        if var is not None and not hasattr(var.tag, "weak") and not all(literal):
            python[i] = _typed_as_python_number(node, i, literal)
            kinds[i] = Kind.weak_like(var.dtype) if python[i] else Kind(var.dtype)
    if isinstance(op, ps.Switch):
        arms, [kind] = _resolve(ps.add, kinds[1:], python[1:])
        return (own[0], *arms), [kind]
    return _resolve(op, kinds, python)


def convert(var: Variable, kind: Kind, dtype: str, op: ps.ScalarOp, result: str) -> Variable:
    """The scalar `var` as the operand of `dtype` that `op` reads to give a `result`."""
    is_float_operand = is_float(dtype) or (is_float(result) and type(op) in _FLOAT_FUNCTIONS)
    if kind == Kind.weak_like("int64") and is_float_operand:
        return cast(_as_float(var), dtype if is_float(dtype) else result)
    return cast(var, dtype)


@lru_cache(maxsize=1024)
def _as_float(var: Variable) -> Variable:
    """A weak integer computed in floats, in which ``2**-i`` is not 0 and ``2**i`` does not wrap."""
    op = op_of(var)
    if type(op) is Subgraph:
        return _as_float(inline(op.fgraph, var.owner.inputs)[var.index])
    if isinstance(op, Branch):
        pred, *args = var.owner.inputs
        if_true, if_false = ([_as_float(inline(arm, args)[var.index])] for arm in op.arms)
        return op.build(pred, if_true, if_false, eager=args)[0]
    if isinstance(op, _SAME_IN_FLOATS):
        flags = var.owner.inputs[: isinstance(op, ps.Switch)]
        operands = var.owner.inputs[len(flags) :]
        floats = list(map(_as_float, operands))
        # Sums and choices of plain integers stay exact in int64.
        if isinstance(op, ps.Mul | ps.Pow) or floats != [cast(x, "float64") for x in operands]:
            return call(op, *flags, *floats)
    return cast(var, "float64")


def _python_type(dtype: str) -> type:
    return float if is_float(dtype) else int


def _typed_as_python_number(node: Apply, i: int, literal: Sequence[bool]) -> bool:
    """Whether constant input `i` has the dtype that PyTensor gives a Python number there."""
    dtypes = tuple(
        _python_type(var.dtype) if is_literal and var.dtype != "bool" else var.dtype
        for var, is_literal in zip(node.inputs, literal, strict=True)
    )
    dtype = node.inputs[i].dtype
    return dtype != "bool" and resolve_dtypes(node.op.scalar_op, dtypes)[0][i] == dtype


def _resolve(
    op: ps.ScalarOp, kinds: Sequence[Kind], python: Sequence[bool]
) -> tuple[Dtypes, list[Kind]]:
    strong = [kind.dtype for kind in kinds if not kind.weak and kind.dtype != "bool"]
    if not strong and any(kind.weak for kind in kinds):
        operands, results = resolve_dtypes(op, tuple(kind.dtype for kind in kinds))
        return operands, [Kind.weak_like(dtype) for dtype in results]

    # A weak integer adapts to uint64 too, since int64 and uint64 would promote to a float.
    adapts = any(map(is_float, strong)) or "uint64" in strong
    dtypes = tuple(
        _python_type(kind.dtype)
        if kind.weak and (adapts or is_number or is_float(kind.dtype))
        else kind.dtype
        for kind, is_number in zip(kinds, python, strict=True)
    )
    operands, results = resolve_dtypes(op, dtypes)
    return operands, [Kind(dtype) for dtype in results]
