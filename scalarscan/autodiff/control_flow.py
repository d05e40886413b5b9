"""Tangents through loops and branches, which carry them beside the values."""

from collections.abc import Sequence
from dataclasses import dataclass

from scalarscan._compat import Apply, Graph, UpstreamLoop, Variable, ps
from scalarscan.autodiff.derivative import Slot
from scalarscan.autodiff.orders import Orders
from scalarscan.autodiff.tangents import Tangents, differentiate
from scalarscan.ops.algebra import cast, placeholder
from scalarscan.ops.branch import Branch
from scalarscan.ops.dataflow import feeders
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.subgraph import CustomDerivative, Subgraph


@dataclass
class ExtendedBody:
    """A loop body whose state has grown by the tangents that can be non-zero."""

    init: dict[Slot, Variable]
    state: dict[Slot, Variable]
    update: dict[Slot, Variable]
    #: All that the original body returns.
    outputs: list[Variable]


def _slots(variables: Sequence[Variable], d: Tangents, orders: Orders) -> list[Slot]:
    return [
        (order, j)
        for order in ((), *orders)
        for j, var in enumerate(variables)
        if d[var, order] is not None
    ]


def record(variables: dict[Slot, Variable], d: Tangents) -> list[Variable]:
    """Note the tangents among `variables` as those of the values among them; return the values."""
    for (order, j), var in variables.items():
        if order:
            d[variables[(), j], order] = var
    return [var for (order, _), var in variables.items() if not order]


def extend_body(
    body: Graph, init: list[Variable], constant: list[Variable], d: Tangents, orders: Orders
) -> ExtendedBody:
    """Differentiate `body` again and again, until no step makes a new tangent non-zero."""
    # An enclosing loop comes here in each of its own rounds, and need not pay for ours again.
    given = body, orders, tuple(_slots([*init, *constant], d, orders))
    slots = d.carried.setdefault(given, _slots(init, d, orders))
    while True:
        state = {slot: placeholder(init[slot[1]].dtype) for slot in slots}
        outputs = d.propagate(body, [*record(state, d), *constant], orders)
        reached = [slot for slot in _slots(outputs[: len(init)], d, orders) if slot not in state]
        if not reached:
            return ExtendedBody(
                {(order, j): d.or_zero(init[j], order) for order, j in slots},
                state,
                {(order, j): d.or_zero(outputs[j], order) for order, j in slots},
                outputs,
            )
        slots += reached
        present = set(slots)
        slots += [
            (order, j)
            for j, sources in enumerate(
                feeders(body.inputs[: len(init)], body.outputs[: len(init)])
            )
            for order in orders
            if (order, j) not in present and any((order, k) in present for k in sources)
        ]


@differentiate.register
def _loop(
    op: ScalarLoop, node: Apply, inputs: list[Variable], d: Tangents, orders: Orders
) -> list[Variable]:
    n_steps, init, constant = op.split_inputs(inputs)
    body = extend_body(op.fgraph, init, constant, d, orders)
    _, until = op.split_outputs(body.outputs)
    start, state, update = (list(part.values()) for part in (body.init, body.state, body.update))
    outside = d.scope(inputs, orders)
    outputs = ScalarLoop.build(n_steps, start, state, update, until, outside, op.name)
    return record(dict(zip(body.state, outputs, strict=False)), d) + outputs[len(state) :]


@differentiate.register
def _upstream_loop(
    op: UpstreamLoop, node: Apply, inputs: list[Variable], d: Tangents, orders: Orders
) -> list[Variable]:
    inputs = [cast(inputs[0], "int64"), *inputs[1:]]
    return _loop(ScalarLoop.from_upstream(op), node, inputs, d, orders)


@differentiate.register
def _branch(
    op: Branch, node: Apply, inputs: list[Variable], d: Tangents, orders: Orders
) -> list[Variable]:
    pred, *args = inputs
    arms = [d.propagate(arm, args, orders) for arm in op.arms]
    slots = list(dict.fromkeys(slot for arm in arms for slot in _slots(arm, d, orders)))
    if_true, if_false = ([d.or_zero(arm[j], order) for order, j in slots] for arm in arms)
    outputs = op.build(pred, if_true, if_false, d.scope(inputs, orders))
    return record(dict(zip(slots, outputs, strict=True)), d)


@differentiate.register(ps.Composite)
@differentiate.register(Subgraph)
def _block(
    op: Subgraph, node: Apply, inputs: list[Variable], d: Tangents, orders: Orders
) -> list[Variable]:
    return d.propagate(op.fgraph, inputs, orders)


# Not inlined, or its given derivatives would be lost: the chain rule asks it for its partials.
differentiate.register(CustomDerivative, differentiate.dispatch(object))
