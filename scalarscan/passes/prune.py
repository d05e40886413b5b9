"""Drop the state, outputs and inputs of loops and branches that nothing uses."""

from collections.abc import Sequence

from scalarscan._compat import Apply, Constant, Graph, Variable
from scalarscan.ops.algebra import constant, is_constant, placeholder, rebuild
from scalarscan.ops.branch import Branch
from scalarscan.ops.dataflow import Positions, live_body_outputs, live_variables, positions
from scalarscan.ops.graph import freeze, inline, known_with, placeholders
from scalarscan.ops.loop import ScalarLoop


def prune(graph: Graph) -> Graph:
    """`graph` with only the work that its outputs need, at every depth."""
    inputs = placeholders(graph.inputs)
    return freeze(inputs, _inline_live(graph, inputs, frozenset(range(len(graph.outputs)))))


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
        narrow = _narrow_loop if isinstance(node.op, ScalarLoop) else _narrow_branch
        kept = narrow(node.op, operands, used)
        return [kept.get(i, _dead(var)) for i, var in enumerate(node.outputs)]

    return inline(graph, inputs, visit)


def _narrow_loop(op: ScalarLoop, inputs: list[Variable], used: Positions) -> dict[int, Variable]:
    n_steps, init, closed_over = op.split_inputs(inputs)
    wanted = live_body_outputs(op, used)

    def changes(j: int) -> bool:
        update = op.fgraph.outputs[j]
        repeats_init = isinstance(update, Constant) and is_constant(init[j], update.data)
        return update is not op.fgraph.inputs[j] and not repeats_init

    carried = [j for j in range(op.n_state) if j in wanted and changes(j)]
    results = dict(enumerate(init))
    if not carried and op.n_state not in used:
        return results
    state = [placeholder(var.dtype) if j in carried else var for j, var in enumerate(init)]
    update, until = op.split_outputs(_inline_live(op.fgraph, [*state, *closed_over], wanted))
    start, state, update = ([part[j] for j in carried] for part in (init, state, update))
    outputs = ScalarLoop.build(n_steps, start, state, update, until, known_with(inputs), op.name)
    return results | dict(zip([*carried, op.n_state], outputs, strict=False))


def _narrow_branch(op: Branch, inputs: list[Variable], used: Positions) -> dict[int, Variable]:
    pred, *args = inputs
    if_true, if_false = (_inline_live(arm, args, used) for arm in op.arms)
    results = {j: if_true[j] for j in used}
    differing = [j for j in sorted(used) if if_true[j] is not if_false[j]]
    if differing:
        arms = ([arm[j] for j in differing] for arm in (if_true, if_false))
        outputs = op.build(pred, next(arms), next(arms), known_with(inputs))
        results.update(zip(differing, outputs, strict=True))
    return results
