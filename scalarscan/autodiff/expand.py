"""Reduce a scalar graph to loops, branches and Ops without a body."""

from collections import defaultdict
from functools import lru_cache

from scalarscan._compat import Apply, Graph, UpstreamLoop, Variable, ps
from scalarscan.autodiff.derivative import Derivative, definition, group_derivatives
from scalarscan.autodiff.limits import converge_as_loop
from scalarscan.autodiff.orders import Order, Orders, closure, minus
from scalarscan.autodiff.tangents import Tangents
from scalarscan.ops.algebra import apply, call, constant, rebuild
from scalarscan.ops.graph import (
    freeze,
    inline,
    nominal,
    placeholders,
    revisit,
    substitute,
    transform,
)
from scalarscan.ops.loop import Converge, ScalarLoop
from scalarscan.ops.primitives import Chain, NanIf, StopGradient
from scalarscan.ops.scope import rebuild_nested
from scalarscan.ops.subgraph import CustomDerivative, Subgraph


def expand(graph: Graph) -> Graph:
    """`graph` without `Derivative`, `Subgraph` or `Converge`, ready for a target."""
    return transform(graph, _expand_node)


def _expand_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
    op = node.op
    match op:
        case Derivative():
            return inline(expansion(op), inputs)
        case Subgraph() | ps.Composite():
            return inline(merge_scalar_derivatives(op.fgraph), inputs, _expand_node)
        case Converge():
            return revisit(converge_as_loop(op, node, inputs, Tangents(), ()), inputs, _expand_node)
        case UpstreamLoop():
            return revisit(apply(ScalarLoop.from_upstream(op), *inputs), inputs, _expand_node)
        case StopGradient():
            return inputs
        case NanIf():
            failed, value = inputs
            return [call(ps.switch, failed, constant(float("nan"), value.dtype), value)]
        case Chain():
            zero = constant(0, inputs[0].dtype)
            return [call(ps.switch, call(ps.eq, inputs[0], zero), zero, call(ps.mul, *inputs))]
    return rebuild_nested(node, inputs, _expand_node, merge_scalar_derivatives)


def merge_scalar_derivatives(graph: Graph) -> Graph:
    """Give the value and the derivatives of an Op at the same inputs one node."""
    merged = {
        node: (op, positions)
        for op, members in group_derivatives(graph.toposort())
        for node, positions in members.items()
    }

    def visit(node: Apply, inputs: list[Variable]) -> list[Variable]:
        if node not in merged:
            return rebuild(node, inputs)
        op, positions = merged[node]
        outputs = apply(op, *inputs)
        return [outputs[i] for i in positions]

    return transform(graph, visit) if merged else graph


@definition.register(Derivative)
@lru_cache(maxsize=128)
def expansion(op: Derivative) -> Graph:
    """The expanded graph that computes the outputs of `op`."""
    inputs = [nominal(i, dtype) for i, dtype in enumerate(op.input_dtypes)]
    orders = closure(op.orders)
    d = Tangents()
    for order in orders:
        if len(order) == 1:
            d[inputs[order[0]], order] = constant(1, inputs[order[0]].dtype)

    if isinstance(op.base, CustomDerivative):
        values, aliases = _with_given_partials(op.base, inputs, d, orders)
    else:
        values, aliases = d.propagate(freeze(inputs, apply(op.base, *inputs)), inputs, orders), {}
    outputs = substitute([d.or_zero(values[j], order) for order, j in op.slots], aliases)
    return expand(merge_scalar_derivatives(freeze(inputs, outputs)))


def _with_given_partials(
    op: CustomDerivative, inputs: list[Variable], d: Tangents, orders: Orders
) -> tuple[list[Variable], dict[Variable, Variable]]:
    """Stand-ins for the outputs of `op`, with their tangents, and the values they stand for.

    The values may equal other expressions, the inputs even, whose tangents are different.
    """
    given: defaultdict[tuple[int, int], list[Order]] = defaultdict(list)
    automatic = []
    for order in orders:
        direction = next((i for i in order if op.partials[i] is not None), None)
        if direction is None:
            automatic.append(order)
        else:
            given[len(order), direction].append(order)

    values = d.propagate(op.fgraph, inputs, tuple(automatic))
    outputs = placeholders(values)
    for order in automatic:
        for output, value in zip(outputs, values, strict=True):
            d[output, order] = d[value, order]
    for (_, direction), group in sorted(given.items()):
        rests = [minus(order, direction) for order in group]
        slopes = d.propagate(op.partials[direction], [*outputs, *inputs], closure(rests))
        for order, rest in zip(group, rests, strict=True):
            for output, slope in zip(outputs, slopes, strict=True):
                d[output, order] = d[slope, rest]
    return outputs, dict(zip(outputs, values, strict=True))
