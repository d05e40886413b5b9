"""Pack some of a tile's elements to the front of other columns, and put results back.

A selection has `size` elements. Its `gather` copies them from the full column of each pair to the
packed one, which may be the same column. Its `scatter` copies them the other way.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from scalarscan.targets.cpu.schedule.columns import Column, Scratch
from scalarscan.targets.cpu.simd import avx512, llvm_ir
from scalarscan.targets.cpu.simd.lanes import Lanes
from scalarscan.targets.cpu.simd.llvm_ir import BIT, BYTE, INT32, INT64, Value, int64
from scalarscan.targets.cpu.simd.machine import host

#: Each pair is a full column, and a packed column that holds only the selected elements.
type Pairs = Sequence[tuple[Column, Column]]
type Selection = ByPosition | ByMask


def select(scratch: Scratch, flags: Column, wanted: bool, count: Value) -> Selection:
    """Select, among the first `count` elements, each one whose flag equals `wanted`."""
    kind = ByMask if host().has_mask_registers else ByPosition.of
    return kind(scratch, flags, wanted, count)


def scatter_all(
    selections: Sequence[Selection], full: Sequence[Column], packed: Sequence[Sequence[Column]]
) -> None:
    """Scatter the `packed` columns of one selection, or of one and then of its complement."""
    if len(selections) == 2 and isinstance(selections[0], ByMask):
        selections[0].merge(full, *packed)
        return
    for selection, columns in zip(selections, packed, strict=True):
        selection.scatter(list(zip(full, columns, strict=True)))


class ByPosition:
    """A selection held as a list of int32 indices. Its elements move one at a time."""

    def __init__(self, builder: ir.IRBuilder, positions: Column, size: Value) -> None:
        self.builder, self.positions, self.size = builder, positions, size

    @classmethod
    def of(cls, scratch: Scratch, flags: Column, wanted: bool, count: Value) -> "ByPosition":
        builder, positions = scratch.builder, scratch.column("int32")

        def append(i: Value, size: Value) -> list[Value]:
            builder.store(builder.trunc(i, INT32), positions.at(builder, size))
            relation = "!=" if wanted else "=="
            matches = builder.icmp_unsigned(relation, builder.load(flags.at(builder, i)), BYTE(0))
            return [builder.add(size, builder.zext(matches, INT64))]

        return cls(builder, positions, *llvm_ir.for_range(builder, count, append, [int64(0)]))

    def gather(self, pairs: Pairs) -> None:
        self._move(pairs, to_packed=True)

    def scatter(self, pairs: Pairs) -> None:
        self._move(pairs, to_packed=False)

    def _move(self, pairs: Pairs, *, to_packed: bool) -> None:
        builder = self.builder

        def one(i: Value) -> None:
            position = builder.zext(builder.load(self.positions.at(builder, i)), INT64)
            for full, packed in pairs:
                places = full.at(builder, position), packed.at(builder, i)
                source, target = places if to_packed else reversed(places)
                builder.store(builder.load(source, align=1), target, align=1)

        llvm_ir.for_range(builder, self.size, one)


class ByMask:
    """A selection held as a bit for each element. AVX-512 moves eight elements at a time."""

    def __init__(self, scratch: Scratch, flags: Column, wanted: bool, count: Value) -> None:
        self.builder = builder = scratch.builder
        self.count, self.bits = count, scratch.column("uint8")
        lanes = Lanes(builder, 64, 8)

        def one_word(start: Value, size: Value) -> list[Value]:
            flag, present = flags.load(lanes, start), lanes.in_range(start, count)
            chosen = lanes.both(present, flag if wanted else lanes.invert(flag))
            word = builder.bitcast(chosen, INT64)
            builder.store(word, builder.bitcast(self._byte(start), INT64.as_pointer()))
            return [builder.add(size, builder.ctpop(word))]

        [self.size] = llvm_ir.for_range(builder, count, one_word, [int64(0)], stride=64)

    def gather(self, pairs: Pairs) -> None:
        builder = self.builder

        def move(full: Value, packed: Value, chosen: Value) -> None:
            values = avx512.compress(builder, builder.load(full, align=1), chosen)
            builder.store(values, packed, align=1)

        self._move(pairs, move)

    def scatter(self, pairs: Pairs) -> None:
        builder = self.builder

        def move(full: Value, packed: Value, chosen: Value) -> None:
            values = avx512.expand(builder, builder.load(packed, align=1), chosen)
            merged = builder.select(chosen, values, builder.load(full, align=1))
            builder.store(merged, full, align=1)

        self._move(pairs, move)

    def merge(
        self, full: Sequence[Column], selected: Sequence[Column], others: Sequence[Column]
    ) -> None:
        """Fill the `full` columns in one pass, from the packed elements of both kinds."""
        builder, lanes = self.builder, ir.VectorType(INT64, 8)

        def one_byte(start: Value, done: Value, chosen: Value) -> None:
            order = builder.select(
                chosen,
                avx512.expand(builder, lanes(list(range(8))), chosen),
                avx512.expand(builder, lanes(list(range(8, 16))), builder.not_(chosen)),
            )
            for column, *sources in zip(full, selected, others, strict=True):
                places = map(self._eight, sources, (done, builder.sub(start, done)))
                values = avx512.pick(builder, order, *(builder.load(x, align=1) for x in places))
                builder.store(values, self._eight(column, start), align=1)

        self._each_byte(one_byte)

    def _byte(self, element: Value) -> Value:
        return self.bits.at(self.builder, self.builder.lshr(element, int64(3)))

    def _eight(self, column: Column, index: Value) -> Value:
        kind = ir.VectorType(llvm_ir.stored_type(column.dtype), 8)
        return self.builder.bitcast(column.at(self.builder, index), kind.as_pointer())

    def _move(self, pairs: Pairs, move: Callable[[Value, Value, Value], None]) -> None:
        def one_byte(start: Value, done: Value, chosen: Value) -> None:
            for full, packed in pairs:
                move(self._eight(full, start), self._eight(packed, done), chosen)

        self._each_byte(one_byte)

    def _each_byte(self, emit: Callable[[Value, Value, Value], None]) -> None:
        """Emit ``emit(start, done, chosen)``, where `done` elements before `start` are selected."""
        builder = self.builder

        def one_byte(start: Value, done: Value) -> list[Value]:
            byte = builder.load(self._byte(start))
            emit(start, done, builder.bitcast(byte, ir.VectorType(BIT, 8)))
            return [builder.add(done, builder.ctpop(builder.zext(byte, INT64)))]

        llvm_ir.for_range(builder, self.count, one_byte, [int64(0)], stride=8)
