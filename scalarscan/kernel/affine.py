"""The summary of steps that are affine in the state: ``state = matrix @ state + offset``."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np

from scalarscan._compat import Constant, Variable, ps
from scalarscan.kernel.body import Summary
from scalarscan.ops.algebra import call, cast, constant, is_constant, placeholder
from scalarscan.ops.branch import where_unlikely
from scalarscan.ops.contract import fused_sum
from scalarscan.ops.graph import placeholders
from scalarscan.ops.primitives import is_float

type Matrix = dict[tuple[int, int], Variable]


def affine_summary(
    state: Sequence[Variable],
    matrix: Matrix,
    offset: Sequence[Variable],
    multiply: ps.ScalarOp = ps.mul,
) -> Summary:
    """A run of affine steps is affine too. ``multiply(x, entry)`` forms each product.

    Entries that stay constant in all powers of `matrix`, such as its zeros, are not carried.
    """
    indices = range(len(state))
    matrix = {(i, j): cast(matrix[i, j], state[i].dtype) for i, j in product(indices, indices)}

    def times(entries: Matrix, i: int, column: Sequence[Variable]) -> list[Variable]:
        return [
            call(multiply, cast(x, entries[i, j].dtype), entries[i, j])
            for j, x in enumerate(column)
            if not is_constant(x, 0) and not is_constant(entries[i, j], 0)
        ]

    def transformed(
        entries: Matrix, column: Sequence[Variable], shift: Sequence[Variable]
    ) -> list[Variable]:
        gains = {(i, j): _gain_for(column[j], entry) for (i, j), entry in entries.items()}
        return [reduce(fused_sum, times(gains, i, column), shift[i]) for i in indices]

    carried = [at for at, entry in matrix.items() if not isinstance(entry, Constant)]
    while True:
        first, second = (
            matrix | {at: placeholder(matrix[at].dtype) for at in carried} for _ in range(2)
        )
        both = {
            (i, j): _gain(times(second, i, [first[k, j] for k in indices]), state[i].dtype)
            for i, j in matrix
        }
        changing = [
            at for at in matrix if at not in carried and not is_constant(both[at], matrix[at].data)
        ]
        if not changing:
            break
        carried += changing

    earlier, later = placeholders(state), placeholders(state)
    return Summary(
        [*(first[at] for at in carried), *earlier],
        [*(second[at] for at in carried), *later],
        [*(matrix[at] for at in carried), *offset],
        [*(both[at] for at in carried), *transformed(second, earlier, later)],
        transformed(second, state, later),
    )


def _gain(products: list[Variable], dtype: str) -> Variable:
    if not products:
        return constant(0, dtype)
    return reduce(lambda a, b: call(ps.add, a, b), map(_without_underflow, products))


def _without_underflow(term: Variable) -> Variable:
    """A product of gains that is zero only if a factor is, and otherwise at least `tiny`.

    A long run of small gains would otherwise turn an infinite state into NaN, where the steps
    taken one by one keep it infinite.
    """
    if term.owner is None or len(term.owner.inputs) != 2 or not is_float(term.dtype):
        return term
    a, b = term.owner.inputs
    zero, tiny = constant(0, term.dtype), constant(np.finfo(term.dtype).tiny, term.dtype)
    least = ps.switch((a < zero) ^ (b < zero), -tiny, tiny)
    return where_unlikely(
        abs(term) < tiny, ps.switch(ps.neq(a, zero) & ps.neq(b, zero), least, term), term
    )


def _gain_for(value: Variable, gain: Variable) -> Variable:
    """`gain` as it multiplies `value`. One that underflowed is zero for all but infinities."""
    if isinstance(gain, Constant) or not is_float(gain.dtype):
        return gain
    zero, tiny = constant(0, gain.dtype), constant(np.finfo(gain.dtype).tiny, gain.dtype)
    return where_unlikely(ps.eq(abs(gain), tiny), ps.switch(ps.isinf(value), gain, zero), gain)
