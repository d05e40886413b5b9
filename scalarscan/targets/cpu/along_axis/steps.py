"""Advance the state over one block, whose prepared values are in columns."""

from collections.abc import Mapping, Sequence
from functools import reduce

from scalarscan._compat import Variable
from scalarscan.kernel.body import graph_of
from scalarscan.ops.graph import captured, dtypes_of
from scalarscan.targets.cpu.along_axis.blocks import Block
from scalarscan.targets.cpu.schedule.columns import CACHE_LINE, Column, Operand
from scalarscan.targets.cpu.schedule.tiles import EVERY_LANE
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import Frame
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import INT32, Value, int64
from scalarscan.targets.cpu.simd.machine import element_bits, host
from scalarscan.targets.cpu.simd.shuffles import collect, deal, shuffle
from scalarscan.targets.stages import Stages

#: Registers for each value. Independent rows hide the latency of a step.
REGISTERS_ACROSS_ROWS = 2
#: More steps make the scan across lanes rarer, but ask for memory in longer bursts.
SCAN_STEPS_PER_LANE = 4
#: How far ahead of a load its memory is asked for.
PREFETCH_BYTES = 4096
FIRST_ROW = int64(0)

type Bindings = dict[Variable, Value]


def _lane_bits(stages: Stages) -> int:
    return element_bits(dtypes_of(stages.body.state))


def lanes_across_rows(stages: Stages) -> int:
    return host().lanes(_lane_bits(stages), REGISTERS_ACROSS_ROWS)


class Steps:
    """Reads `values`, updates the `state` of each row in place, and fills `carried` columns."""

    def __init__(
        self,
        frame: Frame,
        stages: Stages,
        values: Mapping[Variable, Operand],
        state: Sequence[Column],
        carried: Mapping[Variable, Column],
    ) -> None:
        self.frame, self.builder = frame, frame.builder
        self.stages, self.body, self.summary = stages, stages.body, stages.body.summary
        self.values, self.state, self.carried = values, state, carried
        self.scalars = Group(frame, 1, 64)

    def run(self, block: Block, is_last: Value, within_rows: Value) -> None:
        """Unless all rows run `within_rows`, a lone one runs as the others do, to round alike."""
        builder = self.builder
        with builder.if_else(builder.icmp_signed("==", block.rows, int64(1))) as (one, several):
            with one:
                self._one_row(block, is_last, within_rows)
            with several:
                self._across_rows(block, is_last)

    def _one_row(self, block: Block, is_last: Value, within_rows: Value) -> None:
        builder, taken = self.builder, int64(0)
        if self.summary:
            [taken] = llvm_ir.choose(
                builder, within_rows, lambda: [self._scan_row(block.steps)], lambda: [int64(0)]
            )
        rest = Block(taken, builder.sub(block.steps, taken), int64(1))
        self._in_order(self.scalars, rest, int64(0), EVERY_LANE)

    def _lanes(self, registers: int) -> Group:
        bits = _lane_bits(self.stages)
        self.frame.widths.append(width := host().lanes(bits, registers))
        return Group(self.frame, width, bits)

    def _load(self, lanes: Group, operand: Operand, index: Value) -> Value:
        if not isinstance(operand, Column):
            return operand
        if lanes is not self.scalars:
            _prefetch(lanes, operand, index)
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
        graph, reads = graph_of(expressions, {*self.values, *bound})
        inputs = [
            bound[x] if x in bound else self._load(lanes, self.values[x], index) for x in reads
        ]
        results = lanes.run(graph, inputs, mask)
        return results if lanes is self.scalars else list(map(lanes.spread, results))

    def _combine(
        self,
        lanes: Group,
        earlier: Sequence[Value],
        later: Sequence[Value],
        mask: Value,
        row: Value = FIRST_ROW,
    ) -> list[Value]:
        bound = _bind(self.summary.earlier, earlier) | _bind(self.summary.later, later)
        return self._evaluate(lanes, self.summary.combined, row, mask, bound)

    def _apply(
        self, lanes: Group, state: Sequence[Value], run: Sequence[Value], row: Value, mask: Value
    ) -> list[Value]:
        bound = _bind(self.body.state, state) | _bind(self.summary.later, run)
        return self._evaluate(lanes, self.summary.applied, row, mask, bound)

    def _in_order(self, lanes: Group, block: Block, row: Value, mask: Value) -> None:
        """Take the steps of `block`, counted within the columns, for the rows from `row` on."""
        builder, n = self.builder, len(self.state)
        expressions = [*self.body.update, *self.carried]

        def step(t: Value, *state: Value) -> list[Value]:
            index = builder.add(row, builder.mul(builder.add(block.first_step, t), block.rows))
            results = self._evaluate(lanes, expressions, index, mask, _bind(self.body.state, state))
            self._store(lanes, [*self.carried.values()], index, results[n:])
            return results[:n]

        start = [self._load(lanes, column, row) for column in self.state]
        self._store(lanes, self.state, row, llvm_ir.for_range(builder, block.steps, step, start))

    def _across_rows(self, block: Block, is_last: Value) -> None:
        builder, lanes = self.builder, self._lanes(REGISTERS_ACROSS_ROWS)
        # Several groups take one step each in turn, which goes through memory in order. So the
        # spare lanes of a step, which overlap the first rows of the next, are overwritten.
        is_alone = builder.icmp_signed("<=", block.rows, int64(lanes.width))
        steps = builder.select(is_alone, block.steps, int64(1))

        def one_turn(first_step: Value) -> None:
            def one_group(row: Value) -> None:
                mask = lanes.first(builder.sub(block.rows, row))
                self._in_order(lanes, Block(first_step, steps, block.rows), row, mask)

            llvm_ir.for_range(builder, block.rows, one_group, stride=lanes.width)

        llvm_ir.for_range(builder, builder.select(is_alone, int64(1), block.steps), one_turn)

    def _scan_row(self, steps: Value) -> Value:
        """Each lane summarises a few steps, then takes them from the state that a scan gives."""
        builder, lanes, body = self.builder, self._lanes(1), self.body
        width, n, n_steps = lanes.width, len(self.state), SCAN_STEPS_PER_LANE
        stepping = [*body.update, *self.carried]
        reads = captured([*stepping, *self.summary.lifted], self.values)
        columns = {x: self.values[x] for x in reads if isinstance(self.values.get(x), Column)}

        def shifted(values: Value, fill: Value, distance: int) -> Value:
            order = [width + i if i < distance else i - distance for i in range(width)]
            return shuffle(builder, values, lanes.spread(fill), order)

        def one_group(index: Value, *state: Value) -> list[Value]:
            starts = [builder.add(index, int64(k * width)) for k in range(n_steps)]
            dealt = {
                var: deal(builder, [self._load(lanes, column, start) for start in starts])
                for var, column in columns.items()
            }
            elements = [{var: dealt[var][k] for var in dealt} for k in range(n_steps)]
            runs = reduce(
                lambda earlier, later: self._combine(lanes, earlier, later, EVERY_LANE),
                (
                    self._evaluate(lanes, self.summary.lifted, index, EVERY_LANE, x)
                    for x in elements
                ),
            )
            for distance in (1 << level for level in range(width.bit_length() - 1)):
                reached = lanes.invert(lanes.first(int64(distance)))
                earlier = [shifted(x, x, distance) for x in runs]
                longer = self._combine(lanes, earlier, runs, reached)
                runs = [lanes.select(reached, *pair) for pair in zip(longer, runs, strict=True)]
            after = self._apply(lanes, state, runs, FIRST_ROW, EVERY_LANE)

            current, carried = [shifted(*pair, 1) for pair in zip(after, state, strict=True)], []
            for element in elements:
                bound = element | _bind(body.state, current)
                results = self._evaluate(lanes, stepping, index, EVERY_LANE, bound)
                current = results[:n]
                carried.append(results[n:])
            for column, by_step in zip(
                self.carried.values(), zip(*carried, strict=True), strict=True
            ):
                for start, values in zip(starts, collect(builder, by_step), strict=True):
                    column.store(lanes, start, values)
            return [shuffle(builder, values, values, [width - 1] * width) for values in after]

        whole = builder.and_(steps, int64(-n_steps * width))
        start = [lanes.spread(self._load(self.scalars, x, FIRST_ROW)) for x in self.state]
        final = llvm_ir.for_range(builder, whole, one_group, start, n_steps * width)
        final = [_first_lane(lanes, *pair) for pair in zip(final, body.state, strict=True)]
        self._store(self.scalars, self.state, FIRST_ROW, final)
        return whole


def _prefetch(lanes: Group, column: Column, index: Value) -> None:
    """A column may be an array's own memory, and the steps are too long to wait for it."""
    address = column.at(lanes.builder, index)
    for offset in range(0, lanes.width * llvm_ir.bits(column.dtype) // 8, CACHE_LINE):
        llvm_ir.prefetch(lanes.builder, address, int64(PREFETCH_BYTES + offset))


def _bind(variables: Sequence[Variable], values: Sequence[Value]) -> Bindings:
    return dict(zip(variables, values, strict=True))


def _first_lane(lanes: Group, values: Value, var: Variable) -> Value:
    value = lanes.builder.extract_element(lanes.to_memory(values, var.dtype), INT32(0))
    return lanes.from_memory(value, var.dtype)
