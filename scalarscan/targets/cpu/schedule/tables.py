"""Look up and add to a table for each element of a tile, a few elements at a time.

In sorted data, neighbours mostly have the same index. One load then serves them all, and their
terms are added in a register, as additions to one entry in memory would wait for each other.
"""

from collections.abc import Callable, Sequence
from functools import reduce

from llvmlite import ir

from scalarscan.targets.cpu.schedule.columns import Column, Operand
from scalarscan.targets.cpu.schedule.sums import DOUBLE, across
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.lanes import Lanes
from scalarscan.targets.cpu.simd.llvm_ir import INT64, TRUE, Value, int64

#: The number of elements that are taken at a time. It decides the order of a scatter's additions.
GROUP = 8


def look_up(
    builder: ir.IRBuilder,
    load: Callable[[list[Value]], Value],
    operands: Sequence[Operand],
    result: Column,
    count: Value,
) -> None:
    """Fill `result` with what `load` gives for one element. Gather instructions are no faster."""
    lanes, scalars = Lanes(builder, GROUP, 64), Lanes(builder, 1, 64)

    def store(i: Value, lanes: Lanes = scalars) -> None:
        result.store(lanes, i, load([_values(scalars, x, i) for x in operands]))

    def one_group(start: Value) -> None:
        columns = (x for x in operands if isinstance(x, Column))
        tests = (_are(lanes, x.load(lanes, start), x.load(scalars, start)) for x in columns)
        with builder.if_else(reduce(builder.and_, (_all(builder, x) for x in tests), TRUE)) as (
            alike,
            different,
        ):
            with alike:
                store(start, lanes)
            with different:
                _each_of_group(builder, start, store)

    llvm_ir.for_range(builder, _whole_groups(builder, count), one_group, stride=GROUP)
    _each_of_rest(builder, count, store)


def add_at(
    builder: ir.IRBuilder, table: Column, position: Operand, term: Operand, count: Value
) -> None:
    """``table[position[i]] += term[i]`` for the first `count` elements."""
    lanes, scalars = Lanes(builder, GROUP, 64), Lanes(builder, 1, 64)
    zeros = llvm_ir.filled(lanes.vector(DOUBLE), 0)

    def add(at: Value, value: Value) -> None:
        entry = table.at(builder, builder.zext(at, INT64))
        builder.store(builder.fadd(builder.load(entry), value), entry)

    def one_element(i: Value) -> None:
        add(_values(scalars, position, i), builder.fpext(_values(scalars, term, i), DOUBLE))

    def one_group(start: Value, current: Value, sums: Value) -> list[Value]:
        """`sums` are terms that have yet to be added at the position `current`."""
        positions = _values(lanes, position, start)
        last = _values(scalars, position, builder.add(start, int64(GROUP - 1)))
        continues = _are(lanes, positions, current)

        def in_runs() -> list[Value]:
            terms = builder.fpext(_values(lanes, term, start), zeros.type)

            def next_run() -> list[Value]:
                ending = builder.select(continues, terms, zeros)
                add(current, across(builder, builder.fadd(sums, ending)))
                return [last, builder.select(continues, zeros, terms)]

            def same_run() -> list[Value]:
                return [current, builder.fadd(sums, terms)]

            is_same = builder.icmp_signed("==", last, current)
            return llvm_ir.choose(builder, is_same, same_run, next_run)

        def scattered() -> list[Value]:
            _each_of_group(builder, start, one_element)
            return [current, sums]

        has_runs = _all(builder, builder.or_(continues, _are(lanes, positions, last)))
        return llvm_ir.choose(builder, has_runs, in_runs, scattered)

    first, whole = _values(scalars, position, int64(0)), _whole_groups(builder, count)
    current, sums = llvm_ir.for_range(builder, whole, one_group, [first, zeros], stride=GROUP)
    add(current, across(builder, sums))
    _each_of_rest(builder, count, one_element)


def _values(lanes: Lanes, operand: Operand, start: Value) -> Value:
    return operand.load(lanes, start) if isinstance(operand, Column) else lanes.spread(operand)


def _are(lanes: Lanes, indices: Value, index: Value) -> Value:
    return lanes.builder.icmp_signed("==", indices, lanes.spread(index))


def _all(builder: ir.IRBuilder, bits: Value) -> Value:
    packed = ir.IntType(GROUP)
    return builder.icmp_signed("==", builder.bitcast(bits, packed), packed(-1))


def _whole_groups(builder: ir.IRBuilder, count: Value) -> Value:
    return builder.and_(count, int64(-GROUP))


def _each_of_group(builder: ir.IRBuilder, start: Value, emit: Callable[[Value], None]) -> None:
    for offset in range(GROUP):
        emit(builder.add(start, int64(offset)))


def _each_of_rest(builder: ir.IRBuilder, count: Value, emit: Callable[[Value], None]) -> None:
    start = _whole_groups(builder, count)
    llvm_ir.for_range(builder, builder.sub(count, start), lambda i: emit(builder.add(start, i)))
