"""AVX-512 instructions that portable LLVM IR cannot ask for."""

from collections.abc import Sequence

from llvmlite import ir

from scalarscan._compat import ps
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.llvm_ir import INT32, Value, is_vector
from scalarscan.targets.cpu.simd.shuffles import concatenate, lanes_of
from scalarscan.targets.maths.instructions import Exponent, Lookup, Mantissa, Scale

REGISTER_BITS = 512
_CURRENT_ROUNDING = INT32(4)
#: For `getmant`: the result lies in [1, 2), and is NaN for a negative operand.
_POSITIVE_FROM_ONE = INT32(0b1100)

#: The name of each Op's instruction, and its immediate operands.
_INSTRUCTIONS = {
    Scale: ("scalef", []),
    Exponent: ("getexp", []),
    Mantissa: ("getmant", [_POSITIVE_FROM_ONE]),
}
OPS = frozenset({*_INSTRUCTIONS, Lookup})


def apply(builder: ir.IRBuilder, op: ps.ScalarOp, dtype: str, operands: Sequence[Value]) -> Value:
    """Emit one of `OPS`. The operands are all scalars, or all vectors of the same length."""
    if not is_vector(operands[0]):
        empty = ir.Constant(ir.VectorType(operands[0].type, 1), None)
        vectors = [builder.insert_element(empty, x, INT32(0)) for x in operands]
        return builder.extract_element(apply(builder, op, dtype, vectors), INT32(0))

    count, width = operands[0].type.count, REGISTER_BITS // llvm_ir.bits(dtype)
    registers = [
        _on_register(builder, op, dtype, [lanes_of(builder, x, i, width) for x in operands])
        for i in range(0, count, width)
    ]
    return lanes_of(builder, concatenate(builder, registers), 0, count)


def _on_register(builder: ir.IRBuilder, op: ps.ScalarOp, dtype: str, xs: list[Value]) -> Value:
    kind, suffix = xs[0].type, "pd.512" if dtype == "float64" else "ps.512"
    if isinstance(op, Lookup):
        low, high = (
            ir.Constant(kind, op.entries[at])
            for at in (slice(kind.count), slice(-kind.count, None))
        )
        integers = llvm_ir.shaped_like(xs[0], ir.IntType(llvm_ir.bits(dtype)))
        arguments = [low, builder.bitcast(xs[0], integers), high]
        return llvm_ir.call(builder, f"llvm.x86.avx512.vpermi2var.{suffix}", kind, *arguments)
    instruction, immediates = _INSTRUCTIONS[type(op)]
    every_lane = ir.IntType(kind.count)(-1)
    arguments = [*xs, *immediates, xs[0], every_lane, _CURRENT_ROUNDING]
    return llvm_ir.call(builder, f"llvm.x86.avx512.mask.{instruction}.{suffix}", kind, *arguments)


def compress(builder: ir.IRBuilder, vector: Value, chosen: Value) -> Value:
    """The `chosen` lanes of `vector`, moved to its front."""
    return _permute(builder, "compress", vector, chosen)


def expand(builder: ir.IRBuilder, vector: Value, chosen: Value) -> Value:
    """The first lanes of `vector`, moved to the `chosen` ones."""
    return _permute(builder, "expand", vector, chosen)


def pick(builder: ir.IRBuilder, order: Value, low: Value, high: Value) -> Value:
    """The lanes at the int64 `order`, counted through the eight of `low` and then of `high`."""
    own = low.type
    size = {"f32": 32, "f64": 64}.get(own.element.intrinsic_name) or own.element.width
    integers = llvm_ir.shaped_like(low, ir.IntType(size))
    low, high = (builder.zext(builder.bitcast(x, integers), order.type) for x in (low, high))
    name = "llvm.x86.avx512.vpermi2var.q.512"
    picked = llvm_ir.call(builder, name, order.type, low, order, high)
    return builder.bitcast(builder.trunc(picked, integers), own)


def _permute(builder: ir.IRBuilder, instruction: str, vector: Value, chosen: Value) -> Value:
    element = vector.type.element
    if isinstance(element, ir.IntType) and element.width < 32:  # Narrow lanes need VBMI2.
        wide = builder.zext(vector, llvm_ir.shaped_like(vector, INT32))
        return builder.trunc(_permute(builder, instruction, wide, chosen), vector.type)
    name = f"llvm.x86.avx512.mask.{instruction}.{llvm_ir.suffix(vector.type)}"
    # The other lanes are filled from `vector`, since on Zen the zeroing form waits for its
    # destination register.
    return llvm_ir.call(builder, name, vector.type, vector, vector, chosen)
