"""The tensors that a loop along an axis runs over, and the Op that its trace becomes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import errors
from scalarscan.frontend.dtypes import Kind
from scalarscan.frontend.state import flatten, unflatten
from scalarscan.frontend.trace import Trace
from scalarscan.kernel.access import Write
from scalarscan.kernel.axis_loop import AxisLoop
from scalarscan.kernel.body import Body, Summary
from scalarscan.ops.algebra import cast
from scalarscan.ops.shapes import BROADCAST_ALONG_AXIS


class Rows:
    """The `xs` of one construct, with a stand-in for one element of each member."""

    def __init__(self, trace: Trace, xs: Any, axis: Any, argument: str = "xs") -> None:
        self.trace = trace
        members = members_of_rows(trace, xs, argument)
        self.tensors = trace.tensors(members, argument)
        self.kinds = [trace.kind(var) for var in self.tensors]
        self.ndim = max(var.ndim for var in self.tensors)
        self.axis = checked_axis(trace, axis, self.ndim)
        self._stays_first = axis == 0

        stand_ins = [
            trace.stand_in(kind, path) for kind, path in zip(self.kinds, members, strict=True)
        ]
        #: A structure like `xs`, to pass to a callable.
        self.element = unflatten(xs, stand_ins)
        self.scalars = trace.read(stand_ins)

    def run(
        self,
        state: Sequence[Variable],
        init: Sequence[Variable],
        update: Sequence[Variable],
        results: Sequence[tuple[Variable, Kind]],
        write: Write,
        summary: Summary | None = None,
        *,
        reverse: Any = False,
        op: type[AxisLoop] = AxisLoop,
    ) -> list[Variable]:
        """The tensors of `results`. Those for each row keep the axis, with length 1."""
        reverse = checked_reverse(self.trace, reverse)
        values = [cast(var, kind.settled) for var, kind in results]
        loop = Body((), values, [write] * len(values), state, init, update, summary or Summary())
        sources = self.trace.shape.sources
        inputs = self._aligned([self.trace.outside(var) for var in sources])
        given = [*self.tensors, *sources.values()]
        errors.check_shapes(
            inputs, lambda i: (self.trace.label(given[i]), given[i]), BROADCAST_ALONG_AXIS
        )
        loop = loop.substitute({}, [*self.scalars, *sources])
        return op.run(loop, inputs, self.axis, reverse, self.trace.name)

    def _aligned(self, slices: list[Variable]) -> list[Variable]:
        """The members and `slices`, which lack the axis, all with the same dimensions."""
        extra = max(0, self.trace.shape.ndim - (self.ndim - 1))
        members = [
            pt.expand_dims(
                pt.atleast_Nd(var.astype(kind.dtype), n=self.ndim),
                tuple(range(self._stays_first, self._stays_first + extra)),
            )
            for var, kind in zip(self.tensors, self.kinds, strict=True)
        ]
        self.ndim += extra
        self.axis += 0 if self._stays_first else extra
        return members + [
            pt.expand_dims(pt.atleast_Nd(var, n=self.ndim - 1), self.axis) for var in slices
        ]

    def without_axis(self, results: Sequence[Variable]) -> list[Variable]:
        return [var.squeeze(self.axis) for var in results]


def members_of_rows(trace: Trace, xs: Any, argument: str = "xs") -> dict[str, Any]:
    if not (members := flatten(xs, argument)):
        raise TypeError(f"{trace.role(argument)} has no values. Give a tensor or a tuple.")
    return members


def checked_reverse(trace: Trace, reverse: Any) -> bool:
    if not isinstance(reverse, bool | np.bool_):
        raise TypeError(f"{trace.role('reverse')} must be True or False, got {reverse!r}.")
    return bool(reverse)


def checked_axis(trace: Trace, axis: Any, ndim: int) -> int:
    try:
        if isinstance(axis, bool | Variable):
            raise TypeError
        number = operator.index(axis)
    except TypeError:
        raise TypeError(
            f"{trace.role('axis')} must be one Python integer, got {axis!r}. To run over several "
            "axes, reshape them into one first."
        ) from None
    if not -ndim <= number < ndim:
        scalar = "Give a tensor with an axis to run along; `xs` comes after any `init`."
        remedy = f"Choose from {-ndim} to {ndim - 1}." if ndim else scalar
        raise ValueError(
            f"{trace.role('axis')} is {number}, but the input has {ndim} dimensions. {remedy}"
        )
    return number % ndim
