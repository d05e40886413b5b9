"""The function that every CPU kernel compiles to. The threads that call it share out its tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from llvmlite import ir
from numba.core import cgutils

from scalarscan.kernel.access import Access
from scalarscan.targets.cpu.schedule.columns import CACHE_LINE, Column, Scratch
from scalarscan.targets.cpu.schedule.tasks import Board, PartialTables, Task
from scalarscan.targets.cpu.schedule.threads import N_KERNEL_ARGUMENTS, recruit
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import (
    ENTRY,
    Foreign,
    Frame,
    align_stack,
    numba_function_type,
)
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import INT32, INT64, POINTER, Value, int64


@dataclass(frozen=True)
class Program:
    """The LLVM IR of ``ENTRY(arrays, layout, functions, board, scratch, team)``.

    The function follows Numba's calling convention. `arrays` points to the data of the inputs, then
    of the C-ordered outputs. `layout` holds the broadcast shape, then each input's strides in
    bytes, which a table's shape follows. The threads of one call share a `Board`, and each has its
    own `scratch`. `team` is null unless this thread may start the others. The result is 0, or the
    number of one of the `errors`.
    """

    source: str
    board_bytes: int
    scratch_bytes: int
    errors: tuple[tuple[type[Exception], str], ...]
    foreign: tuple[Foreign, ...]
    widths: tuple[int, ...]
    #: The cost of one element, in multiplications. It decides how many threads a call is worth.
    cost: int


class ProgramBuilder:
    """Emits the prologue and the loop over tasks, which all kernels have in common."""

    def __init__(self, access: Access) -> None:
        self.access = access
        function = ir.Function(ir.Module(), numba_function_type(N_KERNEL_ARGUMENTS), ENTRY)
        align_stack(function)
        failure, exception, arrays, self._layout, functions, *rest = function.args
        self._board, memory, self._team = rest
        self.builder = builder = ir.IRBuilder(function.append_basic_block("entry"))
        builder.store(int64(0), failure)
        builder.branch(start := function.append_basic_block("start"))
        builder.position_at_end(start)
        self.frame = Frame(builder, failure, exception, functions)

        padding = builder.and_(builder.neg(builder.ptrtoint(memory, INT64)), int64(CACHE_LINE - 1))
        self.scratch = Scratch(builder, builder.gep(memory, [padding]))
        self.shape = self._read(self._layout, INT64, 0, access.ndim)
        self.size = llvm_ir.product(builder, self.shape)
        counts = (2 * read.table_ndim or access.ndim for read in access.reads)
        self._starts = list(accumulate(counts, initial=access.ndim))
        dtypes = [*(read.dtype for read in access.reads), *access.dtypes]
        columns = list(map(Column, self._read(arrays, POINTER, 0, len(dtypes)), dtypes))
        self.inputs, self.outputs = columns[: len(access.reads)], columns[len(access.reads) :]

    def _read(self, table: Value, kind: ir.Type, first: int, count: int) -> list[Value]:
        builder, indices = self.builder, map(int64, range(first, first + count))
        return [builder.load(llvm_ir.element_pointer(builder, table, kind, i)) for i in indices]

    def strides(self, i: int) -> list[Value]:
        """The strides of input `i` in bytes. They are 0 along the axes where it is broadcast."""
        strides = self._read(self._layout, INT64, self._starts[i], len(self.shape))
        pattern = zip(self.access.reads[i].pattern, strides, strict=True)
        return [int64(0) if broadcast else stride for broadcast, stride in pattern]

    def _table_shape(self, i: int) -> list[Value]:
        ndim = self.access.reads[i].table_ndim
        return self._read(self._layout, INT64, self._starts[i] + ndim, ndim)

    def shared_value(self, i: int) -> Value:
        """Input `i` as all elements see it: a table, or its first element, which must exist."""
        if ndim := self.access.reads[i].table_ndim:
            layout = self._read(self._layout, INT64, self._starts[i], 2 * ndim)
            return cgutils.make_anonymous_struct(self.builder, [self.inputs[i].address, *layout])
        return self.inputs[i].load(Group(self.frame), int64(0))

    def finish(self, n_tasks: Value, prepare: Callable[[], Task], cost: int) -> Program:
        """Emit the rest of the kernel.

        Parameters
        ----------
        n_tasks
            If the kernel has totals, this must not depend on the number of threads, because the
            tasks decide the order of the additions.
        prepare
            Emits the code that each thread runs once, and returns the emitter of a task. If there
            are no tasks, neither piece of code runs.
        cost
            The cost of one element of the broadcast shape, in multiplications.
        """
        builder, access = self.builder, self.access
        totals = [self.outputs[j] for j in access.totals]
        tables = [self.outputs[j] for j, _ in access.scatters]
        shapes = [self._table_shape(i) for _, i in access.scatters]
        partials = PartialTables(builder, self.shape, shapes)
        board = Board(builder, self._board, n_tasks, totals, tables, partials)
        with builder.if_else(builder.icmp_signed("==", n_tasks, int64(0))) as (idle, busy):
            with idle:
                board.store_sums()
            with busy:
                recruit(builder, self._team, board.n_chunks, self.size, cost)
                board.work(prepare())
        builder.ret(INT32(0))
        frame = self.frame
        return Program(
            str(builder.module),
            board.size,
            self.scratch.size + CACHE_LINE,
            tuple(frame.errors),
            tuple(frame.foreign),
            tuple(frame.widths),
            cost,
        )
