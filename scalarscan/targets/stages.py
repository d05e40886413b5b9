"""Split a recurrence into the work that must wait for the state and the work that need not."""

from collections.abc import Collection, Sequence

from scalarscan._compat import Apply, Variable, ancestors, toposort
from scalarscan.ops.cost import op_cost
from scalarscan.ops.graph import captured, dependents, known_with
from scalarscan.ops.kernel import is_uniform
from scalarscan.ops.recurrence import Role, Summary
from scalarscan.targets.maths import Definitions
from scalarscan.targets.maths.legalize import legalize


class Stages:
    """The legalised recurrence of a node, and the variables that pass between its stages.

    Attributes
    ----------
    shared
        The same for all elements of all rows.
    per_row
        The same all along a row. They may be computed from `shared`.
    prepared
        What the update and the summary read of one element. None depends on the state.
    carried
        What the STEP and TOTAL results read of the state and of the update's own work.
    settled
        What the ELEMENT results read that is the same all along a row, once the state is final.
    """

    def __init__(self, node: Apply, definitions: Definitions) -> None:
        op = node.op
        self.loop = loop = op.recurrence.with_graph(legalize(op.fgraph, definitions))
        summary = loop.summary
        self.emitted = loop.results_of(Role.STEP, Role.TOTAL)
        self.second_pass = loop.results_of(Role.ELEMENT)
        emitted, second_pass = list(self.emitted.values()), list(self.second_pass.values())

        inputs = list(zip(loop.operands, node.inputs, strict=True))
        self.running = [x for x, var in inputs if not var.type.broadcastable[op.axis]]
        nodes = list(toposort(loop.expressions))
        stateful = dependents(nodes, [*loop.state, *summary.earlier, *summary.later])
        moving = dependents(nodes, self.running)
        varying = dependents(nodes, (x for x, var in inputs if not is_uniform(var)))

        self.shared = _frontier(loop.expressions, varying | stateful)
        self.per_row = [x for x in _frontier(loop.expressions, moving | stateful) if x in varying]
        core = [*loop.update, *summary.lifted, *summary.combined, *summary.applied]
        reused = captured(emitted, known_with([*loop.update, *summary.lifted]))
        self.prepared = [x for x in _frontier([*core, *reused], stateful) if x in moving]
        self.carried = [x for x in reused if x in stateful]
        self.settled = [x for x in _frontier(second_pass, moving) if x in stateful]
        #: Whether summaries alone can do the work, since no result reads a state before the last.
        self.is_reduction = bool(summary) and not self.carried


def _frontier(expressions: Sequence[Variable], inner: Collection[Variable]) -> list[Variable]:
    """The variables outside `inner` from which the rest of `expressions` is computed."""
    outer = {var for var in ancestors(expressions) if var not in inner}
    return [var for var in captured(expressions, outer) if var in outer]


def drifts(summary: Summary) -> bool:
    """Whether a long row's rounding errors would show if its steps were combined one by one."""
    return any(var.dtype == "float32" for var in summary.lifted)


def cost_of(expressions: Sequence[Variable], known: Collection[Variable] = ()) -> int:
    return sum(op_cost(node.op) for node in toposort(expressions, blockers=known))
