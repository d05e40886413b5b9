"""Types, constants and structured control flow for `llvmlite`, straight in SSA form."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir

type Value = Any

BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = BYTE.as_pointer()
TRUE, FALSE = BIT(1), BIT(0)


def bits(dtype: str) -> int:
    return 8 * np.dtype(dtype).itemsize


@lru_cache
def stored_type(dtype: str) -> ir.Type:
    """The type of `dtype` in memory, where a bool is a byte."""
    floats = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
    return floats.get(dtype) or ir.IntType(bits(dtype))


def is_vector(value: Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def shaped_like(value: Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if is_vector(value) else element


class _Splat(ir.Constant):
    """A vector of one constant, formatted once instead of for every lane."""

    def __init__(self, kind: ir.VectorType, number: Any) -> None:
        self.type, self.constant = kind, [ir.Constant(kind.element, number)] * kind.count

    def _get_reference(self) -> str:
        return f"<{', '.join([str(self.constant[0])] * self.type.count)}>"


def filled(kind: ir.Type, number: Any) -> Value:
    """A scalar or vector constant with `number` in every lane."""
    return _Splat(kind, number) if isinstance(kind, ir.VectorType) else ir.Constant(kind, number)


def int64(number: int) -> Value:
    return ir.Constant(INT64, number)


def itemsize(dtype: str) -> Value:
    return int64(np.dtype(dtype).itemsize)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Value) -> Value:
    """Call an external function or an intrinsic, declaring it on first use."""
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [arg.type for arg in args]), name
    )
    return builder.call(function, args)


def define(
    module: ir.Module, name: str, kind: ir.FunctionType, linkage: str = "internal"
) -> tuple[ir.Function, ir.IRBuilder]:
    """Add a function to `module`, and return it with a builder for its body."""
    function = ir.Function(module, kind, name)
    function.linkage = linkage
    return function, ir.IRBuilder(function.append_basic_block())


def suffix(kind: ir.Type) -> str:
    """The part of an overloaded intrinsic's name that says which type it is for."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def element_pointer(builder: ir.IRBuilder, base: Value, element: ir.Type, index: Value) -> Value:
    return builder.gep(builder.bitcast(base, element.as_pointer()), [index], inbounds=True)


def gather(builder: ir.IRBuilder, addresses: Value, element: ir.Type, wanted: Value) -> Value:
    """Load from each of the integer `addresses` whose bit is `wanted`. The other lanes are 0."""
    kind = shaped_like(addresses, element)
    pointers = builder.inttoptr(addresses, shaped_like(addresses, element.as_pointer()))
    name = f"llvm.masked.gather.{suffix(kind)}.v{kind.count}p0"
    return call(builder, name, kind, pointers, INT32(1), wanted, filled(kind, 0))


def masked_load(builder: ir.IRBuilder, pointer: Value, wanted: Value, spare: Value) -> Value:
    """Load the lanes whose bit is `wanted`, and touch no other. Those come from `spare`."""
    name = f"llvm.masked.load.{suffix(spare.type)}.p0"
    return call(builder, name, spare.type, pointer, INT32(1), wanted, spare)


def masked_store(builder: ir.IRBuilder, value: Value, pointer: Value, wanted: Value) -> None:
    name = f"llvm.masked.store.{suffix(value.type)}.p0"
    call(builder, name, ir.VoidType(), value, pointer, INT32(1), wanted)


def prefetch(builder: ir.IRBuilder, pointer: Value, ahead: Value) -> None:
    """Prefetch the address `ahead` bytes past `pointer`, which may be invalid, into every cache."""
    address = builder.gep(builder.bitcast(pointer, POINTER), [ahead])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(INT32, (0, 3, 1)))


def minimum(builder: ir.IRBuilder, a: Value, b: Value) -> Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def maximum(builder: ir.IRBuilder, a: Value, b: Value) -> Value:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


def absolute(builder: ir.IRBuilder, value: Value) -> Value:
    return maximum(builder, value, builder.neg(value))


def product(builder: ir.IRBuilder, factors: Sequence[Value]) -> Value:
    return reduce(builder.mul, factors, int64(1))


def divide_up(builder: ir.IRBuilder, count: Value, divisor: Value) -> Value:
    return builder.udiv(builder.add(count, builder.sub(divisor, int64(1))), divisor)


def _merge(builder: ir.IRBuilder, *incoming: tuple[ir.Block, Sequence[Value]]) -> list[Value]:
    phis = [builder.phi(value.type) for value in incoming[0][1]]
    for block, values in incoming:
        for phi, value in zip(phis, values, strict=True):
            phi.add_incoming(value, block)
    return phis


def choose(
    builder: ir.IRBuilder,
    condition: Value,
    if_true: Callable[[], Sequence[Value]],
    if_false: Callable[[], Sequence[Value]] = tuple,
    *,
    unlikely: bool = False,
) -> list[Value]:
    """``if_true() if condition else if_false()``."""
    blocks = [builder.append_basic_block(name) for name in ("then", "else", "endif")]
    branch = builder.cbranch(condition, blocks[0], blocks[1])
    if unlikely:
        branch.set_weights([1, 1000])
    incoming = []
    for block, arm in zip(blocks, (if_true, if_false), strict=False):
        builder.position_at_end(block)
        values = arm()
        incoming.append((builder.block, values))
        builder.branch(blocks[2])
    builder.position_at_end(blocks[2])
    return _merge(builder, *incoming)


def repeat(
    builder: ir.IRBuilder,
    enter: Value,
    init: Sequence[Value],
    step: Callable[..., tuple[Sequence[Value], Value]],
) -> list[Value]:
    """If `enter`, do ``state, again = step(*state)`` while `again`. Return the final state."""
    before = builder.block
    body, after = builder.append_basic_block("loop"), builder.append_basic_block("endloop")
    builder.cbranch(enter, body, after)
    builder.position_at_end(body)
    state = _merge(builder, (before, init))
    update, again = step(*state)
    last = builder.block
    for phi, value in zip(state, update, strict=True):
        phi.add_incoming(value, last)
    builder.cbranch(again, body, after)
    builder.position_at_end(after)
    return _merge(builder, (before, init), (last, update))


def for_range(
    builder: ir.IRBuilder,
    stop: Value,
    body: Callable[..., Sequence[Value] | None],
    init: Sequence[Value] = (),
    stride: int = 1,
) -> list[Value]:
    """``for i in range(0, stop, stride): state = body(i, *state)``; returns the state."""

    def step(i: Value, *state: Value) -> tuple[list[Value], Value]:
        update = body(i, *state) or ()
        following = builder.add(i, int64(stride))
        return [following, *update], builder.icmp_signed("<", following, stop)

    return repeat(builder, builder.icmp_signed(">", stop, int64(0)), [int64(0), *init], step)[1:]
