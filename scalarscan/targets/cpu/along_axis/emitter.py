"""The CPU kernel of a loop along an axis.

A task is a group of rows, taken a block at a time. Work that does not wait for the state runs on
whole blocks, as an elementwise kernel's does on tiles, before and after the steps themselves.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from scalarscan._compat import Variable
from scalarscan.kernel.access import Write
from scalarscan.kernel.body import graph_of
from scalarscan.kernel.description import Kernel
from scalarscan.ops.graph import captured
from scalarscan.targets.cpu.along_axis.blocks import Block, View
from scalarscan.targets.cpu.along_axis.grouping import Grouping
from scalarscan.targets.cpu.along_axis.reduction import Reduction, summary_columns
from scalarscan.targets.cpu.along_axis.steps import Steps, lanes_across_rows
from scalarscan.targets.cpu.schedule.columns import Column, Operand
from scalarscan.targets.cpu.schedule.program import Program, ProgramBuilder
from scalarscan.targets.cpu.schedule.sums import column_sum
from scalarscan.targets.cpu.schedule.tasks import Task
from scalarscan.targets.cpu.schedule.tiles import EVERY_LANE, Tile
from scalarscan.targets.cpu.schedule.work import expected_cost
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import Value, int64
from scalarscan.targets.cpu.simd.machine import TILE, host
from scalarscan.targets.stages import Stages

type Values = dict[Variable, Operand]


def emit_along_axis(kernel: Kernel, threads: int) -> Program:
    return _Emitter(kernel, threads).emit()


class _Emitter:
    def __init__(self, kernel: Kernel, threads: int) -> None:
        self.access = kernel.access
        self.stages = Stages(kernel, host().definitions)
        self.body = self.stages.body
        self.program = program = ProgramBuilder(kernel.access)
        self.builder, self.frame, self.scratch = program.builder, program.frame, program.scratch
        self.position = {var: i for i, var in enumerate(self.body.operands)}
        self.cost = expected_cost(self.body.graph())
        grouping = Grouping(program, self.stages, self.cost, threads)
        self.length, self.index, self.group_size = grouping.length, grouping.index, grouping.size()

    def emit(self) -> Program:
        def prepare() -> Task:
            graph, reads = graph_of(self.stages.shared, ())
            inputs = [self.program.first_element(self.position[var]) for var in reads]
            shared = Group(self.frame, 1, 64).run(graph, inputs, EVERY_LANE)
            return lambda task: self._group(
                task, dict(zip(self.stages.shared, shared, strict=True))
            )

        return self.program.finish(self.index.n_groups(self.group_size), prepare, self.cost)

    def _group(self, task: Value, shared: Values) -> list[Value]:
        """Emit one group of rows from start to end, and return its terms of the sums."""
        builder, stages, body = self.builder, self.stages, self.body
        first_row, rows = self.index.group(task, self.group_size)
        # A block leaves room for the spare lanes of its last step.
        spare = builder.and_(builder.neg(rows), int64(lanes_across_rows(stages) - 1))
        room = builder.select(
            builder.icmp_signed("==", rows, int64(1)), int64(TILE), builder.sub(int64(TILE), spare)
        )
        steps = llvm_ir.minimum(builder, builder.udiv(room, rows), self.length)
        one_step, longest = Block(int64(0), int64(1), rows), Block(int64(0), steps, rows)
        self.first_row = first_row

        per_row = self._computed(stages.per_row, shared, one_step)
        state = [self.scratch.column(var.dtype) for var in body.state]
        runs = summary_columns(self.scratch, stages)
        self._compute(body.init, state, shared | per_row, one_step)
        stepping = [*body.update, *stages.emitted.values(), *stages.second_pass.values()]
        stepping += [*body.summary.lifted, *body.summary.combined, *body.summary.applied]
        values = shared | self._along_rows(captured(stepping, shared | per_row), per_row, longest)

        zeros = [ir.DoubleType()(0)] * len(self.access.totals)
        with self.scratch.scope():
            totals = self._for_blocks(
                longest, lambda block: self._steps(block, values, state, runs), zeros
            )

        final = shared | per_row | dict(zip(body.state, state, strict=True))
        self._write(body.results_of(Write.ROW), final, one_step)
        if stages.second_pass:
            settled = self._computed(stages.settled, final, one_step)
            values |= self._along_rows(stages.settled, settled, longest)
            self._for_blocks(
                longest, lambda block: self._write(stages.second_pass, values, block), []
            )
        return totals

    def _for_blocks(
        self, longest: Block, emit: Callable[[Block], list[Value]], totals: list[Value]
    ) -> list[Value]:
        builder = self.builder

        def one_block(carried: list[Value]) -> tuple[list[Value], Value]:
            first, *totals = carried
            steps = llvm_ir.minimum(builder, longest.steps, builder.sub(self.length, first))
            terms = emit(Block(first, steps, longest.rows))
            first = builder.add(first, steps)
            totals = [builder.fadd(*pair) for pair in zip(totals, terms, strict=True)]
            return [first, *totals], builder.icmp_signed("<", first, self.length)

        is_long = builder.icmp_signed(">", self.length, int64(0))
        return llvm_ir.repeat(builder, is_long, [int64(0), *totals], one_block)[1:]

    def _steps(
        self, block: Block, values: Values, state: list[Column], runs: list[list[Column]]
    ) -> list[Value]:
        stages = self.stages
        emitted = list(stages.emitted.values())
        values = self._with_inputs([*stages.prepared, *emitted], values, block)
        values |= self._computed(stages.prepared, values, block)
        columns = self._output_columns(stages.emitted, block)
        destination = dict(zip(emitted, columns, strict=True))
        carried = {x: destination.get(x) or self.scratch.column(x.dtype) for x in stages.carried}
        end = self.builder.add(block.first_step, block.steps)
        is_last = self.builder.icmp_signed("==", end, self.length)
        within_rows = self.builder.icmp_signed("==", self.group_size, int64(1))
        if stages.is_reduction:
            Reduction(self.frame, stages, values, state, runs).run(block, is_last, within_rows)
        else:
            Steps(self.frame, stages, values, state, carried).run(block, is_last, within_rows)
        return self._write(stages.emitted, values | carried, block, columns)

    def _input(self, var: Variable) -> View:
        i = self.position[var]
        data, strides = self.program.inputs[i], self.program.strides(i)
        return self.index.view(data, strides, self.first_row, self.access.reverse)

    def _output(self, j: int) -> View:
        data = self.program.outputs[j]
        strides = self.index.dense_strides(
            data.dtype, has_axis=self.access.writes[j] is not Write.ROW
        )
        return self.index.view(data, strides, self.first_row, self.access.reverse)

    def _with_inputs(self, expressions: Sequence[Variable], values: Values, block: Block) -> Values:
        """`values`, and columns of the operands that `expressions` read besides."""
        loaded = {}
        for var in captured(expressions, values):
            if var not in values and var in self.position:
                view = self._input(var)
                loaded[var] = view.column_for(self.builder, block, self.scratch.column(var.dtype))
                view.copy(self.builder, block, loaded[var], to_array=False)
        return values | loaded

    def _compute(
        self,
        expressions: Sequence[Variable],
        columns: Sequence[Column],
        values: Values,
        block: Block,
    ) -> None:
        pairs = [
            (x, to) for x, to in zip(expressions, columns, strict=True) if values.get(x) is not to
        ]
        if pairs:
            wanted = [x for x, _ in pairs]
            values = self._with_inputs(wanted, values, block)
            graph, reads = graph_of(wanted, values)
            with self.scratch.scope():
                tile = Tile(self.frame, self.scratch, graph, [values[var] for var in reads])
                tile.run([to for _, to in pairs], self.builder.mul(block.steps, block.rows))

    def _computed(self, variables: Sequence[Variable], values: Values, block: Block) -> Values:
        values = self._with_inputs(variables, values, block)
        found = {x: values[x] if x in values else self.scratch.column(x.dtype) for x in variables}
        self._compute(variables, list(found.values()), values, block)
        return found

    def _along_rows(self, wanted: Sequence[Variable], per_row: Values, block: Block) -> Values:
        """Those of the columns with one value for each row that are `wanted`, for every step."""
        repeated = {var: self.scratch.column(var.dtype) for var in wanted if var in per_row}
        for var, column in repeated.items():
            View.of_rows(per_row[var]).copy(self.builder, block, column, to_array=False)
        return repeated

    def _output_columns(self, results: dict[int, Variable], block: Block) -> list[Column]:
        spares = {j: self.scratch.column(var.dtype) for j, var in results.items()}
        return [
            spare
            if j in self.access.totals
            else self._output(j).column_for(self.builder, block, spare)
            for j, spare in spares.items()
        ]

    def _write(
        self,
        results: dict[int, Variable],
        values: Values,
        block: Block,
        columns: list[Column] | None = None,
    ) -> list[Value]:
        """Compute and store `results` for `block`, and return the sums of those that are summed."""
        columns = columns or self._output_columns(results, block)
        self._compute(list(results.values()), columns, values, block)
        count, terms = self.builder.mul(block.steps, block.rows), []
        for j, column in zip(results, columns, strict=True):
            if j in self.access.totals:
                terms.append(column_sum(self.frame, column, count))
            else:
                self._output(j).copy(self.builder, block, column, to_array=True)
        return terms
