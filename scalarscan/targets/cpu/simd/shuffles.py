"""Move values between the lanes of vectors."""

from collections.abc import Sequence

from llvmlite import ir

from scalarscan.targets.cpu.simd.llvm_ir import INT32, Value


def shuffle(builder: ir.IRBuilder, a: Value, b: Value, order: Sequence[int]) -> Value:
    """The lanes at `order`, counted through `a` and then `b`."""
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(order))(list(order)))


def lanes_of(builder: ir.IRBuilder, vector: Value, first: int, count: int) -> Value:
    """`count` lanes of `vector` from `first` on, starting over at its end."""
    width = vector.type.count
    if (first, count) == (0, width):
        return vector
    return shuffle(builder, vector, vector, [i % width for i in range(first, first + count)])


def concatenate(builder: ir.IRBuilder, vectors: Sequence[Value]) -> Value:
    """Join `vectors` into one. Their number must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low, high = concatenate(builder, vectors[:half]), concatenate(builder, vectors[half:])
    return shuffle(builder, low, high, range(2 * low.type.count))


def deal(builder: ir.IRBuilder, vectors: Sequence[Value]) -> list[Value]:
    """Deinterleave `n` consecutive vectors: result `k` has values ``k, k + n, k + 2n, ...``."""
    width = vectors[0].type.count
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [
            shuffle(builder, *pair, range(odd, 2 * width, 2)) for odd in (0, 1) for pair in pairs
        ]
    return list(vectors)


def collect(builder: ir.IRBuilder, vectors: Sequence[Value]) -> list[Value]:
    """The inverse of `deal`."""
    width, half = vectors[0].type.count, len(vectors) // 2
    woven = [i // 2 + i % 2 * width for i in range(2 * width)]
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[:half], vectors[half:], strict=True))
        vectors = [
            shuffle(builder, *pair, order)
            for pair in pairs
            for order in (woven[:width], woven[width:])
        ]
    return list(vectors)
