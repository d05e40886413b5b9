"""Keep a gradient finite where an infinite slope meets an argument that does not move."""

from scalarscan._compat import Apply, Constant, Graph, Variable, ps
from scalarscan.ops.algebra import call, constant, rebuild
from scalarscan.ops.graph import transform
from scalarscan.ops.primitives import Chain

_LINEAR = (ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.TrueDiv, ps.Switch, ps.Cast)


def zero_slope(graph: Graph) -> Graph:
    """In the chain rule after one of our Ops, make ``inf * 0`` zero.

    The derivative of ``gammainc(0.5, r * t)`` in `r` is the density times `t`. At ``t = 0`` the
    density is infinite, but the function does not depend on `r` at all.
    """
    gradients: set[Variable] = set()
    for node in graph.toposort():
        is_linear = isinstance(node.op, _LINEAR) and not gradients.isdisjoint(node.inputs)
        if is_linear or isinstance(node.op, Chain):
            gradients.update(node.outputs)

    def visit(node: Apply, inputs: list[Variable]) -> list[Variable]:
        [*outputs] = rebuild(node, inputs)
        if isinstance(node.op, ps.Mul) and sum(var in gradients for var in node.inputs) == 1:
            gradient, factor = inputs if node.inputs[0] in gradients else inputs[::-1]
            if not isinstance(factor, Constant):
                zero = constant(0, factor.dtype)
                vanishes = call(ps.and_, call(ps.eq, factor, zero), call(ps.isinf, gradient))
                return [call(ps.switch, vanishes, zero, *outputs)]
        return outputs

    return transform(graph, visit) if gradients else graph
