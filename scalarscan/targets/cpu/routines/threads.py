"""Share the turns of a loop among threads. Its body becomes a kernel, which a team runs."""

from collections.abc import Callable
from dataclasses import replace

from llvmlite import ir

from scalarscan._compat import Variable
from scalarscan.arrays.array import POSITIONS, Buffer
from scalarscan.arrays.statements import AtOnce, Reserve, nested
from scalarscan.targets.cpu.routines.memory import Layout
from scalarscan.targets.cpu.routines.plan import work_of
from scalarscan.targets.cpu.routines.statements import (
    BLOCK,
    GROW,
    NO_BLOCK,
    StatementEmitter,
    start_frame,
)
from scalarscan.targets.cpu.schedule import tasks
from scalarscan.targets.cpu.schedule.columns import CACHE_LINE
from scalarscan.targets.cpu.schedule.threads import (
    N_KERNEL_ARGUMENTS,
    NULL,
    recruit,
    runner_arguments,
)
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import numba_function_type, slot
from scalarscan.targets.cpu.simd.llvm_ir import INT32, INT64, POINTER, Value, int64

_KERNEL = numba_function_type(N_KERNEL_ARGUMENTS)


class _Names(dict[Variable, Value]):
    def __init__(self, outer: Callable[[Variable], Value]) -> None:
        self._outer = outer

    def __missing__(self, name: Variable) -> Value:
        return self._outer(name)


class Turns(StatementEmitter):
    """The kernel ``turns(shared, blocks, functions, board, scratch, team)`` for the body of `loop`.

    Each thread has scratch space and blocks of its own. The values that it takes from the `outer`
    function lie in the slots of `shared`.
    """

    def __init__(self, outer: StatementEmitter, loop: AtOnce) -> None:
        module = outer.builder.module
        self._function = function = ir.Function(module, _KERNEL, module.get_unique_name("turns"))
        function.linkage = "internal"
        self._slots, blocks, functions, self._board, memory, self._team = function.args[2:]
        frame = start_frame(function, functions)
        frame = replace(frame, errors=outer.frame.errors, foreign=outer.frame.foreign)
        self.builder = builder = frame.builder
        self._outer, self._turns = outer, loop
        #: For each value of the outer function, by its id: it, and its copy in this one.
        self._shared: dict[int, tuple[Value, Value]] = {}
        self._outer_places: dict[Buffer, Value] = {}

        padding = builder.and_(builder.neg(builder.ptrtoint(memory, INT64)), int64(CACHE_LINE - 1))
        layout = Layout(loop.body, shared={*outer.layout.offsets, *outer.layout.blocks})
        scratch, grow = builder.gep(memory, [padding]), self._share(outer.grow)
        super().__init__(frame, layout, blocks, scratch, grow)
        self.scalars.names = _Names(lambda name: self._share(outer.scalars.names[name]))
        self.scratch_bytes = layout.scratch_bytes + CACHE_LINE

    def _share(self, value: Value) -> Value:
        if id(value) not in self._shared:
            with self.builder.goto_entry_block():
                copy = self.builder.load(
                    slot(self.builder, self._slots, len(self._shared), value.type)
                )
            self._shared[id(value)] = value, copy
        return self._shared[id(value)][1]

    def _outer_place(self, buffer: Buffer, place: Callable[[Buffer], Value]) -> Value:
        if buffer not in self._outer_places:
            self._outer_places[buffer] = self._share(place(buffer))
        return self._outer_places[buffer]

    def is_block(self, buffer: Buffer) -> bool:
        return super().is_block(buffer) or self._outer.is_block(buffer)

    def record(self, buffer: Buffer) -> Value:
        is_own = super().is_block(buffer)
        return super().record(buffer) if is_own else self._outer_place(buffer, self._outer.record)

    def address(self, buffer: Buffer) -> Value:
        if buffer is POSITIONS or buffer in self.layout.offsets or self.is_block(buffer):
            return super().address(buffer)
        return self._outer_place(buffer, self._outer.address)

    def emit(self, runner: Value, threads: int, scratch: Value) -> None:
        """Emit the kernel, and its call in the outer function, which has `scratch` to spare."""
        outer, loop, builder = self._outer, self._turns, self._outer.builder
        count = llvm_ir.maximum(builder, outer.scalars.integer(loop.n_turns), int64(0))
        work = outer.scalars.integer(work_of(loop))
        # The first turn runs alone if it gives a shared array its size.
        reserved = (x.buffer for x in nested(loop.body) if isinstance(x, Reserve))
        n_alone = int(any(map(outer.is_block, reserved)))
        with builder.goto_entry_block():
            bounds, board = builder.alloca(INT64, 2), builder.alloca(INT64, tasks.N_COUNTERS)
        self._emit_turns(self._share(bounds), self._share(work))
        kernel = self._with_blocks()

        with builder.goto_entry_block():
            slots = builder.alloca(INT64, len(self._shared))
        for i, (value, _) in enumerate(self._shared.values()):
            builder.store(value, slot(builder, slots, i, value.type))
        slots, board = (builder.bitcast(x, POINTER) for x in (slots, board))
        given = [slots, NULL, outer.frame.functions, board, scratch, NULL]
        # A helper needs the GIL to allocate while `tracemalloc` is on.
        arguments = runner_arguments(builder, kernel, given, self.scratch_bytes, threads, True)
        runner = builder.bitcast(runner, numba_function_type(len(arguments)).as_pointer())
        alone = llvm_ir.minimum(builder, count, int64(n_alone))
        for first, stop in [(int64(0), alone), (alone, count)][1 - n_alone :]:
            for i, value in enumerate((first, builder.sub(stop, first))):
                builder.store(value, slot(builder, bounds, i))
            tasks.reset(builder, board)
            status = builder.call(runner, [outer.frame.failure, outer.frame.exception, *arguments])
            failure = builder.or_(builder.load(outer.frame.failure), builder.zext(status, INT64))
            with builder.if_then(builder.icmp_signed("!=", failure, int64(0)), likely=False):
                builder.ret(status)

    def _emit_turns(self, bounds: Value, work: Value) -> None:
        builder = self.builder
        first, count = (builder.load(slot(builder, bounds, i)) for i in range(2))
        no_tables = tasks.PartialTables(builder, (), ())
        board = tasks.Board(builder, self._board, count, (), (), no_tables)
        recruit(builder, self._team, board.n_chunks, builder.mul(count, work), 1)

        def turn(i: Value) -> None:
            self.scalars.names[self._turns.counter] = builder.add(first, i)
            self.run(self._turns.body)

        board.work(turn)
        builder.ret(INT32(0))

    def _with_blocks(self) -> ir.Function:
        """The kernel within a function that gives it its blocks, and frees them however it ends."""
        module = self.builder.module
        function, builder = llvm_ir.define(module, module.get_unique_name("thread"), _KERNEL)
        failure, exception, slots, _, *rest = function.args
        blocks = builder.alloca(BLOCK, self.layout.n_blocks)
        count = int64(self.layout.n_blocks)

        def clear(j: Value) -> None:
            builder.store(NO_BLOCK, builder.gep(blocks, [j]))

        def free(j: Value) -> None:
            builder.call(grow, [builder.gep(blocks, [j]), int64(-1)])

        position = list(self._shared).index(id(self._outer.grow))
        grow = builder.load(slot(builder, slots, position, GROW.as_pointer()))
        llvm_ir.for_range(builder, count, clear)
        own = builder.bitcast(blocks, POINTER)
        status = builder.call(self._function, [failure, exception, slots, own, *rest])
        llvm_ir.for_range(builder, count, free)
        builder.ret(status)
        return function
