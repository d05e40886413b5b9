"""Add up the columns of a tile in float64, in an order that is the same on every processor."""

from collections.abc import Sequence

from llvmlite import ir

from scalarscan.targets.cpu.schedule.columns import Column, Operand
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.lanes import Lanes
from scalarscan.targets.cpu.simd.llvm_ir import INT64, Value, int64
from scalarscan.targets.cpu.simd.shuffles import lanes_of

DOUBLE = ir.DoubleType()
#: The number of partial sums of a total.
SUM_LANES = 16
#: A scatter takes the elements from this many runs in turn, each of this length. In sorted data,
#: neighbours add to the same entry, and each addition would wait for the one before.
N_RUNS, RUN_LENGTH = 8, 32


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
    [vector] = llvm_ir.choose(builder, has_rest, add_rest, lambda: [partial])
    while half := vector.type.count // 2:
        vector = builder.fadd(*(lanes_of(builder, vector, i, half) for i in (0, half)))
    return builder.extract_element(vector, int64(0))


def add_at(
    builder: ir.IRBuilder,
    tables: Sequence[Column],
    positions: Sequence[Operand],
    terms: Sequence[Operand],
    count: Value,
) -> None:
    """For each table, ``table[position[i]] += term[i]`` for the first `count` elements."""
    if not tables:
        return
    block = N_RUNS * RUN_LENGTH
    whole = builder.and_(count, int64(-block))

    def one_element(i: Value) -> None:
        loaded = {
            x: builder.load(x.at(builder, i), align=1) if isinstance(x, Column) else x
            for x in dict.fromkeys([*positions, *terms])
        }
        for table, position, term in zip(tables, positions, terms, strict=True):
            entry = table.at(builder, builder.zext(loaded[position], INT64))
            total = builder.fadd(builder.load(entry), builder.fpext(loaded[term], DOUBLE))
            builder.store(total, entry)

    def one_block(start: Value) -> None:
        def one_of_each_run(i: Value) -> None:
            first = builder.add(start, i)
            for offset in range(0, block, RUN_LENGTH):
                one_element(builder.add(first, int64(offset)))

        llvm_ir.for_range(builder, int64(RUN_LENGTH), one_of_each_run)

    llvm_ir.for_range(builder, whole, one_block, stride=block)
    rest = builder.sub(count, whole)
    llvm_ir.for_range(builder, rest, lambda i: one_element(builder.add(whole, i)))
