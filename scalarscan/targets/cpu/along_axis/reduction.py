"""Advance a reduction over one panel, by combining summaries in a tree.

Rounding errors grow with the number of summaries that are combined one after another. So a row is
cut into leaves, whose summaries pass up through the levels of a tree like the carries of a counter.
The tree depends only on positions in the row, so the division into bands changes no result.
"""

from collections.abc import Callable
from functools import partial

from scalarscan.targets.cpu.along_axis.panels import Panel
from scalarscan.targets.cpu.along_axis.steps import FIRST_ROW, REGISTERS_ACROSS_ROWS, Steps
from scalarscan.targets.cpu.schedule.columns import Column, Scratch
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.lanes import EVERY_LANE
from scalarscan.targets.cpu.simd.llvm_ir import TRUE, Value, int64
from scalarscan.targets.cpu.simd.machine import TILE
from scalarscan.targets.cpu.simd.shuffles import deal
from scalarscan.targets.phases import Phases, drifts

#: The registers that each value spans. Independent pieces of a row hide a combination's latency.
REGISTERS_IN_PAIRS = 1
REGISTERS_IN_ANY_ORDER = 4
#: The steps that a lane takes in one leaf, when lanes run across rows and when within one row.
LEAF_STEPS_ACROSS, LEAF_STEPS_WITHIN = 64, 256
#: Each level combines this many summaries of the one below. The levels suffice for 2**60 leaves.
FAN_IN, LEVELS = 64, 10


def summary_columns(scratch: Scratch, phases: Phases) -> list[list[Column]]:
    """The columns that keep summaries between panels: the current leaf's, then each level's."""
    members = phases.body.summary.lifted if phases.is_reduction else ()
    return [[scratch.column(var.dtype) for var in members] for _ in range(1 + LEVELS)]


class Reduction(Steps):
    """Steps of which only the final state is wanted."""

    def _one_row(self, panel: Panel, is_last: Value, within_rows: Value) -> None:
        with self.builder.if_else(within_rows) as (within, as_the_others):
            with within:
                if self.summary.commutes:
                    self._within_row_in_any_order(panel, is_last)
                else:
                    leaf = self.builder.udiv(panel.first_step, int64(TILE))
                    self._settle(self._halve(panel.steps, self._lifted), leaf, is_last)
            with as_the_others:
                if drifts(self.summary):
                    self._in_leaves(self.scalars, panel, is_last)
                else:
                    steps = Panel(int64(0), panel.steps, int64(1))
                    self._in_order(self.scalars, steps, FIRST_ROW, EVERY_LANE)

    def _across_rows(self, panel: Panel, is_last: Value) -> None:
        if drifts(self.summary):
            self._in_leaves(self._lanes(REGISTERS_ACROSS_ROWS), panel, is_last)
        else:
            super()._across_rows(panel, is_last)

    def _in_leaves(self, lanes: Group, panel: Panel, is_last: Value) -> None:
        """Give each lane a row, and advance in stretches that end with a leaf or with the panel."""
        builder, size = self.builder, int64(LEAF_STEPS_ACROSS)

        def one_stretch(start: Value) -> tuple[list[Value], Value]:
            position = builder.add(panel.first_step, start)
            leaf, taken = builder.udiv(position, size), builder.urem(position, size)
            end_of_leaf = builder.add(start, builder.sub(size, taken))
            stop = llvm_ir.minimum(builder, end_of_leaf, panel.steps)
            goes_on = builder.icmp_signed("<", stop, panel.steps)
            ends_row = builder.and_(is_last, builder.not_(goes_on))
            ends_leaf = builder.or_(ends_row, builder.icmp_signed("==", stop, end_of_leaf))
            is_fresh = builder.icmp_signed("==", taken, int64(0))
            first = builder.add(start, builder.zext(is_fresh, start.type))

            def one_group(row: Value) -> None:
                mask = lanes.in_range(row, panel.rows)

                def lifted(step: Value) -> list[Value]:
                    index = builder.add(row, builder.mul(step, panel.rows))
                    return self._evaluate(lanes, self.summary.lifted, index, mask, {})

                def extend(i: Value, *run: Value) -> list[Value]:
                    return self._combine(lanes, run, lifted(builder.add(first, i)), mask, row)

                starts = partial(lifted, start), partial(self._stored_runs, lanes, row)
                run = llvm_ir.choose(builder, is_fresh, *starts)
                run = llvm_ir.for_range(builder, builder.sub(stop, first), extend, run)
                with builder.if_else(ends_leaf) as (complete, incomplete):
                    with complete:
                        self._pass_up(lanes, run, leaf, ends_row, row, mask)
                    with incomplete:
                        self._store(lanes, self.runs, row, run)

            llvm_ir.for_range(builder, panel.rows, one_group, stride=lanes.width)
            return [stop], goes_on

        llvm_ir.repeat(builder, TRUE, [int64(0)], one_stretch)

    def _pass_up(
        self, lanes: Group, run: list[Value], leaf: Value, is_last: Value, row: Value, mask: Value
    ) -> None:
        """Add the summary of leaf number `leaf` to the tree. If `is_last`, update the state too.

        Each digit of `leaf`, in base `FAN_IN`, counts the summaries that one level has combined.
        """
        builder, base = self.builder, int64(FAN_IN)
        lowest, second = (builder.ptrtoint(x[0].address, leaf.type) for x in self.levels[:2])

        def one_level(offset: Value, digits: Value, *later: Value) -> tuple[list[Value], Value]:
            columns = [Column(builder.gep(x.address, [offset]), x.dtype) for x in self.levels[0]]
            digit, higher = builder.urem(digits, base), builder.udiv(digits, base)

            def joined() -> list[Value]:
                earlier = [self._load(lanes, column, row) for column in columns]
                return self._combine(lanes, earlier, later, mask, row)

            is_empty = builder.icmp_signed("==", digit, int64(0))
            both = llvm_ir.choose(builder, is_empty, lambda: later, joined)
            self._store(lanes, columns, row, both)
            is_full = builder.icmp_signed("==", digit, int64(FAN_IN - 1))
            goes_on = builder.select(is_last, builder.icmp_signed(">", higher, int64(0)), is_full)
            return [builder.add(offset, builder.sub(second, lowest)), higher, *both], goes_on

        _, _, *whole = llvm_ir.repeat(builder, TRUE, [int64(0), leaf, *run], one_level)
        with builder.if_then(is_last):
            state = [self._load(lanes, column, row) for column in self.state]
            self._store(lanes, self.state, row, self._apply(lanes, state, whole, row, mask))

    def _within_row_in_any_order(self, panel: Panel, is_last: Value) -> None:
        """Reduce commuting summaries. Each lane keeps its own in `runs`, from panel to panel."""
        builder, lanes = self.builder, self._lanes(REGISTERS_IN_ANY_ORDER)
        width, size = int64(lanes.width), int64(max(LEAF_STEPS_WITHIN * lanes.width, TILE))
        leaf, earlier = builder.udiv(panel.first_step, size), builder.urem(panel.first_step, size)
        is_fresh = builder.icmp_signed("==", earlier, int64(0))
        skipped = builder.select(is_fresh, width, int64(0))

        def one_group(offset: Value, *runs: Value) -> list[Value]:
            index = builder.add(offset, skipped)
            return self._combine(lanes, runs, self._lifted(lanes, index), EVERY_LANE)

        def last_group(runs: list[Value], index: Value) -> list[Value]:
            mask = lanes.in_range(index, panel.steps)
            longer = self._combine(lanes, runs, self._lifted(lanes, index), mask)
            return [lanes.select(mask, *pair) for pair in zip(longer, runs, strict=True)]

        starts = (partial(read, lanes, int64(0)) for read in (self._lifted, self._stored_runs))
        whole = llvm_ir.maximum(builder, builder.and_(panel.steps, builder.neg(width)), skipped)
        runs = llvm_ir.choose(builder, is_fresh, *starts)
        runs = llvm_ir.for_range(builder, builder.sub(whole, skipped), one_group, runs, lanes.width)
        has_rest = builder.icmp_signed("<", whole, panel.steps)
        runs = llvm_ir.choose(builder, has_rest, partial(last_group, runs, whole), lambda: runs)
        self._store(lanes, self.runs, int64(0), runs)

        taken = builder.add(earlier, panel.steps)
        with builder.if_then(builder.or_(is_last, builder.icmp_signed("==", taken, size))):
            self._settle(llvm_ir.minimum(builder, taken, width), leaf, is_last)

    def _lifted(self, lanes: Group, index: Value) -> list[Value]:
        return self._evaluate(lanes, self.summary.lifted, index, EVERY_LANE, {})

    def _stored_runs(self, lanes: Group, index: Value) -> list[Value]:
        return [self._load(lanes, column, index) for column in self.runs]

    def _halve(self, count: Value, read: Callable[[Group, Value], list[Value]]) -> Value:
        """Store the combination of each pair of `count` summaries, and return how many are left."""
        builder, lanes = self.builder, self._lanes(REGISTERS_IN_PAIRS)
        pairs = builder.lshr(count, int64(1))
        unpaired = read(self.scalars, builder.sub(count, int64(1)))

        def one_group(index: Value) -> None:
            low = builder.shl(index, int64(1))
            halves = read(lanes, low), read(lanes, builder.add(low, int64(lanes.width)))
            dealt = [deal(builder, pair) for pair in zip(*halves, strict=True)]
            earlier, later = zip(*dealt, strict=True)
            mask = lanes.in_range(index, pairs)
            self._store(lanes, self.runs, index, self._combine(lanes, earlier, later, mask))

        llvm_ir.for_range(builder, pairs, one_group, stride=lanes.width)
        self._store(self.scalars, self.runs, pairs, unpaired)
        return builder.sub(count, pairs)

    def _settle(self, count: Value, leaf: Value, is_last: Value) -> None:
        """Combine the `count` stored summaries that form a leaf of the only row, and pass it up."""

        def next_level(left: Value) -> tuple[list[Value], Value]:
            left = self._halve(left, self._stored_runs)
            return [left], self.builder.icmp_signed(">", left, int64(1))

        several = self.builder.icmp_signed(">", count, int64(1))
        llvm_ir.repeat(self.builder, several, [count], next_level)
        run = self._stored_runs(self.scalars, int64(0))
        self._pass_up(self.scalars, run, leaf, is_last, FIRST_ROW, EVERY_LANE)
