"""Rewrites that spare transfers: shapes stay on the host, and what comes of data on the device."""

from pytensor.graph.rewriting.basic import (
    dfs_rewriter,
    graph_rewriter,
    node_rewriter,
)
from pytensor.tensor.rewriting.ofg import inline_ofg_node
from pytensor.tensor.shape import Shape, Shape_i

from scalarscan._compat import Apply, Constant, FunctionGraph, OpFromGraph, Variable
from scalarscan.kernel.op import is_uniform
from scalarscan.link.cuda.placement import is_small, place
from scalarscan.ops.cost import is_speculable
from scalarscan.ops.primitives import is_float
from scalarscan.rewrites.fuse import fuse_scalars, is_fusable
from scalarscan.rewrites.kernels import is_along_axis, replace_all
from scalarscan.targets.arrays import scan
from scalarscan.targets.cuda.kernel import CudaKernel


@node_rewriter([OpFromGraph])
def local_inline(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    """An inner graph, such as `Softmax`'s, would be compiled apart and run on the host."""
    return inline_ofg_node(node)


inline_inner_graphs = dfs_rewriter(local_inline)


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return scan.lower(fgraph, node) if _is_shape_arithmetic(node) else CudaKernel.lower(node)


def _is_shape_arithmetic(kernel: Apply) -> bool:
    """Whether `kernel` makes a few integers out of shapes and scalars, with no loop."""
    if is_along_axis(kernel) or not all(
        is_small(var) and not is_float(var.dtype) for var in kernel.outputs
    ):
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
    graphs = (part.code.graph for part in kernel.op.optimized(kernel))
    return all(is_speculable(node.op) for graph in graphs for node in graph.toposort())


@graph_rewriter
def fuse_device_scalars(fgraph: FunctionGraph) -> None:
    """Put the `Elemwise` nodes on the device's scalars in kernels, as many in each as fit."""
    while waiting := _on_device_scalars(fgraph):
        for kernel in fuse_scalars(fgraph, waiting, min_size=1):
            replace_all(fgraph, dict(zip(kernel.outputs, CudaKernel.lower(kernel), strict=True)))


def _on_device_scalars(fgraph: FunctionGraph) -> set[Apply]:
    """The fusable nodes on one element that the device's results reach.

    Those behind one of PyTensor's Ops are found once that Op's own operands are on the device.
    """
    on_device: set[Variable] = set()
    found = set()
    for step in place(fgraph):
        node = step.node
        joins = is_fusable(node) and not on_device.isdisjoint(node.inputs)
        if joins and is_uniform(node.outputs[0]):
            found.add(node)
        if joins or step.on_device:
            on_device.update(node.outputs)
    return found
