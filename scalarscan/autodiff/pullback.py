"""What `pt.grad` sees of the dummy Ops: a product with a `Derivative`, or why there is none."""

from collections.abc import Sequence
from functools import cache, lru_cache, reduce

from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph.null_type import NullType

from scalarscan._compat import Apply, HasMultipleInnerGraph, Variable, ps
from scalarscan.autodiff.derivative import Derivative, Undefined, partials_in
from scalarscan.autodiff.expand import expansion
from scalarscan.autodiff.orders import plus
from scalarscan.autodiff.rules import partial_graph
from scalarscan.ops.algebra import call, cast, constant
from scalarscan.ops.base import BodyOp, nested_nodes, scalar_pullback
from scalarscan.ops.capacity import check_derivative_order
from scalarscan.ops.graph import dtypes_of, freeze
from scalarscan.ops.primitives import ELEMENTARY, Dtypes, RaiseIf, chain, is_float
from scalarscan.ops.tables import Lookup
from scalarscan.passes.prune import prune


@scalar_pullback.register
def _pullback(op: BodyOp, inputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Variable]:
    known = Derivative.of(op)
    check_derivative_order(str(known.base), len(known.orders[-1]) + 1)
    seeds = {
        j: cast(grad, dtype)
        for j, (grad, dtype) in enumerate(zip(grads, op.output_dtypes, strict=True))
        if is_float(dtype) and not isinstance(grad.type, DisconnectedType | NullType)
    }
    terms = []
    for i, (var, dtype) in enumerate(zip(inputs, op.input_dtypes, strict=True)):
        if not is_float(dtype):
            terms.append(disconnected_type())
        elif not seeds:
            terms.append(ps.second(var, constant(0, dtype)))
        elif reason := missing_derivative(op, i, frozenset(seeds)):
            terms.append(grad_not_implemented(op, i, var, f"In its body, {reason}."))
        else:
            slopes = partials_in(op, i, inputs)
            products = [call(chain, seed, slopes[j]) for j, seed in seeds.items()]
            terms.append(reduce(lambda a, b: call(ps.add, a, b), products))
    return terms


def missing_derivative(op: BodyOp, direction: int, outputs: frozenset[int]) -> str | None:
    """Why the derivative of these outputs in one input does not exist, or None if it does."""
    known = Derivative.of(op)
    if _is_smooth(known.base):
        return None
    wanted = [(plus(known.slots[j][0], direction), known.slots[j][1]) for j in sorted(outputs)]
    higher = Derivative(known.base, (order for order, _ in wanted))
    graph = expansion(higher)
    results = [graph.outputs[higher.slots.index(slot)] for slot in wanted]
    needed = prune(freeze(graph.inputs, results))
    reasons = (node.op.reason for node in nested_nodes(needed) if isinstance(node.op, Undefined))
    return next(reasons, None)


@lru_cache(maxsize=256)
def _is_smooth(op: BodyOp) -> bool:
    """Whether every Op inside has all its derivatives, which spares working them out to check."""
    pending = [node for body in op.inner_graphs.values() for node in nested_nodes(body)]
    seen = set()
    while pending:
        node: Apply = pending.pop()
        is_known = isinstance(node.op, HasMultipleInnerGraph | RaiseIf | Lookup)
        if is_known or type(node.op) in ELEMENTARY:
            continue
        if isinstance(node.op, Undefined):
            return False
        signature = node.op, dtypes_of(node.inputs), dtypes_of(node.outputs)
        if signature not in seen:
            seen.add(signature)
            pending += _nodes_of_partials(*signature)
    return True


@cache
def _nodes_of_partials(op: ps.ScalarOp, inputs: Dtypes, outputs: Dtypes) -> list[Apply]:
    floats = [i for i, dtype in enumerate(inputs) if is_float(dtype)]
    return [node for i in floats for node in nested_nodes(partial_graph(op, inputs, outputs, i))]
