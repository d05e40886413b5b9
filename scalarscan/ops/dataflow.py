"""How values flow through a scalar graph and its bodies: what is live, varies, or feeds what."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress

from scalarscan._compat import Apply, Graph, Variable, ps, toposort
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import dependents
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import TRANSCENDENTAL, MulAdd, is_float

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


type Flags = tuple[bool, ...]


def per_element(graph: Graph, inputs_vary: Sequence[bool]) -> set[Variable]:
    """The varying inputs and all that is computed from them, which cannot be done beforehand."""
    return dependents(graph.toposort(), compress(graph.inputs, inputs_vary))


@lru_cache(maxsize=1024)
def _varying_variables(graph: Graph, inputs_vary: Flags) -> frozenset[Variable]:
    varying = set(compress(graph.inputs, inputs_vary))
    for node in graph.toposort():
        flags = _outputs_vary(node, tuple(var in varying for var in node.inputs))
        varying.update(var for var, varies in zip(node.outputs, flags, strict=True) if varies)
    return frozenset(varying)


def results_vary(graph: Graph, inputs_vary: Sequence[bool]) -> list[bool]:
    varying = _varying_variables(graph, tuple(inputs_vary))
    return [var in varying for var in graph.outputs]


def loop_varies(op: ScalarLoop, inputs_vary: Sequence[bool]) -> tuple[list[bool], bool]:
    """Whether each member of the state varies while the loop runs, and whether its length does."""
    n_steps, state, constant = op.split_inputs(inputs_vary)
    while True:
        update, until = op.split_outputs(results_vary(op.fgraph, state + constant))
        widened = [a or b for a, b in zip(state, update, strict=True)]
        if widened == state:
            return state, n_steps or bool(until)
        state = widened


def branch_varies(op: Branch, inputs_vary: Sequence[bool]) -> list[bool]:
    pred, *args = inputs_vary
    first, second = (results_vary(arm, args) for arm in op.arms)
    return [pred or a or b for a, b in zip(first, second, strict=True)]


def _outputs_vary(node: Apply, inputs_vary: Flags) -> list[bool]:
    if isinstance(node.op, ScalarLoop):
        state, length = loop_varies(node.op, inputs_vary)
        return [varies or length for varies in state] + [length] * node.op.is_while
    if isinstance(node.op, Branch):
        return branch_varies(node.op, inputs_vary)
    return [any(inputs_vary)] * len(node.outputs)


#: Ops whose result is as wide as each float operand, and moves with it.
_CARRIERS = TRANSCENDENTAL | {
    ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Abs, ps.Sqr, ps.Sqrt, ps.Reciprocal, ps.Maximum,
    ps.Minimum, MulAdd,
}  # fmt: skip


def feeders(state: Sequence[Variable], update: Sequence[Variable]) -> list[list[int]]:
    """For each member, itself and those known to reach it by float arithmetic; there may be more.

    Dtypes and tangents both spread along these paths. Following them at once spares a pass over the
    body for each member of a long chain, such as a delay line.

    The variables are scalars, or tensors that `Elemwise` nodes connect.
    """
    sources: defaultdict[Variable, int] = defaultdict(int)  # Sets of members, as bits.
    sources.update((var, 1 << j) for j, var in enumerate(state))
    for node in toposort(update, blockers=state):
        op = getattr(node.op, "scalar_op", node.op)
        if isinstance(op, ps.Switch) or type(op) in _CARRIERS:
            for var in node.inputs[isinstance(op, ps.Switch) :]:
                sources[node.outputs[0]] |= sources[var]

    reach = [1 << j | (sources[var] if is_float(var.dtype) else 0) for j, var in enumerate(update)]
    members = range(len(reach))
    for via in members:  # Warshall's transitive closure.
        reach = [bits | reach[via] if bits >> via & 1 else bits for bits in reach]
    return [[k for k in members if bits >> k & 1] for bits in reach]
