"""The options that the loops share: step counts, tolerances, and running out of steps."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Constant, Variable
from scalarscan.frontend.trace import Trace
from scalarscan.ops.algebra import call
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.primitives import RaiseIf, is_float, nan_if

type OnMaxSteps = Literal["nan", "raise", "last"]

#: ``rtol=None`` in units of the watched value's machine epsilon.
DEFAULT_RTOL_IN_EPS = 4
#: Loops count in int64.
MAX_COUNT = 2**63 - 1


def integer(trace: Trace, value: Any, argument: str, *, signed: bool) -> Variable:
    role = trace.role(argument)
    if not signed and (value is None or (isinstance(value, float) and np.isinf(value))):
        raise TypeError(f"{role} must be an integer, got {value}. For no limit pass sys.maxsize.")
    too_large = f"{role} is beyond the largest count, 2**63 - 1, which is sys.maxsize."
    if type(value) is int and not -MAX_COUNT - 1 <= value < 2**64:
        raise ValueError(too_large)
    var = trace.tensor(value, role)
    if np.dtype(trace.kind(var).dtype).kind not in "iu":
        raise TypeError(
            f"{role} must be an integer, got {var.dtype}. Write 1_000 for 1e3, or cast a tensor "
            "with .astype('int64')."
        )
    if not signed and isinstance(var, Constant) and (var.data < 0).any():
        raise ValueError(f"{role} cannot be negative, got {value}.")
    if var.dtype != "uint64":
        return var
    if not signed:  # No loop takes 2**63 steps, so a larger limit can be lowered to that.
        return pt.minimum(var, np.uint64(MAX_COUNT))
    if isinstance(var, Constant) and (var.data > MAX_COUNT).any():
        raise ValueError(too_large)
    return elemwise(RaiseIf(too_large), var > np.uint64(MAX_COUNT), var)[0]


def tolerances(trace: Trace, rtol: Any, atol: Any, dtype: str) -> list[Variable]:
    """`rtol` and `atol` as tensors that suit a value of `dtype`."""
    if rtol is None:
        rtol = DEFAULT_RTOL_IN_EPS * float(np.finfo(dtype).eps) if is_float(dtype) else 0
    checked = []
    for argument, value in (("rtol", rtol), ("atol", atol)):
        var = trace.tensor(value, trace.role(argument))
        if isinstance(var, Constant) and not (var.data >= 0).all():
            raise ValueError(f"{trace.role(argument)} must be zero or positive, got {value}.")
        checked.append(var.astype(dtype if is_float(dtype) else "float64"))
    return checked


def check_on_max_steps(name: str, on_max_steps: str) -> None:
    choices = get_args(OnMaxSteps.__value__)
    if on_max_steps not in choices:
        raise ValueError(
            f"`on_max_steps` of {name} must be one of {choices}, got {on_max_steps!r}."
        )


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def exhaustion_message(name: str, function: Callable[..., Any]) -> str:
    return (
        f"{name} of {name_of(function)} did not finish within max_steps for some element. Raise "
        "max_steps, or pass on_max_steps='last' to accept the state as it stands."
    )


def overflow_message(name: str, function: Callable[..., Any]) -> str:
    return f"{exhaustion_message(name, function)} This also happens if it overflows."


def guard(
    state: Sequence[Variable], exhausted: Variable, on_max_steps: OnMaxSteps, message: str
) -> list[Variable]:
    """The scalar `state` as `on_max_steps` wants it where the loop is `exhausted`."""
    if on_max_steps == "last":
        return list(state)
    if on_max_steps == "nan" and any(is_float(var.dtype) for var in state):
        return [call(nan_if, exhausted, var) if is_float(var.dtype) else var for var in state]
    return [call(RaiseIf(message), exhausted, var) for var in state]
