"""How values flow through a scalar graph and its bodies: what is live, varies, or feeds what."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import compress

from scalarscan._compat import Apply, Graph, Variable, ps, toposort
from scalarscan.ops.graph import dependents
from scalarscan.ops.primitives import TRANSCENDENTAL, MulAdd, is_float
from scalarscan.ops.scope import ControlFlow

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
            live.update(node.inputs[i] for i in live_inputs(node, used))
    return frozenset(live)


def used_variables(graph: Graph) -> set[Variable]:
    """The variables that a node of `graph` reads, or that it returns."""
    return {*graph.outputs, *(var for node in graph.toposort() for var in node.inputs)}


def live_body_outputs(op: ControlFlow, used: Positions) -> Positions:
    """The outputs of the bodies, `until` among them, that the Op's `used` outputs depend on."""
    wanted = used | {op.n_state} if op.is_while else used
    while members := {i for i in _read_by_bodies(op, wanted) if i < op.n_state} - wanted:
        wanted |= members
    return wanted


def _read_by_bodies(op: ControlFlow, wanted: Positions) -> set[int]:
    return {i for body in op.bodies for i in positions(body.inputs, live_variables(body, wanted))}


def live_inputs(node: Apply, used: Positions) -> Collection[int]:
    """The inputs of `node` that its `used` outputs depend on."""
    op = node.op
    if not isinstance(op, ControlFlow):
        return range(len(node.inputs))
    wanted = live_body_outputs(op, used)
    read = _read_by_bodies(op, wanted) | {i for i in wanted if i < op.n_state}
    return {0, *(1 + i for i in read)}


type Flags = tuple[bool, ...]


def per_element(graph: Graph, inputs_vary: Sequence[bool]) -> set[Variable]:
    """The varying inputs and all that is computed from them, which cannot be done beforehand."""
    return dependents(graph.toposort(), compress(graph.inputs, inputs_vary))


@lru_cache(maxsize=1024)
def _varying_variables(graph: Graph, inputs_vary: Flags) -> frozenset[Variable]:
    varying = set(compress(graph.inputs, inputs_vary))
    for node in graph.toposort():
        flags = outputs_vary(node.op, [var in varying for var in node.inputs])
        varying.update(var for var, varies in zip(node.outputs, flags, strict=True) if varies)
    return frozenset(varying)


def loop_varies(op: ControlFlow, inputs_vary: Sequence[bool]) -> tuple[list[bool], bool]:
    """Whether each member of the state varies while the Op runs, and whether its control does."""
    control, state, arguments = op.split_inputs(inputs_vary)
    while True:
        results = _results_vary(op, (*state, *arguments))
        widened = [a or b for a, b in zip(state, results, strict=False)]
        if widened == state:
            return state, control or (op.is_while and results[-1])
        state = widened


def _results_vary(op: ControlFlow, inputs_vary: Flags) -> list[bool]:
    varying = [(body.outputs, _varying_variables(body, inputs_vary)) for body in op.bodies]
    return [any(outputs[j] in found for outputs, found in varying) for j in range(op.nout)]


def outputs_vary(op: ps.ScalarOp, inputs_vary: Sequence[bool]) -> list[bool]:
    if not isinstance(op, ControlFlow):
        return [any(inputs_vary)] * op.nout
    state, control = loop_varies(op, inputs_vary)
    results = _results_vary(op, (*state, *op.split_inputs(inputs_vary)[2]))
    return [control or varies for varies in state + results[op.n_state :]]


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
