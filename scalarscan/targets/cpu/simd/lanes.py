"""Instructions on a group of lanes. A value is a vector, or a scalar if all lanes share it."""

from llvmlite import ir

from scalarscan._compat import Apply, Constant, ps
from scalarscan.ops.algebra import constant, is_constant
from scalarscan.ops.primitives import is_float
from scalarscan.targets.cpu.simd import avx512, llvm_ir
from scalarscan.targets.cpu.simd.llvm_ir import BIT, Value, filled, int64, is_vector, shaped_like
from scalarscan.targets.cpu.simd.machine import host
from scalarscan.targets.cpu.simd.shuffles import lanes_of
from scalarscan.targets.maths import instructions as machine_ops

#: IRBuilder methods for floats, signed integers and unsigned integers.
_INSTRUCTIONS = {
    ps.Add: ("fadd", "add", "add"),
    ps.Sub: ("fsub", "sub", "sub"),
    ps.Mul: ("fmul", "mul", "mul"),
    ps.TrueDiv: ("fdiv", "", ""),
    ps.Neg: ("fneg", "neg", "neg"),
    ps.AND: ("", "and_", "and_"),
    ps.OR: ("", "or_", "or_"),
    ps.XOR: ("", "xor", "xor"),
    machine_ops.ShiftLeft: ("", "shl", "shl"),
    machine_ops.ShiftRight: ("", "ashr", "lshr"),
    machine_ops.TruncatedDiv: ("", "sdiv", "udiv"),
}
_INTRINSICS = {
    ps.Abs: "fabs",
    ps.Sqrt: "sqrt",
    ps.Floor: "floor",
    ps.Ceil: "ceil",
    ps.Trunc: "trunc",
    ps.RoundHalfToEven: "rint",
    machine_ops.CopySign: "copysign",
    machine_ops.Fma: "fma",
    machine_ops.FastFma: "fmuladd",
}
_COMPARISONS = {ps.LT: "<", ps.LE: "<=", ps.GT: ">", ps.GE: ">=", ps.EQ: "==", ps.NEQ: "!="}
_OTHERS = (ps.Invert, ps.Switch, ps.Cast, machine_ops.Bitcast, machine_ops.LibraryCall)

NATIVE = frozenset({*_INSTRUCTIONS, *_INTRINSICS, *_COMPARISONS, *_OTHERS, *avx512.OPS})

EVERY_LANE = llvm_ir.TRUE


class Lanes:
    """Emits the operations of `width` elements at once. No instruction has fast-math flags.

    With a width of 1, every value is a scalar. Without mask registers, a boolean vector is held
    as the hardware's comparisons give it: as integers of `element_bits`, all ones for true. LLVM
    would pack and unpack a vector of bits between basic blocks.
    """

    def __init__(self, builder: ir.IRBuilder, width: int, element_bits: int) -> None:
        self.builder, self.width, self.element_bits = builder, width, element_bits
        self.mask_type = self.vector(BIT if host().has_mask_registers else ir.IntType(element_bits))

    def vector(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.width) if self.width > 1 else element

    def literal(self, var: Constant) -> Value:
        kind = BIT if var.dtype == "bool" else llvm_ir.stored_type(var.dtype)
        return ir.Constant(kind, float(var.data) if is_float(var.dtype) else int(var.data))

    def zero(self, dtype: str) -> Value:
        return self.literal(constant(0, dtype))

    def spread(self, value: Value) -> Value:
        """Give every lane its own copy of a scalar `value`."""
        if is_vector(value) or self.width == 1:
            return value
        builder = self.builder
        if value.type == BIT != self.mask_type.element:
            if isinstance(value, ir.Constant):
                return filled(self.mask_type, -int(value.constant))
            value = builder.sext(value, self.mask_type.element)
        kind = self.vector(value.type)
        if isinstance(value, ir.Constant):
            return filled(kind, value.constant)
        undefined = ir.Constant(kind, ir.Undefined)
        first = builder.insert_element(undefined, value, llvm_ir.INT32(0))
        return builder.shuffle_vector(first, undefined, self.vector(llvm_ir.INT32)(None))

    def alike(self, *values: Value) -> list[Value]:
        return list(map(self.spread, values) if any(map(is_vector, values)) else values)

    def from_bits(self, value: Value) -> Value:
        """A boolean from the `i1`, or vector of them, that a comparison gives."""
        if is_vector(value) and value.type != self.mask_type:
            return self.builder.sext(value, self.mask_type)
        return value

    def to_bits(self, flag: Value) -> Value:
        if is_vector(flag) and flag.type.element != BIT:
            return self.builder.icmp_signed("<", flag, filled(flag.type, 0))
        return flag

    def both(self, a: Value, b: Value) -> Value:
        return self.builder.and_(*self.alike(a, b))

    def invert(self, value: Value) -> Value:
        return self.builder.xor(value, filled(value.type, -1))

    def select(self, flag: Value, a: Value, b: Value) -> Value:
        a, b = map(self.spread, (a, b)) if is_vector(flag) else self.alike(a, b)
        return self.builder.select(self.to_bits(flag), a, b)

    def any(self, flag: Value) -> Value:
        if not is_vector(flag):
            return flag
        builder = self.builder
        limit = 64 if flag.type.element == BIT else host().register_bits // self.element_bits
        while flag.type.count > limit:
            half = flag.type.count // 2
            flag = builder.or_(*(lanes_of(builder, flag, i, half) for i in (0, half)))
        packed = builder.bitcast(self.to_bits(flag), ir.IntType(flag.type.count))
        return builder.icmp_unsigned("!=", packed, filled(packed.type, 0))

    def first(self, count: Value) -> Value:
        """The mask of the first `count` lanes."""
        builder, index = self.builder, ir.IntType(max(self.element_bits, 16))
        if self.mask_type.element == BIT and self.width <= 64:
            ones = builder.not_(builder.shl(int64(-1), llvm_ir.maximum(builder, count, int64(0))))
            ones = builder.select(builder.icmp_signed("<", count, int64(64)), ones, int64(-1))
            return builder.bitcast(builder.trunc(ones, ir.IntType(self.width)), self.mask_type)
        limit = self.spread(builder.trunc(count, index))
        positions = ir.Constant(self.vector(index), list(range(self.width)))
        return self.from_bits(builder.icmp_signed("<", positions, limit))

    def in_range(self, start: Value, stop: Value) -> Value:
        """The mask of the lanes before `stop`, in the group that begins at element `start`."""
        return self.first(self.builder.sub(stop, start)) if self.width > 1 else EVERY_LANE

    def from_memory(self, value: Value, dtype: str) -> Value:
        if dtype != "bool":
            return value
        return self.from_bits(self.builder.icmp_unsigned("!=", value, filled(value.type, 0)))

    def to_memory(self, value: Value, dtype: str) -> Value:
        if dtype != "bool":
            return value
        return self.builder.zext(self.to_bits(value), shaped_like(value, llvm_ir.BYTE))

    def apply(self, node: Apply, operands: list[Value]) -> Value:
        """The result of a `NATIVE` Op."""
        op, kind, builder = node.op, type(node.op), self.builder
        dtype, result_dtype = node.inputs[-1].dtype, node.outputs[0].dtype
        if kind is ps.Switch:
            return self.select(*operands)
        if kind is machine_ops.TruncatedDiv and is_vector(operands[1]):
            operands = [operands[0], self._safe_divisor(operands[1], dtype)]
        operands = self.alike(*operands)
        x = operands[0]
        if kind is machine_ops.FastFma and host().has_spare_adders:
            # Most bodies are limited by the multipliers, and an adder doubles just as exactly.
            for factor, other in zip(node.inputs, operands[1::-1], strict=False):
                if is_constant(factor, 2):
                    return builder.fadd(builder.fadd(other, other), operands[2])
        if kind in avx512.OPS:
            return avx512.apply(builder, op, dtype, operands)
        if kind in _INSTRUCTIONS:
            method = _INSTRUCTIONS[kind][0 if is_float(dtype) else 1 if dtype[0] == "i" else 2]
            return getattr(builder, method)(*operands)
        if kind in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[kind]}.{llvm_ir.suffix(x.type)}"
            return llvm_ir.call(builder, name, x.type, *operands)
        if kind in _COMPARISONS:
            return self._compare(_COMPARISONS[kind], dtype, *operands)
        if kind is ps.Invert:
            return self.invert(x)
        if kind is ps.Cast:
            return self.cast(x, dtype, result_dtype)
        if kind is machine_ops.Bitcast:
            return builder.bitcast(x, shaped_like(x, llvm_ir.stored_type(result_dtype)))
        if not is_vector(x):
            return llvm_ir.call(builder, op.name_for(dtype), x.type, *operands)
        return self._in_library(op.name_for(dtype), operands)

    def _safe_divisor(self, divisor: Value, dtype: str) -> Value:
        """Replace each divisor that would trap by 1.

        The graph has its own guard, but lanes past the last element may never have passed it.
        """
        for trap in (0, -1) if dtype.startswith("int") else (0,):
            traps = self.builder.icmp_signed("==", divisor, filled(divisor.type, trap))
            divisor = self.builder.select(traps, filled(divisor.type, 1), divisor)
        return divisor

    def _in_library(self, name: str, operands: list[Value]) -> Value:
        """Call a C function for each lane, through one looping helper that all its uses share.

        With a loop at each use, allocating registers takes time quadratic in the number of uses.
        """
        builder, kind, n = self.builder, operands[0].type, len(operands)
        if (symbol := f"{name}_of_{self.width}") not in builder.module.globals:
            signature = ir.FunctionType(ir.VoidType(), [kind.element.as_pointer()])
            function, inner = llvm_ir.define(builder.module, symbol, signature)

            def one_lane(lane: Value) -> None:
                offsets = (inner.add(lane, int64(i * self.width)) for i in range(n))
                places = [inner.gep(function.args[0], [offset]) for offset in offsets]
                result = llvm_ir.call(inner, name, kind.element, *map(inner.load, places))
                inner.store(result, places[0])

            llvm_ir.for_range(inner, int64(self.width), one_lane)
            inner.ret_void()

        with builder.goto_block(builder.function.entry_basic_block):
            slots = builder.alloca(kind, n)
        for i, value in enumerate(operands):
            builder.store(value, builder.gep(slots, [int64(i)]))
        first = builder.bitcast(slots, kind.element.as_pointer())
        builder.call(builder.module.globals[symbol], [first])
        return builder.load(slots)

    def _compare(self, relation: str, dtype: str, a: Value, b: Value) -> Value:
        builder = self.builder
        if is_float(dtype):
            compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if dtype.startswith("int") else builder.icmp_unsigned
        return self.from_bits(compare(relation, a, b))

    def cast(self, x: Value, source: str, target: str) -> Value:
        builder, kind = self.builder, shaped_like(x, llvm_ir.stored_type(target))
        if target == "bool":
            return self._compare("!=", source, x, filled(x.type, 0))
        if source == "bool":
            return builder.select(self.to_bits(x), filled(kind, 1), filled(kind, 0))
        grows, signed = llvm_ir.bits(target) > llvm_ir.bits(source), source.startswith("int")
        if is_float(source) and is_float(target):
            return (builder.fpext if grows else builder.fptrunc)(x, kind)
        if is_float(target):
            return (builder.sitofp if signed else builder.uitofp)(x, kind)
        if is_float(source):
            return (builder.fptosi if target.startswith("int") else builder.fptoui)(x, kind)
        return ((builder.sext if signed else builder.zext) if grows else builder.trunc)(x, kind)
