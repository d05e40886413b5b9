"""Rewrite an expanded scalar graph in the few instructions that a compiled target implements."""

from functools import cache

from pytensor import config

from scalarscan._compat import Apply, Constant, Graph, Variable, float64_numbers, ps
from scalarscan.ops.algebra import call, placeholder
from scalarscan.ops.graph import dtypes_of, freeze, inline, revisit, transform
from scalarscan.ops.primitives import Dtypes, MulAdd, Polynomial
from scalarscan.ops.scope import rebuild_nested
from scalarscan.targets.maths import Definition, Definitions
from scalarscan.targets.maths.arithmetic import by_power_of_two
from scalarscan.targets.maths.instructions import evaluate_polynomial, madd


def legalize(graph: Graph, definitions: Definitions) -> Graph:
    """`graph` with each Op in `definitions` replaced, again and again, at every depth."""

    def visit(node: Apply, inputs: list[Variable]) -> list[Variable]:
        op = node.op
        if isinstance(op, Polynomial):
            return [evaluate_polynomial(op.coefficients, inputs[0])]
        if isinstance(op, MulAdd):
            a, b, c = inputs
            return [
                madd(a, b, c) if config.numba__fastmath else call(ps.add, call(ps.mul, a, b), c)
            ]
        if (
            isinstance(op, ps.IntDiv | ps.Mod)
            and (fast := by_power_of_two(op, *inputs)) is not None
        ):
            return [fast]
        define = definitions.get(type(op))
        if define is None or (template := _template(define, dtypes_of(inputs))) is None:
            return rebuild_nested(node, inputs, visit)
        if not any(isinstance(var, Constant) for var in inputs):
            return inline(template, inputs, visit)
        specialized = inline(template, inputs, _specialize)
        return revisit(specialized, inputs, visit)

    return transform(graph, visit)


def _specialize(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Let constant operands, such as the order of a polygamma, simplify a definition first."""
    return rebuild_nested(node, inputs, _specialize)


@cache
def _template(define: Definition, dtypes: Dtypes) -> Graph | None:
    inputs = [placeholder(dtype) for dtype in dtypes]
    with config.change_flags(traceback__limit=0), float64_numbers():
        output = define(*inputs)
    return None if output is None else freeze(inputs, [output])
