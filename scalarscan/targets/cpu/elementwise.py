"""The CPU's elementwise kernel: cut the arrays into tiles, each of them a task."""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.ops.graph import captured
from scalarscan.ops.kernel import Kernel, is_uniform
from scalarscan.targets.cpu import llvm_ir
from scalarscan.targets.cpu.columns import Column, Operand
from scalarscan.targets.cpu.kernel import CpuOp
from scalarscan.targets.cpu.lines import copy_line
from scalarscan.targets.cpu.linker import thread_count
from scalarscan.targets.cpu.llvm_ir import BIT, INT64, POINTER, Value, int64
from scalarscan.targets.cpu.machine import TILE, host
from scalarscan.targets.cpu.program import Program, ProgramBuilder
from scalarscan.targets.cpu.sums import column_sum
from scalarscan.targets.cpu.tasks import Task
from scalarscan.targets.cpu.tiles import Tile
from scalarscan.targets.cpu.work import expected_cost
from scalarscan.targets.maths.legalize import legalize


class CpuKernel(CpuOp):
    __props__ = (*Kernel.__props__, "threads")

    def program(self, node: Apply) -> Program:
        return generate(node)


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    op = node.op
    kernel = CpuKernel(op.fgraph, op.summed, op.ndim, op.sources, threads=thread_count(fgraph))
    return kernel.make_node(*node.inputs).outputs


def generate(node: Apply) -> Program:
    graph = legalize(node.op.fgraph, host().definitions)
    kernel = ProgramBuilder(node)
    builder, frame, scratch = kernel.builder, kernel.frame, kernel.scratch
    targets = list(zip(kernel.outputs, node.op.summed, strict=True))

    def prepare() -> Task:
        operands: list[Operand] = []
        sources = []
        needed = set(captured(graph.outputs, ()))
        for i, (var, data) in enumerate(zip(node.inputs, kernel.inputs, strict=True)):
            if is_uniform(var) or graph.inputs[i] not in needed:
                operands.append(kernel.first_element(i))
            else:
                operands.append(scratch.column(var.dtype))
                array = _Array(builder, data.address, kernel.shape, kernel.strides(i), var.dtype)
                sources.append((array, operands[-1]))
        tile = Tile(frame, scratch, graph, operands)

        def one_tile(index: Value) -> list[Value]:
            start = builder.mul(index, int64(TILE))
            count = llvm_ir.minimum(builder, builder.sub(kernel.size, start), int64(TILE))
            # Stages read and write whole groups of lanes, which only a full tile has room for.
            is_full = builder.icmp_signed("==", count, int64(TILE))
            tile.relocate({own: array.tile(own, start, count, is_full) for array, own in sources})
            results = [scratch.column(var.dtype) for var in node.outputs]
            for i, (target, summed) in enumerate(targets):
                if not summed:
                    in_place = Column(target.at(builder, start), target.dtype)
                    results[i] = results[i].unless(builder, is_full, in_place)
            tile.run(results, count)
            parts = []
            for result, (target, summed) in zip(results, targets, strict=True):
                if summed:
                    parts.append(column_sum(frame, result, count))
                    continue
                with builder.if_then(builder.not_(is_full)):
                    _copy(builder, target.at(builder, start), result.address, result.dtype, count)
            return parts

        return one_tile

    n_tiles = llvm_ir.divide_up(builder, kernel.size, int64(TILE))
    sums = [target for target, summed in targets if summed]
    return kernel.finish(n_tiles, prepare, cost=expected_cost(graph), sums=sums)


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
        """`count` elements from `start` on: where they lie if that serves, or copied to `own`."""
        builder = self.builder
        step = itemsize = llvm_ir.itemsize(self.dtype)
        is_dense = ir.Constant(BIT, 1)
        for length, stride in reversed(list(zip(self.shape, self.strides, strict=True))):
            fits = builder.icmp_signed("==", stride, step)
            is_dense = builder.and_(
                is_dense, builder.or_(fits, builder.icmp_signed("==", length, int64(1)))
            )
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

        def one_row(carried: list[Value]) -> tuple[list[Value], Value]:
            done, *index = carried
            row = self.data
            for i, stride in zip(index, self.strides, strict=True):
                row = builder.gep(row, [builder.mul(i, stride)])
            rest = builder.sub(self.shape[-1], index[-1])
            length = llvm_ir.minimum(builder, rest, builder.sub(count, done))
            target = (
                builder.bitcast(column.at(builder, done), POINTER),
                llvm_ir.itemsize(self.dtype),
            )
            copy_line(builder, target, (row, self.strides[-1]), self.dtype, length)
            index[-1], carry = int64(0), ir.Constant(BIT, 1)
            for axis in reversed(range(len(index) - 1)):
                advanced = builder.add(index[axis], builder.zext(carry, INT64))
                carry = builder.icmp_signed("==", advanced, self.shape[axis])
                index[axis] = builder.select(carry, int64(0), advanced)
            copied = builder.add(done, length)
            return [copied, *index], builder.icmp_signed("<", copied, count)

        llvm_ir.repeat(builder, ir.Constant(BIT, 1), [int64(0), *index], one_row)
