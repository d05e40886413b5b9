"""Take a small array apart into its entries, and put it together again.

PyTensor's own Ops could do both, but their gradients and batches take seconds more to compile.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node

from scalarscan._compat import Apply, Variable

type Variables = Sequence[Variable]


class Unstack(Op):
    """``x[..., *index]`` for each index into the last axes, which have this `shape`."""

    __props__ = ("shape",)

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)

    def make_node(self, x: Variable) -> Apply:
        x = pt.specify_shape(x, [None] * (x.ndim - len(self.shape)) + [*self.shape])
        entry = x.type.clone(shape=x.type.shape[: x.ndim - len(self.shape)])
        return Apply(self, [x], [entry() for _ in range(math.prod(self.shape))])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[0][: var.ndim] for var in node.outputs]

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        for cell, index in zip(storage, np.ndindex(self.shape), strict=True):
            cell[0] = inputs[0][..., *index].copy()

    def pullback(self, inputs: Variables, outputs: Variables, grads: Variables) -> Variables:
        given = [grad for grad in grads if not isinstance(grad.type, DisconnectedType)]
        zeros = given[0].zeros_like()
        return [Stack(self.shape)(*(grad if grad in given else zeros for grad in grads))]


class Stack(Op):
    """The inverse of `Unstack`. Its inputs have one shape."""

    __props__ = ("shape",)

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)

    def make_node(self, *entries: Variable) -> Apply:
        lengths = zip(*(var.type.shape for var in entries), strict=True)
        leading = [next((n for n in each if n is not None), None) for each in lengths]
        dtype = np.result_type(*{var.dtype for var in entries}).name
        return Apply(self, entries, [pt.tensor(dtype=dtype, shape=(*leading, *self.shape))])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(*shapes[0], *self.shape)]

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        flat = np.stack(inputs, axis=-1, dtype=node.outputs[0].dtype)
        storage[0][0] = flat.reshape(flat.shape[:-1] + self.shape)

    def pullback(self, inputs: Variables, outputs: Variables, grads: Variables) -> Variables:
        return unstack(grads[0], self.shape)


def unstack(x: Variable, shape: Sequence[int]) -> list[Variable]:
    return Unstack(shape).make_node(x).outputs[:] if shape else [x]


def stack(entries: Variables, shape: Sequence[int]) -> Variable:
    return Stack(shape)(*entries) if shape else entries[0]


@_vectorize_node.register
def _vectorize_unstack(op: Unstack, node: Apply, x: Variable) -> Apply:
    return op.make_node(x)


@_vectorize_node.register
def _vectorize_stack(op: Stack, node: Apply, *entries: Variable) -> Apply:
    is_alike = len({var.type.broadcastable for var in entries}) == 1
    return op.make_node(*(entries if is_alike else pt.broadcast_arrays(*entries)))
