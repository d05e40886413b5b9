"""Derivatives in the entries of a table, and other changes to its look-ups at any depth.

The tangent of a table is one number, which moves all its entries alike. To single out an entry, an
Op gets further inputs: the indices of that entry, and a *shift* that the look-ups add to it. The
derivative in the shift, at zero, is then one like any other.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce

from scalarscan._compat import Apply, Graph, Variable, ps
from scalarscan.autodiff.derivative import Derivative
from scalarscan.ops.algebra import apply, call, constant, placeholder, rebuild
from scalarscan.ops.base import BodyOp
from scalarscan.ops.graph import dtypes_of, freeze, substitute
from scalarscan.ops.subgraph import CustomDerivative
from scalarscan.ops.tables import Lookup

#: ``change(op, operands, extras)`` gives the expression that takes the place of a look-up.
type Change = Callable[[Lookup, list[Variable], Sequence[Variable]], Variable]


def shifted(op: Lookup, operands: list[Variable], extras: Sequence[Variable]) -> Variable:
    """The look-up in a table that has the last of `extras` added at the others."""
    *at, shift = extras
    matches = (call(ps.eq, *pair) for pair in zip(op.indices(operands), at, strict=True))
    is_there = reduce(partial(call, ps.and_), matches)
    addend = call(ps.switch, is_there, shift, constant(0, shift.dtype))
    return call(ps.add, call(op, *operands), addend)


def batched(op: Lookup, operands: list[Variable], extras: Sequence[Variable]) -> Variable:
    """The look-up in a table with further leading axes, whose indices are `extras`."""
    return call(op, *extras, *operands)


def change_lookups(
    outputs: Sequence[Variable],
    tables: Collection[Variable],
    extras: Sequence[Variable],
    change: Change,
    *,
    in_shift: bool = False,
) -> list[Variable]:
    """`outputs` with each look-up in `tables` changed. The Ops around one take `extras` too.

    With `in_shift`, a `Derivative` in a table becomes one in the last of `extras`.
    """

    def visit(node: Apply, inputs: list[Variable]) -> list[Variable]:
        places = [i for i, var in enumerate(inputs) if var in tables]
        if not places:
            return rebuild(node, inputs)
        if isinstance(node.op, Lookup):
            return [change(node.op, inputs, extras)]
        op = change_op(node.op, places, dtypes_of(extras), change)
        if not (in_shift and isinstance(op, Derivative)):
            return apply(op, *inputs, *extras)
        renamed = {
            order: tuple(sorted(op.nin - 1 if i in places else i for i in order))
            for order in op.orders
        }
        moved = Derivative(op.base, renamed.values())
        found = dict(zip(moved.slots, apply(moved, *inputs, *extras), strict=True))
        return [found[renamed[order], j] for order, j in op.slots]

    return substitute(outputs, {}, visit)


def change_op(op: BodyOp, places: Sequence[int], dtypes: Sequence[str], change: Change) -> BodyOp:
    """`op` with further inputs of `dtypes`, for its look-ups in the inputs at `places`."""

    def changed(graph: Graph, *, in_shift: bool = False) -> Graph:
        # Every inner graph ends in the same inputs as its Op.
        tables, extras = [graph.inputs[i - op.nin] for i in places], list(map(placeholder, dtypes))
        outputs = change_lookups(graph.outputs, tables, extras, change, in_shift=in_shift)
        return freeze([*graph.inputs, *extras], outputs)

    if isinstance(op, Derivative):
        return Derivative(change_op(op.base, places, dtypes, change), op.orders)
    if not isinstance(op, CustomDerivative):
        return op.with_graphs(changed, dtypes)
    partials = [each and changed(each) for each in op.partials] + [None] * len(dtypes)
    # Only `root` gives the partial in a table, which it reads as one input.
    if change is shifted and (given := op.partials[places[0]]) is not None:
        partials[-1] = changed(given, in_shift=True)
    return CustomDerivative(changed(op.fgraph), partials, op.name)
