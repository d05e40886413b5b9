"""Rewrites that spare transfers: shapes stay on the host, and what comes of data on the device."""

from collections import defaultdict

from pytensor.compile import optdb
from pytensor.graph.rewriting.basic import (
    GraphRewriter,
    dfs_rewriter,
    graph_rewriter,
    node_rewriter,
)
from pytensor.tensor.rewriting.ofg import inline_ofg_node
from pytensor.tensor.shape import Shape, Shape_i

from scalarscan._compat import Apply, Constant, FunctionGraph, OpFromGraph, Variable
from scalarscan.ops.cost import is_speculable
from scalarscan.ops.primitives import is_float
from scalarscan.rewrites.fuse import is_fusable
from scalarscan.rewrites.kernels import as_kernel, replace_all
from scalarscan.targets.cuda.placement import is_small, place


@node_rewriter([OpFromGraph])
def local_inline(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    """An inner graph, such as `Softmax`'s, would be compiled apart and run on the host."""
    return inline_ofg_node(node)


# After PyTensor's rewrites that know these Ops by name, and before kernels are formed.
optdb.register("scalarscan_cuda_inline", dfs_rewriter(local_inline), position=46.9)


def is_shape_arithmetic(kernel: Apply) -> bool:
    """Whether `kernel` makes a few integers out of shapes and scalars, with no loop."""
    if not all(is_small(var) and not is_float(var.dtype) for var in kernel.outputs):
        return False
    pending, seen = list(kernel.inputs), set()
    while pending:
        if (var := pending.pop()) in seen:
            continue
        seen.add(var)
        if not is_small(var) or not (var.owner or isinstance(var, Constant) or var.ndim == 0):
            return False
        if var.owner and not isinstance(var.owner.op, Shape | Shape_i):
            pending += var.owner.inputs
    return all(is_speculable(node.op) for node in kernel.op.fgraph.toposort())


def fuse_device_scalars(lower: GraphRewriter) -> GraphRewriter:
    """A rewrite that puts the `Elemwise` nodes on the device's scalars in kernels, for `lower`."""

    @graph_rewriter
    def rewrite(fgraph: FunctionGraph) -> None:
        while groups := _scalar_groups(fgraph):
            for group in groups:
                outputs = [
                    var
                    for node in group
                    for var in node.outputs
                    if any(client not in group for client, _ in fgraph.clients[var])
                ]
                replace_all(fgraph, as_kernel(group, outputs))
            lower.rewrite(fgraph)

    return rewrite


def _scalar_groups(fgraph: FunctionGraph) -> list[list[Apply]]:
    """The fusable nodes that the device's results reach, in groups that no path leaves to return.

    Those behind one of PyTensor's Ops are found once that Op's own operands are on the device.
    """
    on_device: set[Variable] = set()
    depth: dict[Variable, int] = defaultdict(int)
    groups: dict[tuple[int, int], list[Apply]] = defaultdict(list)
    for step in place(fgraph):
        node = step.node
        joins = is_fusable(node) and not on_device.isdisjoint(node.inputs)
        level = max((depth[var] for var in node.inputs), default=0)
        if joins and all(node.outputs[0].type.broadcastable):
            groups[level, node.outputs[0].ndim].append(node)
        elif step.on_device or level:
            level += 1
        depth.update(dict.fromkeys(node.outputs, level))
        if joins or step.on_device:
            on_device.update(node.outputs)
    return list(groups.values())
