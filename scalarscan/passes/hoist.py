"""Take out of a body the work that it need not repeat.

That is what is the same in every step of a loop, and what has been computed already by the time a
loop or a branch starts. No other pass lets a body reuse the work of the graphs around it.
"""

from collections.abc import Hashable, Sequence
from functools import cache

from scalarscan._compat import Apply, Constant, Graph, Variable, ancestors, ps
from scalarscan.ops.algebra import call, constant, rebuild
from scalarscan.ops.branch import Branch
from scalarscan.ops.cost import WORTH_STORING, is_speculable, op_cost
from scalarscan.ops.graph import freeze, inline, revisit
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.scope import ControlFlow, Move, Scope


def hoist(graph: Graph) -> Graph:
    return freeze(graph.inputs, _inline_hoisted(graph, graph.inputs, _decline, _decline))


def _decline(node: Apply, operands: list[Variable]) -> None:
    return None


def _inline_hoisted(
    graph: Graph, inputs: Sequence[Variable], reuse: Move, lift: Move
) -> list[Variable]:
    """Inline `graph`, less what `reuse` finds outside and what `lift` takes out of its loop."""
    computed: dict[Hashable, list[Variable]] = {}

    def visit(node: Apply, operands: list[Variable]) -> list[Variable]:
        place = with_bodies_hoisted if isinstance(node.op, ControlFlow) else rebuild
        outputs = reuse(node, operands) or lift(node, operands) or place(node, operands)
        computed[_key(node, operands)] = outputs
        return outputs

    def with_bodies_hoisted(node: Apply, operands: list[Variable]) -> list[Variable]:
        # Only the ancestors of `node` are sure to have run, since a target may compute some of a
        # graph's outputs without the others.
        earlier = cache(lambda: set(ancestors(operands)))

        def find(inner: Apply, args: list[Variable]) -> list[Variable] | None:
            outputs = computed.get(_key(inner, args))
            if outputs and not earlier().isdisjoint(outputs):
                return outputs
            # A value from further out becomes an input of each branch on its way.
            return reuse(inner, args) if op_cost(inner.op) >= WORTH_STORING else None

        def before_loop(inner: Apply, args: list[Variable]) -> list[Variable]:
            if is_speculable(inner.op):
                return visit(inner, args)
            takes_a_step = call(ps.gt, operands[0], constant(0, "int64"))
            return revisit(Branch.only_if(takes_a_step, inner, args), [operands[0], *args], visit)

        def write(body: Graph, inner: list[Variable], scope: Scope) -> list[Variable]:
            out = scope.inside(before_loop) if isinstance(node.op, ScalarLoop) else _decline
            return _inline_hoisted(body, inner, scope.inside(find), out)

        return node.op.rewrite(operands, write)

    return inline(graph, inputs, visit)


def _key(node: Apply, operands: list[Variable]) -> Hashable:
    values = (var.signature() if isinstance(var, Constant) else var for var in operands)
    return node.op, node.outputs[0].dtype, *values
