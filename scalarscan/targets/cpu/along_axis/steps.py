"""Advance the state over one panel, whose prepared values are in columns."""

from collections.abc import Mapping, Sequence
from functools import reduce

from scalarscan._compat import Variable
from scalarscan.kernel.body import graph_of
from scalarscan.ops.graph import captured, dtypes_of
from scalarscan.targets.cpu.along_axis.panels import Panel
from scalarscan.targets.cpu.schedule.columns import Column, Operand
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import Frame
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.lanes import EVERY_LANE
from scalarscan.targets.cpu.simd.llvm_ir import INT32, Value, int64
from scalarscan.targets.cpu.simd.machine import element_bits, host
from scalarscan.targets.cpu.simd.shuffles import collect, deal, shuffle
from scalarscan.targets.phases import Phases, bind

#: Each value spans this many registers, so that independent rows hide the latency of a step.
REGISTERS_ACROSS_ROWS = 2
#: With more steps for each lane, scans across the lanes are rarer, but loads come in longer bursts.
SCAN_STEPS_PER_LANE = 4
#: Each vector load prefetches the memory this far ahead of it.
PREFETCH_BYTES = 4096
FIRST_ROW = int64(0)

type Bindings = dict[Variable, Value]


def _lane_bits(phases: Phases) -> int:
    return element_bits(dtypes_of(phases.body.state))


def lanes_across_rows(phases: Phases) -> int:
    return host().lanes(_lane_bits(phases), REGISTERS_ACROSS_ROWS)


class Steps:
    """Reads `values`, updates the `state` of each row in place, and fills the `carried` columns.

    Only a `Reduction` uses `summaries`, which come from `summary_columns`.
    """

    def __init__(
        self,
        frame: Frame,
        phases: Phases,
        values: Mapping[Variable, Operand],
        state: Sequence[Column],
        carried: Mapping[Variable, Column],
        summaries: Sequence[Sequence[Column]],
    ) -> None:
        self.frame, self.builder = frame, frame.builder
        self.phases, self.body, self.summary = phases, phases.body, phases.body.summary
        self.values, self.state, self.carried = values, state, carried
        self.runs, *self.levels = summaries
        self.scalars = Group(frame)
        #: The columns that may be an array's own memory. The others were just written.
        self.inputs = [values[x] for x in phases.running if x in values]

    def run(self, panel: Panel, is_last: Value, within_rows: Value) -> None:
        """Take the steps of `panel`. If `within_rows`, every band is a single row.

        Otherwise a row that is left over takes its steps as the others do, so that it rounds alike.
        """
        builder = self.builder
        if self.phases.has_one_row:  # The code for several would take most of the time to compile.
            self._one_row(panel, is_last, within_rows)
            return
        with builder.if_else(builder.icmp_signed("==", panel.rows, int64(1))) as (one, several):
            with one:
                self._one_row(panel, is_last, within_rows)
            with several:
                self._across_rows(panel, is_last)

    def _one_row(self, panel: Panel, is_last: Value, within_rows: Value) -> None:
        builder, taken = self.builder, int64(0)
        if self.summary:
            [taken] = llvm_ir.choose(
                builder, within_rows, lambda: [self._scan_row(panel.steps)], lambda: [int64(0)]
            )
        rest = Panel(taken, builder.sub(panel.steps, taken), int64(1))
        self._in_order(self.scalars, rest, int64(0), EVERY_LANE)

    def _lanes(self, registers: int) -> Group:
        bits = _lane_bits(self.phases)
        self.frame.widths.append(width := host().lanes(bits, registers))
        return Group(self.frame, width, bits)

    def _load(self, lanes: Group, operand: Operand, index: Value) -> Value:
        if not isinstance(operand, Column):
            return operand
        if lanes is not self.scalars and operand in self.inputs:
            operand.prefetch(lanes, index, PREFETCH_BYTES)
        return operand.load(lanes, index)

    def _store(
        self, lanes: Group, columns: Sequence[Column], index: Value, values: Sequence[Value]
    ) -> None:
        for column, value in zip(columns, values, strict=True):
            column.store(lanes, index, value)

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
        return list(map(lanes.spread, lanes.run(graph, inputs, mask)))

    def _combine(
        self,
        lanes: Group,
        earlier: Sequence[Value],
        later: Sequence[Value],
        mask: Value,
        row: Value = FIRST_ROW,
    ) -> list[Value]:
        bound = bind(self.summary.earlier, earlier) | bind(self.summary.later, later)
        return self._evaluate(lanes, self.summary.combined, row, mask, bound)

    def _apply(
        self, lanes: Group, state: Sequence[Value], run: Sequence[Value], row: Value, mask: Value
    ) -> list[Value]:
        bound = bind(self.body.state, state) | bind(self.summary.later, run)
        return self._evaluate(lanes, self.summary.applied, row, mask, bound)

    def _in_order(self, lanes: Group, panel: Panel, row: Value, mask: Value) -> None:
        """Take `panel`'s steps for the rows from `row` on. Its first step indexes the columns."""
        builder, n = self.builder, len(self.state)
        expressions = [*self.body.update, *self.carried]

        def step(t: Value, *state: Value) -> list[Value]:
            index = builder.add(row, builder.mul(builder.add(panel.first_step, t), panel.rows))
            results = self._evaluate(lanes, expressions, index, mask, bind(self.body.state, state))
            self._store(lanes, [*self.carried.values()], index, results[n:])
            return results[:n]

        start = [self._load(lanes, column, row) for column in self.state]
        self._store(lanes, self.state, row, llvm_ir.for_range(builder, panel.steps, step, start))

    def _across_rows(self, panel: Panel, is_last: Value) -> None:
        builder, lanes = self.builder, self._lanes(REGISTERS_ACROSS_ROWS)
        # If the rows fill several groups of lanes, all groups take one step before any takes the
        # next. That goes through memory in order. It also overwrites whatever the spare lanes of
        # one step stored over the first rows of the next step.
        is_alone = builder.icmp_signed("<=", panel.rows, int64(lanes.width))
        steps = builder.select(is_alone, panel.steps, int64(1))

        def one_turn(first_step: Value) -> None:
            def one_group(row: Value) -> None:
                mask = lanes.in_range(row, panel.rows)
                self._in_order(lanes, Panel(first_step, steps, panel.rows), row, mask)

            llvm_ir.for_range(builder, panel.rows, one_group, stride=lanes.width)

        llvm_ir.for_range(builder, builder.select(is_alone, int64(1), panel.steps), one_turn)

    def _scan_row(self, steps: Value) -> Value:
        """Take as many of one row's `steps` as fill whole groups of lanes, and return their number.

        Each lane summarises a few consecutive steps. A scan of the summaries across the lanes gives
        each lane its first state, from which it then takes its steps.
        """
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
            lifted = (
                self._evaluate(lanes, self.summary.lifted, index, EVERY_LANE, x) for x in elements
            )
            runs = reduce(lambda a, b: self._combine(lanes, a, b, EVERY_LANE), lifted)
            for distance in (1 << level for level in range(width.bit_length() - 1)):
                reached = lanes.invert(lanes.first(int64(distance)))
                earlier = [shifted(x, x, distance) for x in runs]
                longer = self._combine(lanes, earlier, runs, reached)
                runs = [lanes.select(reached, *pair) for pair in zip(longer, runs, strict=True)]
            after = self._apply(lanes, state, runs, FIRST_ROW, EVERY_LANE)

            current, carried = [shifted(*pair, 1) for pair in zip(after, state, strict=True)], []
            for element in elements:
                bound = element | bind(body.state, current)
                results = self._evaluate(lanes, stepping, index, EVERY_LANE, bound)
                current = results[:n]
                carried.append(results[n:])
            transposed = zip(*carried, strict=True)
            for column, by_step in zip(self.carried.values(), transposed, strict=True):
                for start, values in zip(starts, collect(builder, by_step), strict=True):
                    column.store(lanes, start, values)
            return [shuffle(builder, values, values, [width - 1] * width) for values in after]

        whole = builder.and_(steps, int64(-n_steps * width))
        start = [lanes.spread(self._load(self.scalars, x, FIRST_ROW)) for x in self.state]
        final = llvm_ir.for_range(builder, whole, one_group, start, n_steps * width)
        final = [_first_lane(lanes, *pair) for pair in zip(final, body.state, strict=True)]
        self._store(self.scalars, self.state, FIRST_ROW, final)
        return whole


def _first_lane(lanes: Group, values: Value, var: Variable) -> Value:
    value = lanes.builder.extract_element(lanes.to_memory(values, var.dtype), INT32(0))
    return lanes.from_memory(value, var.dtype)
