"""Rewrites that save transfers, by keeping shapes on the host and work on data on the device."""

from functools import partial

from pytensor.graph.rewriting.basic import dfs_rewriter, graph_rewriter, node_rewriter
from pytensor.tensor.math import Dot
from pytensor.tensor.rewriting.ofg import inline_ofg_node
from pytensor.tensor.shape import Shape, Shape_i

from scalarscan._compat import Apply, Constant, FunctionGraph, OpFromGraph, Variable, ps
from scalarscan.kernel.access import Write
from scalarscan.kernel.body import Body, Summary
from scalarscan.link.cuda.placement import is_small, place
from scalarscan.ops.algebra import call, cast, constant
from scalarscan.ops.cost import is_speculable
from scalarscan.ops.graph import placeholders
from scalarscan.ops.primitives import is_float, is_supported
from scalarscan.ops.tensors import is_fusable, is_uniform
from scalarscan.rewrites.fuse import fuse_scalars
from scalarscan.rewrites.kernels import Operands, is_along_axis, replace_all
from scalarscan.targets.arrays import scan
from scalarscan.targets.cuda.kernel import CudaKernel


@node_rewriter([OpFromGraph])
def local_inline(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    """Inline an inner graph, such as `Softmax`'s, which would otherwise run on the host."""
    return inline_ofg_node(node)


inline_inner_graphs = dfs_rewriter(local_inline)


@node_rewriter([Dot])
def local_vector_product(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A product with a vector is a reduction of ours, although cuBLAS is faster for long ones.

    CuPy cannot record a call of cuBLAS, so a function that made one could not be replayed.
    """
    (a, b), [product] = node.inputs, node.outputs
    (one_row, a_is_short), (b_is_short, one_column) = a.type.broadcastable, b.type.broadcastable
    is_real = all(is_supported(var.dtype) for var in (a, b)) and is_float(product.dtype)
    # A known length of 1 would be broadcast, where it should be an error.
    if not (is_real and (one_row or one_column)) or a_is_short or b_is_short:
        return None
    axis = 1 if one_column else 0
    operands, zero = Operands(), constant(0, product.dtype)
    factors = (operands(var) for var in ((a, b.T) if one_column else (a.T, b)))
    term = call(ps.mul, *(cast(x, product.dtype) for x in factors))
    total, earlier, later = placeholders([zero] * 3)
    add = partial(call, ps.add)
    summary = Summary([earlier], [later], [term], [add(earlier, later)], [add(total, later)], True)
    body = Body((), [total], [Write.ROW], [total], [zero], [add(total, term)], summary)
    return operands.apply(body, ["Dot"], 2, axis).outputs


vector_products = dfs_rewriter(local_vector_product)


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    return scan.lower(fgraph, node) if _is_shape_arithmetic(node) else CudaKernel.lower(node)


def _is_shape_arithmetic(kernel: Apply) -> bool:
    """Whether `kernel` makes a few integers out of shapes and scalars, with no loop."""
    gives_few_integers = all(is_small(var) and not is_float(var.dtype) for var in kernel.outputs)
    if is_along_axis(kernel) or not gives_few_integers:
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
    """Fuse the `Elemwise` nodes that read the device's scalars into as few kernels as possible."""
    while waiting := _on_device_scalars(fgraph):
        for kernel in fuse_scalars(fgraph, waiting, min_size=1):
            replace_all(fgraph, dict(zip(kernel.outputs, CudaKernel.lower(kernel), strict=True)))


def _on_device_scalars(fgraph: FunctionGraph) -> set[Apply]:
    """Find the fusable nodes of one element that read a result of the device.

    A node that comes after another of PyTensor's Ops is found in a later call, once fusion has put
    that Op's operands on the device.
    """
    on_device: set[Variable] = set()
    found = set()
    for node, runs_on_device, _ in place(fgraph):
        joins = is_fusable(node) and not on_device.isdisjoint(node.inputs)
        if joins and is_uniform(node.outputs[0]):
            found.add(node)
        if joins or runs_on_device:
            on_device.update(node.outputs)
    return found
