"""Mark where a product and a sum may share one rounding.

This is settled once, on the body as it was written, and not by each target: a compiler's choice
depends on what else uses the product, so asking for a gradient would change the value.
"""

from collections import Counter
from collections.abc import Sequence

from scalarscan._compat import Apply, Variable, ps, toposort
from scalarscan.ops.algebra import call, op_of, rebuild
from scalarscan.ops.graph import substitute
from scalarscan.ops.primitives import is_float, mul_add


def _is_product(var: Variable) -> bool:
    return op_of(var) == ps.mul and is_float(var.dtype)


def fused_sum(a: Variable, b: Variable) -> Variable:
    for product, other in ((b, a), (a, b)):
        if _is_product(product):
            return call(mul_add, *product.owner.inputs, other)
    return call(ps.add, a, b)


def fused_difference(a: Variable, b: Variable) -> Variable:
    if a is not b and _is_product(b):
        return _subtract_product(a, b)
    return call(ps.sub, a, b)


def _subtract_product(a: Variable, product: Variable) -> Variable:
    x, y = product.owner.inputs
    return call(mul_add, call(ps.neg, x), y, a)


def contract(outputs: Sequence[Variable]) -> list[Variable]:
    """`outputs` with each product that only a sum uses fused into it."""
    uses = Counter([*outputs, *(var for node in toposort(outputs) for var in node.inputs)])

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, ps.Add | ps.Sub):
            a, b = inputs
            first, second = (_is_product(var) and uses[var] == 1 for var in node.inputs)
            subtracts = isinstance(node.op, ps.Sub)
            if second:
                return [_subtract_product(a, b) if subtracts else fused_sum(a, b)]
            if first:
                return [call(mul_add, *a.owner.inputs, call(ps.neg, b) if subtracts else b)]
        return node.outputs if tuple(inputs) == node.inputs else rebuild(node, inputs)

    return substitute(outputs, {}, visit)
