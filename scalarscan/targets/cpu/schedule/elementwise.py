"""The CPU's elementwise kernel: cut the arrays into tiles, each of them a task."""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from scalarscan.kernel.description import Kernel
from scalarscan.ops.graph import captured
from scalarscan.targets.cpu.schedule.columns import Column, Operand
from scalarscan.targets.cpu.schedule.lines import copy_line
from scalarscan.targets.cpu.schedule.program import Program, ProgramBuilder
from scalarscan.targets.cpu.schedule.tasks import Task
from scalarscan.targets.cpu.schedule.tiles import Tile
from scalarscan.targets.cpu.schedule.work import expected_cost
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import INT64, POINTER, TRUE, Value, int64
from scalarscan.targets.cpu.simd.machine import TILE, host
from scalarscan.targets.maths.legalize import legalize


def emit_elementwise(kernel: Kernel) -> Program:
    access, graph = kernel.access, legalize(kernel.graph, host().definitions)
    program = ProgramBuilder(access)
    builder, frame, scratch = program.builder, program.frame, program.scratch
    targets = [(column, j in access.totals) for j, column in enumerate(program.outputs)]

    def only_element(index: Value) -> list[Value]:
        lanes, inputs = Group(frame), list(map(program.first_element, range(len(access.reads))))
        for column, value in zip(program.outputs, lanes.run(graph, inputs), strict=True):
            builder.store(lanes.to_memory(value, column.dtype), column.at(builder, int64(0)))
        return []

    if all(access.pattern) and not access.totals:
        frame.widths.append(1)
        return program.finish(int64(1), lambda: only_element, expected_cost(graph))

    def prepare() -> Task:
        operands: list[Operand] = []
        sources = []
        needed = set(captured(graph.outputs, ()))
        for i, (read, data) in enumerate(zip(access.reads, program.inputs, strict=True)):
            if read.is_uniform or graph.inputs[i] not in needed:
                operands.append(program.first_element(i))
            else:
                operands.append(scratch.column(read.dtype))
                array = _Array(builder, data.address, program.shape, program.strides(i), read.dtype)
                sources.append((array, operands[-1]))
        tile = Tile(frame, scratch, graph, operands)

        def one_tile(index: Value) -> list[Value]:
            start = builder.mul(index, int64(TILE))
            count = llvm_ir.minimum(builder, builder.sub(program.size, start), int64(TILE))
            # Stages read and write whole groups of lanes, which only a full tile has room for.
            is_full = builder.icmp_signed("==", count, int64(TILE))
            tile.relocate({own: array.tile(own, start, count, is_full) for array, own in sources})
            results = list(map(scratch.column, access.dtypes))
            for i, (target, summed) in enumerate(targets):
                if not summed:
                    in_place = Column(target.at(builder, start), target.dtype)
                    results[i] = results[i].unless(builder, is_full, in_place)
            tile.run(results, count)
            terms = []
            for result, (target, summed) in zip(results, targets, strict=True):
                if summed:
                    terms.append(result.sum(builder, count))
                    continue
                with builder.if_then(builder.not_(is_full)):
                    _copy(builder, target.at(builder, start), result.address, result.dtype, count)
            return terms

        return one_tile

    n_tiles = llvm_ir.divide_up(builder, program.size, int64(TILE))
    return program.finish(n_tiles, prepare, expected_cost(graph))


def _copy(builder: ir.IRBuilder, target: Value, source: Value, dtype: str, count: Value) -> None:
    size = builder.mul(count, llvm_ir.itemsize(dtype))
    llvm_ir.call(builder, "memcpy", POINTER, builder.bitcast(target, POINTER), source, size)


@dataclass
class _Array:
    """An input with any strides, read in C order of the broadcast shape."""

    builder: ir.IRBuilder
    data: Value
    shape: Sequence[Value]
    strides: Sequence[Value]
    dtype: str

    def tile(self, own: Column, start: Value, count: Value, is_full: Value) -> Column:
        """The column of `count` elements from `start` on.

        A full tile of a dense array is read in place. Any other tile is copied to `own`.
        """
        builder = self.builder
        step = itemsize = llvm_ir.itemsize(self.dtype)
        is_dense = TRUE
        for length, stride in reversed(list(zip(self.shape, self.strides, strict=True))):
            fits = builder.icmp_signed("==", stride, step)
            fits = builder.or_(fits, builder.icmp_signed("==", length, int64(1)))
            is_dense = builder.and_(is_dense, fits)
            step = builder.mul(step, length)
        dense = Column(builder.gep(self.data, [builder.mul(start, itemsize)]), self.dtype)
        with builder.if_else(is_dense) as (contiguous, strided):
            with contiguous, builder.if_then(builder.not_(is_full)):
                _copy(builder, own.address, dense.address, self.dtype, count)
            with strided:
                self._copy_rows(own, start, count)
        return own.unless(builder, builder.and_(is_dense, is_full), dense)

    def _copy_rows(self, column: Column, start: Value, count: Value) -> None:
        builder = self.builder
        index: list[Value] = []
        for length in reversed(self.shape[1:]):
            index.insert(0, builder.urem(start, length))
            start = builder.udiv(start, length)
        index.insert(0, start)

        def one_row(done: Value, *position: Value) -> tuple[list[Value], Value]:
            index = list(position)
            row = self.data
            for i, stride in zip(index, self.strides, strict=True):
                row = builder.gep(row, [builder.mul(i, stride)])
            rest = builder.sub(self.shape[-1], index[-1])
            length = llvm_ir.minimum(builder, rest, builder.sub(count, done))
            address = builder.bitcast(column.at(builder, done), POINTER)
            target = address, llvm_ir.itemsize(self.dtype)
            copy_line(builder, target, (row, self.strides[-1]), self.dtype, length)
            index[-1], carry = int64(0), TRUE
            for axis in reversed(range(len(index) - 1)):
                advanced = builder.add(index[axis], builder.zext(carry, INT64))
                carry = builder.icmp_signed("==", advanced, self.shape[axis])
                index[axis] = builder.select(carry, int64(0), advanced)
            copied = builder.add(done, length)
            return [copied, *index], builder.icmp_signed("<", copied, count)

        llvm_ir.repeat(builder, TRUE, [int64(0), *index], one_row)
