"""The function that a routine compiles to."""

from dataclasses import dataclass

from llvmlite import ir

from scalarscan.arrays import integers
from scalarscan.arrays.statements import AtOnce, Routine, nested
from scalarscan.targets.cpu.routines.lanes import Groups
from scalarscan.targets.cpu.routines.memory import Layout
from scalarscan.targets.cpu.routines.statements import StatementEmitter, start_frame
from scalarscan.targets.cpu.routines.threads import Turns
from scalarscan.targets.cpu.schedule.columns import Column
from scalarscan.targets.cpu.simd.frame import ENTRY, Foreign, numba_function_type, slot
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import INT32, POINTER, int64

N_ARGUMENTS = 7


@dataclass(frozen=True)
class Code:
    """The LLVM IR of ``ENTRY(arrays, numbers, functions, blocks, scratch, grow, runner)``.

    The function follows Numba's calling convention, and its result is 0 or the number of one of
    the `errors`. `arrays` points to the data of the inputs, which are C-ordered. `numbers` holds
    their shapes, and after those receives the shape of each output, or its value if it is a scalar.
    `runner` is that of the threads, and null if there is only one.
    """

    source: str
    scratch_bytes: int
    n_blocks: int
    errors: tuple[tuple[type[Exception], str], ...]
    foreign: tuple[Foreign, ...]
    threads: int
    #: Whether a batch in it may have lanes across its members.
    has_lanes: bool


class Emitter(StatementEmitter):
    def __init__(self, routine: Routine, threads: int) -> None:
        function = ir.Function(ir.Module(), numba_function_type(N_ARGUMENTS), ENTRY)
        self._arrays, self._numbers, functions, *memory, self._runner = function.args[2:]
        layout = Layout(routine.statements, routine.outputs, has_threads=threads > 1)
        super().__init__(start_frame(function, functions), layout, *memory)
        self.routine, self.threads = routine, threads
        #: The scratch space past the layout's, in which this thread takes its share of a batch.
        self._spare_bytes = 0

    def emit(self) -> Code:
        builder, routine, frame = self.builder, self.routine, self.frame
        for i, array in enumerate(routine.inputs):
            self._fixed[array.views[0].buffer] = builder.load(
                slot(builder, self._arrays, i, POINTER)
            )
        given = [length for array in routine.inputs for length in array.shape]
        for i, length in enumerate(given):
            if not isinstance(length, int):
                self.scalars.names[length] = builder.load(slot(builder, self._numbers, i))
        self.run(routine.statements)
        found = (x for y in routine.outputs for x in (y.shape if y.views else [y.element]))
        for i, number in enumerate(map(integers.as_scalar, found), start=len(given)):
            value = self.scalars.evaluate(number, {}, lanes := Group(frame))
            Column(slot(builder, self._numbers, i), number.dtype).store(lanes, int64(0), value)
        builder.ret(INT32(0))
        return Code(
            str(builder.module),
            self.layout.scratch_bytes + self._spare_bytes,
            self.layout.n_blocks,
            tuple(frame.errors),
            tuple(frame.foreign),
            self.threads,
            any(isinstance(x, Groups) for x in nested(routine.statements)),
        )

    def _at_once(self, loop: AtOnce) -> None:
        if self.threads == 1:
            self._loop(loop)
            return
        spare = self.builder.gep(self._scratch, [int64(self.layout.scratch_bytes)])
        (turns := Turns(self, loop)).emit(self._runner, self.threads, spare)
        self._spare_bytes = max(self._spare_bytes, turns.scratch_bytes)
