"""How the threads of one call share a kernel's tasks, and add up their sums in a fixed order.

Consecutive tasks form a chunk, and each thread claims the next chunk until none is left. The chunks
depend on the shapes alone, so a sum has the same bits on any number of threads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from llvmlite import ir

from scalarscan.targets.cpu.schedule.columns import Column
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import slot
from scalarscan.targets.cpu.simd.llvm_ir import INT32, POINTER, Value, int64

#: ``task(number, *tables)`` emits a task. It adds to its chunk's float64 table for each scatter,
#: and returns its float64 term of each total.
type Task = Callable[..., Sequence[Value] | None]

#: This bounds the memory for the partial sums. It also bounds the number of threads.
MAX_CHUNKS = 256
#: A chunk clears tables of its own and adds them up, so it has this many elements for each entry.
MIN_ELEMENTS_PER_ENTRY = 32

_CLAIMED, _FINISHED, _PARTIAL_SUMS = range(3)
#: The 8-byte slots of a board that has no sums.
N_COUNTERS = _PARTIAL_SUMS


def reset(builder: ir.IRBuilder, board: Value) -> None:
    """Make every chunk of `board` available."""
    for counter in (_CLAIMED, _FINISHED):
        builder.store(int64(0), slot(builder, board, counter))


def cancel(builder: ir.IRBuilder, board: Value) -> None:
    """Let no thread claim another chunk of `board`."""
    builder.atomic_rmw("add", slot(builder, board, _CLAIMED), int64(MAX_CHUNKS), "monotonic")


class PartialTables:
    """The memory for the scatters of a kernel over `shape`, which have tables of these `shapes`."""

    def __init__(
        self, builder: ir.IRBuilder, shape: Sequence[Value], shapes: Sequence[Sequence[Value]]
    ) -> None:
        self.sizes = [llvm_ir.product(builder, each) for each in shapes]
        #: Where each table starts among the `length` entries of one chunk.
        *self.starts, self.length = accumulate(self.sizes, builder.add, initial=int64(0))
        self.max_chunks, self.bytes = int64(MAX_CHUNKS), int64(0)
        if shapes:
            share = builder.mul(builder.add(self.length, int64(1)), int64(MIN_ELEMENTS_PER_ENTRY))
            worth = builder.add(builder.udiv(llvm_ir.product(builder, shape), share), int64(1))
            self.max_chunks = llvm_ir.minimum(builder, worth, self.max_chunks)
            self.bytes = llvm_ir.product(builder, [self.max_chunks, self.length, int64(8)])


class Board:
    """Shared memory that counts the chunks claimed and finished, and holds the sums of each."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        address: Value,
        n_tasks: Value,
        totals: Sequence[Column],
        tables: Sequence[Column],
        partials: PartialTables,
    ) -> None:
        self.builder, self.address, self.n_tasks = builder, address, n_tasks
        self.totals, self.tables, self.partials = totals, tables, partials
        #: The bytes before the partial tables.
        self.size = 8 * (_PARTIAL_SUMS + MAX_CHUNKS * len(totals))
        self.chunk_length = llvm_ir.maximum(
            builder, llvm_ir.divide_up(builder, n_tasks, partials.max_chunks), int64(1)
        )
        self.n_chunks = llvm_ir.divide_up(builder, n_tasks, self.chunk_length)
        self.partial_sums = [
            Column(slot(builder, address, _PARTIAL_SUMS + MAX_CHUNKS * i), "float64")
            for i in range(len(totals))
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
            tables = self._cleared_tables(chunk)
            totals = self._add_up(length, lambda i: task(builder.add(first, i), *tables))
            for column, total in zip(self.partial_sums, totals, strict=True):
                builder.store(total, column.at(builder, chunk))
            if self.totals or self.tables:
                finished = builder.add(self._count(_FINISHED), int64(1))
                with builder.if_then(builder.icmp_signed("==", finished, self.n_chunks)):
                    self.store_sums()
            return claim()

        chunk, exists = claim()
        llvm_ir.repeat(builder, exists, chunk, one_chunk)

    def store_sums(self) -> None:
        builder = self.builder
        totals = self._add_up(
            self.n_chunks, lambda i: [builder.load(x.at(builder, i)) for x in self.partial_sums]
        )
        for target, total in zip(self.totals, totals, strict=True):
            rounded = builder.fptrunc(total, llvm_ir.stored_type(target.dtype))
            builder.store(rounded, target.at(builder, int64(0)))
        if self.tables:
            self._store_tables()

    def _tables_of(self, chunk: Value) -> list[Column]:
        """Where `chunk` adds its terms. The first chunk uses each float64 output itself."""
        builder = self.builder
        memory = Column(slot(builder, self.address, self.size // 8), "float64")
        entries = memory.after(builder, builder.mul(chunk, self.partials.length))
        is_first = builder.icmp_signed("==", chunk, int64(0))
        own = (entries.after(builder, start) for start in self.partials.starts)
        return [
            table.unless(builder, is_first, output) if output.dtype == "float64" else table
            for table, output in zip(own, self.tables, strict=True)
        ]

    def _cleared_tables(self, chunk: Value) -> list[Column]:
        builder, tables = self.builder, self._tables_of(chunk) if self.tables else []
        for table, size in zip(tables, self.partials.sizes, strict=True):
            start = builder.bitcast(table.address, POINTER)
            llvm_ir.call(builder, "memset", POINTER, start, INT32(0), builder.mul(size, int64(8)))
        return tables

    def _store_tables(self) -> None:
        builder, sums, sizes = self.builder, self._tables_of(int64(0)), self.partials.sizes
        with builder.if_then(builder.icmp_signed("==", self.n_chunks, int64(0))):
            self._cleared_tables(int64(0))

        def add(total: Column, terms: Column, i: Value) -> None:
            entry = total.at(builder, i)
            term = builder.load(terms.at(builder, i))
            builder.store(builder.fadd(builder.load(entry), term), entry)

        def add_chunk(earlier: Value) -> None:
            tables = self._tables_of(builder.add(earlier, int64(1)))
            for total, terms, size in zip(sums, tables, sizes, strict=True):
                llvm_ir.for_range(builder, size, partial(add, total, terms))

        def narrow(output: Column, total: Column, i: Value) -> None:
            rounded = builder.fptrunc(builder.load(total.at(builder, i)), ir.FloatType())
            builder.store(rounded, output.at(builder, i))

        llvm_ir.for_range(builder, builder.sub(self.n_chunks, int64(1)), add_chunk)
        for output, total, size in zip(self.tables, sums, sizes, strict=True):
            if output.dtype == "float32":
                llvm_ir.for_range(builder, size, partial(narrow, output, total))

    def _count(self, counter: int) -> Value:
        """Increment `counter` atomically, and return its previous value."""
        address = slot(self.builder, self.address, counter)
        return self.builder.atomic_rmw("add", address, int64(1), "acq_rel")

    def _add_up(self, count: Value, terms: Task) -> list[Value]:
        def add(i: Value, *totals: Value) -> list[Value]:
            return [self.builder.fadd(a, b) for a, b in zip(totals, terms(i) or (), strict=True)]

        zeros = [ir.Constant(ir.DoubleType(), 0)] * len(self.totals)
        return llvm_ir.for_range(self.builder, count, add, zeros)
