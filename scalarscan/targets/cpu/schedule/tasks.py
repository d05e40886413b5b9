"""How the threads of one call share a kernel's tasks, and add up their sums in a fixed order.

Consecutive tasks form a chunk, and each thread claims the next chunk until none is left. The chunks
depend on the number of tasks alone, so a sum has the same bits on any number of threads.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from scalarscan.targets.cpu.schedule.columns import Column
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import slot
from scalarscan.targets.cpu.simd.llvm_ir import Value, int64

#: Emits the task of the given number, and returns its float64 term of each sum.
type Task = Callable[[Value], Sequence[Value] | None]

#: This bounds the memory for the partial sums. It also bounds the number of threads.
MAX_CHUNKS = 256

_CLAIMED, _FINISHED, _PARTIAL_SUMS = range(3)


def reset(builder: ir.IRBuilder, board: Value) -> None:
    """Make every chunk of `board` available."""
    for counter in (_CLAIMED, _FINISHED):
        builder.store(int64(0), slot(builder, board, counter))


def cancel(builder: ir.IRBuilder, board: Value) -> None:
    """Let no thread claim another chunk of `board`."""
    builder.atomic_rmw("add", slot(builder, board, _CLAIMED), int64(MAX_CHUNKS), "monotonic")


class Board:
    """Shared memory that counts the chunks claimed and finished, and holds the sums of each."""

    def __init__(
        self, builder: ir.IRBuilder, address: Value, n_tasks: Value, sums: Sequence[Column]
    ) -> None:
        self.builder, self.address, self.n_tasks, self.sums = builder, address, n_tasks, sums
        self.size = 8 * (_PARTIAL_SUMS + MAX_CHUNKS * len(sums))
        self.chunk_length = llvm_ir.maximum(
            builder, llvm_ir.divide_up(builder, n_tasks, int64(MAX_CHUNKS)), int64(1)
        )
        self.n_chunks = llvm_ir.divide_up(builder, n_tasks, self.chunk_length)
        self.partial_sums = [
            Column(slot(builder, address, _PARTIAL_SUMS + MAX_CHUNKS * i), "float64")
            for i in range(len(sums))
        ]

    def work(self, task: Task) -> None:
        """Run chunks until none is left. The thread that finishes the last one stores the sums."""
        builder = self.builder

        def claim() -> tuple[list[Value], Value]:
            chunk = self._count(_CLAIMED)
            return [chunk], builder.icmp_signed("<", chunk, self.n_chunks)

        def one_chunk(chunk: Value) -> tuple[list[Value], Value]:
            first = builder.mul(chunk, self.chunk_length)
            length = llvm_ir.minimum(builder, self.chunk_length, builder.sub(self.n_tasks, first))
            totals = self._add_up(length, lambda i: task(builder.add(first, i)))
            for column, total in zip(self.partial_sums, totals, strict=True):
                builder.store(total, column.at(builder, chunk))
            if self.sums:
                finished = builder.add(self._count(_FINISHED), int64(1))
                with builder.if_then(builder.icmp_signed("==", finished, self.n_chunks)):
                    self.store_totals()
            return claim()

        chunk, exists = claim()
        llvm_ir.repeat(builder, exists, chunk, one_chunk)

    def store_totals(self) -> None:
        builder = self.builder
        totals = self._add_up(
            self.n_chunks, lambda i: [builder.load(x.at(builder, i)) for x in self.partial_sums]
        )
        for target, total in zip(self.sums, totals, strict=True):
            rounded = builder.fptrunc(total, llvm_ir.stored_type(target.dtype))
            builder.store(rounded, target.at(builder, int64(0)))

    def _count(self, counter: int) -> Value:
        """Increment `counter` atomically, and return its previous value."""
        address = slot(self.builder, self.address, counter)
        return self.builder.atomic_rmw("add", address, int64(1), "acq_rel")

    def _add_up(self, count: Value, terms: Task) -> list[Value]:
        def add(i: Value, *totals: Value) -> list[Value]:
            return [self.builder.fadd(a, b) for a, b in zip(totals, terms(i) or (), strict=True)]

        zeros = [ir.Constant(ir.DoubleType(), 0)] * len(self.sums)
        return llvm_ir.for_range(self.builder, count, add, zeros)
