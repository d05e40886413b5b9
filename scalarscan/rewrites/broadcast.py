"""Do the work that depends only on a broadcast input once, at that input's own shape."""

from collections import defaultdict

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable, toposort
from scalarscan.ops.cost import is_speculable, op_cost
from scalarscan.ops.graph import captured, freeze, inline, placeholders
from scalarscan.ops.kernel import Kernel
from scalarscan.ops.nesting import rebuild_nested

type Pattern = tuple[bool, ...]

#: Cheaper work costs less to repeat than to store and load.
MIN_COST = 8


def split_by_shape(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Lift such work out of branches and loops, and into a smaller kernel.

    Work on scalars alone stays in the kernel, whose targets do it once before the elements.
    """
    op = node.op
    inputs = placeholders(op.fgraph.inputs)
    patterns = [var.type.broadcastable for var in node.inputs]
    full = _combine(patterns, op.ndim)
    small = {var: p for var, p in zip(inputs, patterns, strict=True) if p != full}
    if not small:
        return None

    def lift(inner: Apply, operands: list[Variable], *, is_top: bool = False) -> list[Variable]:
        results = rebuild_nested(inner, operands, lift, lifted=small.keys())
        known = [small.get(var, full) for var in operands if not isinstance(var, Constant)]
        if (pattern := _combine(known, op.ndim)) != full and (is_top or is_speculable(inner.op)):
            for var in results:
                small.setdefault(var, pattern)
        return results

    outputs = inline(op.fgraph, inputs, lambda inner, operands: lift(inner, operands, is_top=True))
    tensors = dict(zip(inputs, node.inputs, strict=True))
    groups = defaultdict(list)
    for var in captured(outputs, small):
        if var.owner and not all(small[var]):
            groups[small[var]].append(var)
    for group in groups.values():
        if sum(op_cost(inner.op) for inner in toposort(group)) >= MIN_COST:
            leaves = captured(group, ())
            part = Kernel(freeze(leaves, group), [False] * len(group), op.ndim, op.sources)
            results = part.make_node(*(tensors[var] for var in leaves)).outputs
            tensors.update(zip(group, results, strict=True))
    return Kernel.like(op, freeze(list(tensors), outputs)).make_node(*tensors.values()).outputs


def _combine(patterns: list[Pattern], ndim: int) -> Pattern:
    return tuple(all(pattern[axis] for pattern in patterns) for axis in range(ndim))
