"""Drop the state, outputs and inputs of loops and branches that nothing uses."""

from collections.abc import Sequence

from scalarscan._compat import Apply, Constant, Graph, Variable
from scalarscan.ops.algebra import constant, is_constant, rebuild
from scalarscan.ops.branch import Branch
from scalarscan.ops.dataflow import (
    Positions,
    live_body_outputs,
    live_inputs,
    live_variables,
    positions,
)
from scalarscan.ops.graph import freeze, inline, substitute
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.scope import Scope


def prune(graph: Graph) -> Graph:
    """`graph` with only the work that its outputs need, at every depth."""
    every = frozenset(range(len(graph.outputs)))
    return freeze(graph.inputs, _inline_live(graph, graph.inputs, every))


def _dead(var: Variable) -> Variable:
    return constant(0, var.dtype)


def _inline_live(graph: Graph, inputs: Sequence[Variable], wanted: Positions) -> list[Variable]:
    """Inline `graph`; the outputs that are not `wanted` are meaningless."""
    live = live_variables(graph, wanted)

    def visit(node: Apply, operands: list[Variable]) -> list[Variable]:
        used = positions(node.outputs, live)
        if not used:
            return list(map(_dead, node.outputs))
        if not isinstance(node.op, ScalarLoop | Branch):
            return rebuild(node, operands)
        read = live_inputs(node, used)
        operands = [var if i in read else _dead(var) for i, var in enumerate(operands)]
        narrow = _narrow_loop if isinstance(node.op, ScalarLoop) else _narrow_branch
        kept = narrow(node.op, operands, used)
        return [kept.get(i, _dead(var)) for i, var in enumerate(node.outputs)]

    return inline(graph, inputs, visit)


def _narrow_loop(op: ScalarLoop, inputs: list[Variable], used: Positions) -> dict[int, Variable]:
    """The `used` outputs of a loop that carries only the members that are needed and change."""
    n_steps, init, arguments = op.split_inputs(inputs)
    wanted = live_body_outputs(op, used)

    def changes(j: int) -> bool:
        update = op.fgraph.outputs[j]
        repeats_init = isinstance(update, Constant) and is_constant(init[j], update.data)
        return update is not op.fgraph.inputs[j] and not repeats_init

    scope, results = Scope(), dict(enumerate(init))
    carried = {j: scope.carry(var) for j, var in enumerate(init) if j in wanted and changes(j)}
    if not carried and op.n_state not in used:
        return results
    inner = [
        carried[j] if j in carried else scope.capture(var) for j, var in enumerate(init + arguments)
    ]
    outputs = _inline_live(op.fgraph, inner, wanted)
    kept = [*carried, *range(op.n_state, op.nout)]
    finals = op.close(n_steps, scope, [outputs[j] for j in kept])
    return results | dict(zip(kept, finals, strict=True))


def _narrow_branch(op: Branch, inputs: list[Variable], used: Positions) -> dict[int, Variable]:
    """The `used` outputs of a branch. Those on which the arms agree are computed outside it."""
    pred, *args = inputs
    scope = Scope()
    inner = list(map(scope.capture, args))
    if_true, if_false = arms = [_inline_live(arm, inner, used) for arm in op.arms]
    agreed = [j for j in sorted(used) if if_true[j] is if_false[j]]
    outputs = substitute([if_true[j] for j in agreed], scope.arguments)
    if differing := sorted(used.difference(agreed)):
        outputs += op.close(pred, scope, *([arm[j] for j in differing] for arm in arms))
    return dict(zip(agreed + differing, outputs, strict=True))
