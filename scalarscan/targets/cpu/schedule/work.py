"""Estimate the cost of one element, in multiplications, to decide how many threads to start."""

from scalarscan._compat import Apply, Constant, Graph
from scalarscan.ops.branch import Branch, Unlikely
from scalarscan.ops.cost import UNBOUNDED, op_cost
from scalarscan.ops.loop import ScalarLoop
from scalarscan.targets.maths.instructions import LibraryCall

#: The steps assumed for a loop whose length is known only at run time.
TYPICAL_STEPS = 16
#: The cost of a function that runs lane by lane.
CALL_COST = 1000
#: The cost of reading or writing one element of an array that does not fit the nearest caches.
MEMORY_COST = 4


def expected_cost(graph: Graph) -> int:
    """The cost of one element of a legalised `graph`, including its loads and stores."""
    return MEMORY_COST * (len(graph.inputs) + len(graph.outputs)) + _graph_cost(graph)


def _graph_cost(graph: Graph) -> int:
    return sum(map(_node_cost, graph.toposort()))


def _node_cost(node: Apply) -> int:
    op = node.op
    if isinstance(op, ScalarLoop):
        limit = node.inputs[0]
        is_known = isinstance(limit, Constant) and not op.is_while
        return (max(int(limit.data), 0) if is_known else TYPICAL_STEPS) * _graph_cost(op.fgraph)
    if isinstance(op, Branch):
        return max(map(_graph_cost, [op.if_false] if isinstance(op, Unlikely) else op.arms))
    is_call = isinstance(op, LibraryCall) or op_cost(op) == UNBOUNDED
    return CALL_COST if is_call else op_cost(op)
