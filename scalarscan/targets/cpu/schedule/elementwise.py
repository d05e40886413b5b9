"""The CPU's elementwise kernel: cut the arrays into tiles, each of them a task."""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from scalarscan.kernel.access import Write
from scalarscan.kernel.description import Kernel
from scalarscan.ops.graph import captured
from scalarscan.targets.cpu.schedule.columns import Column, Operand
from scalarscan.targets.cpu.schedule.lines import copy_line
from scalarscan.targets.cpu.schedule.program import Program, ProgramBuilder
from scalarscan.targets.cpu.schedule.sums import add_up
from scalarscan.targets.cpu.schedule.tables import add_at
from scalarscan.targets.cpu.schedule.tasks import Task
from scalarscan.targets.cpu.schedule.tiles import Tile, regroups_elements
from scalarscan.targets.cpu.schedule.work import expected_cost
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.llvm_ir import INT64, POINTER, TRUE, Value, int64
from scalarscan.targets.cpu.simd.machine import TILE, host
from scalarscan.targets.maths.legalize import legalize

#: Without loops or sorted branches, a tile is cut so short that its columns stay in the L1 cache.
SHORT_TILE = 256


def emit_elementwise(kernel: Kernel) -> Program:
    access, graph = kernel.access, legalize(kernel.terms_and_positions(), host().definitions)
    program = ProgramBuilder(access)
    builder, frame, scratch = program.builder, program.frame, program.scratch
    regroups = regroups_elements(graph)
    length = int64(TILE if regroups else SHORT_TILE)

    def only_element(index: Value) -> list[Value]:
        lanes, inputs = Group(frame), list(map(program.shared_value, range(len(access.reads))))
        for column, value in zip(program.outputs, lanes.run(graph, inputs), strict=True):
            builder.store(lanes.to_memory(value, column.dtype), column.at(builder, int64(0)))
        return []

    if all(access.pattern) and not any(write.is_sum for write in access.writes):
        frame.widths.append(1)
        return program.finish(int64(1), lambda: only_element, expected_cost(graph))

    def prepare() -> Task:
        operands: list[Operand] = []
        sources = []
        needed = set(captured(graph.outputs, ()))
        for i, (read, data) in enumerate(zip(access.reads, program.inputs, strict=True)):
            if read.is_uniform or graph.inputs[i] not in needed:
                operands.append(program.shared_value(i))
            else:
                operands.append(scratch.column(read.dtype))
                array = _Array(builder, data.address, program.shape, program.strides(i), read.dtype)
                sources.append((array, operands[-1]))
        tile = Tile(frame, scratch, graph, operands)

        def one_tile(index: Value, *tables: Column) -> list[Value]:
            start = builder.mul(index, length)
            count = llvm_ir.minimum(builder, builder.sub(program.size, start), length)
            # Stages read and write whole groups of lanes, which only a full tile has room for.
            is_full = builder.icmp_signed("==", count, length)
            tile.relocate({own: array.tile(own, start, count, is_full) for array, own in sources})
            targets = {j: program.outputs[j].after(builder, start) for j in dense}
            columns = {
                j: scratch.column(target.dtype).unless(builder, is_full, target)
                for j, target in targets.items()
            }
            following = (array.from_element(builder.add(start, length)) for array, _ in sources)
            upcoming = [*following, *targets.values()] if regroups else []
            results = tile.run(list(map(columns.get, range(len(graph.outputs)))), count, upcoming)
            with builder.if_then(builder.not_(is_full)):
                for j, column in columns.items():
                    _copy(builder, targets[j].address, column.address, column.dtype, count)
            positions = results[len(access.writes) :]
            for table, position, (j, _) in zip(tables, positions, access.scatters, strict=True):
                add_at(builder, table, position, results[j], count)
            return add_up(builder, [results[j] for j in access.totals], count)

        return one_tile

    dense = kernel.body.results_of(Write.DENSE)
    n_tiles = llvm_ir.divide_up(builder, program.size, length)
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

    def from_element(self, start: Value) -> Column:
        """Where the elements from `start` on lie, if the array is dense."""
        offset = self.builder.mul(start, llvm_ir.itemsize(self.dtype))
        return Column(self.builder.gep(self.data, [offset]), self.dtype)

    def tile(self, own: Column, start: Value, count: Value, is_full: Value) -> Column:
        """The column of `count` elements from `start` on.

        A full tile of a dense array is read in place. Any other tile is copied to `own`.
        """
        builder = self.builder
        step = llvm_ir.itemsize(self.dtype)
        is_dense = TRUE
        for length, stride in reversed(list(zip(self.shape, self.strides, strict=True))):
            fits = builder.icmp_signed("==", stride, step)
            fits = builder.or_(fits, builder.icmp_signed("==", length, int64(1)))
            is_dense = builder.and_(is_dense, fits)
            step = builder.mul(step, length)
        dense = self.from_element(start)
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
