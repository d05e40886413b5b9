"""Advance the state over one block, whose prepared values are in columns."""

from collections.abc import Callable, Mapping, Sequence

from llvmlite import ir

from scalarscan._compat import Variable
from scalarscan.ops.primitives import is_float
from scalarscan.ops.recurrence import reading
from scalarscan.targets.cpu import llvm_ir
from scalarscan.targets.cpu.axis_blocks import Block
from scalarscan.targets.cpu.group import Frame, Group
from scalarscan.targets.cpu.llvm_ir import INT32, Value, int64
from scalarscan.targets.cpu.machine import host
from scalarscan.targets.cpu.tiles import EVERY_LANE, Column, Operand, Scratch
from scalarscan.targets.stages import Stages

#: Registers for each value. Independent rows, or pairs of a row, hide the latency of a step.
REGISTERS_ACROSS_ROWS = 2
REGISTERS_IN_PAIRS = 2

type Bindings = dict[Variable, Value]


def element_bits(stages: Stages) -> int:
    dtypes = [var.dtype for var in stages.loop.state]
    return max([32, *map(llvm_ir.bits, list(filter(is_float, dtypes)) or dtypes)])


def lanes_across_rows(stages: Stages) -> int:
    return host().lanes(element_bits(stages), REGISTERS_ACROSS_ROWS)


class Steps:
    """Reads `values`, updates the `state` of each row in place, and fills the `carried` columns."""

    def __init__(
        self,
        frame: Frame,
        scratch: Scratch,
        stages: Stages,
        values: Mapping[Variable, Operand],
        state: Sequence[Column],
        carried: Mapping[Variable, Column],
    ) -> None:
        self.frame, self.builder, self.scratch = frame, frame.builder, scratch
        self.stages, self.loop, self.summary = stages, stages.loop, stages.loop.summary
        self.values, self.state, self.carried = values, state, carried
        self.scalars = Group(frame, 1, 64)

    def run(self, block: Block) -> None:
        with self.builder.if_else(self.builder.icmp_signed("==", block.rows, int64(1))) as arms:
            with arms[0]:
                if not self.summary:
                    self._row_in_order(int64(0), block.steps)
                elif self.carried:
                    self._scan_row(block.steps)
                else:
                    self._reduce_row(block.steps)
            with arms[1]:
                self._across_rows(block)

    def _lanes(self, registers: int) -> Group:
        bits = element_bits(self.stages)
        self.frame.widths.append(width := host().lanes(bits, registers))
        return Group(self.frame, width, bits)

    def _load(self, lanes: Group, operand: Operand, index: Value) -> Value:
        if not isinstance(operand, Column):
            return operand
        if lanes is not self.scalars:
            return operand.load(lanes, index)
        value = self.builder.load(operand.at(self.builder, index), align=1)
        return lanes.from_memory(value, operand.dtype)

    def _store(
        self, lanes: Group, columns: Sequence[Column], index: Value, values: Sequence[Value]
    ) -> None:
        for column, value in zip(columns, values, strict=True):
            if lanes is not self.scalars:
                column.store(lanes, index, value)
            else:
                stored = lanes.to_memory(value, column.dtype)
                self.builder.store(stored, column.at(self.builder, index), align=1)

    def _evaluate(
        self,
        lanes: Group,
        expressions: Sequence[Variable],
        index: Value,
        mask: Value,
        bound: Bindings,
    ) -> list[Value]:
        graph, reads = reading(expressions, {*self.values, *bound})
        inputs = [
            bound[x] if x in bound else self._load(lanes, self.values[x], index) for x in reads
        ]
        results = lanes.run(graph, inputs, mask)
        return results if lanes is self.scalars else list(map(lanes.spread, results))

    def _combine(
        self, lanes: Group, earlier: Sequence[Value], later: Sequence[Value], mask: Value
    ) -> list[Value]:
        bound = _bind(self.summary.earlier, earlier) | _bind(self.summary.later, later)
        return self._evaluate(lanes, self.summary.combined, int64(0), mask, bound)

    def _apply(self, lanes: Group, state: Sequence[Value], run: Sequence[Value]) -> list[Value]:
        bound = _bind(self.loop.state, state) | _bind(self.summary.later, run)
        return self._evaluate(lanes, self.summary.applied, int64(0), EVERY_LANE, bound)

    def _in_order(self, lanes: Group, block: Block, row: Value, mask: Value) -> None:
        """Take the steps of `block`, counted within the columns, for the rows from `row` on."""
        builder, n = self.builder, len(self.state)
        expressions = [*self.loop.update, *self.carried]

        def step(t: Value, *state: Value) -> list[Value]:
            index = builder.add(row, builder.mul(builder.add(block.first_step, t), block.rows))
            results = self._evaluate(lanes, expressions, index, mask, _bind(self.loop.state, state))
            self._store(lanes, [*self.carried.values()], index, results[n:])
            return results[:n]

        start = [self._load(lanes, column, row) for column in self.state]
        self._store(lanes, self.state, row, llvm_ir.for_range(builder, block.steps, step, start))

    def _row_in_order(self, first: Value, steps: Value) -> None:
        self._in_order(self.scalars, Block(first, steps, int64(1)), int64(0), EVERY_LANE)

    def _across_rows(self, block: Block) -> None:
        builder, lanes = self.builder, self._lanes(REGISTERS_ACROSS_ROWS)
        last = builder.and_(builder.sub(block.rows, int64(1)), int64(-lanes.width))

        # The last group goes first: its spare lanes overlap the first rows of the next step.
        def one_group(offset: Value) -> None:
            row = builder.sub(last, offset)
            mask = lanes.first(builder.sub(block.rows, row))
            self._in_order(lanes, Block(int64(0), block.steps, block.rows), row, mask)

        llvm_ir.for_range(builder, block.rows, one_group, stride=lanes.width)

    def _scan_row(self, steps: Value) -> None:
        """Scan the summaries of each group of steps within its lanes (Hillis and Steele, 1986)."""
        builder, lanes, loop = self.builder, self._lanes(1), self.loop
        width = lanes.width

        def shifted(values: Value, fill: Value, distance: int) -> Value:
            order = [width + i if i < distance else i - distance for i in range(width)]
            return _shuffle(builder, values, lanes.spread(fill), order)

        def last_lane(values: Value, var: Variable) -> Value:
            value = builder.extract_element(lanes.to_memory(values, var.dtype), INT32(width - 1))
            return lanes.from_memory(value, var.dtype)

        def one_group(index: Value, *state: Value) -> list[Value]:
            runs = self._evaluate(lanes, self.summary.lifted, index, EVERY_LANE, {})
            for distance in (1 << level for level in range(width.bit_length() - 1)):
                reached = lanes.invert(lanes.first(int64(distance)))
                longer = self._combine(
                    lanes, [shifted(x, x, distance) for x in runs], runs, reached
                )
                runs = [lanes.select(reached, *pair) for pair in zip(longer, runs, strict=True)]
            after = self._apply(lanes, state, runs)
            before = [shifted(*pair, 1) for pair in zip(after, state, strict=True)]
            bound = _bind(loop.update, after) | _bind(loop.state, before)
            results = self._evaluate(lanes, [*self.carried], index, EVERY_LANE, bound)
            self._store(lanes, [*self.carried.values()], index, results)
            return [last_lane(*pair) for pair in zip(after, loop.state, strict=True)]

        whole = builder.and_(steps, int64(-width))
        self._with_state(
            lambda state: llvm_ir.for_range(builder, whole, one_group, state, stride=width)
        )
        self._row_in_order(whole, builder.sub(steps, whole))

    def _reduce_row(self, steps: Value) -> None:
        """Combine neighbours pairwise until one summary is left, which keeps the order."""
        builder, lanes, scalars = self.builder, self._lanes(REGISTERS_IN_PAIRS), self.scalars
        work = [self.scratch.column(var.dtype) for var in self.summary.lifted]

        def halve(count: Value, read: Callable[[Group, Value], list[Value]]) -> Value:
            pairs = builder.lshr(count, int64(1))
            unpaired = read(scalars, builder.sub(count, int64(1)))

            def one_group(index: Value) -> None:
                low = builder.shl(index, int64(1))
                halves = read(lanes, low), read(lanes, builder.add(low, int64(lanes.width)))
                earlier, later = (
                    [
                        _shuffle(builder, a, b, range(parity, 2 * lanes.width, 2))
                        for a, b in zip(*halves, strict=True)
                    ]
                    for parity in (0, 1)
                )
                mask = lanes.first(builder.sub(pairs, index))
                self._store(lanes, work, index, self._combine(lanes, earlier, later, mask))

            llvm_ir.for_range(builder, pairs, one_group, stride=lanes.width)
            self._store(scalars, work, pairs, unpaired)
            return builder.sub(count, pairs)

        def from_elements(group: Group, index: Value) -> list[Value]:
            return self._evaluate(group, self.summary.lifted, index, EVERY_LANE, {})

        def from_work(group: Group, index: Value) -> list[Value]:
            return [self._load(group, column, index) for column in work]

        def next_level(carried: list[Value]) -> tuple[list[Value], Value]:
            count = halve(carried[0], from_work)
            return [count], builder.icmp_signed(">", count, int64(1))

        count = halve(steps, from_elements)
        llvm_ir.repeat(builder, builder.icmp_signed(">", count, int64(1)), [count], next_level)
        self._with_state(lambda state: self._apply(scalars, state, from_work(scalars, int64(0))))

    def _with_state(self, advance: Callable[[list[Value]], list[Value]]) -> None:
        """Replace the state of the only row."""
        state = [self._load(self.scalars, column, int64(0)) for column in self.state]
        self._store(self.scalars, self.state, int64(0), advance(state))


def _bind(variables: Sequence[Variable], values: Sequence[Value]) -> Bindings:
    return dict(zip(variables, values, strict=True))


def _shuffle(builder: ir.IRBuilder, a: Value, b: Value, order: Sequence[int]) -> Value:
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(order))(list(order)))
