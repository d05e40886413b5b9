"""The function that a routine compiles to."""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from scalarscan.arrays import integers
from scalarscan.arrays.array import POSITIONS, Array, Buffer
from scalarscan.arrays.statements import Assign, For, Let, Reserve, Routine, Statement
from scalarscan.targets.cpu.routines.assignment import Assignment
from scalarscan.targets.cpu.routines.memory import Layout, n_bytes
from scalarscan.targets.cpu.routines.scalars import Scalars
from scalarscan.targets.cpu.schedule.columns import CACHE_LINE, Column
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import ENTRY, Foreign, Frame, numba_function_type, slot
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import BYTE, INT32, INT64, POINTER, Value, int64
from scalarscan.targets.cpu.simd.machine import host

N_ARGUMENTS = 6
#: A block's record holds its address, its size in bytes, and whatever the caller frees it by.
BLOCK = ir.LiteralStructType([POINTER, INT64, POINTER])
#: ``grow(record, bytes)`` makes a block that large, and says whether it could.
GROW = ir.FunctionType(llvm_ir.BIT, [BLOCK.as_pointer(), INT64])
_NO_MEMORY = MemoryError, "There is not enough memory for the arrays of a loop."


@dataclass(frozen=True)
class Code:
    """The LLVM IR of ``ENTRY(arrays, numbers, functions, blocks, scratch, grow)``.

    The function follows Numba's calling convention, and its result is 0 or the number of one of
    the `errors`. `arrays` points to the data of the inputs, which are C-ordered. `numbers` holds
    their shapes, and after those receives the shape of each output, or its value if it is a scalar.
    """

    source: str
    scratch_bytes: int
    n_blocks: int
    errors: tuple[tuple[type[Exception], str], ...]
    foreign: tuple[Foreign, ...]


class Emitter:
    def __init__(self, routine: Routine) -> None:
        self.routine, self.layout = routine, Layout(routine)
        function = ir.Function(ir.Module(), numba_function_type(N_ARGUMENTS), ENTRY)
        function.attributes.alignstack = host().register_bits // 8
        failure, exception, self._arrays, self._numbers, functions, *rest = function.args
        self._blocks, self._scratch, self._grow = rest
        self.builder = builder = ir.IRBuilder(function.append_basic_block("entry"))
        builder.store(int64(0), failure)
        builder.branch(start := function.append_basic_block("start"))
        builder.position_at_end(start)
        self.frame = Frame(builder, failure, exception, functions)
        self.scalars = Scalars(self.frame, self._address)
        self._fixed: dict[Buffer, Value] = {POSITIONS: None}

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
        self._run(routine.statements)
        found = (x for y in routine.outputs for x in (y.shape if y.views else [y.element]))
        for i, number in enumerate(map(integers.as_scalar, found), start=len(given)):
            value = self.scalars.evaluate(number, {}, lanes := Group(frame))
            Column(slot(builder, self._numbers, i), number.dtype).store(lanes, int64(0), value)
        builder.ret(INT32(0))
        sizes = self.layout.scratch_bytes, self.layout.n_blocks
        return Code(str(builder.module), *sizes, tuple(frame.errors), tuple(frame.foreign))

    def _record(self, buffer: Buffer) -> Value:
        number = int64(self.layout.blocks[buffer])
        return llvm_ir.element_pointer(self.builder, self._blocks, BLOCK, number)

    def _address(self, buffer: Buffer) -> Value:
        if buffer in self.layout.offsets:
            return self.builder.gep(self._scratch, [int64(self.layout.offsets[buffer])])
        if buffer in self.layout.blocks:
            return self.builder.load(field(self.builder, self._record(buffer), 0))
        if buffer not in self._fixed:
            assert buffer.data is not None
            content, module = bytearray(buffer.data.tobytes()), self.builder.module
            kind = ir.ArrayType(BYTE, len(content))
            table = ir.GlobalVariable(module, kind, module.get_unique_name("constant"))
            table.initializer, table.global_constant = kind(content), True
            table.linkage, table.align = "private", CACHE_LINE
            self._fixed[buffer] = table
        return self._fixed[buffer]

    def _run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Reserve(buffer, size) if buffer in self.layout.blocks:
                    self._reserve(self._record(buffer), self.scalars.integer(n_bytes(buffer, size)))
                case Let(name, source):
                    self.scalars.names[name] = self._entry(source)
                case Assign():
                    Assignment(self.scalars, statement).emit()
                case For():
                    self._loop(statement)

    def _reserve(self, record: Value, size: Value) -> None:
        builder = self.builder
        is_short = builder.icmp_signed(">", size, builder.load(field(builder, record, 1)))
        with builder.if_then(is_short, likely=False):
            has_grown = builder.call(builder.bitcast(self._grow, GROW.as_pointer()), [record, size])
            self.frame.raise_if(builder.not_(has_grown), _NO_MEMORY)

    def _entry(self, array: Array) -> Value:
        lanes, operands = Group(self.frame), {}
        for var, view in zip(array.operands, array.views, strict=True):
            if view.table:
                operands[var] = self.scalars.table(view)
            elif view.buffer is POSITIONS:
                operands[var] = self.scalars.integer(view.start)
            else:
                column = Column(self._address(view.buffer), var.dtype)
                operands[var] = column.load(lanes, self.scalars.integer(view.start))
        return self.scalars.evaluate(array.element, operands, lanes)

    def _loop(self, loop: For) -> None:
        builder, count = self.builder, self.scalars.integer(loop.n_turns)

        def goes_on(counter: Value) -> Value:
            has_more = builder.icmp_signed("<", counter, count)
            if loop.stop is None:
                return has_more
            return builder.and_(has_more, builder.not_(self._entry(loop.stop)))

        def turn(counter: Value) -> tuple[list[Value], Value]:
            self.scalars.names[loop.counter] = counter
            self._run(loop.body)
            return [following := builder.add(counter, int64(1))], goes_on(following)

        llvm_ir.repeat(builder, goes_on(int64(0)), [int64(0)], turn)


def field(builder: ir.IRBuilder, record: Value, number: int) -> Value:
    return builder.gep(record, [INT32(0), INT32(number)])
