"""Transpose between an array's rows and a column of steps, a square at a time in registers."""

from llvmlite import ir

from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.llvm_ir import INT64, POINTER, Value, int64
from scalarscan.targets.cpu.simd.shuffles import deal

#: A larger square is no faster for float32, and for float64 it does not fit the registers.
SIDE = 8

#: The address of the first of several dense lines, and the stride between the lines in bytes.
type Plane = tuple[Value, Value]


def transpose(
    builder: ir.IRBuilder,
    rows: Plane,
    steps: Plane,
    counts: tuple[Value, Value],
    ahead: Value,
    dtype: str,
    *,
    to_rows: bool,
) -> None:
    """Copy between a line for each row and a line for each step.

    The `counts` of rows and of steps must be at least `SIDE`. There are too many rows for the
    hardware's prefetcher to follow, so each row is prefetched `ahead` bytes in advance.
    """
    function = _transposer(builder.module, llvm_ir.bits(dtype), to_rows)
    builder.call(function, [*rows, *steps, *counts, ahead])


def _transposer(module: ir.Module, bits: int, to_rows: bool) -> ir.Function:
    if (name := f"transpose_{bits}_to_{'rows' if to_rows else 'steps'}") in module.globals:
        return module.globals[name]
    signature = ir.FunctionType(ir.VoidType(), [POINTER, INT64] * 2 + [INT64] * 3)
    function, builder = llvm_ir.define(module, name, signature)
    rows, steps = function.args[:2], function.args[2:4]
    n_rows, n_steps, ahead = function.args[4:]
    vector = ir.VectorType(ir.IntType(bits), SIDE)

    def square(plane: Plane, line: Value, offset: Value) -> list[Value]:
        address, pitch = plane
        address = builder.gep(address, [builder.mul(offset, int64(bits // 8))])
        lines = (builder.mul(builder.add(line, int64(k)), pitch) for k in range(SIDE))
        return [builder.bitcast(builder.gep(address, [at]), vector.as_pointer()) for at in lines]

    def within(first: Value, count: Value) -> Value:
        """Move the last square back to overlap the one before, so that no remainder is left."""
        return llvm_ir.minimum(builder, first, builder.sub(count, int64(SIDE)))

    def one_strip(row: Value) -> None:
        row = within(row, n_rows)

        def one_square(step: Value) -> None:
            step = within(step, n_steps)
            places = square(rows, row, step), square(steps, step, row)
            for at in places[0]:
                llvm_ir.prefetch(builder, at, ahead)
            source, target = reversed(places) if to_rows else places
            lines = deal(builder, [builder.load(at, align=1) for at in source])
            for line, at in zip(lines, target, strict=True):
                builder.store(line, at, align=1)

        llvm_ir.for_range(builder, n_steps, one_square, stride=SIDE)

    llvm_ir.for_range(builder, n_rows, one_strip, stride=SIDE)
    builder.ret_void()
    return function
