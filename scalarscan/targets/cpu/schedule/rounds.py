"""Run a loop whose length differs between elements in rounds, regrouping them after each.

A group of lanes waits for its slowest element, so one long element in every group would make all
of them long. A round takes every group to the same step at most, and the unfinished elements are
then packed into full groups for the next. Unlike refilling single lanes, this leaves all lanes at
one step, so a counter and whatever follows from it stay scalar.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

from llvmlite import ir

from scalarscan._compat import Apply, Constant, Variable
from scalarscan.ops.dataflow import loop_varies
from scalarscan.targets.cpu.schedule.columns import Column, Operand, Scratch
from scalarscan.targets.cpu.schedule.selection import ByPosition, select
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import FALSE, INT32, TRUE, Value, int64
from scalarscan.targets.cpu.simd.machine import host

#: Most converging loops end within this many steps, and are never regrouped. Each later round
#: doubles the steps taken, so rounds are few and no element waits for longer than it has worked.
FIRST_ROUND_STEPS = 32
#: The last few elements, or a small array, run in a narrow group of this many registers for each
#: value. A step on so few registers takes no longer than a step on one.
NARROW_REGISTERS = 2


def needs_rounds(loop: Apply, varying: Container[Variable]) -> bool:
    _, length_varies = loop_varies(loop.op, [var in varying for var in loop.inputs])
    limit = loop.inputs[0]
    return length_varies and not (isinstance(limit, Constant) and limit.data <= FIRST_ROUND_STEPS)


class Rounds:
    """Emits a stage in rounds. The last of `nodes` is the loop; any others give its step count."""

    def __init__(
        self,
        lanes: Group,
        scratch: Scratch,
        nodes: Sequence[Apply],
        operands: Mapping[Variable, Operand],
        results: Mapping[Variable, Column],
        used: Container[Variable],
    ) -> None:
        self.lanes, self.builder, self.scratch = lanes, lanes.builder, scratch
        *self.gates, self.loop = nodes
        self.operands, self.results, self.used = operands, results, used
        n_steps, self.init, constant = self.loop.op.split_inputs(self.loop.inputs)
        varies = [
            var not in operands or isinstance(operands[var], Column) for var in self.loop.inputs
        ]
        members_vary, _ = loop_varies(self.loop.op, varies)

        # From the second round on, these columns hold the unfinished elements, packed together.
        self.state = {
            j: scratch.column(var.dtype) for j, var in enumerate(self.init) if members_vary[j]
        }
        fixed = [n_steps, *constant, *(var for gate in self.gates for var in gate.inputs)]
        self.packed = {
            var: scratch.column(var.dtype)
            for var in dict.fromkeys([*fixed, *results])
            if var in results or isinstance(operands.get(var), Column)
        }
        self.origins, self.unfinished = scratch.column("int32"), scratch.column("bool")

    def run(self, count: Value) -> None:
        shared = [self.operands[var] for j, var in enumerate(self.init) if j not in self.state]
        llvm_ir.repeat(self.builder, TRUE, [int64(0), count, *shared], self._round)

    def _round(self, first: Value, count: Value, *shared: Value) -> tuple[list[Value], Value]:
        """Run `count` elements from step `first`. `shared` is the scalar part of the state."""
        builder = self.builder
        is_first = builder.icmp_signed("==", first, int64(0))
        pause = builder.select(is_first, int64(FIRST_ROUND_STEPS), builder.add(first, first))
        whole = {**self.operands, **self.results}
        columns = {
            var: column.unless(builder, is_first, whole[var]) for var, column in self.packed.items()
        }

        def one_group(lanes: Group, start: Value, *so_far: Value) -> list[Value]:
            mask = lanes.in_range(start, count)
            state = self._read_state(lanes, start, mask, is_first, shared)
            unfinished, state = self._advance(lanes, start, mask, columns, state, first, pause)

            def save() -> list[Value]:
                for j, column in self.state.items():
                    column.store(lanes, start, state[j])
                return [TRUE, *(x for j, x in enumerate(state) if j not in self.state)]

            self.unfinished.store(lanes, start, unfinished)
            return llvm_ir.choose(builder, lanes.any(unfinished), save, lambda: so_far)

        goes_on, *next_shared = self._each_group(count, one_group, [FALSE, *shared])
        with builder.if_then(builder.not_(is_first)):
            pairs = [(column, self.packed[var]) for var, column in self.results.items()]
            ByPosition(builder, self.origins, count).scatter(pairs)
        [count] = llvm_ir.choose(
            builder, goes_on, lambda: [self._regroup(columns, count, is_first)], lambda: [count]
        )
        return [pause, count, *next_shared], goes_on

    def _each_group(
        self, count: Value, body: Callable[..., list[Value]], init: list[Value]
    ) -> list[Value]:
        """Fold ``body(lanes, start, *state)`` over the groups, or over one narrow group."""
        builder, wide = self.builder, self.lanes

        def all_groups() -> list[Value]:
            return llvm_ir.for_range(builder, count, partial(body, wide), init, stride=wide.width)

        width = host().lanes(wide.element_bits, NARROW_REGISTERS)
        if width >= wide.width:
            return all_groups()
        narrow = Group(wide.frame, width, wide.element_bits)
        fits = builder.icmp_signed("<=", count, int64(width))
        return llvm_ir.choose(builder, fits, lambda: body(narrow, int64(0), *init), all_groups)

    def _read_state(
        self, lanes: Group, start: Value, mask: Value, is_first: Value, shared: Sequence[Value]
    ) -> list[Value]:
        def load(operands: Sequence[Operand]) -> list[Value]:
            return [
                x.load_padded(lanes, start, mask) if isinstance(x, Column) else lanes.spread(x)
                for x in operands
            ]

        initial, saved = [self.operands[self.init[j]] for j in self.state], [*self.state.values()]
        vectors = iter(
            llvm_ir.choose(self.builder, is_first, lambda: load(initial), lambda: load(saved))
        )
        scalars = iter(shared)
        return [next(vectors if j in self.state else scalars) for j in range(len(self.init))]

    def _advance(
        self,
        lanes: Group,
        start: Value,
        mask: Value,
        columns: Mapping[Variable, Column],
        state: list[Value],
        first: Value,
        pause: Value,
    ) -> tuple[Value, list[Value]]:
        """Take one group through a round. Return which lanes are unfinished, and the state."""
        loop = self.loop
        values = dict(self.operands)
        values |= {
            var: x.load_padded(lanes, start, mask)
            for var, x in columns.items()
            if var in self.operands
        }
        for gate in self.gates:
            results = lanes.visit(gate, [values[var] for var in gate.inputs], mask, self.used)
            values.update(zip(gate.outputs, results, strict=True))
        n_steps, _, constant = loop.op.split_inputs([values[var] for var in loop.inputs])
        used = [var in self.used for var in loop.outputs]
        progress = lanes.steps(loop.op, [n_steps, *state, *constant], mask, used, first, pause)
        values.update(zip(loop.outputs, progress.outputs, strict=True))
        for var in self.results:
            columns[var].store(lanes, start, values[var])
        return progress.unfinished, progress.state

    def _regroup(self, columns: Mapping[Variable, Column], count: Value, is_first: Value) -> Value:
        """Pack the unfinished elements, and return their number."""
        builder, lanes = self.builder, self.lanes

        def number(start: Value) -> None:
            offsets = ir.Constant(lanes.vector(INT32), list(range(lanes.width)))
            positions = builder.add(lanes.spread(builder.trunc(start, INT32)), offsets)
            self.origins.store(lanes, start, positions)

        with builder.if_then(is_first):
            llvm_ir.for_range(builder, count, number, stride=lanes.width)
        pairs = [(column, column) for column in (self.origins, *self.state.values())]
        pairs += [(columns[var], self.packed[var]) for var in columns if var in self.operands]
        selection = select(self.scratch, self.unfinished, True, count)
        selection.gather(pairs)
        return selection.size
