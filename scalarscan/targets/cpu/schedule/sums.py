"""Add up a column, in an order that no processor or number of threads changes."""

from scalarscan.targets.cpu.schedule.columns import Column
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import Frame
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import Value, int64

#: Partial sums within a tile. It is fixed, so that a sum has the same bits on every processor.
SUM_LANES = 16


def column_sum(frame: Frame, column: Column, count: Value) -> Value:
    """The sum of a column in float64."""
    builder, lanes = frame.builder, Group(frame, SUM_LANES, 64)
    zero = lanes.spread(lanes.zero("float64"))

    def add(start: Value, partial: Value) -> list[Value]:
        terms = lanes.cast(column.load(lanes, start), column.dtype, "float64")
        present = lanes.first(builder.sub(count, start))
        return [builder.fadd(partial, lanes.select(present, terms, zero))]

    [partial] = llvm_ir.for_range(builder, count, add, [zero], stride=SUM_LANES)
    terms = [builder.extract_element(partial, int64(lane)) for lane in range(SUM_LANES)]
    while len(terms) > 1:
        terms = [builder.fadd(a, b) for a, b in zip(terms[::2], terms[1::2], strict=True)]
    return terms[0]
