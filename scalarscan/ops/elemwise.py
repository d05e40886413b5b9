"""Carry the dummy scalar Ops in tensor graphs."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pytensor.tensor as pt
from pytensor import config
from pytensor.assumptions import UNIT_MAGNITUDE, FactState, register_assumption
from pytensor.gradient import DisconnectedType, ZeroGrad, grad_undefined
from pytensor.graph.null_type import NullType
from pytensor.graph.op import Op
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type import TensorType

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable, ancestors, ps, toposort
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.base import BodyOp
from scalarscan.ops.primitives import Primitive, RaiseIf, is_float


class LoopElemwise(Elemwise):
    """An `Elemwise` of one of our Ops. Constant folding would run a body in Python, or raise."""

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return not isinstance(self.scalar_op, BodyOp | RaiseIf)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True] * len(node.outputs) for _ in node.inputs]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        terms = super().pullback(inputs, outputs, grads)
        return [
            terms[i] if is_float(var.dtype) else integer_gradient(self, i, var)
            for i, var in enumerate(inputs)
        ]

    @staticmethod
    def lift(op: ps.ScalarOp, *operands: Variable) -> list[Variable]:
        return elemwise(op, *operands)

    def _bgrad(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        """Lift the scalar pullback to tensors. Upstream lifts a shared node again for each use."""
        groups = (inputs, outputs, grads)
        scalars = [
            [placeholder(var.dtype) if isinstance(var.type, TensorType) else var for var in group]
            for group in groups
        ]
        tensors = dict(zip(chain(*scalars), chain(*groups), strict=True))

        def read(var: Variable) -> Variable:
            if isinstance(var, Constant):
                return pt.constant(np.full((1,) * outputs[0].ndim, var.data, var.dtype))
            return tensors.get(var, var)

        terms = self.scalar_op.pullback(*scalars)
        for node in toposort(terms, blockers=tensors):
            lifted = self.lift(node.op, *map(read, node.inputs))
            tensors.update(zip(node.outputs, lifted, strict=True))
        return list(map(read, terms))

    def __str__(self) -> str:
        return str(self.scalar_op)


def float_cotangents(outputs: Sequence[Variable], grads: Sequence[Variable]) -> dict[int, Variable]:
    """By position, the cotangent of each float output that has one, in that output's dtype."""
    return {
        j: grad.astype(outputs[j].dtype)
        for j, grad in enumerate(grads)
        if is_float(outputs[j].dtype) and not isinstance(grad.type, DisconnectedType | NullType)
    }


def is_step_function(var: Variable) -> bool:
    """Whether an integer or boolean has a zero gradient, which must not void that of the floats.

    That holds if it is computed from floats, or has passed through `zero_grad`.
    """
    return any(is_float(getattr(a.type, "dtype", "")) for a in ancestors([var])) or any(
        isinstance(node.op, ZeroGrad) for node in toposort([var])
    )


def integer_gradient(op: Op, i: int, var: Variable) -> Variable:
    """The gradient of one of our loops in its integer or boolean input `i`."""
    if is_step_function(var):
        return var.zeros_like(dtype=config.floatX)
    remedy = "Cast it to a float outside the loop to differentiate with respect to it."
    return grad_undefined(op, i, var, f"It is {var.dtype}. {remedy}")


@register_assumption(UNIT_MAGNITUDE, LoopElemwise)
def _unit_magnitude(
    key: object, op: LoopElemwise, feature: object, fgraph: FunctionGraph, node: Apply, _: object
) -> list[FactState]:
    """The rule for `Elemwise` answers for one output, and is an error if there are more."""
    return [FactState.UNKNOWN] * len(node.outputs)


def elemwise(op: ps.ScalarOp, *inputs: Variable) -> list[Variable]:
    lifted = LoopElemwise(op) if isinstance(op, BodyOp | Primitive) else Elemwise(op)
    return lifted.make_node(*inputs).outputs[:]


def is_dummy(node: Apply) -> bool:
    """Whether `node` is an `Elemwise` that only our rewrites can lower."""
    return isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, BodyOp | Primitive)
