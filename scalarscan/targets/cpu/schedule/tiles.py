"""Run a scalar graph on a tile of elements, as stages that pass columns through scratch memory.

Each loop is a stage with its own lane count, and so is each look-up. A costly
branch sorts the elements by its predicate and runs each arm on a dense tile of its own, so that no
group of lanes runs both.
"""

from collections.abc import Mapping, Sequence

from scalarscan._compat import Apply, Constant, Graph, Variable, toposort
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.branch import Branch, Unlikely
from scalarscan.ops.cost import op_cost
from scalarscan.ops.dataflow import loop_varies, per_element, used_variables
from scalarscan.ops.graph import captured
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.tables import Lookup
from scalarscan.targets.cpu.schedule.columns import Column, Operand, Scratch
from scalarscan.targets.cpu.schedule.order import frugal_order
from scalarscan.targets.cpu.schedule.rounds import Rounds, needs_rounds
from scalarscan.targets.cpu.schedule.selection import scatter_all, select
from scalarscan.targets.cpu.schedule.tables import look_up
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import Frame
from scalarscan.targets.cpu.simd.group import Group, is_cheap, is_gated_limit
from scalarscan.targets.cpu.simd.lanes import EVERY_LANE
from scalarscan.targets.cpu.simd.llvm_ir import Value, int64
from scalarscan.targets.cpu.simd.machine import element_bits, host, registers_per_value

#: A branch that costs less than this computes both arms in registers, which beats moving elements.
MIN_SORTED_COST = 120
#: A loop, or a stage of this many instructions, has time to prefetch and to clear its spare lanes.
MIN_LONG_STAGE = 50


class Tile:
    """Emits `graph` for the first `count` elements of its operands. `count` is at least 1."""

    def __init__(
        self, frame: Frame, scratch: Scratch, graph: Graph, inputs: Sequence[Operand]
    ) -> None:
        """Emit the work that all elements share. The rest of the graph is left for `run`."""
        self.frame, self.builder, self.scratch, self.graph = frame, frame.builder, scratch, graph
        self.used = used_variables(graph)
        self.varying = per_element(graph, tuple(isinstance(x, Column) for x in inputs))
        self.values: dict[Variable, Operand] = dict(zip(graph.inputs, inputs, strict=True))
        self.scalars = Group(frame)
        self.destination: dict[Variable, Column] = {}
        self.upcoming: Sequence[Column] = ()
        self.pending = []
        for node in graph.toposort():
            if self.varying.isdisjoint(node.inputs):
                operands = list(map(self._operand, node.inputs))
                results = self.scalars.visit(node, operands, EVERY_LANE, self.used)
                self.values.update(zip(node.outputs, results, strict=True))
            else:
                self.pending.append(node)

    def relocate(self, columns: Mapping[Column, Column]) -> None:
        """Read each input whose column is a key of `columns` from the column that it maps to."""
        for var in self.graph.inputs:
            if isinstance(operand := self.values[var], Column):
                self.values[var] = columns.get(operand, operand)

    def run(
        self, outputs: Sequence[Column | None], count: Value, upcoming: Sequence[Column] = ()
    ) -> list[Operand]:
        """Return where each output is: in its column of `outputs`, or for None wherever it fell.

        Long stages prefetch `count` elements of each `upcoming` column while they compute.
        """
        self.upcoming = upcoming
        pairs = list(zip(self.graph.outputs, outputs, strict=True))
        self.destination = {var: column for var, column in pairs if column}
        for node in [node for node in self.pending if _is_stage(node)]:
            gate = self._gate(node)
            members = [node] if gate is None else [gate, node]
            needs = [var for member in members for var in member.inputs if var.owner not in members]
            self._stage(self._producers(needs), count)
            if isinstance(node.op, Branch):
                self._sorted_branch(node, count)
            elif isinstance(node.op, Lookup):
                self._look_up(node, count)
            elif needs_rounds(node, self.varying):
                self._rounds(members, count)
            else:
                self._stage(members, count)
        copies = [(var, to) for var, to in pairs if to and self._place_of(var) is not to]
        self._stage(self._producers(self.graph.outputs), count, copies)
        return [to or self._operand(var) for var, to in pairs]

    def _place_of(self, output: Variable) -> Operand | None:
        """Where `output` is now, or where its stage will put it. None for a constant."""
        if output in self.values:
            return self.values[output]
        return self.destination[output] if output.owner else None

    def _operand(self, var: Variable) -> Operand:
        return self.scalars.literal(var) if isinstance(var, Constant) else self.values[var]

    def _producers(self, variables: Sequence[Variable]) -> list[Apply]:
        return list(toposort(variables, blockers=self.values))

    def _gate(self, node: Apply) -> Apply | None:
        """The node that gives a while loop its step count, which belongs in the loop's stage."""
        source = node.inputs[0].owner
        only_counts = isinstance(node.op, ScalarLoop) and node.inputs[0] not in node.inputs[1:]
        return source if only_counts and source in self.pending and is_gated_limit(source) else None

    def _columns_for(self, nodes: Sequence[Apply]) -> dict[Variable, Column]:
        """Remove `nodes` from `pending`, and find a column for each result that is read later."""
        done = set(nodes)
        self.pending = [node for node in self.pending if node not in done]
        later = {*self.graph.outputs, *(var for node in self.pending for var in node.inputs)}
        return {
            var: self.destination.get(var) or self.scratch.column(var.dtype)
            for node in nodes
            for var in node.outputs
            if var in later
        }

    def _stage(
        self, nodes: list[Apply], count: Value, copies: Sequence[tuple[Variable, Column]] = ()
    ) -> None:
        """Compute `nodes` in one pass over the tile, a group of lanes at a time."""
        results = self._columns_for(nodes)
        stores = [*results.items(), *copies]
        if not stores:
            return
        lanes = self._lanes_for(nodes, [var for var, _ in stores])
        is_long = len(nodes) >= MIN_LONG_STAGE or any(map(_is_stage, nodes))

        def one_group(start: Value) -> None:
            registers: dict[Variable, Value] = {}
            mask = lanes.in_range(start, count)

            def load(column: Column) -> Value:
                return (
                    column.load_padded(lanes, start, mask) if is_long else column.load(lanes, start)
                )

            def read(var: Variable) -> Value:
                if var not in registers:
                    operand = self._operand(var)
                    registers[var] = load(operand) if isinstance(operand, Column) else operand
                return registers[var]

            for column in self.upcoming if is_long else ():
                column.prefetch(lanes, start)
            for node in frugal_order(nodes) if host().is_short_of_registers else nodes:
                values = lanes.visit(node, list(map(read, node.inputs)), mask, self.used)
                registers.update(zip(node.outputs, values, strict=True))
            for var, column in stores:
                column.store(lanes, start, read(var))

        llvm_ir.for_range(self.builder, count, one_group, stride=lanes.width)
        self.values.update(results)

    def _look_up(self, node: Apply, count: Value) -> None:
        operands, results = list(map(self._operand, node.inputs)), self._columns_for([node])

        def load(scalars: list[Value]) -> Value:
            return self.scalars.visit(node, scalars, EVERY_LANE, self.used)[0]

        look_up(self.builder, load, operands, results[node.outputs[0]], count)
        self.values.update(results)

    def _rounds(self, nodes: list[Apply], count: Value) -> None:
        reads = [var for node in nodes for var in node.inputs if var.owner not in nodes]
        operands = {var: self._operand(var) for var in reads}
        results = self._columns_for(nodes)
        lanes = self._lanes_for(nodes, list(results))
        with self.scratch.scope():
            Rounds(lanes, self.scratch, nodes, operands, results, self.used).run(count)
        self.values.update(results)

    def _lanes_for(self, nodes: list[Apply], results: list[Variable]) -> Group:
        variables = [*results, *(var for node in nodes for var in node.inputs)]
        dtypes = {var.dtype for var in variables if var in self.varying}
        size, state, lockstep = len(nodes), 0, True
        for node in nodes:
            for body in getattr(node.op, "inner_graphs", {}).values():
                size += 0 if isinstance(node.op, Unlikely) else sum(1 for _ in nested_nodes(body))
            if isinstance(node.op, ScalarLoop):
                members, length = loop_varies(node.op, [var in self.varying for var in node.inputs])
                state, lockstep = max(sum(members), 1), not length
                dtypes |= {
                    t for t, varies in zip(node.op.output_dtypes, members, strict=False) if varies
                }
        bits = element_bits(dtypes)
        columns = len({*results, *(var for var in variables if var in self.values)} & self.varying)
        width = host().lanes(bits, registers_per_value(size, state, lockstep, columns))
        self.frame.widths.append(width)
        return Group(self.frame, width, bits)

    def _sorted_branch(self, node: Apply, count: Value) -> None:
        results = self._columns_for([node])
        outputs = [results.get(var) or self.scratch.column(var.dtype) for var in node.outputs]
        pred, *args = map(self._operand, node.inputs)
        builder, arms = self.builder, node.op.arms

        def dense(arm: Graph) -> tuple[()]:
            with self.scratch.scope():
                Tile(self.frame, self.scratch, arm, args).run(outputs, count, self.upcoming)
            return ()

        if not isinstance(pred, Column):
            llvm_ir.choose(builder, pred, lambda: dense(arms[0]), lambda: dense(arms[1]))
        else:
            # A cheap arm runs first, for every element. The other arm then overwrites the results
            # of the elements that take it.
            for arm in filter(is_cheap, arms):
                dense(arm)
            with self.scratch.scope():
                cases = zip((True, False), arms, strict=True)
                costly = {taken: arm for taken, arm in cases if not is_cheap(arm)}
                self._sparse(costly, pred, args, outputs, count)
        self.values.update(results)

    def _sparse(
        self,
        arms: Mapping[bool, Graph],
        pred: Column,
        args: list[Operand],
        outputs: list[Column],
        count: Value,
    ) -> None:
        """Run each of `arms` on the elements that take it: gather, compute, scatter."""
        builder, scratch = self.builder, self.scratch
        selections = [select(scratch, pred, taken, count) for taken in arms]
        first = selections[0].size
        is_mixed = builder.and_(*(builder.icmp_signed("!=", first, n) for n in (int64(0), count)))

        def packed(column: Column) -> Column:
            return column.unless(builder, is_mixed, scratch.column(column.dtype))

        results, done = [list(map(packed, outputs)) for _ in arms], int64(0)
        for arm, selection, columns in zip(arms.values(), selections, results, strict=True):
            reads = set(captured(arm.outputs, ()))
            with (
                scratch.scope(),
                builder.if_then(builder.icmp_signed(">", selection.size, int64(0))),
            ):
                inputs = [
                    packed(x) if isinstance(x, Column) and var in reads else x
                    for var, x in zip(arm.inputs, args, strict=True)
                ]
                pairs = [(x, y) for x, y in zip(args, inputs, strict=True) if x is not y]
                with builder.if_then(is_mixed):
                    selection.gather(pairs)
                upcoming = [column.after(builder, done) for column in self.upcoming]
                Tile(self.frame, scratch, arm, inputs).run(columns, selection.size, upcoming)
            done = selection.size
        with builder.if_then(is_mixed):
            scatter_all(selections, outputs, results)


def regroups_elements(graph: Graph) -> bool:
    """Whether `graph` has a loop or a sorted branch, which fill their lanes from a long tile."""
    return any(_is_stage(node) and not isinstance(node.op, Lookup) for node in graph.toposort())


def _is_stage(node: Apply) -> bool:
    op = node.op
    if isinstance(op, Branch):
        return not isinstance(op, Unlikely) and op_cost(op) >= MIN_SORTED_COST
    return isinstance(op, ScalarLoop | Lookup)
