"""Fuse the elementwise work around a kernel, and the sums that follow, into it."""

from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor.elemwise import CAReduce, Elemwise

from scalarscan._compat import Apply, FunctionGraph, Variable, ps
from scalarscan.ops.kernel import is_uniform
from scalarscan.ops.primitives import ELEMENTARY, TRANSCENDENTAL, is_float, is_supported
from scalarscan.rewrites.kernels import as_kernel, is_open_kernel, replace_all


@graph_rewriter
def fuse_into_kernels(fgraph: FunctionGraph) -> None:
    """Grow each kernel over its neighbours of the same shape, so that no temporary is written."""
    finished: set[Apply] = set()
    while seeds := [n for n in fgraph.apply_nodes if is_open_kernel(n) and n not in finished]:
        order = fgraph.toposort()
        region = _grow(fgraph, order, min(seeds, key=order.index), finished)
        outputs, sums = _results(fgraph, region)
        replacements = as_kernel([node for node in order if node in region], outputs, sums)
        replace_all(fgraph, replacements)
        [kernel] = filter(is_open_kernel, fgraph.apply_nodes - set(order))
        finished.add(kernel)
        while producer := _costly_producer(kernel):
            replace_all(fgraph, as_kernel([producer], producer.outputs))


@graph_rewriter
def elemwise_as_kernels(fgraph: FunctionGraph) -> None:
    """Start a kernel at every `Elemwise` on more than one element."""
    for node in fgraph.toposort():
        if is_fusable(node) and not is_uniform(node.outputs[0]):
            replace_all(fgraph, as_kernel([node], node.outputs))


def is_fusable(node: Apply) -> bool:
    """Whether `node` is an `Elemwise` that every target implements."""
    return (
        isinstance(node.op, Elemwise)
        and type(node.op.scalar_op) in ELEMENTARY
        and all(is_supported(var.dtype) for var in (*node.inputs, *node.outputs))
    )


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


def _consumers(fgraph: FunctionGraph, node: Apply) -> list[Apply]:
    return [client for var in node.outputs for client, _ in fgraph.clients[var]]


def _neighbours(fgraph: FunctionGraph, node: Apply) -> list[Apply]:
    return _consumers(fgraph, node) + [var.owner for var in node.inputs if var.owner]


def _grow(fgraph: FunctionGraph, order: list[Apply], seed: Apply, taken: set[Apply]) -> set[Apply]:
    """The connected nodes around `seed` that can be one node: no path leaves them and returns."""
    bit = {node: 1 << i for i, node in enumerate(order)}
    before, after = dict(bit), dict(bit)  # Ancestors and descendants, as bit sets.
    edges = [(var.owner, node) for node in order for var in node.inputs if var.owner]
    for parent, child in edges:
        before[child] |= before[parent]
    for parent, child in reversed(edges):
        after[parent] |= after[child]

    pattern = seed.outputs[0].type.broadcastable
    region = [seed]
    inside, above, below = bit[seed], before[seed], after[seed]

    def can_join(node: Apply) -> bool:
        return (
            (is_fusable(node) or (is_open_kernel(node) and node not in taken))
            and not inside & bit[node]
            and node.outputs[0].type.broadcastable == pattern
            and (above | before[node]) & (below | after[node]) == inside | bit[node]
        )

    # Consumers go first: a producer could shut out the `Switch` that makes the loop lazy.
    for candidates in (_consumers, _neighbours):
        size = 0
        while size < len(region):  # A node that is refused may fit once others have joined.
            size = len(region)
            for member in region:
                for node in filter(can_join, candidates(fgraph, member)):
                    region.append(node)
                    inside |= bit[node]
                    above |= before[node]
                    below |= after[node]
    return set(region)


def is_total_sum(node: Apply) -> bool:
    if not (isinstance(node.op, CAReduce) and isinstance(node.op.scalar_op, ps.Add)):
        return False
    [terms], [total] = node.inputs, node.outputs
    return is_float(terms.dtype) and total.dtype == terms.dtype and all(total.type.broadcastable)


def _results(fgraph: FunctionGraph, region: set[Apply]) -> tuple[list[Variable], list[Variable]]:
    """What the rest of the graph reads of `region`: whole tensors, and total sums."""
    outputs: dict[Variable, None] = {}
    sums: dict[Variable, None] = {}
    for node in fgraph.toposort():
        for var in node.outputs if node in region else ():
            for client, _ in fgraph.clients[var]:
                if is_total_sum(client):
                    sums[client.outputs[0]] = None
                elif client not in region:
                    outputs[var] = None
    return list(outputs), list(sums)
