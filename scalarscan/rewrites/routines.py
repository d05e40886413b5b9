"""Gather the loops over arrays, and the work around them, into a few routines.

Numba takes up to a second to compile each Op on small arrays, and allocates its result in every
call. A routine of a hundred such Ops compiles in about that time, and allocates once.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import MergeOptimizer, graph_rewriter
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.subtensor import Subtensor

from scalarscan._compat import (
    Apply,
    FunctionGraph,
    Graph,
    HasMultipleInnerGraph,
    OpFromGraph,
    Variable,
    toposort,
)
from scalarscan.arrays.builder import Unsupported
from scalarscan.arrays.loop import ArrayLoop, in_python, is_small_constant
from scalarscan.arrays.reader import routine_of, static_shape
from scalarscan.arrays.simplify import algebra, inlined, simplified
from scalarscan.arrays.stacks import Stack, Unstack
from scalarscan.arrays.unroll import UNROLLED
from scalarscan.kernel.op import KernelOp
from scalarscan.ops.tensors import is_fusable
from scalarscan.rewrites.kernels import replace_all
from scalarscan.rewrites.rows.worth import raises_for_integers

#: From about this order on, BLAS and LAPACK are faster than the loops of a routine.
MAX_ORDER = 64
#: A routine copies a slice that it gives. From this many entries on, that costs more than an Op.
MIN_VIEW_ENTRIES = 8192


class RoutineOp(Op, HasMultipleInnerGraph):
    """Computes a `graph` of whole tensors, in Python. A target that compiles it has a subclass."""

    __props__: tuple[str, ...] = ("graph",)

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @property
    def inner_graphs(self) -> dict[str, Graph]:
        return {"": self.graph}

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [var.type() for var in self.graph.outputs])

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        for cell, value in zip(storage, in_python(self.graph)(*inputs), strict=True):
            cell[0] = value

    def describe(self) -> tuple[str, list[str]]:
        """Where the routine runs, and what in it takes a slow path and why."""
        return "Python", ["its lowering was excluded"]

    def __str__(self) -> str:
        return type(self).__name__


def has_array_loops(fgraph: FunctionGraph) -> bool:
    """Whether `fgraph` has such a loop, with its arrays whole or unrolled."""
    return any(
        isinstance(op, ArrayLoop | Stack | Unstack) or UNROLLED in getattr(op, "sources", ())
        for op in (node.op for node in fgraph.apply_nodes)
    )


def _graph_of(nodes: Sequence[Apply], outputs: Sequence[Variable]) -> tuple[Graph, list[Variable]]:
    inside = set(nodes)
    reads = dict.fromkeys(var for node in nodes for var in node.inputs if var.owner not in inside)
    inputs = [var for var in reads if not is_small_constant(var)]
    return Graph.from_io(inputs, outputs, dedup_nodes=True), inputs


def suits_routine(node: Apply) -> bool:
    if isinstance(node.op, ArrayLoop):
        return True
    if isinstance(node.op, Elemwise):
        return is_fusable(node) and not raises_for_integers(node)
    try:
        routine = routine_of(inlined(_graph_of([node], node.outputs)[0]))
    except (Unsupported, ValueError):  # PyTensor raises its own error for shapes that clash.
        return False
    lengths = (n for var in node.inputs for n in static_shape(var))
    return not routine.order or all(n is not None and n <= MAX_ORDER for n in lengths)


def _is_large_view(fgraph: FunctionGraph, node: Apply) -> bool:
    """Whether `node` is a large slice that only kernels read, which they can do in place."""
    if not isinstance(node.op, Subtensor):
        return False
    [view] = node.outputs
    is_large = math.prod(n or 0 for n in view.type.shape) >= MIN_VIEW_ENTRIES
    return is_large and all(isinstance(client.op, KernelOp) for client, _ in fgraph.clients[view])


def _as_routine(fgraph: FunctionGraph, nodes: Sequence[Apply]) -> None:
    inside = set(nodes)
    made = (var for node in nodes for var in node.outputs)
    outputs = [x for x in made if any(client not in inside for client, _ in fgraph.clients[x])]
    graph, inputs = _graph_of(nodes, outputs)
    results = RoutineOp(graph).make_node(*inputs).outputs
    # Later results go first, or the nodes that still compute them would read the new ones.
    replace_all(fgraph, dict(zip(outputs[::-1], results[::-1], strict=True)))


def _open_functions(fgraph: FunctionGraph) -> None:
    """Inline each function that a routine cannot take whole, so that it can take most of it."""
    pending = fgraph.toposort()
    for node in pending:
        is_unbatched = isinstance(node.op, Blockwise) and not node.op.batch_ndim(node)
        op = node.op.core_op if is_unbatched else node.op
        if isinstance(op, OpFromGraph) and node in fgraph.apply_nodes and not suits_routine(node):
            inputs = [var.type() for var in node.inputs]
            inner = Graph.from_io(inputs, simplified(inputs, op.fgraph.bind(inputs), algebra()))
            results = inner.bind(node.inputs)
            pending += toposort(results, blockers=node.inputs)
            replace_all(fgraph, dict(zip(node.outputs, results, strict=True)))
    MergeOptimizer().rewrite(fgraph)  # A function and its gradient repeat work.


@graph_rewriter
def gather_routines(fgraph: FunctionGraph) -> None:
    """Each node joins the first routine that it can, given the other Ops that it waits for."""
    if not has_array_loops(fgraph):
        return
    _open_functions(fgraph)
    stages: dict[Apply, int] = {}
    for node in fgraph.toposort():
        ready = max((stages[var.owner] for var in node.inputs if var.owner), default=0)
        # Routines have the even stages, and other Ops the odd ones.
        joins = suits_routine(node) and not _is_large_view(fgraph, node)
        stages[node] = ready + (ready % 2 == joins)
    # A repeated value costs nothing in the routine that reads it, and memory in an earlier one.
    for node in (node for node in stages if isinstance(node.op, Alloc) and stages[node] % 2 == 0):
        readers = (
            stages.get(client, stages[node]) for client, _ in fgraph.clients[node.outputs[0]]
        )
        stages[node] = min(readers) // 2 * 2
    routines = defaultdict(list)
    for node, stage in stages.items():
        if stage % 2 == 0:
            routines[stage].append(node)
    for stage in sorted(routines):
        _as_routine(fgraph, routines[stage])


@graph_rewriter
def loops_as_routines(fgraph: FunctionGraph) -> None:
    for node in [node for node in fgraph.apply_nodes if isinstance(node.op, ArrayLoop)]:
        _as_routine(fgraph, [node])
