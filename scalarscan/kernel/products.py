"""Shorten the wait between the steps of a gradient along an axis."""

import numpy as np

from scalarscan._compat import Apply, Variable, ps, toposort
from scalarscan.kernel.description import Kernel
from scalarscan.ops.algebra import call, constant, rebuild
from scalarscan.ops.branch import where_unlikely
from scalarscan.ops.graph import freeze, substitute
from scalarscan.ops.primitives import Chain


def plain_products(kernel: Kernel) -> Kernel:
    """In the update, test a seed for zero only where its partial is not finite.

    Elsewhere the product is zero anyway, and each step would have to wait for the test.
    """
    body = kernel.body
    chains = {node for node in toposort(body.update) if isinstance(node.op, Chain)}
    if not chains:
        return kernel

    def visit(node: Apply, operands: list[Variable]) -> list[Variable]:
        results = rebuild(node, operands)
        if node not in chains:
            return results
        seed, partial = operands
        is_finite = call(ps.lt, call(ps.abs, partial), constant(np.inf, partial.dtype))
        return [where_unlikely(call(ps.invert, is_finite), results[0], call(ps.mul, seed, partial))]

    return kernel.with_graph(freeze(body.leaves, substitute(body.expressions, {}, visit)))
