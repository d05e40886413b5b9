"""Merge kernels that read the same rows, although neither reads what the other computes.

The cells of a short axis often make such kernels. On a GPU, each would cost a launch.
"""

from collections.abc import Sequence

from pytensor.graph.rewriting.basic import graph_rewriter

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.kernel.access import Write
from scalarscan.ops.cost import UNBOUNDED, cost
from scalarscan.rewrites.kernels import is_over_elements
from scalarscan.rewrites.region import SeededRegion


@graph_rewriter
def merge_siblings(fgraph: FunctionGraph) -> None:
    for seed in fgraph.toposort():
        if seed in fgraph.apply_nodes and _siblings(fgraph, seed):
            region = _Siblings(fgraph, fgraph.toposort(), seed)
            region.grow(lambda node: _siblings(fgraph, node), set())
            if len(region.members) > 1:
                region.fuse()


class _Siblings(SeededRegion):
    def _writes_of(self, node: Apply) -> Sequence[Write] | None:
        reads_member = any(var.owner in self.members for var in node.inputs)
        feeds_member = any(var.owner is node for member in self.members for var in member.inputs)
        return None if reads_member or feeds_member else node.op.kernel.access.writes


def _siblings(fgraph: FunctionGraph, node: Apply) -> list[Apply]:
    """The other kernels that have the shape of `node`, because one input has the shape of both."""
    uses = ((var, client) for var in _shaping_inputs(node) for client, _ in fgraph.clients[var])
    return [client for var, client in uses if client is not node and var in _shaping_inputs(client)]


def _shaping_inputs(node: Apply) -> list[Variable]:
    """A kernel with a loop has none, as it gains little and needs all its registers."""
    if not is_over_elements(node) or cost(node.op.kernel.graph) >= UNBOUNDED:
        return []
    access = node.op.kernel_for(node.inputs).access
    pairs = zip(node.inputs, access.reads, strict=True)
    return [var for var, read in pairs if not read.is_uniform and read.pattern == access.pattern]
