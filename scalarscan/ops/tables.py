"""Read and add to an array at indices that differ by element.

A *table* is an input of a kernel that its body sees whole. Its placeholder has the dtype of its
entries, and only these Ops may read it. They trust their indices, which `checked_index` gives.
"""

from collections.abc import Sequence
from typing import Any

from scalarscan._compat import Variable, ps
from scalarscan.ops.algebra import call, cast, constant
from scalarscan.ops.primitives import Primitive, RaiseIf


class Lookup(Primitive):
    """``lookup(*indices, table)`` is ``table[indices]``."""

    nin = -1

    def impl(self, *operands: Any) -> Any:
        *indices, table = operands
        return table[*indices]

    def indices(self, operands: Sequence[Variable]) -> Sequence[Variable]:
        return operands[:-1]


class AddAt(Primitive):
    """``add_at(position, table, term)`` is a result of a kernel, and no operand of any Op.

    Its output has the shape of `table`, and holds the sum of the terms for each flat position.
    """

    nin = 3

    def impl(self, position: Any, table: Any, term: Any) -> Any:
        return term

    def indices(self, operands: Sequence[Variable]) -> Sequence[Variable]:
        return operands[:1]


class OutOfRange(RaiseIf):
    error = IndexError


lookup, add_at = Lookup(), AddAt()


def checked_index(index: Variable, length: Variable, message: str) -> Variable:
    """`index` counted from the start of an axis of this `length`, or else an `IndexError`."""
    position = cast(index, "int64")
    if index.dtype.startswith("int"):
        is_negative = call(ps.lt, position, constant(0, "int64"))
        position = call(ps.switch, is_negative, call(ps.add, position, length), position)
    is_outside = call(ps.ge, cast(position, "uint64"), cast(length, "uint64"))
    return call(OutOfRange(message), is_outside, position)
