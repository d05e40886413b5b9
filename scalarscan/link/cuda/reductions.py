"""`CAReduce` on CuPy arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.tensor.math import MulWithoutZeros

from scalarscan._compat import Apply, ps
from scalarscan.ops.primitives import is_float

#: CuPy gives each result at most one block, so a few long reductions leave most of a GPU idle.
FEW_RESULTS, LONG_AXIS = 1024, 8192
#: Such an axis is first shortened by this factor, in a partial reduction that has many results.
FOLD = 64

_METHODS = {
    ps.Add: "sum", ps.Mul: "prod", MulWithoutZeros: "prod", ps.Maximum: "max", ps.Minimum: "min",
    ps.AND: "all", ps.OR: "any",
}  # fmt: skip


def can_reduce(node: Apply) -> bool:
    kind = type(node.op.scalar_op)
    return node.outputs[0].dtype == "bool" if kind in (ps.AND, ps.OR) else kind in _METHODS


def reduction(node: Apply) -> Callable[[Any], Any]:
    import cupy

    op, dtype, ndim = node.op, node.outputs[0].dtype, node.inputs[0].ndim
    axes = tuple(range(ndim)) if op.axis is None else op.axis

    def reduce(x: Any, method: str) -> Any:
        if method in ("max", "min") and not x.size:
            shape = tuple(length for axis, length in enumerate(x.shape) if axis not in axes)
            return cupy.full(shape, _limits(dtype)[method == "min"], dtype)
        options = {"dtype": op.acc_dtype or dtype} if method in ("sum", "prod") else {}
        while (axis := _axis_to_fold(x.shape, axes)) is not None:
            before, length = (slice(None),) * axis, x.shape[axis] // FOLD
            head, tail = x[*before, : FOLD * length], x[*before, FOLD * length :]
            layers = head.reshape(*x.shape[:axis], FOLD, length, *x.shape[axis + 1 :])
            x = getattr(layers, method)(axis, **options)
            if tail.size:
                x = cupy.concatenate([x, tail.astype(x.dtype)], axis=axis)
        return getattr(x, method)(axes, **options).astype(dtype, copy=False)

    if isinstance(op.scalar_op, MulWithoutZeros):  # The product is 0 only if all factors are 0.
        return lambda x: reduce(x + (x == 0), "prod") * reduce(x, "any")
    return lambda x: reduce(x, _METHODS[type(op.scalar_op)])


def _limits(dtype: str) -> tuple[Any, Any]:
    """The maximum and the minimum of nothing, as Numba gives them. CuPy would raise."""
    if is_float(dtype):
        return -math.inf, math.inf
    return (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _axis_to_fold(shape: tuple[int, ...], axes: tuple[int, ...]) -> int | None:
    """The longest of `axes`, if it is worth shortening. CuPy spreads a total well by itself."""
    results = math.prod(length for axis, length in enumerate(shape) if axis not in axes)
    if not (0 < len(axes) < len(shape) and results < FEW_RESULTS and all(shape)):
        return None
    longest = max(axes, key=shape.__getitem__)
    return longest if shape[longest] >= LONG_AXIS else None
