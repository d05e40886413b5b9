"""Emit one assignment as nested loops, with vectors along one axis and sums in registers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from scalarscan._compat import Variable, ps
from scalarscan.arrays.array import POSITIONS, operand
from scalarscan.arrays.statements import Assign
from scalarscan.ops.algebra import call
from scalarscan.ops.contract import fused_sum
from scalarscan.ops.graph import dtypes_of
from scalarscan.targets.cpu.routines.plan import Axis, axes_of, usual, vector_axis
from scalarscan.targets.cpu.routines.scalars import Scalars
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.lanes import EVERY_LANE
from scalarscan.targets.cpu.simd.llvm_ir import INT32, INT64, Value, int64
from scalarscan.targets.cpu.simd.machine import element_bits, host
from scalarscan.targets.cpu.simd.shuffles import shuffle
from scalarscan.targets.phases import cost_of

#: Work that costs more than this for each entry gets fewer registers for each value.
COSTLY = 24
#: What the spare lanes of a vector hold. With 0, a step with `log` took twice as long on a Zen 3.
SPARE = 1
#: Fewer entries than this at the end of an axis are quicker as scalars than as a masked vector.
#: Without mask registers, all are taken as scalars.
MIN_MASKED = 5

#: For the target and each view of the source, the position of an entry in its buffer.
type Positions = Sequence[Value]


class Block(NamedTuple):
    """Consecutive entries along the vector axis: the first `size` of `lanes`."""

    lanes: Group
    size: int
    #: If it ends an axis whose length is known only at run time, it has only so many entries.
    n_left: Value | None = None

    @property
    def mask(self) -> Value:
        if self.n_left is not None:
            return self.lanes.first(self.n_left)
        if self.size == self.lanes.width:
            return EVERY_LANE
        bits = [lane < self.size for lane in range(self.lanes.width)]
        return self.lanes.from_bits(ir.Constant(self.lanes.vector(llvm_ir.BIT), bits))


class Assignment:
    def __init__(self, scalars: Scalars, statement: Assign) -> None:
        self.scalars, self.builder = scalars, scalars.builder
        target, source, self.reduction = statement
        self.views, self.operands = [*target.views, *source.views], source.operands
        self.element, self.axes = source.element, axes_of(statement)
        #: What a reduction has made of the terms so far.
        self.partial = operand(-1, source.dtype)

        self.bits = element_bits([source.dtype, *dtypes_of(self.operands)])
        cost = cost_of([self.element]) + bool(self.reduction)
        best = vector_axis(self.axes, cost, host().lanes(self.bits, 1))
        self.vector = (
            Axis(1, (0,) * len(self.views), False) if best is None else self.axes.pop(best)
        )
        registers = 2 if cost > COSTLY else 4
        if not isinstance(self.vector.length, int):  # Each width of vector has code of its own.
            registers = 2 if self.reduction and cost <= COSTLY and not self.vector.is_reduced else 1
        self.widest = 1 if best is None else host().lanes(self.bits, registers)

    def emit(self) -> None:
        self.addresses = [self.scalars.address(view.buffer) for view in self.views]
        start = [self.scalars.integer(view.start) for view in self.views]
        kept = [axis for axis in self.axes if not axis.is_reduced]
        if not self.reduction:
            self._nest(kept, start, lambda at: self._blocks(at, self._compute))
        elif kept and (isinstance(kept[-1].length, int) or self.reduction.is_product):
            self._nest(kept[:-1], start, lambda at: self._rows_together(kept[-1], at))
        else:
            self._nest(kept, start, lambda at: self._reduce([at]))

    def _moved(self, at: Positions, axis: Axis, count: Value) -> Positions:
        builder, integer = self.builder, self.scalars.integer
        pairs = zip(at, axis.strides, strict=True)
        return [x if s == 0 else builder.add(x, builder.mul(count, integer(s))) for x, s in pairs]

    def _nest(
        self, axes: Sequence[Axis], at: Positions, body: Callable[..., Value], *state: Value
    ) -> Sequence[Value]:
        """``state = body(positions, *state)`` for each index of `axes`."""
        if not axes:
            return body(at, *state)

        def turn(i: Value, *state: Value) -> Sequence[Value]:
            return self._nest(axes[1:], self._moved(at, axes[0], i), body, *state)

        return llvm_ir.for_range(self.builder, self.scalars.integer(axes[0].length), turn, state)

    def _chunks(
        self, axis: Axis, size: int, at: Positions, body: Callable[..., Value], *init: Value
    ) -> Sequence[Value]:
        """``state = body(positions, count, *state)`` for `size` entries at a time, and the rest.

        Only the `count` of a masked rest is a value of the function, and not a Python integer.
        """
        builder, length = self.builder, axis.length
        narrower = host().lanes(self.bits, 1) if axis is self.vector else 1
        state: Sequence[Value] = init

        def run(stop: Value, count: int, at: Positions, state: Sequence[Value]) -> Sequence[Value]:
            def turn(i: Value, *state: Value) -> Sequence[Value]:
                return body(self._moved(at, axis, i), count, *state)

            return llvm_ir.for_range(builder, stop, turn, state, count)

        if not isinstance(length, int):
            rest = llvm_ir.maximum(builder, self.scalars.integer(length), int64(0))
            for count in dict.fromkeys([size, min(size, narrower)]):
                whole = builder.sub(rest, builder.urem(rest, int64(count)))
                state = run(whole, count, at, state)
                at, rest = self._moved(at, axis, whole), builder.sub(rest, whole)
            if min(size, narrower) == 1:
                return state
            if not host().has_mask_registers:
                return run(rest, 1, at, state)
            # Were the mask not called unlikely, its setup would slow other lengths by a tenth.
            return llvm_ir.choose(
                builder,
                builder.icmp_signed(">=", rest, int64(MIN_MASKED)),
                lambda: body(at, rest, *state) or (),
                lambda: run(rest, 1, at, state),
                unlikely=True,
            )
        whole = length - length % size
        if whole:
            state = body(at, size, *state) if whole == size else run(int64(whole), size, at, state)
        if rest := length - whole:
            state = body(self._moved(at, axis, int64(whole)), rest, *(state or ()))
        return state

    def _block(self, count: int | Value, width: int = 0) -> Block:
        if not isinstance(count, int):
            return self._block(host().lanes(self.bits, 1), width)._replace(n_left=count)
        if not width:
            width = (
                1 if count == 1 else max(1 << (count - 1).bit_length(), host().lanes(self.bits, 1))
            )
        return Block(Group(self.scalars.frame, width, self.bits), count)

    def _blocks(self, at: Positions, body: Callable[[Positions, Block], None]) -> None:
        self._chunks(self.vector, self.widest, at, lambda at, count: body(at, self._block(count)))

    def _evaluate(
        self, expression: Variable, at: Positions, block: Block, *partial: Value
    ) -> Value:
        values = {x: self._load(i, at[i], block) for i, x in enumerate(self.operands, start=1)}
        values |= dict(zip([self.partial], partial, strict=False))
        return block.lanes.spread(
            self.scalars.evaluate(expression, values, block.lanes, block.mask)
        )

    def _compute(self, at: Positions, block: Block) -> None:
        self._store(at[0], block, self._evaluate(self.element, at, block))

    def _rows_together(self, axis: Axis, at: Positions) -> None:
        """Reduce several rows at once, so that their sums do not wait for each other."""
        registers = -(-min(usual(self.vector.length), self.widest) // host().lanes(self.bits, 1))
        is_costly = cost_of([self.element]) > COSTLY
        size = 1 if is_costly else min(max((host().n_registers - 4) // max(registers, 1) - 1, 1), 4)

        def rows(at: Positions, count: int) -> None:
            self._reduce([self._moved(at, axis, int64(i)) for i in range(count)])

        self._chunks(axis, size, at, rows)

    def _reduce(self, rows: Sequence[Positions]) -> None:
        """Reduce the terms of the entries at each of `rows`."""
        assert self.reduction is not None
        op, identity, _ = self.reduction
        reduced = [axis for axis in self.axes if axis.is_reduced]
        step = (fused_sum if op == ps.add else lambda *xs: call(op, *xs))(
            self.partial, self.element
        )
        zeros = [int64(0)] * len(self.views)

        def shifted(by: Positions) -> list[Positions]:
            return [list(map(self.builder.add, at, by)) for at in rows]

        def start(block: Block) -> list[Value]:
            return [block.lanes.spread(block.lanes.literal(identity))] * len(rows)

        def along_kept(shift: Positions, block: Block) -> None:
            def terms(by: Positions, *sums: Value) -> list[Value]:
                return [
                    self._evaluate(step, at, block, x)
                    for at, x in zip(shifted(by), sums, strict=True)
                ]

            sums = self._nest(reduced, shift, terms, *start(block))
            for at, value in zip(shifted(shift), sums, strict=True):
                self._store(at[0], block, value)

        if not self.vector.is_reduced:
            self._blocks(zeros, along_kept)
            return
        full = self._block(min(usual(self.vector.length), self.widest))

        def terms(by: Positions, count: int | Value, *sums: Value) -> list[Value]:
            block = self._block(count, full.lanes.width)
            return [
                block.lanes.select(block.mask, self._evaluate(step, at, block, x), x)
                for at, x in zip(shifted(by), sums, strict=True)
            ]

        def line(by: Positions, *sums: Value) -> Sequence[Value]:
            return self._chunks(self.vector, self.widest, by, terms, *sums)

        for at, value in zip(rows, self._nest(reduced, zeros, line, *start(full)), strict=True):
            self._store(at[0], self._block(1), self._across(op, value, full))

    def _across(self, op: ps.ScalarOp, value: Value, block: Block) -> Value:
        """Reduce the lanes of `value` to one, by halves."""
        lanes, width, dtype = block.lanes, block.lanes.width, self.partial.dtype
        if width == 1:
            return value
        other, half = operand(-2, dtype), 1 << (block.size - 1).bit_length()
        while half := half // 2:
            turned = shuffle(self.builder, value, value, [(i + half) % width for i in range(width)])
            values = {self.partial: value, other: turned}
            value = self.scalars.evaluate(call(op, self.partial, other), values, lanes, EVERY_LANE)
        first = self.builder.extract_element(lanes.to_memory(value, dtype), INT32(0))
        return lanes.from_memory(first, dtype)

    def _pointers(self, i: int, position: Value, block: Block) -> list[Value]:
        """One pointer to a vector if the entries are side by side, or else one to each entry."""
        builder, stride = self.builder, self.vector.strides[i]
        kind = llvm_ir.stored_type(self.views[i].buffer.dtype)
        first = llvm_ir.element_pointer(builder, self.addresses[i], kind, position)
        if block.size == 1 or stride == 0:
            return [first]
        if stride == 1:
            return [builder.bitcast(first, ir.VectorType(kind, block.size).as_pointer())]
        step, places = self.scalars.integer(stride), list(map(int64, range(block.size)))
        if block.n_left is not None:  # The spare lanes point to the last entry.
            last = builder.sub(block.n_left, int64(1))
            places = [llvm_ir.minimum(builder, place, last) for place in places]
        return [builder.gep(first, [builder.mul(step, place)]) for place in places]

    def _load(self, i: int, position: Value, block: Block) -> Value:
        builder, lanes, view = self.builder, block.lanes, self.views[i]
        if view.table:
            return self.scalars.table(view)
        if view.buffer is POSITIONS:
            if lanes.width == 1 or self.vector.strides[i] == 0:
                return position
            numbers = ir.Constant(lanes.vector(INT64), list(range(lanes.width)))
            step = lanes.spread(self.scalars.integer(self.vector.strides[i]))
            return builder.add(lanes.spread(position), builder.mul(numbers, step))
        pointers = self._pointers(i, position, block)
        if block.n_left is not None and self.vector.strides[i] == 1:
            spare = llvm_ir.filled(lanes.vector(llvm_ir.stored_type(view.buffer.dtype)), SPARE)
            value = llvm_ir.masked_load(builder, pointers[0], block.mask, spare)
            return lanes.from_memory(value, view.buffer.dtype)
        value, *others = (builder.load(x, align=1) for x in pointers)
        if others:
            entries, value = [value, *others], llvm_ir.filled(lanes.vector(value.type), SPARE)
            for lane, entry in enumerate(entries):
                value = builder.insert_element(value, entry, INT32(lane))
        elif llvm_ir.is_vector(value) and block.size < lanes.width:
            order = [min(lane, block.size) for lane in range(lanes.width)]
            value = shuffle(builder, value, llvm_ir.filled(value.type, SPARE), order)
        return lanes.from_memory(value, view.buffer.dtype)

    def _store(self, position: Value, block: Block, value: Value) -> None:
        builder, pointers = self.builder, self._pointers(0, position, block)
        value = block.lanes.to_memory(value, self.views[0].buffer.dtype)
        if len(pointers) > 1:
            # The last entry is stored after any spare lanes that point to it.
            for lane, pointer in reversed(list(enumerate(pointers))):
                builder.store(builder.extract_element(value, INT32(lane)), pointer, align=1)
        elif block.n_left is not None:
            llvm_ir.masked_store(builder, value, pointers[0], block.mask)
        else:
            value = shuffle(builder, value, value, range(block.size)) if block.size > 1 else value
            builder.store(value, pointers[0], align=1)
