"""Divide the rows of a call into bands, according to its shapes and strides.

A band is the rows that one task takes together. They are neighbours along one axis, `across`.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

from scalarscan.kernel.access import Write
from scalarscan.targets.cpu.along_axis.panels import View
from scalarscan.targets.cpu.schedule.program import ProgramBuilder
from scalarscan.targets.cpu.schedule.threads import elements_per_thread
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.llvm_ir import TRUE, Value, int64
from scalarscan.targets.cpu.simd.machine import MAX_LANES, TILE
from scalarscan.targets.phases import Phases, cost_of

#: If there are fewer rows than this, they run one at a time.
MIN_ROWS_ACROSS = 4
#: An axis this long fills the lanes, so its stride matters more than its length.
ENOUGH_ROWS_ACROSS = 16
#: The size of a band whose rows lie side by side. A panel of one such step needs no copy.
MAX_ROWS_ACROSS = TILE
#: The size of a band whose rows lie side by side in the input but far apart in the results. A panel
#: then fills a cache line in each row of the results.
TRANSPOSED_ROWS = TILE // 16
#: The size of a band of long rows that lie far apart. More rows would evict each other's cache
#: lines. For short rows, the size is the multiple of this number that fills a panel.
DISTANT_ROWS = 32
#: A contiguous row that is shorter than this does not repay a tree of combinations within it.
MIN_LENGTH_WITHIN = 256
#: A scan within a row combines each step several times. If a combination costs more than this,
#: lanes run across the rows wherever they can.
MAX_COST_WITHIN = 20


class Bands:
    """The bands of a call. `cost` is the cost of one element, in multiplications."""

    def __init__(self, program: ProgramBuilder, phases: Phases, cost: int, threads: int) -> None:
        access, self.builder = program.access, program.builder
        assert access.axis is not None
        self.access, self.axis, self.length = access, access.axis, program.shape[access.axis]
        self.phases, self.cost, self.threads = phases, cost, threads
        self.is_last_axis = self.axis == access.ndim - 1
        self.writes_steps = bool(phases.body.results_of(Write.DENSE, Write.SECOND_PASS))
        self.strides = [program.strides(i) for i in range(len(access.reads))]
        running = [phases.body.operands.index(var) for var in phases.running]
        #: The input with the most elements, among those that change from step to step.
        self.largest = min(running, key=lambda i: sum(access.reads[i].pattern), default=None)
        self.others = [other for other in range(access.ndim) if other != self.axis]
        self.shape = self._merged(program.shape)
        self.across = self._choose_across()
        self.n_across = self._pick_across(self.shape, if_one_row=int64(1))
        #: The number of rows in a band. If it is 1, lanes run within a row and not across rows.
        self.size = self._choose_size()

    def count(self) -> Value:
        builder, total = self.builder, int64(1)
        for other, length in self._extents().items():
            total = builder.mul(total, llvm_ir.divide_up(builder, self.shape[other], length))
        return total

    def locate(self, number: Value) -> tuple[dict[int, Value], Value]:
        """The index of a band's first row on each of the other axes, and its number of rows."""
        builder, index, rows = self.builder, {}, int64(1)
        for other, length in reversed(self._extents().items()):
            count = llvm_ir.divide_up(builder, self.shape[other], length)
            index[other] = builder.mul(builder.urem(number, count), length)
            number = builder.udiv(number, count)
            left = builder.sub(self.shape[other], index[other])
            rows = builder.mul(rows, llvm_ir.minimum(builder, left, length))
        return index, rows

    def view(self, address: Value, strides: Sequence[Value], index: dict[int, Value]) -> View:
        """The band at `index` of an array, with its steps in the order in which they are taken."""
        builder, step = self.builder, strides[self.axis]
        if self.access.reverse:
            index = index | {self.axis: builder.sub(self.length, int64(1))}
            step = builder.neg(step)
        for axis, position in index.items():
            address = builder.gep(address, [builder.mul(position, strides[axis])])
        return View(builder, address, step, self._pick_across(strides, int64(0)), self.length)

    def output_strides(self, j: int) -> list[Value]:
        """The strides in bytes of output `j`, which is in C order."""
        strides, stride = [], llvm_ir.itemsize(self.access.dtypes[j])
        for axis, length in reversed(list(enumerate(self.shape))):
            is_present = axis != self.axis or self.access.writes[j] is not Write.ROW
            strides.append(stride if is_present else int64(0))
            stride = self.builder.mul(stride, length) if is_present else stride
        return strides[::-1]

    def _is_across(self, axis: int) -> Value:
        return self.builder.icmp_signed("==", self.across, int64(axis))

    def _pick_across(self, per_axis: Sequence[Value], if_one_row: Value) -> Value:
        picked = if_one_row
        for other in self.others:
            picked = self.builder.select(self._is_across(other), per_axis[other], picked)
        return picked

    def _extents(self) -> dict[int, Value]:
        """The length of a full band along each of the other axes."""
        select = self.builder.select
        return {other: select(self._is_across(other), self.size, int64(1)) for other in self.others}

    def _choose_size(self) -> Value:
        builder, summary = self.builder, self.phases.body.summary
        is_contiguous = self._is_contiguous()
        is_single = builder.icmp_signed("<", self.n_across, int64(MIN_ROWS_ACROSS))
        if summary and (not self.phases.carried or cost_of(summary.combined) <= MAX_COST_WITHIN):
            is_single = builder.or_(is_single, builder.and_(is_contiguous, self._repays_a_scan()))
        rows = builder.select(is_contiguous, self._distant_rows(), self._adjacent_rows())
        return builder.select(is_single, int64(1), rows)

    def _merged(self, shape: list[Value]) -> list[Value]:
        """Fold each axis of `shape` into the next, wherever every input steps evenly through both.

        The outputs are in C order, so they never prevent a fold.
        """
        builder, shape = self.builder, list(shape)
        for outer, inner in pairwise(range(len(shape))):
            if self.axis in (outer, inner):
                continue
            is_even = (
                builder.icmp_signed("==", strides[outer], builder.mul(strides[inner], shape[inner]))
                for strides in self.strides
            )
            merges = reduce(builder.and_, is_even, TRUE)
            both = builder.mul(shape[outer], shape[inner])
            shape[inner] = builder.select(merges, both, shape[inner])
            shape[outer] = builder.select(merges, int64(1), shape[outer])
        return shape

    def _choose_across(self) -> Value:
        """Choose the axis along which the rows of a band are neighbours.

        The best axis has enough rows and is dense in the largest input. Next comes the last axis
        with enough rows, and then the longest axis.
        """
        builder, enough = self.builder, int64(ENOUGH_ROWS_ACROSS)
        shape, others = self.shape, self.others
        across, n_across = int64(-1), int64(1)
        for other in others:
            to_match = llvm_ir.minimum(builder, n_across, enough)
            better = builder.icmp_signed(">=", shape[other], to_match)
            across = builder.select(better, int64(other), across)
            n_across = builder.select(better, shape[other], n_across)
        # Scattered stores cost more than scattered loads, so the layout of the results comes first.
        if self.largest is None or (self.writes_steps and not self.is_last_axis):
            return across
        itemsize = llvm_ir.itemsize(self.phases.body.operands[self.largest].dtype)
        for other in others:
            stride = llvm_ir.absolute(builder, self.strides[self.largest][other])
            is_dense = builder.icmp_signed("==", stride, itemsize)
            better = builder.and_(is_dense, builder.icmp_signed(">=", shape[other], enough))
            across = builder.select(better, int64(other), across)
        return across

    def _is_contiguous(self) -> Value:
        """Whether the largest input's steps are nearer to each other than its rows."""
        builder, in_results = self.builder, llvm_ir.BIT(self.is_last_axis)
        if self.largest is None:
            return in_results
        strides = self.strides[self.largest]
        along = llvm_ir.absolute(builder, strides[self.axis])
        across = llvm_ir.absolute(builder, self._pick_across(strides, int64(0)))
        is_shared = builder.icmp_signed("==", across, int64(0))
        return builder.select(is_shared, in_results, builder.icmp_signed("<", along, across))

    def _repays_a_scan(self) -> Value:
        """Whether a row is long, and its results would not each take a cache line to store."""
        builder = self.builder
        is_long = builder.icmp_signed(">=", self.length, int64(MIN_LENGTH_WITHIN))
        if not self.writes_steps:
            return is_long
        interleaved = reduce(builder.mul, self.shape[self.axis + 1 :], int64(1))
        is_near = builder.icmp_signed("<", interleaved, int64(ENOUGH_ROWS_ACROSS))
        return builder.and_(is_long, is_near)

    def _distant_rows(self) -> Value:
        builder = self.builder
        filling = builder.udiv(int64(TILE), llvm_ir.maximum(builder, self.length, int64(2)))
        whole = builder.and_(filling, int64(-DISTANT_ROWS))
        return llvm_ir.maximum(builder, whole, int64(DISTANT_ROWS))

    def _adjacent_rows(self) -> Value:
        builder = self.builder
        if self.is_last_axis and self.writes_steps:
            return int64(TRANSPOSED_ROWS)
        if self.threads == 1 or self.access.totals:  # The bands decide the order of a sum.
            return int64(MAX_ROWS_ACROSS)

        def from_one_to(most: int, count: Value) -> Value:
            return llvm_ir.minimum(builder, llvm_ir.maximum(builder, count, int64(1)), int64(most))

        size = builder.mul(self.n_across, self.length)
        worth = builder.udiv(size, int64(elements_per_thread(self.cost)))
        threads = from_one_to(self.threads, worth)
        n_strips = llvm_ir.divide_up(builder, self.n_across, int64(MAX_LANES))
        share = llvm_ir.divide_up(builder, n_strips, threads)
        return builder.mul(from_one_to(MAX_ROWS_ACROSS // MAX_LANES, share), int64(MAX_LANES))
