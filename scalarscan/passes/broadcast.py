"""Do the work that depends only on a broadcast input once, at that input's own shape."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scalarscan._compat import Apply, Constant, Graph, Variable, toposort
from scalarscan.ops.cost import is_speculable, op_cost
from scalarscan.ops.graph import captured, freeze, inline, placeholders
from scalarscan.ops.nesting import rebuild_nested

#: For each axis, whether a tensor is broadcast along it.
type Pattern = tuple[bool, ...]

#: Cheaper work costs less to repeat than to store and load.
MIN_COST = 8


class Part(NamedTuple):
    """Work on some of the inputs, whose results are broadcast as `pattern` says."""

    graph: Graph
    inputs: tuple[int, ...]
    pattern: Pattern


def split_by_shape(graph: Graph, patterns: Sequence[Pattern]) -> tuple[list[Part], Graph]:
    """Lift such work out of branches and loops, and split it off.

    The remaining graph takes the inputs of `graph`, followed by the outputs of each part. Work on
    scalars alone stays in it, since every target does that once, before the elements.
    """
    inputs, full = placeholders(graph.inputs), common_pattern(patterns)
    small = {var: p for var, p in zip(inputs, patterns, strict=True) if p != full}
    if not small:
        return [], graph

    def lift(inner: Apply, operands: list[Variable], *, is_top: bool = False) -> list[Variable]:
        results = rebuild_nested(inner, operands, lift, lifted=small.keys())
        known = [small.get(var, full) for var in operands if not isinstance(var, Constant)]
        pattern = common_pattern([(True,) * len(full), *known])
        if pattern != full and (is_top or is_speculable(inner.op)):
            for var in results:
                small.setdefault(var, pattern)
        return results

    outputs = inline(graph, inputs, lambda inner, operands: lift(inner, operands, is_top=True))
    groups = defaultdict(list)
    for var in captured(outputs, small):
        if var.owner and not all(small[var]):
            groups[small[var]].append(var)
    parts = []
    for pattern, group in groups.items():
        if sum(op_cost(inner.op) for inner in toposort(group)) >= MIN_COST:
            leaves = captured(group, ())
            parts.append(Part(freeze(leaves, group), tuple(map(inputs.index, leaves)), pattern))
            inputs += group
    return parts, freeze(inputs, outputs)


def common_pattern(patterns: Iterable[Pattern]) -> Pattern:
    """The pattern of the shape that tensors of these `patterns` broadcast to."""
    return tuple(map(all, zip(*patterns, strict=True)))
