"""Move panels between arrays and columns.

A panel is some consecutive steps of a band of rows. A column holds a panel step by step, so the
rows of one step lie side by side. In a panel of one row, the steps lie side by side.
"""

from dataclasses import dataclass

from llvmlite import ir

from scalarscan.targets.cpu.along_axis import squares
from scalarscan.targets.cpu.schedule.columns import Column
from scalarscan.targets.cpu.schedule.lines import VECTOR_BYTES, copy_line
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.llvm_ir import Value, int64
from scalarscan.targets.cpu.simd.machine import MAX_LANES


@dataclass(frozen=True)
class Panel:
    first_step: Value
    steps: Value
    rows: Value


@dataclass(frozen=True)
class View:
    """A band of an array's rows: its first element, and its strides in bytes."""

    builder: ir.IRBuilder
    address: Value
    step_stride: Value
    row_stride: Value
    n_steps: Value

    @classmethod
    def of_rows(cls, builder: ir.IRBuilder, column: Column) -> "View":
        """View a column of one value for each row as rows that repeat that value at every step."""
        return cls(builder, column.address, int64(0), llvm_ir.itemsize(column.dtype), int64(1))

    def column_for(self, panel: Panel, spare: Column) -> Column:
        """The array's own memory if it is laid out as the column of `panel`, or else `spare`."""
        builder, itemsize, one = self.builder, llvm_ir.itemsize(spare.dtype), int64(1)

        def equal(a: Value, b: Value) -> Value:
            return builder.icmp_signed("==", a, b)

        is_single = equal(panel.rows, one)
        rows_fit = builder.or_(is_single, equal(self.row_stride, itemsize))
        steps_fit = equal(self.step_stride, builder.mul(panel.rows, itemsize))
        is_dense = builder.and_(rows_fit, builder.or_(equal(panel.steps, one), steps_fit))

        # Vector loads and stores overrun the panel, to the end of a group of lanes. That is safe
        # only if they run into later steps of the same rows, which are written afterwards.
        run = builder.select(is_single, panel.steps, panel.rows)
        is_whole = equal(builder.urem(run, int64(MAX_LANES)), int64(0))
        later = builder.sub(self.n_steps, builder.add(panel.first_step, panel.steps))
        has_more = builder.icmp_signed(">=", builder.mul(later, panel.rows), int64(MAX_LANES))
        has_room = builder.or_(is_whole, builder.and_(steps_fit, has_more))
        own = Column(self._start(panel), spare.dtype)
        return spare.unless(builder, builder.and_(is_dense, has_room), own)

    def copy(self, panel: Panel, column: Column, *, to_array: bool) -> None:
        """Copy `panel` between the array and `column`, unless they are the same memory."""
        builder = self.builder
        distance = llvm_ir.absolute(builder, self.step_stride)
        side = llvm_ir.minimum(builder, panel.rows, panel.steps)
        has_squares = builder.and_(
            builder.icmp_signed("==", distance, llvm_ir.itemsize(column.dtype)),
            builder.icmp_signed(">=", side, int64(squares.SIDE)),
        )
        is_elsewhere = builder.icmp_unsigned("!=", self._start(panel), column.address)
        with builder.if_then(is_elsewhere), builder.if_else(has_squares) as (then, otherwise):
            with then:
                self._copy_squares(panel, column, to_array)
            with otherwise:
                self._copy_lines(panel, column, to_array)

    def _copy_squares(self, panel: Panel, column: Column, to_array: bool) -> None:
        builder = self.builder
        pitch = builder.mul(panel.rows, llvm_ir.itemsize(column.dtype))
        # Steps that run backwards through the array are copied from the last to the first.
        is_reversed = builder.icmp_signed("<", self.step_stride, int64(0))
        first = builder.select(is_reversed, builder.sub(panel.steps, int64(1)), int64(0))
        lowest = builder.gep(self._start(panel), [builder.mul(first, self.step_stride)])
        steps = (
            builder.gep(column.address, [builder.mul(first, pitch)]),
            builder.select(is_reversed, builder.neg(pitch), pitch),
        )
        rows, counts = (lowest, self.row_stride), (panel.rows, panel.steps)
        next_panel = builder.mul(panel.steps, self.step_stride)
        squares.transpose(builder, rows, steps, counts, next_panel, column.dtype, to_rows=to_array)

    def _copy_lines(self, panel: Panel, column: Column, to_array: bool) -> None:
        builder = self.builder
        start, itemsize = self._start(panel), llvm_ir.itemsize(column.dtype)
        pitch = builder.mul(panel.rows, itemsize)
        fills_vectors = builder.and_(
            builder.icmp_signed("==", self.row_stride, itemsize),
            builder.icmp_signed(">=", pitch, int64(VECTOR_BYTES)),
        )
        by_rows = builder.or_(fills_vectors, builder.icmp_signed(">", panel.rows, panel.steps))

        def ordered(of_steps: Value, of_rows: Value) -> list[Value]:
            """The inner loop runs over rows that lie side by side, or else over the longer side."""
            inner = builder.select(by_rows, of_rows, of_steps)
            return [inner, builder.select(by_rows, of_steps, of_rows)]

        length, lines = ordered(panel.steps, panel.rows)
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

    def _start(self, panel: Panel) -> Value:
        offset = self.builder.mul(panel.first_step, self.step_stride)
        return self.builder.gep(self.address, [offset])
