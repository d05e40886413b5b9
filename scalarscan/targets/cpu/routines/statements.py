"""Emit the statements of a routine into a function."""

from collections.abc import Sequence

from llvmlite import ir

from scalarscan.arrays.array import POSITIONS, Array, Buffer
from scalarscan.arrays.statements import Assign, AtOnce, For, Let, Reserve, Statement
from scalarscan.targets.cpu.routines.assignment import Assignment
from scalarscan.targets.cpu.routines.memory import Layout, n_bytes
from scalarscan.targets.cpu.routines.scalars import Scalars
from scalarscan.targets.cpu.schedule.columns import CACHE_LINE, Column
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import Frame, align_stack
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import BYTE, INT32, INT64, POINTER, Value, int64

#: A block's record holds its address, its size in bytes, and whatever the caller frees it by.
BLOCK = ir.LiteralStructType([POINTER, INT64, POINTER])
#: With a size of -1, even a block of no bytes is allocated.
NO_BLOCK = BLOCK([None, -1, None])
#: ``grow(record, bytes)`` makes a block that large, and says whether it could. -1 bytes free it.
GROW = ir.FunctionType(llvm_ir.BIT, [BLOCK.as_pointer(), INT64])
_NO_MEMORY = MemoryError, "There is not enough memory for the arrays of a loop."


def start_frame(function: ir.Function, functions: Value) -> Frame:
    """Open a `function` that follows Numba's calling convention."""
    align_stack(function)
    failure, exception, *_ = function.args
    builder = ir.IRBuilder(function.append_basic_block("entry"))
    builder.store(int64(0), failure)
    builder.branch(start := function.append_basic_block("start"))
    builder.position_at_end(start)
    return Frame(builder, failure, exception, functions)


class StatementEmitter:
    """The buffers lie in `scratch` and in the `blocks`, as `layout` says."""

    def __init__(
        self, frame: Frame, layout: Layout, blocks: Value, scratch: Value, grow: Value
    ) -> None:
        self.frame, self.builder, self.layout = frame, frame.builder, layout
        self._blocks, self._scratch, self.grow = blocks, scratch, grow
        self.scalars = Scalars(frame, self.address)
        #: The addresses of the inputs and the constants.
        self._fixed: dict[Buffer, Value] = {POSITIONS: None}

    def is_block(self, buffer: Buffer) -> bool:
        return buffer in self.layout.blocks

    def record(self, buffer: Buffer) -> Value:
        number = int64(self.layout.blocks[buffer])
        return llvm_ir.element_pointer(self.builder, self._blocks, BLOCK, number)

    def address(self, buffer: Buffer) -> Value:
        if buffer in self.layout.offsets:
            return self.builder.gep(self._scratch, [int64(self.layout.offsets[buffer])])
        if self.is_block(buffer):
            return self.builder.load(field(self.builder, self.record(buffer), 0))
        if buffer not in self._fixed:
            assert buffer.data is not None
            content, module = bytearray(buffer.data.tobytes()), self.builder.module
            kind = ir.ArrayType(BYTE, len(content))
            table = ir.GlobalVariable(module, kind, module.get_unique_name("constant"))
            table.initializer, table.global_constant = kind(content), True
            table.linkage, table.align = "private", CACHE_LINE
            self._fixed[buffer] = table
        return self._fixed[buffer]

    def run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Reserve(buffer, size) if self.is_block(buffer):
                    self._reserve(self.record(buffer), self.scalars.integer(n_bytes(buffer, size)))
                case Let(name, source):
                    self.scalars.names[name] = self._entry(source)
                case Assign(target) if 0 not in target.shape:  # Its strides may be 0.
                    Assignment(self.scalars, statement).emit()
                case AtOnce():
                    self._at_once(statement)
                case For():
                    self._loop(statement)

    def _reserve(self, record: Value, size: Value) -> None:
        builder = self.builder
        is_short = builder.icmp_signed(">", size, builder.load(field(builder, record, 1)))
        with builder.if_then(is_short, likely=False):
            has_grown = builder.call(builder.bitcast(self.grow, GROW.as_pointer()), [record, size])
            self.frame.raise_if(builder.not_(has_grown), _NO_MEMORY)

    def _entry(self, array: Array) -> Value:
        lanes, operands = Group(self.frame), {}
        for var, view in zip(array.operands, array.views, strict=True):
            if view.table:
                operands[var] = self.scalars.table(view)
            elif view.buffer is POSITIONS:
                operands[var] = self.scalars.integer(view.start)
            else:
                column = Column(self.address(view.buffer), var.dtype)
                operands[var] = column.load(lanes, self.scalars.integer(view.start))
        return self.scalars.evaluate(array.element, operands, lanes)

    def _at_once(self, loop: AtOnce) -> None:
        self._loop(loop)

    def _loop(self, loop: For) -> None:
        builder, count = self.builder, self.scalars.integer(loop.n_turns)

        def goes_on(counter: Value) -> Value:
            has_more = builder.icmp_signed("<", counter, count)
            if loop.stop is None:
                return has_more
            return builder.and_(has_more, builder.not_(self._entry(loop.stop)))

        def turn(counter: Value) -> tuple[list[Value], Value]:
            self.scalars.names[loop.counter] = counter
            self.run(loop.body)
            return [following := builder.add(counter, int64(1))], goes_on(following)

        llvm_ir.repeat(builder, goes_on(int64(0)), [int64(0)], turn)


def field(builder: ir.IRBuilder, record: Value, number: int) -> Value:
    return builder.gep(record, [INT32(0), INT32(number)])
