"""Carry the dummy scalar Ops in tensor graphs."""

from collections.abc import Sequence

from pytensor import config
from pytensor.gradient import grad_undefined
from pytensor.tensor.elemwise import Elemwise

from scalarscan._compat import Apply, FunctionGraph, Variable, ancestors
from scalarscan.ops.base import BodyOp
from scalarscan.ops.primitives import Primitive, is_float


class LoopElemwise(Elemwise):
    """An `Elemwise` of one of our Ops. Constant folding, which runs Python, skips bodies."""

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return not isinstance(self.scalar_op, BodyOp)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True] * len(node.outputs) for _ in node.inputs]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        terms = super().pullback(inputs, outputs, grads)
        for i, var in enumerate(inputs):
            if is_float(var.dtype):
                continue
            if any(is_float(getattr(a.type, "dtype", "")) for a in ancestors([var])):
                # A step function of floats, such as a predicate, must not void their gradient.
                terms[i] = var.zeros_like(dtype=config.floatX)
            else:
                remedy = "Cast it to a float outside the loop to differentiate with respect to it."
                terms[i] = grad_undefined(self, i, var, f"It is {var.dtype}. {remedy}")
        return terms

    def __str__(self) -> str:
        return str(self.scalar_op)


def is_dummy(node: Apply) -> bool:
    """Whether `node` is an `Elemwise` that only our rewrites can lower."""
    return isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, BodyOp | Primitive)
