"""The upper tail of a monotonic function of a random variable, such as ``pt.exp(x)``.

PyMC takes the lower one from a tail of `x`, but the upper one from the lower, which rounds to 1.
"""

from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt
from pymc.logprob.abstract import _logccdf_helper, _logcdf_helper

from scalarscan._compat import Variable, ps


def logccdf(upstream: Callable[..., Any], op: Any, value: Variable, *inputs: Variable) -> Variable:
    others, transform = list(inputs), op.transform_elemwise
    base = others.pop(op.measurable_input_idx)
    x, is_increasing = transform.backward(value, *others), _is_increasing(op, others)
    if is_increasing is None or isinstance(x, tuple):
        return upstream(op, value, *inputs)
    is_discrete = base.dtype.startswith("int")
    below = _logcdf_helper(base, pt.ceil(x) - 1 if is_discrete else x)
    above = _logccdf_helper(base, x)
    if isinstance(is_increasing, bool):
        tail = above if is_increasing else below
    else:
        tail = pt.switch(is_increasing, above, below)
    if is_discrete:
        return tail
    # As in PyMC, the CDF is 0 wherever the function has no inverse.
    return pt.switch(pt.isnan(transform.log_jac_det(value, *others)), 0, tail)


def _is_increasing(op: Any, others: list[Variable]) -> Variable | bool | None:
    """The direction of the function, or None if it may have none."""
    function = op.scalar_op
    if isinstance(function, ps.Mul):
        return others[0] >= 0
    if isinstance(function, ps.Pow):  # A negative power jumps at 0.
        return True if op.transform_elemwise.power > 0 else None
    if isinstance(function, ps.Add) or getattr(function, "monotonic_increasing", False):
        return True
    return False if getattr(function, "monotonic_decreasing", False) else None
