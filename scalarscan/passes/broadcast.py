"""Do the work that depends only on a broadcast input once, at that input's own shape."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scalarscan._compat import Apply, Constant, Graph, Variable, toposort
from scalarscan.ops.algebra import rebuild
from scalarscan.ops.cost import WORTH_STORING, is_speculable, op_cost
from scalarscan.ops.graph import captured, freeze, inline
from scalarscan.ops.scope import ControlFlow, Move, Scope
from scalarscan.ops.shapes import Pattern
from scalarscan.ops.tables import add_at


class BroadcastWork(NamedTuple):
    """Work on some of the inputs, whose results are broadcast as `pattern` says."""

    graph: Graph
    inputs: tuple[int, ...]
    pattern: Pattern


def split_by_shape(graph: Graph, patterns: Sequence[Pattern]) -> tuple[list[BroadcastWork], Graph]:
    """Lift such work out of branches and loops, and split it off.

    The remaining graph takes the inputs of `graph`, followed by the outputs of each part. Work on
    scalars alone stays in it, since every target does that once, before the elements.
    """
    inputs, full = list(graph.inputs), common_pattern(patterns)
    small = {var: p for var, p in zip(inputs, patterns, strict=True) if p != full}
    if not small:
        return [], graph

    def pattern_of(operands: list[Variable]) -> Pattern:
        known = [small.get(var, full) for var in operands if not isinstance(var, Constant)]
        return common_pattern([(True,) * len(full), *known])

    def visit(node: Apply, operands: list[Variable]) -> list[Variable]:
        results = _offer_bodies(lift, node, operands)
        if (pattern := pattern_of(operands)) != full and node.op != add_at:
            for var in results:
                small.setdefault(var, pattern)
        return results

    def lift(node: Apply, operands: list[Variable]) -> list[Variable] | None:
        is_small = pattern_of(operands) != full
        return visit(node, operands) if is_small and is_speculable(node.op) else None

    outputs = inline(graph, inputs, visit)
    groups = defaultdict(list)
    for var in captured(outputs, small):
        if var.owner and not all(small[var]):
            groups[small[var]].append(var)
    parts = []
    for pattern, group in groups.items():
        if sum(op_cost(inner.op) for inner in toposort(group)) >= WORTH_STORING:
            leaves = captured(group, ())
            positions = tuple(map(inputs.index, leaves))
            parts.append(BroadcastWork(freeze(leaves, group), positions, pattern))
            inputs += group
    return parts, freeze(inputs, outputs)


def _offer_bodies(move: Move, node: Apply, operands: list[Variable]) -> list[Variable]:
    """`node` on `operands`, without the work that `move` takes from its bodies, at any depth."""

    def write(body: Graph, inputs: list[Variable], scope: Scope) -> list[Variable]:
        out = scope.inside(move)
        return inline(body, inputs, lambda *work: out(*work) or _offer_bodies(out, *work))

    is_nested = isinstance(node.op, ControlFlow)
    return node.op.rewrite(operands, write) if is_nested else rebuild(node, operands)


def common_pattern(patterns: Iterable[Pattern]) -> Pattern:
    """The pattern of the shape that tensors of these `patterns` broadcast to."""
    return tuple(map(all, zip(*patterns, strict=True)))
