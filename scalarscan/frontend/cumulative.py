"""Running totals and streaming moments, as associative scans and reductions."""

import operator
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad

from scalarscan._compat import Variable
from scalarscan.frontend.axis import Binary, associative_scan, combine_from
from scalarscan.frontend.floats import float_dtype
from scalarscan.frontend.rows import Rows
from scalarscan.frontend.trace import Trace
from scalarscan.kernel.access import Write
from scalarscan.ops.primitives import is_float


def cumsum(x: Any, *, axis: int = -1) -> Variable:
    """The running sum along `axis`. As in NumPy, integers and booleans sum as 64-bit integers.

    Floats accumulate in float64, and the result has their own dtype.
    """
    return _running("cumsum", operator.add, 0, x, axis)


def cumprod(x: Any, *, axis: int = -1) -> Variable:
    """The running product along `axis`, with the dtype of `cumsum`. Its gradient allows zeros."""
    return _running("cumprod", operator.mul, 1, x, axis)


def cummax(x: Any, *, axis: int = -1) -> Variable:
    """The running maximum along `axis`. The gradient goes to the first of equal elements."""
    with Trace("cummax") as trace:
        x = checked_input(trace, x, axis)
    return associative_scan(pt.maximum, x, axis=axis)


def mean_var(x: Any, *, axis: int = -1, ddof: Any = 0) -> tuple[Variable, Variable]:
    """The mean and the variance along `axis`, in one pass that accumulates in float64.

    The variance is the sum of squared deviations over ``n - ddof``.
    """
    with Trace("mean_var") as trace:
        x = checked_input(trace, x, axis)
        dtype = float_dtype(trace.name, x)
        rows = Rows(trace, (np.float64(1), x, np.float64(0), np.float64(0)), axis)
        nothing = (np.float64(0),) * 4
        moments = combine_from(nothing, _pooled, rows, Write.ROW, commutes=True)
    count, mean, error, squares = moments
    mean += pt.switch(abs(error) < np.inf, disconnected_grad(error), 0)
    mean, variance = pt.switch(count > 0, mean, np.nan), squares / pt.maximum(count - ddof, 0)
    return mean.astype(dtype).squeeze(axis), variance.astype(dtype).squeeze(axis)


def checked_input(trace: Trace, x: Any, axis: Any) -> Variable:
    """`x` as a tensor that has an `axis`."""
    return Rows(trace, trace.tensor(x, trace.role("x")), axis, "x").tensors[0]


def _running(name: str, combine: Binary, identity: int, x: Any, axis: int) -> Variable:
    with Trace(name) as trace:
        x = checked_input(trace, x, axis)
        dtype = np.cumsum(np.zeros(1, x.dtype)).dtype.name
        # Some targets scan one element after another, and rounding errors would add up in float32.
        init = np.dtype("float64" if is_float(dtype) else dtype).type(identity)
        [totals] = combine_from(init, combine, Rows(trace, x, axis), Write.DENSE)
    return totals.astype(dtype)


def _pooled(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    """The count, mean, error of that mean, and sum of squared deviations of two samples together.

    Chan, Golub and LeVeque (1979). For a sample `b` of one it is Welford's update. Far from zero,
    what a mean loses to rounding is a large part of a deviation, so the error is carried along.
    """
    (count_a, mean_a, error_a, squares_a), (count_b, mean_b, error_b, squares_b) = a, b
    count, gap, gap_error = count_a + count_b, mean_b - mean_a, error_b - error_a
    share = count_b / count
    mean = pt.switch(abs(gap) < np.inf, mean_a + gap * share, mean_a + mean_b)
    # In exact arithmetic the error is zero, and so is its derivative.
    error = disconnected_grad(error_a + gap_error * share + (gap * share - (mean - mean_a)))
    gap += disconnected_grad(gap_error)
    return count, mean, error, squares_a + squares_b + gap * (count_a * share * gap)
