"""Sums of exponentials, by the online normaliser of Milakov and Gimelshein (2018).

A run of elements is summarised by its maximum and by the denominator ``sum(exp(x - maximum))``.
The state holds the denominator minus 1, so that `log1p` keeps terms far smaller than the largest.

An element is dominant if it holds more than half of its row's weight. Its distance from the maximum
is then the constant zero. Differentiating that distance as a difference would add and subtract 1,
and lose a derivative that is as small as the other weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_grad

from scalarscan._compat import Variable
from scalarscan.frontend import custom_derivative
from scalarscan.frontend.axis import combine_from
from scalarscan.frontend.cumulative import checked_input
from scalarscan.frontend.floats import float_dtype
from scalarscan.frontend.rows import Rows
from scalarscan.frontend.trace import Trace
from scalarscan.kernel.access import Write
from scalarscan.kernel.axis_loop import AxisLoop
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.primitives import chain


def logsumexp(x: Any, *, axis: int = -1) -> Variable:
    """``log(sum(exp(x)))`` along `axis`, without overflow. It is -inf for an empty row."""
    _, top, rest = normalizer("logsumexp", x, axis)
    return (top + pt.log1p(rest)).squeeze(axis)


def logcumsumexp(x: Any, *, axis: int = -1) -> Variable:
    """``log(cumsum(exp(x)))`` along `axis`, without overflow."""
    x = _as_float("logcumsumexp", x, axis)
    # Some targets scan one element after another, and rounding errors would add up in float32.
    top, rest = _summaries("logcumsumexp", x, axis, "float64", Write.DENSE, AxisLoop)
    return (top + pt.log1p(rest)).astype(x.dtype)


def normalizer(name: str, x: Any, axis: int) -> list[Variable]:
    """`x` as floats, the maximum of each row, and the denominator minus 1."""
    x = _as_float(name, x, axis)
    return [x, *_summaries(name, x, axis, x.dtype, Write.ROW, AnchoredNormalizer)]


def _as_float(name: str, x: Any, axis: int) -> Variable:
    with Trace(name) as trace:
        x = checked_input(trace, x, axis)
    return x.astype(float_dtype(name, x))


def _summaries(
    name: str, x: Variable, axis: int, dtype: str, write: Write, op: type[AxisLoop]
) -> list[Variable]:
    """The maximum and the denominator minus 1, both in `dtype`."""
    number = np.dtype(dtype).type
    with Trace(name) as trace:
        rows = Rows(trace, (x, number(0)), axis)
        nothing = number(-np.inf), number(-1)
        return combine_from(nothing, merged, rows, write, commutes=True, op=op)


def merged(a: tuple[Variable, Variable], b: tuple[Variable, Variable]) -> tuple[Variable, Variable]:
    first = a[0] >= b[0]
    top, low = pt.switch(first, a[0], b[0]), pt.switch(first, b[0], a[0])
    kept, scaled = pt.switch(first, a[1], b[1]), pt.switch(first, b[1], a[1])
    return top, kept + (scaled + 1) * weight(low, top)


def weight(x: Variable, top: Variable) -> Variable:
    """``exp(x - top)``, but 1 rather than NaN where `x` and `top` are the same infinity."""

    def slope(_: Variable, x: Variable, top: Variable) -> Variable:
        return (pt.neq(x, top) | ~pt.isinf(top)).astype(x.dtype)

    # Only the derivatives must tell a finite tie from an infinite one, which takes a fifth longer.
    distance = custom_derivative(
        lambda x, top: pt.switch(pt.eq(x, top), 0, x - top), slope, lambda *args: -slope(*args)
    )
    return pt.exp(distance(x, top))


def is_dominant(x: Variable, top: Variable, rest: Variable) -> Variable:
    """Whether `x` holds over half its row's weight. A tie adds 1 to `rest`, so neither wins."""
    return pt.eq(x, top) & (rest < 1)


def distance(x: Variable, top: Variable, rest: Variable) -> Variable:
    """``x - top``, held constant if `x` is dominant. Only derivatives compile the switch."""
    gap = x - top
    return pt.switch(is_dominant(x, top, rest), disconnected_grad(gap), gap)


def as_written(name: str, function: Callable[[], Variable]) -> Variable:
    """The elementwise `function` as one Op, which PyTensor's algebra does not rearrange."""
    with Trace(name) as trace:
        result = function()
        return trace.finish(trace.read([result]), [trace.kind(result)])[0]


class AnchoredNormalizer(AxisLoop):
    """The reduction, with a closed-form gradient that needs no saved states.

    Its callers give the same for any shift in place of the maximum. So the maximum moves with a
    dominant element, and in a row that has none it counts as a constant, at every order.
    """

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        x, (top, rest) = inputs[0], outputs[:2]
        of_top, of_rest = (
            var.zeros_like() if isinstance(seed.type, DisconnectedType) else seed.astype(x.dtype)
            for var, seed in zip((top, rest), grads, strict=False)
        )
        [of_dominant] = elemwise(chain, of_rest, -rest)
        term = pt.switch(
            is_dominant(x, top, rest), of_top + of_dominant, _weighted(of_rest, x, top)
        )
        return [term, *(var.zeros_like() for var in inputs[1:])]


class _Normalizer(AxisLoop):
    """The reduction as older pickles hold it. Their graphs always take the maximum as constant."""

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        x, top, seed = inputs[0], disconnected_grad(outputs[0]), grads[1]
        terms = [var.zeros_like() for var in inputs]
        if not isinstance(seed.type, DisconnectedType):
            terms[0] = _weighted(seed.astype(x.dtype), x, top)
        return terms


def _weighted(seed: Variable, x: Variable, top: Variable) -> Variable:
    return elemwise(chain, seed, as_written("weight", lambda: weight(x, top)))[0]
