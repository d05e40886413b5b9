"""Reverse-mode differentiation of scalar expressions."""

from collections.abc import Iterable, Sequence

from scalarscan._compat import Apply, Variable, ps, toposort
from scalarscan.autodiff.derivative import partials_in
from scalarscan.autodiff.tangents import Tangents
from scalarscan.ops.algebra import call, cast, constant, is_constant
from scalarscan.ops.base import BodyOp
from scalarscan.ops.graph import placeholders, substitute
from scalarscan.ops.primitives import chain, is_float

#: These pass a cotangent on or drop it. No product is formed, which could be ``inf * 0``.
_ROUTING = (ps.Switch, ps.Maximum, ps.Minimum, ps.Clip)


def adjoints(seeds: Iterable[tuple[Variable, Variable]], wrt: Sequence[Variable]) -> list[Variable]:
    """The cotangent of each leaf in `wrt`, given pairs of an expression and its cotangent."""
    found: dict[Variable, Variable] = {}

    def add(var: Variable, term: Variable) -> None:
        if is_float(var.dtype) and not is_constant(term, 0):
            term = cast(term, var.dtype)
            found[var] = call(ps.add, found[var], term) if var in found else term

    for var, seed in seeds:
        add(var, seed)
    nodes, active = list(toposort(list(found))), set(wrt)
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            active.update(var for var in node.outputs if is_float(var.dtype))
    for node in reversed(nodes):
        cotangents = {j: found[var] for j, var in enumerate(node.outputs) if var in found}
        for i, var in enumerate(node.inputs):
            if cotangents and var in active and is_float(var.dtype):
                for term in _terms(node, i, cotangents):
                    add(var, term)
    return [found.get(var, constant(0, var.dtype)) for var in wrt]


def _terms(node: Apply, i: int, cotangents: dict[int, Variable]) -> list[Variable]:
    if isinstance(node.op, _ROUTING):
        return _tangents(node, i, cotangents[0])
    if isinstance(node.op, BodyOp):
        slopes = partials_in(node.op, i, node.inputs)
    else:
        slopes = list(_tangents(node, i, constant(1, node.inputs[i].dtype)))
    return [
        call(chain, seed, slope)
        for j, seed in cotangents.items()
        if (slope := slopes[j]) is not None and not is_constant(slope, 0)
    ]


def _tangents(node: Apply, i: int, direction: Variable) -> list[Variable]:
    """The tangents of the outputs of `node` when input `i` alone moves, even if it is repeated."""
    inputs, d, order = placeholders(node.inputs), Tangents(), (0,)
    d[inputs[i], order] = direction
    tangents = [d.or_zero(var, order) for var in d.visit(node, inputs, (order,))]
    return substitute(
        tangents, {direction: direction} | dict(zip(inputs, node.inputs, strict=True))
    )
