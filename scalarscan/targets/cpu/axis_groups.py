"""Choose, from the shapes and strides of a call, how many rows an axis kernel takes together."""

from llvmlite import ir

from scalarscan._compat import Apply
from scalarscan.ops.recurrence import Role
from scalarscan.targets.cpu import llvm_ir
from scalarscan.targets.cpu.axis_blocks import RowIndex
from scalarscan.targets.cpu.llvm_ir import Value, int64
from scalarscan.targets.cpu.machine import MAX_LANES, TILE
from scalarscan.targets.cpu.program import ProgramBuilder
from scalarscan.targets.cpu.threads import elements_per_thread
from scalarscan.targets.stages import Stages, cost_of

#: Fewer rows than this run one at a time.
MIN_ROWS_ACROSS = 4
#: Rows that lie side by side are taken this many at a time: a block of one step needs no copy.
MAX_ROWS_ACROSS = TILE
#: Or this many, if they lie far apart in the results. A block then fills a cache line of each.
TRANSPOSED_ROWS = TILE // 16
#: Long rows that lie far apart are taken this many at a time. More would evict each other's lines.
DISTANT_ROWS = 32
#: A shorter contiguous row does not repay the tree of combinations within it.
MIN_LENGTH_WITHIN = 256
#: A scan within a row repeats its combination, so a costlier one runs across rows if it can.
MAX_COST_WITHIN = 20


class Grouping:
    """`cost` is that of one element, in multiplications."""

    def __init__(
        self, node: Apply, kernel: ProgramBuilder, stages: Stages, index: RowIndex, cost: int
    ) -> None:
        self.node, self.op, self.kernel, self.builder = node, node.op, kernel, kernel.builder
        self.stages, self.index, self.cost = stages, index, cost
        self.length = kernel.shape[self.op.axis]
        self.is_last_axis = self.op.axis == self.op.ndim - 1

    def size(self) -> Value:
        """The rows in a group. With 1, lanes run within the rows and not across them."""
        builder, summary = self.builder, self.stages.loop.summary
        is_contiguous = self._is_contiguous()
        is_single = builder.icmp_signed("<", self.index.n_across, int64(MIN_ROWS_ACROSS))
        if summary and (not self.stages.carried or cost_of(summary.combined) <= MAX_COST_WITHIN):
            is_long = builder.icmp_signed(">=", self.length, int64(MIN_LENGTH_WITHIN))
            is_single = builder.or_(is_single, builder.and_(is_contiguous, is_long))
        rows = builder.select(is_contiguous, self._far_apart(), self._side_by_side())
        return builder.select(is_single, int64(1), rows)

    def _is_contiguous(self) -> Value:
        """Whether the largest input's steps are nearer to each other than its rows."""
        builder, operands = self.builder, self.stages.loop.operands
        in_results = ir.Constant(llvm_ir.BIT, self.is_last_axis)
        if not (running := [operands.index(var) for var in self.stages.running]):
            return in_results
        largest = min(running, key=lambda i: sum(self.node.inputs[i].type.broadcastable))
        strides = self.kernel.strides(largest)
        along = llvm_ir.absolute(builder, strides[self.op.axis])
        across = llvm_ir.absolute(builder, self.index.stride_across(strides))
        is_shared = builder.icmp_signed("==", across, int64(0))
        return builder.select(is_shared, in_results, builder.icmp_signed("<", along, across))

    def _far_apart(self) -> Value:
        builder = self.builder
        filling = builder.udiv(int64(TILE), llvm_ir.maximum(builder, self.length, int64(2)))
        whole = builder.and_(filling, int64(-DISTANT_ROWS))
        return llvm_ir.maximum(builder, whole, int64(DISTANT_ROWS))

    def _side_by_side(self) -> Value:
        builder, op = self.builder, self.op
        if self.is_last_axis and self.stages.loop.results_of(Role.STEP, Role.ELEMENT):
            return int64(TRANSPOSED_ROWS)
        if op.threads == 1 or any(op.summed):  # The groups decide the order of a sum.
            return int64(MAX_ROWS_ACROSS)

        def from_one_to(most: int, count: Value) -> Value:
            return llvm_ir.minimum(builder, llvm_ir.maximum(builder, count, int64(1)), int64(most))

        size = builder.mul(self.index.n_across, self.length)
        threads = from_one_to(op.threads, builder.udiv(size, int64(elements_per_thread(self.cost))))
        n_strips = llvm_ir.divide_up(builder, self.index.n_across, int64(MAX_LANES))
        share = llvm_ir.divide_up(builder, n_strips, threads)
        return builder.mul(from_one_to(MAX_ROWS_ACROSS // MAX_LANES, share), int64(MAX_LANES))
