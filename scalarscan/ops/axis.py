"""The tensor Op of a loop along an axis, as rewrites build it and targets compile it."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.extra_ops import broadcast_shape

from scalarscan._compat import Apply, Graph, Variable
from scalarscan.ops.graph import interpret
from scalarscan.ops.kernel import Kernel
from scalarscan.ops.recurrence import Recurrence, Role, reading
from scalarscan.ops.shapes import BROADCAST_ALONG_AXIS


class AxisKernel(Kernel):
    """A `Recurrence` on each row of broadcast inputs, one for each of its operands.

    Parameters
    ----------
    axis
        The axis of the rows, counted from 0. ROW results keep it, with length 1.
    reverse
        Whether the steps run from the end of a row to its start.
    ndim, sources
        As in `Kernel`.
    """

    __props__: tuple[str, ...] = (
        "fgraph",
        "roles",
        "n_state",
        "commutes",
        "axis",
        "ndim",
        "reverse",
    )
    shape_rule = BROADCAST_ALONG_AXIS

    def __init__(
        self,
        recurrence: Recurrence,
        axis: int,
        ndim: int,
        reverse: bool,
        sources: Sequence[str] = (),
    ) -> None:
        self.roles = tuple(recurrence.roles)
        super().__init__(recurrence.graph(), [r is Role.TOTAL for r in self.roles], ndim, sources)
        self.recurrence = recurrence.with_graph(self.fgraph)
        self.n_state, self.commutes = len(recurrence.state), recurrence.summary.commutes
        self.axis, self.reverse = axis, reverse

    @classmethod
    def like(cls, other: Kernel, fgraph: Graph | None = None) -> Self:
        assert isinstance(other, AxisKernel)
        recurrence = other.recurrence.with_graph(fgraph or other.fgraph)
        return cls(recurrence, other.axis, other.ndim, other.reverse, other.sources)

    def running(self, recurrence: Recurrence, fused: Sequence[str] = ()) -> "AxisKernel":
        """A kernel that runs another `recurrence` along the same axis."""
        return AxisKernel(recurrence, self.axis, self.ndim, self.reverse, [*self.sources, *fused])

    def output_shapes[T](self, shape: Sequence[T], one: T) -> list[tuple[T, ...]]:
        row = tuple(one if axis == self.axis else length for axis, length in enumerate(shape))
        return [{Role.TOTAL: (), Role.ROW: row}.get(role, tuple(shape)) for role in self.roles]

    def make_node(self, *inputs: Variable) -> Apply:
        shapes = self.output_shapes(self.static_shape(inputs), 1)
        pairs = zip(self.recurrence.results, shapes, strict=True)
        return Apply(self, inputs, [pt.tensor(dtype=var.dtype, shape=s) for var, s in pairs])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        shape = broadcast_shape((1,) * self.ndim, *shapes, arrays_are_shapes=True)
        return self.output_shapes(list(map(pt.as_tensor, shape)), pt.constant(1, dtype="int64"))

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        shape, loop = self.runtime_shape(node, inputs), self.recurrence
        row_shape = (*shape[: self.axis], 1, *shape[self.axis + 1 :])
        outputs = [
            np.empty(row_shape if role is Role.ROW else shape, var.dtype)
            for var, role in zip(node.outputs, self.roles, strict=True)
        ]
        steps = range(shape[self.axis])[:: -1 if self.reverse else 1]
        graph_of = cache(lambda *expressions: reading(expressions, ()))

        def evaluate(expressions: Sequence[Variable], state: Sequence[Any], at: Any) -> list[Any]:
            graph, reads = graph_of(*expressions)
            values = dict(zip(loop.state, state, strict=False))
            for var, array in zip(loop.operands, inputs, strict=True):
                if var in reads:
                    values[var] = array[tuple(np.minimum(at, np.subtract(array.shape, 1)))]
            return interpret(graph, [values[var] for var in reads])

        def emit(state: Sequence[Any], at: Any, *roles: Role) -> None:
            results = loop.results_of(*roles)
            for j, value in zip(results, evaluate([*results.values()], state, at), strict=True):
                outputs[j][at] = value

        for row in np.ndindex(row_shape):
            elements = [(*row[: self.axis], t, *row[self.axis + 1 :]) for t in steps]
            state = evaluate(loop.init, (), row)
            for at in elements:
                emit(state, at, Role.STEP, Role.TOTAL)
                state = evaluate(loop.update, state, at)
            emit(state, row, Role.ROW)
            for at in elements:
                emit(state, at, Role.ELEMENT)
        for cell, output, summed in zip(storage, outputs, self.summed, strict=True):
            cell[0] = np.asarray(output.sum(dtype="float64"), output.dtype) if summed else output
