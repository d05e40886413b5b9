"""Decide, from the graph alone, which large work a kernel would speed up."""

import math
from collections.abc import Iterator

import numpy as np
from pytensor import config
from pytensor.tensor.basic import Alloc, Join, Split
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable, ps
from scalarscan.arrays.stacks import Stack, Unstack
from scalarscan.cells.indices import given_indices, is_gather, is_scatter
from scalarscan.cells.lengths import Lengths, reduced_axes
from scalarscan.ops.cost import cost, op_cost
from scalarscan.ops.primitives import TRANSCENDENTAL, is_float
from scalarscan.ops.tensors import is_fusable, is_uniform
from scalarscan.rewrites.kernels import is_for_gpu, is_over_elements
from scalarscan.rewrites.region import is_total_sum

#: The least gain for each element, in multiplications, that is worth leaving PyTensor's own fusion.
MIN_GAIN = 30
#: A gather or scatter gains `RUNS_GAIN` if its equal indices come in runs of `MIN_RUN` on average.
RUNS_GAIN, MIN_RUN = 8, 8
#: One without runs loses this, as PyTensor's loop does it beside the arithmetic and a kernel apart.
NO_RUNS_LOSS = 4
#: With several long axes, PyTensor moves whole lines as vectors. A kernel loses `ELEMENT_LOSS` for
#: each gather, scatter or reduction along some of them, and `BROADCAST_LOSS` for each broadcast.
ELEMENT_LOSS, BROADCAST_LOSS = 8, 2
#: Each of these also loses `LINE_LOSS` once for each line, of `USUAL_LINE` if that is not known.
LINE_LOSS, USUAL_LINE = 75, 32
#: A vector form of `exp` or its kin repays this much of those losses. About 75 was measured.
CALL_GAIN = 50
#: A kernel must save this share of the work that PyTensor keeps beside it. On a Xeon, one with
#: AVX-512 slowed that work by 7 to 20%.
MIN_SHARE = 0.15
#: Unrolled work that costs more than this would take longer to compile than PyTensor's loop.
MAX_UNROLLED_COST = 1500

_MOVES = (Alloc, Join, Split, DimShuffle, Dot, SpecifyShape, Subtensor, IncSubtensor, CAReduce)


def worth_kernels(fgraph: FunctionGraph) -> tuple[list[Apply], Lengths]:
    """The nodes of large work that pays, in topological order, and the lengths in `fgraph`."""
    order = fgraph.toposort()
    lengths = Lengths(order)
    groups = list(connected_work(fgraph, order, lengths))
    kept = [group for group in groups if not _pays(fgraph, group, lengths)]
    paying = {
        node
        for group in groups
        if group not in kept and not _is_dwarfed(fgraph, group, kept, lengths)
        for node in group
    }
    return [node for node in order if node in paying], lengths


def too_costly_to_unroll(fgraph: FunctionGraph, nodes: list[Apply], lengths: Lengths) -> set[Apply]:
    """The nodes of work that keeps its short axes. It is heavy enough to afford short lines."""

    def unrolled_cost(node: Apply) -> int:
        n_cells = lengths.n_cells(node.outputs[0])
        return arithmetic(node) * n_cells * (n_cells > 1)

    groups = connected_work(fgraph, nodes, lengths)
    costly = (group for group in groups if sum(map(unrolled_cost, group)) > MAX_UNROLLED_COST)
    return {node for group in costly for node in group}


def connected_work(
    fgraph: FunctionGraph, order: list[Apply], lengths: Lengths
) -> Iterator[list[Apply]]:
    """The groups of nodes that pass large tensors of as many long axes to each other."""
    left = {node: None for node in order if _is_candidate(node) and _row_tensors(node, lengths)}
    while left:
        group = [left.popitem()[0]]
        for node in group:
            for var in _row_tensors(node, lengths):
                if var.owner:
                    ends = [var.owner, *(client for client, _ in fgraph.clients[var])]
                    for end in ends:
                        if end in left and var in _row_tensors(end, lengths):
                            group.append(end)
                            del left[end]
        yield group


def _row_tensors(node: Apply, lengths: Lengths) -> list[Variable]:
    """The large inputs and outputs of `node` that have the most long axes.

    A table of groups is none of them, since the work on it must pay for itself.
    """
    tensors = [*node.inputs, *node.outputs]
    if is_gather(node) or is_scatter(node):
        table, *rest = node.inputs
        if not any(var.ndim and lengths.are_equal((table, 0), (var, 0)) for var in rest):
            tensors = [*rest, *node.outputs] if is_gather(node) else rest
    ranks = {var: len(lengths.long_axes(var)) for var in tensors if lengths.is_large(var)}
    return [var for var, rank in ranks.items() if rank == max(ranks.values())]


def _is_candidate(node: Apply) -> bool:
    tests = is_fusable, is_over_elements, is_gather, is_scatter
    return isinstance(node.op, (*_MOVES, Stack, Unstack)) or any(test(node) for test in tests)


def _pays(fgraph: FunctionGraph, group: list[Apply], lengths: Lengths) -> bool:
    if is_for_gpu(fgraph):
        return any(map(_takes_a_pass_on_the_gpu, group))
    return _gain(fgraph, group, lengths) >= MIN_GAIN and not any(map(raises_for_integers, group))


def _is_dwarfed(
    fgraph: FunctionGraph, group: list[Apply], kept: list[list[Apply]], lengths: Lengths
) -> bool:
    """Whether `group` gains little beside the `kept` groups that it exchanges tensors with."""
    if is_for_gpu(fgraph):
        return False

    def size(nodes: list[Apply]) -> int:
        var = _row_tensors(nodes[0], lengths)[0]
        return math.prod(lengths.shape(var)[i] or USUAL_LINE for i in lengths.long_axes(var))

    own = {var for node in group for var in _row_tensors(node, lengths) if var.owner}
    beside = (each for each in kept if any(own & {*n.inputs, *n.outputs} for n in each))
    work = sum(sum(map(arithmetic, each)) * size(each) for each in beside)
    return _gain(fgraph, group, lengths) * size(group) < MIN_SHARE * work


def _takes_a_pass_on_the_gpu(node: Apply) -> bool:
    """Whether CuPy would run `node`. Elementwise work and its totals are in kernels in any case."""
    is_view = isinstance(node.op, DimShuffle | SpecifyShape | Subtensor)
    return not (is_view or is_fusable(node) or is_over_elements(node) or is_total_sum(node))


def _gain(fgraph: FunctionGraph, group: list[Apply], lengths: Lengths) -> float:
    """What a kernel would save for each element, in multiplications."""
    saved = sum(map(arithmetic, group))
    if len(lengths.long_axes(_row_tensors(group[0], lengths)[0])) > 1:
        if calls := sum(is_fusable(n) and type(n.op.scalar_op) in TRANSCENDENTAL for n in group):
            saved = max(saved, MIN_GAIN + CALL_GAIN * calls)
        return saved - sum(_lines_loss(node, lengths) for node in group)
    indices = [given_indices(node)[0] for node in group if is_gather(node) or is_scatter(node)]
    runs = _run_lengths(indices, _can_be_sorted(fgraph, group, lengths))
    return saved + sum(RUNS_GAIN if run >= MIN_RUN else -NO_RUNS_LOSS for run in runs)


def arithmetic(node: Apply) -> int:
    """What `node` costs for each element, in multiplications."""
    if is_over_elements(node):
        return cost(node.op.kernel.graph)
    if is_fusable(node):
        return 1 if divides_by_a_scalar(node) else op_cost(node.op.scalar_op)
    return 0


def _lines_loss(node: Apply, lengths: Lengths) -> float:
    whole = _row_tensors(node, lengths)[0]
    long = lengths.long_axes(whole)
    line = LINE_LOSS / (lengths.shape(whole)[long[-1]] or USUAL_LINE)
    if isinstance(node.op, CAReduce):
        n_reduced = sum(axis in long for axis in reduced_axes(node))
        return ELEMENT_LOSS + line if 0 < n_reduced < len(long) else 0
    if is_gather(node) or is_scatter(node):
        return ELEMENT_LOSS + line
    ranks = [len(lengths.long_axes(var)) for var in node.inputs if is_fusable(node)]
    return (BROADCAST_LOSS + line) * sum(0 < rank < len(long) for rank in ranks)


def _can_be_sorted(fgraph: FunctionGraph, group: list[Apply], lengths: Lengths) -> bool:
    """Whether the rows of `group` all come from constants, and leave it only in sums."""
    members = set(group)
    return all(
        var.owner in members and all(client in members for client, _ in fgraph.clients[var])
        for node in group
        for var in _row_tensors(node, lengths)
        if not isinstance(var, Constant)
    )


def _run_lengths(indices: list[Variable], can_be_sorted: bool) -> list[float]:
    """About how long the runs of equal values in each index are, or 1 if that cannot be known."""
    data = {var: var.data.ravel() for var in indices if isinstance(var, Constant)}
    runs = {var: x.size / (1 + np.count_nonzero(x[1:] != x[:-1])) for var, x in data.items()}
    if can_be_sorted:
        levels, n_runs = {var: len(np.unique(x)) for var, x in data.items()}, 1
        for var in sorted(levels, key=levels.__getitem__):
            n_runs *= max(levels[var], 1)
            runs[var] = data[var].size / n_runs
    return [runs.get(var, 1) for var in indices]


def divides_by_a_scalar(node: Apply) -> bool:
    """Whether PyTensor's own loop would make `node` a product with one reciprocal."""
    divides = node.op.scalar_op == ps.true_div and is_uniform(node.inputs[1])
    return divides and config.numba__fastmath


def raises_for_integers(node: Apply) -> bool:
    """Whether PyTensor may raise in `node`, as for a division by zero, where a kernel gives 0."""
    divides = is_fusable(node) and isinstance(node.op.scalar_op, ps.IntDiv | ps.Mod | ps.Pow)
    return divides and not is_float(node.outputs[0].dtype) and _may_be_nonpositive(node)


def _may_be_nonpositive(node: Apply) -> bool:
    data = getattr(node.inputs[1], "data", None)
    return data is None or bool((data <= 0).any())
