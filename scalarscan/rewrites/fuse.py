"""Fuse the work around a kernel into it, so that no temporary is written between them."""

from collections.abc import Callable

from pytensor.graph.rewriting.basic import GraphRewriter, graph_rewriter, node_rewriter
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise

from scalarscan._compat import Apply, FunctionGraph, Variable, ps
from scalarscan.kernel.op import KernelOp
from scalarscan.ops.primitives import TRANSCENDENTAL
from scalarscan.ops.tensors import is_fusable, is_uniform
from scalarscan.rewrites.kernels import (
    as_kernel,
    is_open,
    is_over_elements,
    replace_all,
)
from scalarscan.rewrites.region import ScalarRegion, SeededRegion, is_float_sum
from scalarscan.rewrites.routines import has_array_loops

#: On the CPU, Numba compiles fewer Ops on scalars than this as quickly as it does a call.
MIN_SCALAR_OPS = 12


def fuse(is_seed: Callable[[Apply], bool]) -> GraphRewriter:
    """A rewriter that grows each kernel that `is_seed` over as many neighbours as fit."""

    @graph_rewriter
    def rewriter(fgraph: FunctionGraph) -> None:
        finished: set[Apply] = set()
        while seeds := set(filter(is_seed, fgraph.apply_nodes)) - finished:
            order = fgraph.toposort()
            region = SeededRegion(fgraph, order, next(filter(seeds.__contains__, order)))
            # Consumers go first: a producer could shut out the `Switch` that makes a loop lazy.
            for candidates in (region.consumers, region.neighbours):
                region.grow(candidates, finished)
            finished.add(kernel := region.fuse())
            while is_over_elements(kernel) and (producer := _costly_producer(kernel)):
                replace_all(fgraph, as_kernel(fgraph, producer))

    return rewriter


def fuse_scalars(fgraph: FunctionGraph, nodes: set[Apply], min_size: int) -> list[Apply]:
    """Put the work on one element among `nodes` in as few kernels as can be, and return those."""
    kernels = []
    while nodes:
        region = ScalarRegion(fgraph, fgraph.toposort())
        for node in region.order:
            if node in nodes or isinstance(node.op, DimShuffle):
                region.join(node)
        if sum(map(is_fusable, region.members)) >= min_size:
            kernels.append(region.fuse())
        nodes = (nodes & fgraph.apply_nodes) - region.members.keys()
    return kernels


@graph_rewriter
def fuse_scalars_beside_kernels(fgraph: FunctionGraph) -> None:
    """Numba would take longer to compile this work than it takes to generate the kernels.

    Arithmetic on integers stays with PyTensor, which raises for some that a kernel gives 0 for.
    Beside a loop over arrays, the routines take this work.
    """
    if any(map(is_open, fgraph.apply_nodes)) and not has_array_loops(fgraph):
        nodes = {n for n in fgraph.apply_nodes if is_fusable(n) and is_uniform(n.outputs[0])}
        fuse_scalars(fgraph, {n for n in nodes if "int" not in n.outputs[0].dtype}, MIN_SCALAR_OPS)


@graph_rewriter
def elemwise_as_kernels(fgraph: FunctionGraph) -> None:
    """Start a kernel at every `Elemwise` on more than one element."""
    for node in fgraph.toposort():
        if is_fusable(node) and not is_uniform(node.outputs[0]):
            replace_all(fgraph, as_kernel(fgraph, node))


@node_rewriter([CAReduce])
def local_sum_after_kernel(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Give a sum of a kernel's result an `Elemwise` that PyTensor can fuse it with.

    Numba takes seconds over a bare sum, which sorts its strides. Without the kernel, this one
    would have been fused with the work that gives its terms.
    """
    [terms] = node.inputs
    if is_float_sum(node) and terms.owner and isinstance(terms.owner.op, KernelOp):
        return [node.op(Elemwise(ps.identity)(terms))]
    return None


def _costly_producer(kernel: Apply) -> Apply | None:
    """A transcendental `Elemwise` that feeds `kernel` but could not join it.

    As a kernel of its own it gets the vector maths. In PyMC that is every parameter with a check.
    """
    pending, seen = list(kernel.inputs), set()
    while pending:
        node = pending.pop().owner
        if node and node not in seen and is_fusable(node) and not is_uniform(node.outputs[0]):
            if type(node.op.scalar_op) in TRANSCENDENTAL:
                return node
            seen.add(node)
            pending += node.inputs
    return None
