"""Read and add to an array at indices that differ by element.

A *table* is an input of a kernel that its body sees whole. Its placeholder has the dtype of its
entries. Only these Ops may read it, and the Ops with a body pass it on.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.op import Op
from pytensor.tensor.elemwise import DimShuffle

from scalarscan._compat import Apply, Variable, ps
from scalarscan.ops.algebra import call, cast, constant
from scalarscan.ops.primitives import Primitive, RaiseIf


class Lookup(Primitive):
    """``lookup(*indices, table)`` is ``table[indices]``.

    One that is `guarded` gives 0 for indices outside the table, and so may run for any element.
    Any other trusts its indices, which `checked_index` gives.
    """

    __props__ = ("guarded",)
    nin = -1

    def __init__(self, *, guarded: bool) -> None:
        self.guarded = guarded
        super().__init__()

    def impl(self, *operands: Any) -> Any:
        *indices, table = operands
        is_inside = all(0 <= i < n for i, n in zip(indices, table.shape, strict=True))
        return table[*indices] if is_inside or not self.guarded else 0

    def indices(self, operands: Sequence[Variable]) -> Sequence[Variable]:
        return operands[:-1]

    def __str__(self) -> str:
        return "Lookup"


class AddAt(Primitive):
    """``add_at(position, table, term)`` is a result of a kernel, and no operand of any Op.

    Its output has the shape of `table`, and holds the sum of the terms for each flat position. It
    trusts the position.
    """

    nin = 3

    def impl(self, position: Any, table: Any, term: Any) -> Any:
        return term

    def indices(self, operands: Sequence[Variable]) -> Sequence[Variable]:
        return operands[:1]


class OutOfRange(RaiseIf):
    error = IndexError


lookup, guarded_lookup, add_at = Lookup(guarded=False), Lookup(guarded=True), AddAt()


def _position(index: Variable, length: Variable) -> tuple[Variable, Variable]:
    """`index` counted from the start of an axis of this `length`, and whether it lies outside."""
    position = cast(index, "int64")
    if index.dtype.startswith("int"):
        is_negative = call(ps.lt, position, constant(0, "int64"))
        position = call(ps.switch, is_negative, call(ps.add, position, length), position)
    return position, call(ps.ge, cast(position, "uint64"), cast(length, "uint64"))


def checked_index(index: Variable, length: Variable, message: str) -> Variable:
    """`index` counted from the start of an axis of this `length`, or else an `IndexError`."""
    position, is_outside = _position(index, length)
    return call(OutOfRange(message), is_outside, position)


def checked_entry(
    table: Variable, indices: Sequence[Variable], lengths: Sequence[Variable], message: str
) -> Variable:
    """``table[indices]`` as in NumPy. The check follows the look-up, which can move without it."""
    positions, outside = zip(*map(_position, indices, lengths), strict=True)
    is_outside = reduce(partial(call, ps.or_), outside)
    return call(OutOfRange(message), is_outside, call(guarded_lookup, *positions, table))


class Whole(Op):
    """A tensor of one element that stands for a whole table, among operands that broadcast.

    It exists only while a node is being built, which takes the table itself in its place.
    """

    __props__ = ()

    def make_node(self, table: Variable) -> Apply:
        return Apply(self, [table], [pt.scalar(dtype=table.dtype)])

    def perform(self, node: Apply, inputs: Any, storage: Any) -> None:
        raise NotImplementedError("A table has no value of one element.")


def whole(table: Variable, ndim: int = 0) -> Variable:
    return pt.atleast_Nd(Whole()(table), n=ndim)


def table_of(var: Variable) -> Variable | None:
    """The table that `var` stands for, if it does."""
    while var.owner and isinstance(var.owner.op, DimShuffle | ViewOp):
        [var] = var.owner.inputs
    return var.owner.inputs[0] if var.owner and isinstance(var.owner.op, Whole) else None


def unwrapped(var: Variable) -> Variable:
    """What a node takes for the operand `var`."""
    return var if (table := table_of(var)) is None else table


def with_spare_entry(table: Variable) -> Variable:
    """The entries of `table` in a row, and then a zero, which even an empty table thus has."""
    return pt.concatenate([table.ravel(), pt.zeros(1, table.dtype)])


def flat_position(table: Variable, indices: Sequence[Variable]) -> Variable:
    """Where the tensors `indices` point in `with_spare_entry`: at the zero, if they are outside."""
    position, tests = 0, []
    for index, length in zip(indices, tuple(table.shape), strict=True):
        position = position * length + index.astype("int64")
        tests.append((index >= 0) & (index < length))
    return pt.switch(reduce(pt.and_, tests), position, -1)
