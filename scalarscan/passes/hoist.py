"""Compute what is the same in every step of a loop once, before it."""

from scalarscan._compat import Apply, Constant, Graph, Variable, ps
from scalarscan.ops.algebra import call, constant, rebuild
from scalarscan.ops.branch import Branch
from scalarscan.ops.cost import is_speculable
from scalarscan.ops.graph import known_with, transform
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.nesting import rebuild_nested


def hoist(graph: Graph) -> Graph:
    return transform(graph, _hoist_node)


def _hoist_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
    outputs = rebuild_nested(node, inputs, _hoist_node)
    if not isinstance(node.op, ScalarLoop):
        return outputs

    loop = outputs[0].owner
    takes_a_step = call(ps.gt, loop.inputs[0], constant(0, "int64"))
    invariant = known_with(loop.inputs)

    def visit(inner: Apply, operands: list[Variable]) -> list[Variable]:
        if not all(var in invariant or isinstance(var, Constant) for var in operands):
            return rebuild(inner, operands)
        if is_speculable(inner.op):
            results = rebuild(inner, operands)
        else:
            results = Branch.only_if(takes_a_step, inner, operands)
        invariant.update(results)
        return results

    return rebuild_nested(loop, list(loop.inputs), visit, lifted=invariant)
