"""Carry a transformation into the bodies of loops and branches."""

from collections.abc import Callable, Set

from scalarscan._compat import Apply, Graph, Variable
from scalarscan.ops.algebra import rebuild
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import Visit, inline, known_with, placeholders
from scalarscan.ops.loop import ScalarLoop


def rebuild_nested(
    node: Apply,
    inputs: list[Variable],
    visit: Visit,
    prepare: Callable[[Graph], Graph] = lambda body: body,
    lifted: Set[Variable] = frozenset(),
) -> list[Variable]:
    """`node` on other inputs, with `visit` applied to each node of its bodies, after `prepare`.

    Constant inputs move into the bodies, and repeated and unused ones are dropped. Variables
    that `visit` adds to `lifted` are computed outside.
    """
    op = node.op
    if isinstance(op, ScalarLoop):
        n_steps, init, constant = op.split_inputs(inputs)
        state = placeholders(init)
        update, until = op.split_outputs(inline(prepare(op.fgraph), [*state, *constant], visit))
        outside = known_with(inputs) | lifted
        return ScalarLoop.build(n_steps, init, state, update, until, outside, op.name)
    if isinstance(op, Branch):
        pred, *args = inputs
        if_true, if_false = (inline(prepare(arm), args, visit) for arm in op.arms)
        return op.build(pred, if_true, if_false, known_with(inputs) | lifted)
    return rebuild(node, inputs)
