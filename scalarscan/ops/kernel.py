"""The tensor Op that rewrites build and targets compile."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.op import Op
from pytensor.tensor.extra_ops import broadcast_shape
from pytensor.tensor.utils import broadcast_static_dim_lengths

from scalarscan._compat import Apply, FunctionGraph, Graph, HasMultipleInnerGraph, Variable
from scalarscan.ops.graph import interpret
from scalarscan.ops.shapes import BROADCAST, Origin, Shape, ShapeMismatch, clashing


class Kernel(Op, HasMultipleInnerGraph):
    """One pass over broadcast inputs that evaluates a scalar graph for each element.

    Parameters
    ----------
    fgraph
        The scalar graph.
    summed
        For each output, whether it is the 0-d sum over all elements instead of the elements.
    ndim
        The number of dimensions of every input.
    sources
        The names of the Ops that were fused into the kernel, for `scalarscan.explain`.
    """

    __props__: tuple[str, ...] = ("fgraph", "summed", "ndim")
    #: What an error says that the shapes of the inputs must satisfy.
    shape_rule = BROADCAST

    def __init__(
        self, fgraph: Graph, summed: Sequence[bool], ndim: int, sources: Sequence[str] = ()
    ) -> None:
        self.fgraph = fgraph
        self.summed = tuple(summed)
        self.ndim = ndim
        self.sources = tuple(sources)

    def __init_subclass__(cls) -> None:
        if "__props__" in vars(cls):  # Which would have it print whole graphs.
            cls.__str__ = Kernel.__str__  # type: ignore[method-assign]

    @classmethod
    def like(cls, other: "Kernel", fgraph: Graph | None = None) -> Self:
        return cls(fgraph or other.fgraph, other.summed, other.ndim, other.sources)

    @property
    def inner_graphs(self) -> dict[str, Graph]:
        return {"": self.fgraph}

    def static_shape(self, inputs: Sequence[Variable]) -> list[int | None]:
        shapes = [var.type.shape for var in inputs]
        self.check_shapes(inputs, shapes)
        return list(map(broadcast_static_dim_lengths, zip((1,) * self.ndim, *shapes, strict=True)))

    def make_node(self, *inputs: Variable) -> Apply:
        shape = self.static_shape(inputs)
        outputs = [
            pt.TensorType(var.dtype, shape=() if summed else shape)()
            for var, summed in zip(self.fgraph.outputs, self.summed, strict=True)
        ]
        return Apply(self, inputs, outputs)

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        shape = broadcast_shape((1,) * self.ndim, *shapes, arrays_are_shapes=True)
        return [() if summed else tuple(map(pt.as_tensor, shape)) for summed in self.summed]

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def runtime_shape(self, node: Apply, inputs: Sequence[Any]) -> tuple[int, ...]:
        """The shape that the arrays `inputs` broadcast to."""
        shapes = [array.shape for array in inputs]
        self.check_shapes(node.inputs, shapes)
        return np.broadcast_shapes((1,) * self.ndim, *shapes)

    def check_shapes(self, inputs: Sequence[Variable], shapes: Sequence[Shape]) -> None:
        if clashing(shapes, [var.type.broadcastable for var in inputs]):
            lengths = [length for shape in shapes for length in shape]
            raise ShapeMismatch(self.shape_rule, list(map(Origin.of, inputs)), lengths)

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        shape = self.runtime_shape(node, inputs)
        inputs = [np.broadcast_to(array, shape) for array in inputs]
        outputs = [np.empty(shape, var.dtype) for var in node.outputs]
        for index in np.ndindex(shape):
            values = interpret(self.fgraph, [array[index] for array in inputs])
            for output, value in zip(outputs, values, strict=True):
                output[index] = value
        for cell, output, summed in zip(storage, outputs, self.summed, strict=True):
            cell[0] = np.asarray(output.sum(dtype="float64"), output.dtype) if summed else output

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        """Where the kernel runs, and what in it takes a slow path and why."""
        return "Python", ["all of it runs one element at a time: every lowering was excluded"]

    def __str__(self) -> str:
        return type(self).__name__


def is_uniform(var: Variable) -> bool:
    """Whether the tensor `var` is known to have one element."""
    return all(var.type.broadcastable)
