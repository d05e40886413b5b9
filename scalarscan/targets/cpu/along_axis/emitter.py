"""The CPU kernel of a loop along an axis.

A task is a band of rows, taken a panel at a time. Work that does not wait for the state runs before
or after the steps, on a whole panel at once, just as an elementwise kernel runs on a tile.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from scalarscan._compat import Variable
from scalarscan.kernel.access import Write
from scalarscan.kernel.body import graph_of
from scalarscan.kernel.description import Kernel
from scalarscan.ops.graph import captured
from scalarscan.targets.cpu.along_axis.bands import Bands
from scalarscan.targets.cpu.along_axis.panels import Panel, View
from scalarscan.targets.cpu.along_axis.reduction import Reduction, summary_columns
from scalarscan.targets.cpu.along_axis.steps import Steps, lanes_across_rows
from scalarscan.targets.cpu.schedule.columns import Column, Operand
from scalarscan.targets.cpu.schedule.program import Program, ProgramBuilder
from scalarscan.targets.cpu.schedule.sums import add_up
from scalarscan.targets.cpu.schedule.tasks import Task
from scalarscan.targets.cpu.schedule.tiles import Tile
from scalarscan.targets.cpu.schedule.work import expected_cost
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import Value, int64
from scalarscan.targets.cpu.simd.machine import TILE, host
from scalarscan.targets.phases import Phases, bind

type Values = dict[Variable, Operand]


def emit_along_axis(kernel: Kernel, threads: int) -> Program:
    return _Emitter(kernel, threads).emit()


class _Emitter:
    def __init__(self, kernel: Kernel, threads: int) -> None:
        self.access, self.phases = kernel.access, Phases(kernel, host().definitions)
        self.body = self.phases.body
        self.program = program = ProgramBuilder(kernel.access)
        self.builder, self.frame, self.scratch = program.builder, program.frame, program.scratch
        self.position = {var: i for i, var in enumerate(self.body.operands)}
        self.cost = expected_cost(self.body.graph())
        self.bands = Bands(program, self.phases, self.cost, threads)
        self.length = self.bands.length

    def emit(self) -> Program:
        def prepare() -> Task:
            graph, reads = graph_of(self.phases.shared, ())
            inputs = [self.program.shared_value(self.position[var]) for var in reads]
            shared = bind(self.phases.shared, Group(self.frame).run(graph, inputs))
            return lambda number: self._band(number, shared)

        return self.program.finish(self.bands.count(), prepare, self.cost)

    def _band(self, number: Value, shared: Values) -> list[Value]:
        """Emit one band of rows from start to end, and return its terms of the sums."""
        builder, phases, body = self.builder, self.phases, self.body
        self.first_row, rows = self.bands.locate(number)
        # A panel leaves room in its columns for the lanes that overrun its last step.
        spare = builder.and_(builder.neg(rows), int64(lanes_across_rows(phases) - 1))
        room = builder.select(
            builder.icmp_signed("==", rows, int64(1)), int64(TILE), builder.sub(int64(TILE), spare)
        )
        steps = llvm_ir.minimum(builder, builder.udiv(room, rows), self.length)
        one_step, longest = Panel(int64(0), int64(1), rows), Panel(int64(0), steps, rows)

        per_row = self._computed(phases.per_row, shared, one_step)
        state = [self.scratch.column(var.dtype) for var in body.state]
        runs = summary_columns(self.scratch, phases)
        self._compute(body.init, state, shared | per_row, one_step)
        stepping = [*body.update, *phases.emitted.values(), *phases.second_pass.values()]
        stepping += [*body.summary.lifted, *body.summary.combined, *body.summary.applied]
        values = shared | self._along_rows(captured(stepping, shared | per_row), per_row, longest)

        zeros = [ir.DoubleType()(0)] * len(self.access.totals)
        with self.scratch.scope():
            totals = self._for_panels(
                longest, lambda panel: self._steps(panel, values, state, runs), zeros
            )

        final = shared | per_row | bind(body.state, state)
        self._write(body.results_of(Write.ROW), final, one_step)
        if phases.second_pass:
            settled = self._computed(phases.settled, final, one_step)
            values |= self._along_rows(phases.settled, settled, longest)
            self._for_panels(
                longest, lambda panel: self._write(phases.second_pass, values, panel), []
            )
        return totals

    def _for_panels(
        self, longest: Panel, emit: Callable[[Panel], list[Value]], totals: list[Value]
    ) -> list[Value]:
        builder = self.builder

        def one_panel(first: Value, *totals: Value) -> tuple[list[Value], Value]:
            steps = llvm_ir.minimum(builder, longest.steps, builder.sub(self.length, first))
            terms = emit(Panel(first, steps, longest.rows))
            first = builder.add(first, steps)
            sums = [builder.fadd(*pair) for pair in zip(totals, terms, strict=True)]
            return [first, *sums], builder.icmp_signed("<", first, self.length)

        is_long = builder.icmp_signed(">", self.length, int64(0))
        return llvm_ir.repeat(builder, is_long, [int64(0), *totals], one_panel)[1:]

    def _steps(
        self, panel: Panel, values: Values, state: list[Column], runs: list[list[Column]]
    ) -> list[Value]:
        phases = self.phases
        emitted = list(phases.emitted.values())
        values = self._with_inputs([*phases.prepared, *emitted], values, panel)
        values |= self._computed(phases.prepared, values, panel)
        columns = self._output_columns(phases.emitted, panel)
        destination = bind(emitted, columns)
        carried = {x: destination.get(x) or self.scratch.column(x.dtype) for x in phases.carried}
        end = self.builder.add(panel.first_step, panel.steps)
        is_last = self.builder.icmp_signed("==", end, self.length)
        within_rows = self.builder.icmp_signed("==", self.bands.size, int64(1))
        kind = Reduction if phases.is_reduction else Steps
        kind(self.frame, phases, values, state, carried, runs).run(panel, is_last, within_rows)
        return self._write(phases.emitted, values | carried, panel, columns)

    def _input(self, var: Variable) -> View:
        i = self.position[var]
        address, strides = self.program.inputs[i].address, self.program.strides(i)
        return self.bands.view(address, strides, self.first_row)

    def _output(self, j: int) -> View:
        address, strides = self.program.outputs[j].address, self.bands.output_strides(j)
        return self.bands.view(address, strides, self.first_row)

    def _with_inputs(self, expressions: Sequence[Variable], values: Values, panel: Panel) -> Values:
        """Add to `values` a column for each further operand that `expressions` read."""
        loaded = {}
        for var in captured(expressions, values):
            if var not in values and var in self.position:
                view = self._input(var)
                loaded[var] = view.column_for(panel, self.scratch.column(var.dtype))
                view.copy(panel, loaded[var], to_array=False)
        return values | loaded

    def _compute(
        self,
        expressions: Sequence[Variable],
        columns: Sequence[Column],
        values: Values,
        panel: Panel,
    ) -> None:
        pairs = [
            (x, to) for x, to in zip(expressions, columns, strict=True) if values.get(x) is not to
        ]
        if pairs:
            wanted = [x for x, _ in pairs]
            values = self._with_inputs(wanted, values, panel)
            graph, reads = graph_of(wanted, values)
            with self.scratch.scope():
                tile = Tile(self.frame, self.scratch, graph, [values[var] for var in reads])
                tile.run([to for _, to in pairs], self.builder.mul(panel.steps, panel.rows))

    def _computed(self, variables: Sequence[Variable], values: Values, panel: Panel) -> Values:
        values = self._with_inputs(variables, values, panel)
        found = {x: values[x] if x in values else self.scratch.column(x.dtype) for x in variables}
        self._compute(variables, list(found.values()), values, panel)
        return found

    def _along_rows(self, wanted: Sequence[Variable], per_row: Values, panel: Panel) -> Values:
        """Repeat each `wanted` column of `per_row` for every step of `panel`."""
        repeated = {var: self.scratch.column(var.dtype) for var in wanted if var in per_row}
        for var, column in repeated.items():
            View.of_rows(self.builder, per_row[var]).copy(panel, column, to_array=False)
        return repeated

    def _output_columns(self, results: dict[int, Variable], panel: Panel) -> list[Column]:
        spares = {j: self.scratch.column(var.dtype) for j, var in results.items()}
        return [
            spare if j in self.access.totals else self._output(j).column_for(panel, spare)
            for j, spare in spares.items()
        ]

    def _write(
        self,
        results: dict[int, Variable],
        values: Values,
        panel: Panel,
        columns: list[Column] | None = None,
    ) -> list[Value]:
        """Compute and store `results` for `panel`, and return its term of each total."""
        columns = columns or self._output_columns(results, panel)
        self._compute(list(results.values()), columns, values, panel)
        count, terms = self.builder.mul(panel.steps, panel.rows), []
        for j, column in zip(results, columns, strict=True):
            if j in self.access.totals:
                terms += add_up(self.builder, [column], count)
            else:
                self._output(j).copy(panel, column, to_array=True)
        return terms
