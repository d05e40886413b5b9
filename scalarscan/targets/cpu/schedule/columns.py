"""The memory through which the stages of a tile pass their values."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from scalarscan.ops.primitives import is_float
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.lanes import Lanes
from scalarscan.targets.cpu.simd.llvm_ir import POINTER, Value, int64
from scalarscan.targets.cpu.simd.machine import TILE

CACHE_LINE = 64


@dataclass(frozen=True)
class Column:
    """One value for each element of a tile."""

    address: Value
    dtype: str

    def at(self, builder: ir.IRBuilder, index: Value) -> Value:
        element = llvm_ir.stored_type(self.dtype)
        return llvm_ir.element_pointer(builder, self.address, element, index)

    def after(self, builder: ir.IRBuilder, count: Value) -> "Column":
        """The column that starts `count` elements on."""
        return Column(self.at(builder, count), self.dtype)

    def load(self, lanes: Lanes, index: Value) -> Value:
        kind = lanes.vector(llvm_ir.stored_type(self.dtype)).as_pointer()
        address = lanes.builder.bitcast(self.at(lanes.builder, index), kind)
        return lanes.from_memory(lanes.builder.load(address, align=1), self.dtype)

    def load_padded(self, lanes: Lanes, index: Value, mask: Value) -> Value:
        """As `load`, but floats outside `mask` repeat the first lane.

        Stale memory often reads as subnormal, which makes each instruction a hundred times slower.
        """
        values = self.load(lanes, index)
        if not is_float(self.dtype):
            return values
        first = lanes.builder.load(self.at(lanes.builder, index), align=1)
        return lanes.select(mask, values, first)

    def store(self, lanes: Lanes, index: Value, value: Value) -> None:
        value = lanes.to_memory(lanes.spread(value), self.dtype)
        address = lanes.builder.bitcast(self.at(lanes.builder, index), value.type.as_pointer())
        lanes.builder.store(value, address, align=1)

    def prefetch(self, lanes: Lanes, index: Value, ahead: int = 0) -> None:
        """Prefetch what lies `ahead` bytes past the group of lanes at `index`."""
        address = self.at(lanes.builder, index)
        for offset in range(0, lanes.width * llvm_ir.bits(self.dtype) // 8, CACHE_LINE):
            llvm_ir.prefetch(lanes.builder, address, int64(ahead + offset))

    def unless(self, builder: ir.IRBuilder, condition: Value, other: "Column") -> "Column":
        """This column, or `other` if `condition` holds at run time."""
        addresses = (builder.bitcast(column.address, POINTER) for column in (other, self))
        return Column(builder.select(condition, *addresses), self.dtype)


class Scratch:
    """A thread's working memory, in which columns are allocated as on a stack."""

    def __init__(self, builder: ir.IRBuilder, base: Value) -> None:
        self.builder, self.base = builder, base
        self.top = self.size = 0

    def column(self, dtype: str) -> Column:
        address = self.builder.gep(self.base, [int64(self.top)], inbounds=True)
        # An extra cache line keeps the columns from all mapping to the same sets of the cache.
        self.top += TILE * llvm_ir.bits(dtype) // 8 + CACHE_LINE
        self.size = max(self.size, self.top)
        return Column(address, dtype)

    @contextmanager
    def scope(self) -> Iterator[None]:
        top = self.top
        yield
        self.top = top


#: A column, or the scalar that all elements share.
type Operand = Column | Value
