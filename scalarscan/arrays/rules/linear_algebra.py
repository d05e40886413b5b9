"""Factors and solves, as loops over rows.

The algorithms are the unblocked ones of Golub and Van Loan, Matrix Computations, chapters 3 and 4.
As in PyTensor, a factor or a solve that fails is NaN throughout.
"""

import numpy as np
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det, SLogDet

from scalarscan._compat import Apply, Variable, ps
from scalarscan.arrays import integers
from scalarscan.arrays.array import Array, Span
from scalarscan.arrays.builder import Builder, Unsupported, converted
from scalarscan.arrays.integers import Int, add, sub
from scalarscan.arrays.reader import read_arrays
from scalarscan.arrays.rules.elementwise import first_maximum
from scalarscan.arrays.rules.products import sum_of_products
from scalarscan.arrays.rules.shapes import joined, offsets_from_diagonal
from scalarscan.arrays.statements import Reduction
from scalarscan.ops.algebra import call, constant
from scalarscan.ops.primitives import RaiseIf, nan_if, stop_gradient


class Singular(RaiseIf):
    error = np.linalg.LinAlgError


def _number(value: float, like: Array) -> Array:
    return Array((), constant(value, like.dtype))


def _any(builder: Builder, flags: Array) -> Array:
    return builder.reduce(Reduction(ps.or_, constant(False, "bool")), flags, [0])


def _has_zero_on_diagonal(builder: Builder, a: Array) -> Array:
    return _any(builder, builder.apply(ps.eq, a.diagonal(a.shape[0]), _number(0, a)))


def _square(builder: Builder, node: Apply, a: Array, *lengths: Int) -> Array:
    builder.note_cubic(n := builder.same(*a.shape, *lengths))
    return builder.computed(converted(a.with_shape([n, n]), node.outputs[-1].dtype))


def _upper_factor(builder: Builder, a: Array) -> Array:
    """The U for which ``U.T @ U`` is `a`, of which only the upper triangle is read."""
    n = a.shape[0]
    factor, sums = builder.zeros(a.shape, a.dtype), builder.empty((n,), a.dtype)
    with builder.loop(n) as j:
        above, right = Span(0, j), Span(j, sub(n, j))
        known = sum_of_products(builder, factor[above, right].T, factor[above, j], sums[right])
        row = builder.apply(ps.sub, a[j, right], known)
        pivot = builder.detached(builder.apply(ps.sqrt, row[0]))
        builder.assign(factor[j, right], builder.apply(ps.true_div, row, pivot))
        builder.assign(factor[j, j], pivot)
    is_positive = builder.apply(ps.gt, factor.diagonal(n), _number(0, a))
    return builder.apply(nan_if, _any(builder, builder.apply(ps.invert, is_positive)), factor)


@read_arrays.register
def _cholesky(op: Cholesky, node: Apply, builder: Builder, a: Array) -> list[Array]:
    a = _square(builder, node, a)
    return [_upper_factor(builder, a.T).T if op.lower else _upper_factor(builder, a)]


def _substitute(
    builder: Builder, a: Array, b: Array, *, lower: bool, unit_diagonal: bool = False
) -> Array:
    """The solution of a triangular system, for a vector or a matrix `b`."""
    n = a.shape[0]
    x, sums = builder.empty((n, *b.shape[1:]), a.dtype), builder.empty(b.shape[1:], a.dtype)
    with builder.loop(n) as turn:
        i = turn if lower else sub(sub(n, 1), turn)
        done = Span(0 if lower else add(i, 1), turn)
        row = builder.apply(ps.sub, b[i], sum_of_products(builder, a[i, done], x[done].T, sums))
        builder.assign(x[i], row if unit_diagonal else builder.apply(ps.true_div, row, a[i, i]))
    return x


def _solve_triangular(builder: Builder, a: Array, b: Array, *, lower: bool) -> Array:
    x = _substitute(builder, a, b, lower=lower)
    return builder.apply(nan_if, _has_zero_on_diagonal(builder, a), x)


@read_arrays.register
def _triangular(
    op: SolveTriangular, node: Apply, builder: Builder, a: Array, b: Array
) -> list[Array]:
    a = _square(builder, node, a, b.shape[0])
    if op.unit_diagonal:
        return [_substitute(builder, a, b, lower=op.lower, unit_diagonal=True)]
    return [_solve_triangular(builder, a, b, lower=op.lower)]


def _solve_factored(builder: Builder, upper: Array, b: Array) -> Array:
    return _substitute(builder, upper, _substitute(builder, upper.T, b, lower=True), lower=False)


@read_arrays.register
def _cholesky_solve(
    op: CholeskySolve, node: Apply, builder: Builder, factor: Array, b: Array
) -> list[Array]:
    factor = _square(builder, node, factor, b.shape[0])
    return [_solve_factored(builder, factor.T if op.lower else factor, b)]


def _eliminate(builder: Builder, rows: Array) -> Array:
    """Make the square at the left of `rows` upper triangular, and give the sign of the swaps.

    What lies below its diagonal is then of no use.
    """
    n, sign = rows.shape[0], builder.copy(_number(1, rows))
    spare, factors = builder.empty(rows.shape[1:], rows.dtype), builder.empty((n,), rows.dtype)
    with builder.loop(sub(n, 1)) as k:
        rest = rows[Span(k, sub(n, k)), Span(k, sub(rows.shape[1], k))]
        best = builder.integer(first_maximum(builder, builder.apply(ps.abs, rest[None, 0])))
        pivot_row = spare[Span(0, rest.shape[1])]
        builder.assign(pivot_row, rest[best])
        builder.assign(rest[best], rest[0])
        builder.assign(rest[0], pivot_row)
        stays = Array((), integers.compare(ps.eq, best, 0))
        builder.assign(sign, builder.apply(ps.switch, stays, sign, builder.apply(ps.neg, sign)))

        below, right = (Span(1, sub(length, 1)) for length in rest.shape)
        pivot = builder.map(_nudged, pivot_row[0])
        builder.assign(factors[below], builder.apply(ps.true_div, rest[below, 0], pivot))
        multiples = builder.apply(ps.mul, factors[below].reorder([0, "x"]), pivot_row[right])
        builder.update(rest[below, right], lambda x, y: call(ps.sub, x, y), multiples)
    return sign


def _nudged(pivot: Variable) -> Variable:
    """A zero becomes tiny, so that a singular matrix has the derivatives of its close neighbour."""
    tiny = constant(np.sqrt(np.finfo(pivot.dtype).tiny), pivot.dtype)
    is_zero = call(ps.eq, pivot, constant(0, pivot.dtype))
    return call(ps.switch, is_zero, call(ps.add, pivot, tiny), pivot)


def _eliminated(builder: Builder, a: Array, b: Array) -> tuple[Array, Array]:
    """An upper triangular system that has the same solution."""
    n, columns = a.shape[0], b if b.ndim == 2 else b.reorder([0, "x"])
    _eliminate(builder, rows := joined(builder, [a, columns], 1, a.dtype))
    return rows[None, Span(0, n)], rows[None, Span(n, b.shape[1]) if b.ndim == 2 else n]


@read_arrays.register
def _solve(op: Solve, node: Apply, builder: Builder, a: Array, b: Array) -> list[Array]:
    a = _square(builder, node, a, b.shape[0])
    if op.assume_a == "tridiagonal":
        raise Unsupported("solves a tridiagonal system")
    upper = a.T if op.lower else a
    if op.assume_a == "pos":
        return [_solve_factored(builder, builder.computed(_upper_factor(builder, upper)), b)]
    if op.assume_a in ("sym", "her"):
        is_above = builder.apply(
            ps.gt, offsets_from_diagonal(builder, *a.shape), Array.of_scalar(0)
        )
        a = builder.apply(ps.switch, is_above, upper, upper.T)
    return [_solve_triangular(builder, *_eliminated(builder, a, b), lower=False)]


@read_arrays.register
def _inverse(op: MatrixInverse, node: Apply, builder: Builder, a: Array) -> list[Array]:
    a = _square(builder, node, a)
    identity = builder.apply(ps.eq, offsets_from_diagonal(builder, *a.shape), Array.of_scalar(0))
    upper, b = _eliminated(builder, a, identity)
    fails = Singular("A matrix that is inverted is singular.")
    x = _substitute(builder, upper, b, lower=False)
    return [builder.apply(fails, _has_zero_on_diagonal(builder, upper), x)]


@read_arrays.register
def _determinant(op: Det | SLogDet, node: Apply, builder: Builder, a: Array) -> list[Array]:
    rows = builder.copy(_square(builder, node, a))
    sign, pivots = _eliminate(builder, rows), rows.diagonal(rows.shape[0])

    def product(factors: Array) -> Array:
        whole = builder.reduce(Reduction(ps.mul, constant(1, rows.dtype)), factors, [0])
        return builder.computed(builder.apply(ps.mul, sign, whole))

    if isinstance(op, SLogDet):
        logarithms = builder.apply(ps.log, builder.apply(ps.abs, pivots))
        total = builder.reduce(Reduction(ps.add, constant(0, rows.dtype)), logarithms, [0])
        return [product(builder.apply(ps.sign, pivots)), total]
    value = product(builder.map(_nudged, pivots))
    zero = builder.apply(ps.sub, value, builder.apply(stop_gradient, value))
    return [builder.apply(ps.switch, _has_zero_on_diagonal(builder, rows), zero, value)]
