"""Matrix products, which skip the zeros of a matrix that is the same in every step.

The zeros are found once in each call, before the steps. So they are used wherever they come from,
as in the transition of a state space model, which is mostly zeros around a few parameters.
"""

from typing import NamedTuple

from pytensor.tensor.math import Dot

from scalarscan._compat import Apply, Variable, ps
from scalarscan.arrays import integers
from scalarscan.arrays.array import Array
from scalarscan.arrays.builder import Builder, converted
from scalarscan.arrays.integers import Int
from scalarscan.arrays.reader import read_arrays
from scalarscan.arrays.statements import Reduction
from scalarscan.ops.algebra import call, constant

#: A product with a shorter side is too cheap to gain from its zeros.
MIN_SPARSE_LENGTH = 8
#: An entry that is taken from a list costs about as much as this many in a dense product.
SPARSE_COST = 5


def sum_of_products(builder: Builder, a: Array, b: Array, into: Array | None = None) -> Array:
    """The sum of ``a * b`` over the last axis."""
    terms = builder.apply(ps.mul, builder.computed(a), builder.computed(b))
    reduction = Reduction(ps.add, constant(0, terms.dtype), is_product=True)
    return builder.reduce(reduction, terms, [terms.ndim - 1], into)


def _by_rows(builder: Builder, b: Array) -> Array:
    """`b` with the entries of each row side by side, as they are read many times, in vectors."""
    is_apart = any(view.strides[1] not in (0, 1) for view in b.views)
    return builder.copy(b) if is_apart else builder.computed(b)


def _dense(builder: Builder, a: Array, b: Array, into: Array | None = None) -> Array:
    if 1 not in (a.shape[0], b.shape[1]):
        b = _by_rows(builder, b)
    return sum_of_products(builder, a.reorder([0, "x", 1]), b.reorder(["x", 1, 0]), into)


class _Nonzeros(NamedTuple):
    n_entries: Int
    rows: Array
    columns: Array
    values: Array
    #: 1 if they are few enough to be worth taking one by one, or else 0.
    are_few: Int


def _nonzeros(builder: Builder, a: Array) -> _Nonzeros:
    size, count = integers.product(a.shape), builder.zeros((), "int64")
    lists = [builder.empty((size,), dtype) for dtype in ("int64", "int64", a.dtype)]
    with builder.loops(a.shape) as at:
        n, value = builder.integer(count), builder.detached(a[at])
        # A zero is listed too, and the next entry takes its place.
        for entries, entry in zip(lists, [*map(Array.of_scalar, at), value], strict=True):
            builder.assign(entries[n], entry)
        is_kept = call(ps.neq, value.element, constant(0, a.dtype))
        builder.assign(count, Array.of_scalar(integers.add(n, integers.as_int(is_kept))))
    n = builder.integer(count)
    are_few = integers.compare(ps.le, integers.mul(n, SPARSE_COST), size)
    rows, columns, values = lists
    return _Nonzeros(n, rows, columns, values, builder.shortcut(are_few))


def _sparse(builder: Builder, a: _Nonzeros, b: Array, into: Array) -> None:
    def plus(total: Variable, factor: Variable, entry: Variable) -> Variable:
        return call(ps.add, total, call(ps.mul, factor, entry))

    b = _by_rows(builder, b)
    builder.assign(into, Array((), constant(0, into.dtype)))
    with builder.loop(a.n_entries) as i:
        row, column = builder.integer(a.rows[i]), builder.integer(a.columns[i])
        builder.update(into[row], plus, builder.detached(a.values[i]), b[column])


@read_arrays.register
def _dot(op: Dot, node: Apply, builder: Builder, a: Array, b: Array) -> list[Array]:
    a, b = (converted(x, node.outputs[0].dtype) for x in (a, b))
    lengths = rows, inner, columns = a.shape[0], builder.same(a.shape[1], b.shape[0]), b.shape[1]
    a, b = a.with_shape([rows, inner]), b.with_shape([inner, columns])
    builder.note_cubic(*lengths)
    if any(isinstance(n, int) and n < MIN_SPARSE_LENGTH for n in lengths):
        return [_dense(builder, a, b)]

    left = builder.before_steps(_nonzeros, a)
    if (nonzeros := left or builder.before_steps(_nonzeros, b.T)) is None:
        return [_dense(builder, a, b)]
    result, a, b = builder.empty((rows, columns), a.dtype), builder.computed(a), builder.computed(b)
    with builder.loop(nonzeros.are_few):
        if left:
            _sparse(builder, nonzeros, b, result)
        else:
            _sparse(builder, nonzeros, a.T, transpose := builder.empty((columns, rows), a.dtype))
            builder.assign(result, transpose.T)
    with builder.loop(integers.sub(1, nonzeros.are_few)):
        _dense(builder, a, b, result)
    return [result]
