"""Cut the rows of an axis kernel into blocks, and move those between arrays and columns.

A block is some consecutive steps of some neighbouring rows. A column holds it step by step, so that
the rows of one step lie side by side, and the steps of a block of one row do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from scalarscan.targets.cpu.along_axis import squares
from scalarscan.targets.cpu.schedule.columns import Column
from scalarscan.targets.cpu.schedule.lines import VECTOR_BYTES, copy_line
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.llvm_ir import Value, int64
from scalarscan.targets.cpu.simd.machine import MAX_LANES


@dataclass(frozen=True)
class Block:
    first_step: Value
    steps: Value
    rows: Value


@dataclass(frozen=True)
class View:
    """Neighbouring rows of an array: where they start, and the bytes between elements."""

    data: Column
    step_stride: Value
    row_stride: Value
    n_steps: Value

    @classmethod
    def of_rows(cls, column: Column) -> "View":
        """A column with one value for each row, repeated along the rows."""
        return cls(column, int64(0), llvm_ir.itemsize(column.dtype), int64(1))

    def column_for(self, builder: ir.IRBuilder, block: Block, spare: Column) -> Column:
        """The array's own memory if that can serve as the column of `block`; else `spare`."""
        itemsize, one = llvm_ir.itemsize(spare.dtype), int64(1)

        def equal(a: Value, b: Value) -> Value:
            return builder.icmp_signed("==", a, b)

        is_single = equal(block.rows, one)
        rows_fit = builder.or_(is_single, equal(self.row_stride, itemsize))
        steps_fit = equal(self.step_stride, builder.mul(block.rows, itemsize))
        is_dense = builder.and_(rows_fit, builder.or_(equal(block.steps, one), steps_fit))

        # Vector loads and stores run on to the end of a group of lanes. They may run into later
        # steps of the same rows, which are written afterwards.
        run = builder.select(is_single, block.steps, block.rows)
        is_whole = equal(builder.urem(run, int64(MAX_LANES)), int64(0))
        later = builder.sub(self.n_steps, builder.add(block.first_step, block.steps))
        has_more = builder.icmp_signed(">=", builder.mul(later, block.rows), int64(MAX_LANES))
        has_room = builder.or_(is_whole, builder.and_(steps_fit, has_more))
        own = Column(self._start(builder, block), spare.dtype)
        return spare.unless(builder, builder.and_(is_dense, has_room), own)

    def copy(self, builder: ir.IRBuilder, block: Block, column: Column, *, to_array: bool) -> None:
        """Copy `block` between the array and `column`, unless they are the same memory."""
        distance = llvm_ir.absolute(builder, self.step_stride)
        side = llvm_ir.minimum(builder, block.rows, block.steps)
        has_squares = builder.and_(
            builder.icmp_signed("==", distance, llvm_ir.itemsize(column.dtype)),
            builder.icmp_signed(">=", side, int64(squares.SIDE)),
        )
        is_elsewhere = builder.icmp_unsigned("!=", self._start(builder, block), column.address)
        with builder.if_then(is_elsewhere), builder.if_else(has_squares) as (then, otherwise):
            with then:
                self._copy_squares(builder, block, column, to_array)
            with otherwise:
                self._copy_lines(builder, block, column, to_array)

    def _copy_squares(
        self, builder: ir.IRBuilder, block: Block, column: Column, to_array: bool
    ) -> None:
        pitch = builder.mul(block.rows, llvm_ir.itemsize(column.dtype))
        # Steps that run backwards through the array are copied from the last to the first.
        is_reversed = builder.icmp_signed("<", self.step_stride, int64(0))
        first = builder.select(is_reversed, builder.sub(block.steps, int64(1)), int64(0))
        lowest = builder.gep(self._start(builder, block), [builder.mul(first, self.step_stride)])
        steps = (
            builder.gep(column.address, [builder.mul(first, pitch)]),
            builder.select(is_reversed, builder.neg(pitch), pitch),
        )
        rows, counts = (lowest, self.row_stride), (block.rows, block.steps)
        next_block = builder.mul(block.steps, self.step_stride)
        squares.transpose(builder, rows, steps, counts, next_block, column.dtype, to_rows=to_array)

    def _copy_lines(
        self, builder: ir.IRBuilder, block: Block, column: Column, to_array: bool
    ) -> None:
        start, itemsize = self._start(builder, block), llvm_ir.itemsize(column.dtype)
        pitch = builder.mul(block.rows, itemsize)
        fills_vectors = builder.and_(
            builder.icmp_signed("==", self.row_stride, itemsize),
            builder.icmp_signed(">=", pitch, int64(VECTOR_BYTES)),
        )
        by_rows = builder.or_(fills_vectors, builder.icmp_signed(">", block.rows, block.steps))

        def ordered(of_steps: Value, of_rows: Value) -> list[Value]:
            """The inner loop runs over rows that lie side by side, or else over the longer side."""
            inner = builder.select(by_rows, of_rows, of_steps)
            return [inner, builder.select(by_rows, of_steps, of_rows)]

        length, lines = ordered(block.steps, block.rows)
        sides = [
            (column.address, *ordered(pitch, itemsize)),
            (start, *ordered(self.step_stride, self.row_stride)),
        ]

        def one_line(i: Value) -> None:
            target, source = (
                (builder.gep(address, [builder.mul(i, outer)]), inner)
                for address, inner, outer in (sides[::-1] if to_array else sides)
            )
            copy_line(builder, target, source, column.dtype, length)

        llvm_ir.for_range(builder, lines, one_line)

    def _start(self, builder: ir.IRBuilder, block: Block) -> Value:
        return builder.gep(self.data.address, [builder.mul(block.first_step, self.step_stride)])


class RowIndex:
    """Numbers the groups of rows. The rows of a group are neighbours on the axis `across`."""

    def __init__(
        self, builder: ir.IRBuilder, shape: Sequence[Value], axis: int, across: Value
    ) -> None:
        self.builder, self.shape, self.axis, self.across = builder, shape, axis, across
        self.others = [other for other in range(len(shape)) if other != axis]
        self.n_across = self._pick_across(shape, if_one_row=int64(1))

    def stride_across(self, strides: Sequence[Value]) -> Value:
        return self._pick_across(strides, if_one_row=int64(0))

    def _pick_across(self, per_axis: Sequence[Value], if_one_row: Value) -> Value:
        picked = if_one_row
        for other in self.others:
            picked = self.builder.select(self._is_across(other), per_axis[other], picked)
        return picked

    def _is_across(self, axis: int) -> Value:
        return self.builder.icmp_signed("==", self.across, int64(axis))

    def _group_lengths(self, size: Value) -> dict[int, Value]:
        return {
            other: self.builder.select(self._is_across(other), size, int64(1))
            for other in self.others
        }

    def n_groups(self, size: Value) -> Value:
        total = int64(1)
        for other, length in self._group_lengths(size).items():
            total = self.builder.mul(
                total, llvm_ir.divide_up(self.builder, self.shape[other], length)
            )
        return total

    def group(self, number: Value, size: Value) -> tuple[dict[int, Value], Value]:
        """The index of a group's first row on each other axis, and its number of rows."""
        builder, index, rows = self.builder, {}, int64(1)
        for other, length in reversed(self._group_lengths(size).items()):
            count = llvm_ir.divide_up(builder, self.shape[other], length)
            index[other] = builder.mul(builder.urem(number, count), length)
            number = builder.udiv(number, count)
            left = builder.sub(self.shape[other], index[other])
            rows = builder.mul(rows, llvm_ir.minimum(builder, left, length))
        return index, rows

    def view(
        self, data: Column, strides: Sequence[Value], index: dict[int, Value], reverse: bool
    ) -> View:
        builder, step = self.builder, strides[self.axis]
        if reverse:
            index = index | {self.axis: builder.sub(self.shape[self.axis], int64(1))}
            step = builder.neg(step)
        address = data.address
        for axis, position in index.items():
            address = builder.gep(address, [builder.mul(position, strides[axis])])
        return View(
            Column(address, data.dtype), step, self.stride_across(strides), self.shape[self.axis]
        )

    def dense_strides(self, dtype: str, *, has_axis: bool) -> list[Value]:
        """Those of an output, which is in C order."""
        strides, stride = [], llvm_ir.itemsize(dtype)
        for axis, length in reversed(list(enumerate(self.shape))):
            is_present = has_axis or axis != self.axis
            strides.append(stride if is_present else int64(0))
            stride = self.builder.mul(stride, length) if is_present else stride
        return strides[::-1]
