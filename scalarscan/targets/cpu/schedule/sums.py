"""Add up the columns of a tile in float64, in an order that is the same on every processor."""

from collections.abc import Sequence

from llvmlite import ir

from scalarscan.targets.cpu.schedule.columns import Column, Operand
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.lanes import Lanes
from scalarscan.targets.cpu.simd.llvm_ir import Value, int64
from scalarscan.targets.cpu.simd.shuffles import lanes_of

DOUBLE = ir.DoubleType()
#: The number of partial sums of a total.
SUM_LANES = 16


def add_up(builder: ir.IRBuilder, operands: Sequence[Operand], count: Value) -> list[Value]:
    """The sum of the first `count` values of each operand."""
    totals = {x: _total(builder, x, count) for x in dict.fromkeys(operands)}
    return [totals[x] for x in operands]


def _total(builder: ir.IRBuilder, column: Operand, count: Value) -> Value:
    if not isinstance(column, Column):
        return builder.fmul(builder.fpext(column, DOUBLE), builder.sitofp(count, DOUBLE))
    lanes = Lanes(builder, SUM_LANES, 64)
    zero, whole = lanes.spread(lanes.zero("float64")), builder.and_(count, int64(-SUM_LANES))

    def terms(start: Value) -> Value:
        return lanes.cast(column.load(lanes, start), column.dtype, "float64")

    def add(start: Value, partial: Value) -> list[Value]:
        return [builder.fadd(partial, terms(start))]

    def add_rest() -> list[Value]:
        rest = lanes.select(lanes.in_range(whole, count), terms(whole), zero)
        return [builder.fadd(partial, rest)]

    [partial] = llvm_ir.for_range(builder, whole, add, [zero], stride=SUM_LANES)
    has_rest = builder.icmp_signed("<", whole, count)
    return across(builder, *llvm_ir.choose(builder, has_rest, add_rest, lambda: [partial]))


def across(builder: ir.IRBuilder, vector: Value) -> Value:
    while half := vector.type.count // 2:
        vector = builder.fadd(*(lanes_of(builder, vector, i, half) for i in (0, half)))
    return builder.extract_element(vector, int64(0))
