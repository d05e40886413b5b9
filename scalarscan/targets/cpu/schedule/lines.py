"""Copy a line of elements between any strides, by vectors where the strides allow."""

from functools import partial

from llvmlite import ir

from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.llvm_ir import BYTE, INT32, INT64, POINTER, Value, int64
from scalarscan.targets.cpu.simd.shuffles import shuffle

#: A copy moves a cache line at a time. LLVM splits such a vector among narrower registers.
VECTOR_BYTES = 64
#: With other strides it moves this many elements in each turn of its loop.
UNROLLED = 8

#: The address of a line's first element, and the stride between its elements in bytes.
type Line = tuple[Value, Value]


def copy_line(builder: ir.IRBuilder, target: Line, source: Line, dtype: str, count: Value) -> None:
    element = ir.IntType(llvm_ir.bits(dtype))
    [done] = llvm_ir.choose(
        builder,
        builder.icmp_signed(">=", count, int64(_width(element))),
        lambda: [builder.call(_vector_copier(builder.module, element), [*target, *source, count])],
        lambda: [int64(0)],
    )

    def one_element(i: Value) -> None:
        i = builder.add(i, done)
        value = builder.load(_at(builder, source, i, element), align=1)
        builder.store(value, _at(builder, target, i, element), align=1)

    llvm_ir.for_range(builder, builder.sub(count, done), one_element)


def _width(element: ir.IntType) -> int:
    return 8 * VECTOR_BYTES // element.width


def _at(builder: ir.IRBuilder, line: Line, i: Value, kind: ir.Type) -> Value:
    address, stride = line
    return builder.bitcast(builder.gep(address, [builder.mul(i, stride)]), kind.as_pointer())


def _vector_copier(module: ir.Module, element: ir.IntType) -> ir.Function:
    """``copy(*target, *source, count)``, which returns how many elements it could copy quickly."""
    if (name := f"copy_line_{element.width}") in module.globals:
        return module.globals[name]
    signature = ir.FunctionType(INT64, [POINTER, INT64, POINTER, INT64, INT64])
    function, builder = llvm_ir.define(module, name, signature)
    target, source, count = function.args[:2], function.args[2:4], function.args[4]
    itemsize, width = element.width // 8, _width(element)
    vector = ir.VectorType(element, width)

    def strides_are(of_target: int, of_source: int) -> Value:
        return builder.and_(
            builder.icmp_signed("==", target[1], int64(of_target * itemsize)),
            builder.icmp_signed("==", source[1], int64(of_source * itemsize)),
        )

    def one_vector(of_target: int, of_source: int, i: Value) -> None:
        last = builder.add(i, int64(width - 1))
        if of_source:
            lowest = _at(builder, source, i if of_source > 0 else last, vector)
            values, order = builder.load(lowest, align=1), list(range(width))[::-1]
        else:
            value = builder.load(_at(builder, source, i, element), align=1)
            values, order = builder.insert_element(vector(None), value, INT32(0)), [0] * width
        lowest = _at(builder, target, i if of_target > 0 else last, vector)
        builder.store(shuffle(builder, values, values, order), lowest, align=1)

    with builder.if_then(strides_are(1, 1)):
        size = builder.mul(count, target[1])
        llvm_ir.call(builder, "memcpy", POINTER, target[0], source[0], size)
        builder.ret(count)
    whole = builder.and_(count, int64(-width))
    for strides in ((1, -1), (-1, 1), (1, 0)):  # These copies reverse, or repeat one value.
        with builder.if_then(strides_are(*strides)):
            llvm_ir.for_range(builder, whole, partial(one_vector, *strides), stride=width)
            builder.ret(whole)

    def unrolled(i: Value) -> None:
        ends = [(_at(builder, line, i, BYTE), line[1]) for line in (source, target)]
        for offset in map(int64, range(UNROLLED)):
            here, there = (_at(builder, line, offset, element) for line in ends)
            builder.store(builder.load(here, align=1), there, align=1)

    llvm_ir.for_range(builder, whole, unrolled, stride=UNROLLED)
    builder.ret(whole)
    return function
