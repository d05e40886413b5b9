"""Choose, from the shapes and strides of a call, which rows an axis kernel takes together."""

from functools import reduce
from itertools import pairwise

from scalarscan.kernel.access import Write
from scalarscan.targets.cpu.along_axis.blocks import RowIndex
from scalarscan.targets.cpu.schedule.program import ProgramBuilder
from scalarscan.targets.cpu.schedule.threads import elements_per_thread
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.llvm_ir import Value, int64
from scalarscan.targets.cpu.simd.machine import MAX_LANES, TILE
from scalarscan.targets.stages import Stages, cost_of

#: Fewer rows than this run one at a time.
MIN_ROWS_ACROSS = 4
#: An axis this long fills the lanes, so where its rows lie matters more than how many there are.
ENOUGH_ROWS_ACROSS = 16
#: Rows that lie side by side are taken this many at a time: a block of one step needs no copy.
MAX_ROWS_ACROSS = TILE
#: Or this many, if they lie far apart in the results. A block then fills a cache line of each.
TRANSPOSED_ROWS = TILE // 16
#: Long rows that lie far apart are taken this many at a time. More would evict each other's lines.
#: Short ones are taken in the multiple of it that fills a block.
DISTANT_ROWS = 32
#: A shorter contiguous row does not repay the tree of combinations within it.
MIN_LENGTH_WITHIN = 256
#: A scan within a row repeats its combination, so a costlier one runs across rows if it can.
MAX_COST_WITHIN = 20


class Grouping:
    """`cost` is that of one element, in multiplications."""

    def __init__(self, program: ProgramBuilder, stages: Stages, cost: int, threads: int) -> None:
        access, self.builder = program.access, program.builder
        assert access.axis is not None
        self.access, self.axis, self.length = access, access.axis, program.shape[access.axis]
        self.stages, self.cost, self.threads = stages, cost, threads
        self.is_last_axis = self.axis == access.ndim - 1
        self.writes_steps = bool(stages.body.results_of(Write.DENSE, Write.SECOND_PASS))
        self.strides = [program.strides(i) for i in range(len(access.reads))]
        running = [stages.body.operands.index(var) for var in stages.running]
        #: The input with the most elements, among those that change from step to step.
        self.largest = min(running, key=lambda i: sum(access.reads[i].pattern), default=None)
        shape = self._merged(program.shape)
        self.index = RowIndex(self.builder, shape, self.axis, self._across(shape))

    def size(self) -> Value:
        """The rows in a group. With 1, lanes run within the rows and not across them."""
        builder, summary = self.builder, self.stages.body.summary
        is_contiguous = self._is_contiguous()
        is_single = builder.icmp_signed("<", self.index.n_across, int64(MIN_ROWS_ACROSS))
        if summary and (not self.stages.carried or cost_of(summary.combined) <= MAX_COST_WITHIN):
            is_single = builder.or_(is_single, builder.and_(is_contiguous, self._repays_a_scan()))
        rows = builder.select(is_contiguous, self._distant_rows(), self._adjacent_rows())
        return builder.select(is_single, int64(1), rows)

    def _merged(self, shape: list[Value]) -> list[Value]:
        """`shape`, with each axis folded into the next if every input steps evenly through both.

        The outputs are in C order, so they always do.
        """
        builder, shape = self.builder, list(shape)
        for outer, inner in pairwise(range(len(shape))):
            if self.axis in (outer, inner):
                continue
            is_even = (
                builder.icmp_signed("==", strides[outer], builder.mul(strides[inner], shape[inner]))
                for strides in self.strides
            )
            merges = reduce(builder.and_, is_even, llvm_ir.BIT(True))
            both = builder.mul(shape[outer], shape[inner])
            shape[inner] = builder.select(merges, both, shape[inner])
            shape[outer] = builder.select(merges, int64(1), shape[outer])
        return shape

    def _across(self, shape: list[Value]) -> Value:
        """The last axis with enough rows, or else the longest; but rather one that is dense."""
        builder, enough = self.builder, int64(ENOUGH_ROWS_ACROSS)
        others = [other for other in range(len(shape)) if other != self.axis]
        across, n_across = int64(-1), int64(1)
        for other in others:
            better = builder.icmp_signed(
                ">=", shape[other], llvm_ir.minimum(builder, n_across, enough)
            )
            across = builder.select(better, int64(other), across)
            n_across = builder.select(better, shape[other], n_across)
        # Scattered stores cost more than scattered loads, so results that lie side by side decide.
        if self.largest is None or (self.writes_steps and not self.is_last_axis):
            return across
        itemsize = llvm_ir.itemsize(self.stages.body.operands[self.largest].dtype)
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
        across = llvm_ir.absolute(builder, self.index.stride_across(strides))
        is_shared = builder.icmp_signed("==", across, int64(0))
        return builder.select(is_shared, in_results, builder.icmp_signed("<", along, across))

    def _repays_a_scan(self) -> Value:
        """Whether a row is long, and its results would not each take a cache line to store."""
        builder = self.builder
        is_long = builder.icmp_signed(">=", self.length, int64(MIN_LENGTH_WITHIN))
        if not self.writes_steps:
            return is_long
        interleaved = reduce(builder.mul, self.index.shape[self.axis + 1 :], int64(1))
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
        if self.threads == 1 or self.access.totals:  # The groups decide the order of a sum.
            return int64(MAX_ROWS_ACROSS)

        def from_one_to(most: int, count: Value) -> Value:
            return llvm_ir.minimum(builder, llvm_ir.maximum(builder, count, int64(1)), int64(most))

        size = builder.mul(self.index.n_across, self.length)
        threads = from_one_to(
            self.threads, builder.udiv(size, int64(elements_per_thread(self.cost)))
        )
        n_strips = llvm_ir.divide_up(builder, self.index.n_across, int64(MAX_LANES))
        share = llvm_ir.divide_up(builder, n_strips, threads)
        return builder.mul(from_one_to(MAX_ROWS_ACROSS // MAX_LANES, share), int64(MAX_LANES))
