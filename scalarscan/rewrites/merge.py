"""Merge the loops of a value and its derivatives."""

from pytensor.graph.rewriting.basic import graph_rewriter

from scalarscan._compat import FunctionGraph
from scalarscan.autodiff import group_derivatives
from scalarscan.kernel.lookups import lift
from scalarscan.rewrites.kernels import is_dummy_over_elements, operands_of, replace_all


@graph_rewriter
def merge_derivatives(fgraph: FunctionGraph) -> None:
    """The value, gradient and Hessian of one Op at the same inputs become one node.

    Only the derivatives that the graph uses are in it, so only their tangents are carried.
    """
    nodes = [node for node in fgraph.toposort() if is_dummy_over_elements(node)]
    for op, members in list(group_derivatives(nodes)):
        merged = lift(op, *operands_of(next(iter(members))))
        for node, positions in members.items():
            outputs = [merged[i] for i in positions]
            replace_all(fgraph, dict(zip(node.outputs, outputs, strict=True)))
