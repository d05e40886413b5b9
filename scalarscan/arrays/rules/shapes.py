"""The Ops that make, reshape, join and split arrays, and read their shapes."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
from pytensor.tensor.basic import (
    Alloc,
    AllocEmpty,
    ARange,
    ExtractDiag,
    Eye,
    Join,
    MakeVector,
    Split,
)
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from scalarscan._compat import Apply, Variable, ps
from scalarscan.arrays import integers
from scalarscan.arrays.array import Array, Span
from scalarscan.arrays.builder import Builder, Unsupported
from scalarscan.arrays.integers import Int
from scalarscan.arrays.reader import read_arrays
from scalarscan.arrays.stacks import Stack, Unstack
from scalarscan.ops.primitives import is_float


@read_arrays.register
def _shape(op: Shape, node: Apply, builder: Builder, x: Array) -> list[Array]:
    return [builder.vector(x.shape)]


@read_arrays.register
def _length(op: Shape_i, node: Apply, builder: Builder, x: Array) -> list[Array]:
    return [Array.of_scalar(x.shape[op.i])]


@read_arrays.register
def _specify_shape(
    op: SpecifyShape, node: Apply, builder: Builder, x: Array, *lengths: Array
) -> list[Array]:
    # A length of None has been read as an empty vector.
    pairs = zip(x.shape, lengths, strict=True)
    shape = [n if given.ndim else builder.same(n, builder.integer(given)) for n, given in pairs]
    return [x.with_shape(shape)]


@read_arrays.register
def _dimshuffle(op: DimShuffle, node: Apply, builder: Builder, x: Array) -> list[Array]:
    for axis in op.drop:
        builder.same(x.shape[axis], 1)
    return [x.reorder(op.new_order)]


@read_arrays.register
def _reshape(op: Reshape, node: Apply, builder: Builder, x: Array, shape: Array) -> list[Array]:
    lengths = builder.integers(shape.with_shape([builder.same(shape.shape[0], op.ndim)]))
    given = integers.product(
        builder.checked_shape([integers.if_negative(n, 1, n) for n in lengths])
    )
    rest = integers.floor_div(integers.product(x.shape), integers.maximum(given, 1))
    return [builder.reshape(x, tuple(integers.if_negative(n, rest, n) for n in lengths))]


@read_arrays.register
def _join_dims(op: JoinDims, node: Apply, builder: Builder, x: Array) -> list[Array]:
    start, stop = op.start_axis, op.start_axis + op.n_axes
    joined = integers.product(x.shape[start:stop])
    return [builder.reshape(x, (*x.shape[:start], joined, *x.shape[stop:]))]


@read_arrays.register
def _split_dims(
    op: SplitDims, node: Apply, builder: Builder, x: Array, shape: Array
) -> list[Array]:
    lengths = builder.checked_shape(builder.integers(shape))
    return [builder.reshape(x, (*x.shape[: op.axis], *lengths, *x.shape[op.axis + 1 :]))]


@read_arrays.register
def _alloc(op: Alloc | AllocEmpty, node: Apply, builder: Builder, *operands: Array) -> list[Array]:
    has_value = isinstance(op, Alloc)
    shape = builder.checked_shape(list(map(builder.integer, operands[has_value:])))
    return [builder.fit(operands[0], shape) if has_value else builder.empty(shape, op.dtype)]


@read_arrays.register
def _make_vector(op: MakeVector, node: Apply, builder: Builder, *entries: Array) -> list[Array]:
    if not is_float(op.dtype):  # It may be a shape, whose lengths should stay known.
        return [builder.vector(list(map(builder.scalar, entries)), op.dtype)]
    result = builder.empty((len(entries),), op.dtype)
    for i, entry in enumerate(entries):
        builder.assign(result[i], entry)
    return [result]


@read_arrays.register
def _arange(op: ARange, node: Apply, builder: Builder, *bounds: Array) -> list[Array]:
    if any(is_float(x.dtype) for x in bounds):
        raise Unsupported("makes a range between floats")
    start, stop, step = map(builder.integer, bounds)
    if not isinstance(step, int) or step == 0:
        raise Unsupported("makes a range whose step is not a constant")

    def entry(i: Variable) -> Variable:
        return integers.as_scalar(integers.add(start, integers.mul(i, step)))

    [length] = builder.checked_shape([integers.count_between(start, stop, step)])
    return [builder.map(entry, Array.arange(length))]


def offsets_from_diagonal(builder: Builder, rows: Int, columns: Int) -> Array:
    """For each entry of a matrix, its column less its row."""
    return builder.apply(ps.sub, Array.arange(columns), Array.arange(rows).reorder([0, "x"]))


@read_arrays.register
def _eye(op: Eye, node: Apply, builder: Builder, n: Array, m: Array, k: Array) -> list[Array]:
    shape = builder.checked_shape([builder.integer(n), builder.integer(m)])
    return [builder.apply(ps.eq, offsets_from_diagonal(builder, *shape), k)]


@read_arrays.register
def _diagonal(op: ExtractDiag, node: Apply, builder: Builder, x: Array) -> list[Array]:
    x = x.moved([op.axis1, op.axis2])
    starts = max(-op.offset, 0), max(op.offset, 0)
    length = integers.maximum(integers.minimum(*map(integers.sub, x.shape, starts)), 0)
    return [x[Span(starts[0], length), Span(starts[1], length)].diagonal(length)]


def _parts(whole: Array, axis: int, lengths: Sequence[Int]) -> Iterator[Array]:
    start: Int = 0
    for length in lengths:
        yield whole[*[None] * axis, Span(start, length)]
        start = integers.add(start, length)


def joined(builder: Builder, parts: Sequence[Array], axis: int, dtype: str) -> Array:
    lengths = list(zip(*(part.shape for part in parts), strict=True))
    shape = tuple(
        reduce(integers.add, each) if i == axis else builder.same(*each)
        for i, each in enumerate(lengths)
    )
    result = builder.empty(shape, dtype)
    for place, part in zip(_parts(result, axis, lengths[axis]), parts, strict=True):
        builder.assign(place, part)
    return result


@read_arrays.register
def _join(op: Join, node: Apply, builder: Builder, *parts: Array) -> list[Array]:
    if all(part.may_be_shape for part in parts):
        return [builder.vector([n for part in parts for n in builder.integers(part)])]
    return [joined(builder, parts, op.axis % parts[0].ndim, node.outputs[0].dtype)]


@read_arrays.register
def _block_diagonal(
    op: BlockDiagonal, node: Apply, builder: Builder, *blocks: Array
) -> list[Array]:
    rows, columns = zip(*(block.shape for block in blocks), strict=True)
    shape = reduce(integers.add, rows), reduce(integers.add, columns)
    result = builder.zeros(shape, node.outputs[0].dtype)
    for i, band in enumerate(_parts(result, 0, rows)):
        builder.assign(list(_parts(band, 1, columns))[i], blocks[i])
    return [result]


@read_arrays.register
def _unstack(op: Unstack, node: Apply, builder: Builder, x: Array) -> list[Array]:
    leading = [None] * (x.ndim - len(op.shape))
    return [x[*leading, *index] for index in np.ndindex(op.shape)]


@read_arrays.register
def _stack(op: Stack, node: Apply, builder: Builder, *entries: Array) -> list[Array]:
    result = builder.empty(entries[0].shape + op.shape, node.outputs[0].dtype)
    for index, entry in zip(np.ndindex(op.shape), entries, strict=True):
        builder.assign(result[*[None] * entry.ndim, *index], entry)
    return [result]


@read_arrays.register
def _split(op: Split, node: Apply, builder: Builder, x: Array, sizes: Array) -> list[Array]:
    sizes = sizes.with_shape([builder.same(sizes.shape[0], len(node.outputs))])
    lengths, axis = builder.checked_shape(builder.integers(sizes)), op.axis % x.ndim
    builder.same(x.shape[axis], reduce(integers.add, lengths))
    return list(_parts(x, axis, lengths))
