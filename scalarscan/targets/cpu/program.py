"""The function that a CPU kernel compiles to: cut the arrays into tiles and run each."""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from scalarscan._compat import Apply
from scalarscan.ops.graph import captured
from scalarscan.ops.kernel import is_uniform
from scalarscan.targets.cpu import llvm_ir
from scalarscan.targets.cpu.group import Foreign, Frame, Group, numba_function_type
from scalarscan.targets.cpu.llvm_ir import BIT, INT32, INT64, POINTER, Value, int64
from scalarscan.targets.cpu.machine import TILE
from scalarscan.targets.cpu.tiles import CACHE_LINE, Column, Operand, Scratch, Tile
from scalarscan.targets.legalize import legalize
from scalarscan.targets.maths import VECTOR

ENTRY = "scalarscan_kernel"
#: Partial sums within a tile. It is fixed, so that a sum has the same bits on every processor.
SUM_LANES = 16


@dataclass(frozen=True)
class Program:
    """LLVM IR that defines ``ENTRY(arrays, layout, functions, scratch)``, called as Numba's are.

    `arrays` points to the data of the inputs, then of the C-ordered outputs. `layout` holds the
    shape, then each input's strides in bytes. The result is 0, or the number of a message.
    """

    source: str
    scratch_bytes: int
    messages: tuple[str, ...]
    foreign: tuple[Foreign, ...]
    widths: tuple[int, ...]


def generate(node: Apply) -> Program:
    op = node.op
    graph = legalize(op.fgraph, VECTOR)
    module = ir.Module()
    function = ir.Function(module, numba_function_type(4), ENTRY)
    failure, exception, arrays, layout, functions, memory = function.args
    builder = ir.IRBuilder(function.append_basic_block("entry"))
    builder.store(int64(0), failure)
    builder.branch(start := function.append_basic_block("start"))
    builder.position_at_end(start)
    frame = Frame(builder, failure, exception, functions)

    def read(table: Value, kind: ir.Type, first: int, count: int) -> list[Value]:
        indices = map(int64, range(first, first + count))
        return [builder.load(llvm_ir.element_pointer(builder, table, kind, i)) for i in indices]

    padding = builder.and_(builder.neg(builder.ptrtoint(memory, INT64)), int64(CACHE_LINE - 1))
    scratch = Scratch(builder, builder.gep(memory, [padding]))
    shape = read(layout, INT64, 0, op.ndim)
    size = int64(1)
    for length in shape:
        size = builder.mul(size, length)
    targets = [
        Column(address, var.dtype)
        for address, var in zip(
            read(arrays, POINTER, len(node.inputs), len(node.outputs)), node.outputs, strict=True
        )
    ]
    sums = [target for target, summed in zip(targets, op.summed, strict=True) if summed]
    zeros = [ir.Constant(ir.DoubleType(), 0)] * len(sums)

    def all_tiles() -> list[Value]:
        operands: list[Operand] = []
        sources = []
        needed = set(captured(graph.outputs, ()))
        for i, (var, address) in enumerate(
            zip(node.inputs, read(arrays, POINTER, 0, len(node.inputs)), strict=True)
        ):
            if is_uniform(var) or graph.inputs[i] not in needed:
                value = builder.load(Column(address, var.dtype).at(builder, int64(0)), align=1)
                operands.append(Group(frame, 1, 64).from_memory(value, var.dtype))
            else:
                operands.append(scratch.column(var.dtype))
                strides = read(layout, INT64, (i + 1) * op.ndim, op.ndim)
                pattern = zip(var.type.broadcastable, strides, strict=True)
                strides = [int64(0) if broadcast else stride for broadcast, stride in pattern]
                sources.append((_Array(builder, address, shape, strides, var.dtype), operands[-1]))
        tile = Tile(frame, scratch, graph, operands)

        def one_tile(start: Value, *totals: Value) -> list[Value]:
            count = llvm_ir.minimum(builder, builder.sub(size, start), int64(TILE))
            for array, column in sources:
                array.copy_to(column, start, count)
            results = [scratch.column(var.dtype) for var in node.outputs]
            tile.run(results, count)
            parts = []
            for result, target, summed in zip(results, targets, op.summed, strict=True):
                if summed:
                    parts.append(_sum(frame, result, count))
                else:
                    _copy(builder, target.at(builder, start), result.address, result.dtype, count)
            return [builder.fadd(a, b) for a, b in zip(totals, parts, strict=True)]

        return llvm_ir.for_range(builder, size, one_tile, zeros, stride=TILE)

    is_empty = builder.icmp_signed("==", size, int64(0))
    totals = llvm_ir.choose(builder, is_empty, lambda: zeros, all_tiles)
    for target, total in zip(sums, totals, strict=True):
        rounded = builder.fptrunc(total, llvm_ir.stored_type(target.dtype))
        builder.store(rounded, target.at(builder, int64(0)))
    builder.ret(ir.Constant(INT32, 0))
    return Program(
        str(module),
        scratch.size + CACHE_LINE,
        tuple(frame.messages),
        tuple(frame.foreign),
        tuple(frame.widths),
    )


def _copy(builder: ir.IRBuilder, target: Value, source: Value, dtype: str, count: Value) -> None:
    size = builder.mul(count, int64(llvm_ir.bits(dtype) // 8))
    llvm_ir.call(builder, "memcpy", POINTER, builder.bitcast(target, POINTER), source, size)


def _sum(frame: Frame, column: Column, count: Value) -> Value:
    """The sum of a column in float64."""
    builder, lanes = frame.builder, Group(frame, SUM_LANES, 64)
    zero = lanes.spread(lanes.zero("float64"))

    def add(start: Value, partial: Value) -> list[Value]:
        terms = lanes.cast(column.load(lanes, start), column.dtype, "float64")
        present = lanes.first(builder.sub(count, start))
        return [builder.fadd(partial, lanes.select(present, terms, zero))]

    [partial] = llvm_ir.for_range(builder, count, add, [zero], stride=SUM_LANES)
    terms = [builder.extract_element(partial, int64(lane)) for lane in range(SUM_LANES)]
    while len(terms) > 1:
        terms = [builder.fadd(a, b) for a, b in zip(terms[::2], terms[1::2], strict=True)]
    return terms[0]


@dataclass
class _Array:
    """An input with any strides, read in C order of the broadcast shape."""

    builder: ir.IRBuilder
    data: Value
    shape: Sequence[Value]
    strides: Sequence[Value]
    dtype: str

    def copy_to(self, column: Column, start: Value, count: Value) -> None:
        builder = self.builder
        step = itemsize = int64(llvm_ir.bits(self.dtype) // 8)
        is_dense = ir.Constant(BIT, 1)
        for length, stride in reversed(list(zip(self.shape, self.strides, strict=True))):
            fits = builder.icmp_signed("==", stride, step)
            is_dense = builder.and_(
                is_dense, builder.or_(fits, builder.icmp_signed("==", length, int64(1)))
            )
            step = builder.mul(step, length)
        with builder.if_else(is_dense) as (dense, strided):
            with dense:
                source = builder.gep(self.data, [builder.mul(start, itemsize)])
                _copy(builder, column.address, source, self.dtype, count)
            with strided:
                self._copy_rows(column, start, count)

    def _copy_rows(self, column: Column, start: Value, count: Value) -> None:
        builder = self.builder
        index: list[Value] = []
        for length in reversed(self.shape[1:]):
            index.insert(0, builder.urem(start, length))
            start = builder.udiv(start, length)
        index.insert(0, start)

        def one_row(carried: list[Value]) -> tuple[list[Value], Value]:
            done, *index = carried
            row = self.data
            for i, stride in zip(index, self.strides, strict=True):
                row = builder.gep(row, [builder.mul(i, stride)])
            rest = builder.sub(self.shape[-1], index[-1])
            length = llvm_ir.minimum(builder, rest, builder.sub(count, done))

            def one_element(i: Value) -> None:
                source = Column(builder.gep(row, [builder.mul(i, self.strides[-1])]), self.dtype)
                value = builder.load(source.at(builder, int64(0)), align=1)
                builder.store(value, column.at(builder, builder.add(done, i)))

            llvm_ir.for_range(builder, length, one_element)
            index[-1], carry = int64(0), ir.Constant(BIT, 1)
            for axis in reversed(range(len(index) - 1)):
                advanced = builder.add(index[axis], builder.zext(carry, INT64))
                carry = builder.icmp_signed("==", advanced, self.shape[axis])
                index[axis] = builder.select(carry, int64(0), advanced)
            copied = builder.add(done, length)
            return [copied, *index], builder.icmp_signed("<", copied, count)

        llvm_ir.repeat(builder, ir.Constant(BIT, 1), [int64(0), *index], one_row)
