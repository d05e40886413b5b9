"""Decide, from the graph alone, which large work a kernel would speed up."""

from collections.abc import Iterator

from pytensor import config
from pytensor.tensor.basic import Alloc, Join, Split
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable, ps
from scalarscan.kernel.access import is_uniform
from scalarscan.ops.cost import cost, op_cost
from scalarscan.ops.primitives import is_float
from scalarscan.rewrites.kernels import is_over_elements
from scalarscan.rewrites.region import is_fusable
from scalarscan.rewrites.rows.indices import is_gather, is_scatter
from scalarscan.rewrites.rows.lengths import Lengths, reduced_axes

#: The least gain for each element, in multiplications, that is worth leaving PyTensor's own fusion.
MIN_GAIN = 30
#: What a gather or scatter gains if its indices are constant, and so can be sorted into runs.
SORTED_GAIN = 8
#: What it loses otherwise. PyTensor's loop does it beside the arithmetic, and a kernel apart.
UNSORTED_LOSS = 4
#: What it loses with several long axes, as does a sum over some of them. PyTensor moves whole lines
#: as vectors, and a kernel moves single elements.
LINES_LOSS = 8

_MOVES = (Alloc, Join, Split, DimShuffle, Dot, SpecifyShape, Subtensor, IncSubtensor, CAReduce)


def worth_kernels(fgraph: FunctionGraph) -> tuple[list[Apply], Lengths]:
    """The nodes of large work that pays, in topological order, and the lengths in `fgraph`."""
    order = fgraph.toposort()
    lengths = Lengths(order)
    paying = {
        node
        for group in connected_work(fgraph, order, lengths)
        if sum(_gain(node, lengths) for node in group) >= MIN_GAIN
        and not any(map(raises_for_integers, group))
        for node in group
    }
    return [node for node in order if node in paying], lengths


def connected_work(
    fgraph: FunctionGraph, order: list[Apply], lengths: Lengths
) -> Iterator[list[Apply]]:
    """The groups of nodes that pass large tensors to each other."""
    left = {
        node: None
        for node in order
        if _is_candidate(node) and any(map(lengths.is_large, _row_tensors(node, lengths)))
    }
    while left:
        group = [left.popitem()[0]]
        for node in group:
            for var in filter(lengths.is_large, _row_tensors(node, lengths)):
                if var.owner:
                    ends = [var.owner, *(client for client, _ in fgraph.clients[var])]
                    for end in ends:
                        if end in left and var in _row_tensors(end, lengths):
                            group.append(end)
                            del left[end]
        yield group


def _row_tensors(node: Apply, lengths: Lengths) -> list[Variable]:
    """The inputs and outputs of `node`, but for a table of groups, whose work must pay itself."""
    if is_gather(node) or is_scatter(node):
        table, *rest = node.inputs
        if not any(var.ndim and lengths.are_equal((table, 0), (var, 0)) for var in rest):
            return [*rest, *node.outputs * is_gather(node)]
    return [*node.inputs, *node.outputs]


def _is_candidate(node: Apply) -> bool:
    tests = is_fusable, is_over_elements, is_gather, is_scatter
    return isinstance(node.op, _MOVES) or any(test(node) for test in tests)


def _gain(node: Apply, lengths: Lengths) -> int:
    if is_over_elements(node):
        return cost(node.op.kernel.graph)
    if is_fusable(node):
        return 1 if divides_by_a_scalar(node) else op_cost(node.op.scalar_op)
    if is_gather(node) or is_scatter(node):
        entries = node.outputs[0] if is_gather(node) else node.inputs[1]
        if len(lengths.long_axes(entries)) > 1:
            return -LINES_LOSS
        indices = node.inputs[1 if is_gather(node) else 2 :]
        return SORTED_GAIN if all(isinstance(x, Constant) for x in indices) else -UNSORTED_LOSS
    if isinstance(node.op, CAReduce):
        long = set(lengths.long_axes(node.inputs[0]))
        return -LINES_LOSS if set() < long.intersection(reduced_axes(node)) < long else 0
    return 0


def divides_by_a_scalar(node: Apply) -> bool:
    """Under `numba__fastmath` that is a product with the reciprocal, in PyTensor's own loop too."""
    divides = node.op.scalar_op == ps.true_div and is_uniform(node.inputs[1])
    return divides and config.numba__fastmath


def raises_for_integers(node: Apply) -> bool:
    """Whether PyTensor may raise in `node`, as for a division by zero, where a kernel gives 0."""
    divides = is_fusable(node) and isinstance(node.op.scalar_op, ps.IntDiv | ps.Mod | ps.Pow)
    return divides and not is_float(node.outputs[0].dtype) and _may_be_nonpositive(node)


def _may_be_nonpositive(node: Apply) -> bool:
    data = getattr(node.inputs[1], "data", None)
    return data is None or bool((data <= 0).any())
