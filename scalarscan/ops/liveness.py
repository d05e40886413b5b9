"""Which variables a scalar graph needs for some of its outputs, looking into loops and branches."""

from collections.abc import Iterable
from functools import lru_cache

from scalarscan._compat import Apply, Graph, Variable
from scalarscan.ops.branch import Branch
from scalarscan.ops.loop import ScalarLoop

type Positions = frozenset[int]


def positions(
    variables: Iterable[Variable], among: frozenset[Variable] | set[Variable]
) -> Positions:
    return frozenset(i for i, var in enumerate(variables) if var in among)


@lru_cache(maxsize=1024)
def live_variables(graph: Graph, wanted: Positions) -> frozenset[Variable]:
    """The variables that the outputs at `wanted` depend on."""
    live = {graph.outputs[i] for i in wanted}
    for node in reversed(graph.toposort()):
        if used := positions(node.outputs, live):
            live.update(node.inputs[i] for i in _live_inputs(node, used))
    return frozenset(live)


def used_variables(graph: Graph) -> set[Variable]:
    """The variables that a node of `graph` reads, or that it returns."""
    return {*graph.outputs, *(var for node in graph.toposort() for var in node.inputs)}


def live_body_outputs(op: ScalarLoop, used: Positions) -> Positions:
    """The outputs of the body, `until` among them, that the loop's `used` outputs depend on."""
    wanted = used | {op.n_state} if op.is_while else used
    while True:
        read = positions(op.fgraph.inputs[: op.n_state], live_variables(op.fgraph, wanted))
        if read <= wanted:
            return wanted
        wanted |= read


def _live_inputs(node: Apply, used: Positions) -> Iterable[int]:
    op = node.op
    if isinstance(op, ScalarLoop):
        wanted = live_body_outputs(op, used)
        read = positions(op.fgraph.inputs, live_variables(op.fgraph, wanted))
        return [0, *(1 + i for i in read | {i for i in wanted if i < op.n_state})]
    if isinstance(op, Branch):
        reads = [positions(arm.inputs, live_variables(arm, used)) for arm in op.arms]
        return [0, *(1 + i for i in reads[0] | reads[1])]
    return range(len(node.inputs))
