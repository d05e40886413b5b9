"""Say what is wrong with a callable in the terms of the person who wrote it."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Apply, OpFromGraph, Variable
from scalarscan.ops.primitives import is_supported

COMPARISONS = "On tensors `==` and `!=` compare the Python objects: use pt.eq and pt.neq instead."
_BOOL_OPERAND = re.compile(r"'TensorVariable' and 'bool'|'bool' and 'TensorVariable'")
ONE_ELEMENT = (
    "It runs for one element at a time, so its arguments are scalars and only elementwise "
    "operations apply to them. Reduce, index or reshape before or after the loop, and keep "
    "several values as members of a tuple."
)


def call_traced(role: str, function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)``, with PyTensor's errors about symbolic values explained."""
    if not callable(function):
        raise TypeError(
            f"{role} must be a function, got {function!r}. Wrap an expression in a lambda."
        )
    _check_arity(role, function, args)
    try:
        return function(*args)
    except TypeError as error:
        if "cannot be converted to Python bool" in str(error):
            raise TypeError(
                f"{role} asks Python for the truth of a symbolic value (`if`, `and`, `or`, `not`, "
                "`min`, `max` or `np.maximum`), which is not known while the graph is built. Use "
                "ss.cond or pt.switch to choose, &, | and ~ to combine, and pt.minimum or "
                "pt.maximum."
            ) from error
        if "Cannot cast True or False" in str(error) or _BOOL_OPERAND.search(str(error)):
            raise TypeError(f"{role} mixes a Python bool with tensors. {COMPARISONS}") from error
        if "cannot be converted to Python" in str(error):
            raise TypeError(
                f"{role} uses a symbolic value as a Python number, as `math.exp`, `range` and list "
                "indices do. Use the pytensor.tensor function, or a nested ss.fori_loop."
            ) from error
        if "does not support iteration" in str(error):
            raise TypeError(
                f"{role} unpacks a single value. A list is one array: use a tuple for a state of "
                "several values."
            ) from error
        raise
    except IndexError as error:
        if isinstance(error, np.exceptions.AxisError) or "0-dimensional" in str(error):
            raise TypeError(f"{role} indexes a scalar, or uses its axes. {ONE_ELEMENT}") from error
        if "only integers" in str(error):
            raise TypeError(f"{role} indexes an array with a tensor. {ONE_ELEMENT}") from error
        raise
    except ValueError as error:
        if "setting an array element with a sequence" in str(error):
            raise TypeError(
                f"{role} passes a symbolic value to NumPy. Use the pytensor.tensor function, such "
                "as pt.where for np.where."
            ) from error
        raise


def _check_arity(role: str, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions do not say.
        return
    try:
        signature.bind(*args)
    except TypeError:
        raise TypeError(
            f"{role} is called with {len(args)} arguments, but takes {signature}. A state is one "
            "argument however many members it has, and so is an element of `xs`: unpack them in "
            "the function. fori_loop passes the counter before the state, fold and accumulate an "
            "element after it, and a partial derivative gets the result before the arguments."
        ) from None


def not_elementwise(role: str, node: Apply) -> TypeError:
    if isinstance(node.op, OpFromGraph) and node.op.pullback_overrides is not None:
        return TypeError(
            f"{role} applies {node.op}, whose own gradient cannot be kept inside a loop. "
            "Use ss.custom_derivative."
        )
    return TypeError(
        f"{role} applies {node.op} to a value that differs from element to element or from step "
        f"to step, and that is not an elementwise operation. {ONE_ELEMENT}"
    )


def check_dtype(role: str, var: Variable) -> None:
    if not isinstance(var.type, pt.TensorType):
        raise TypeError(f"{role} must be a dense tensor, got {var.type}.")
    if not is_supported(var.dtype):
        remedy = (
            "Cast it to float32."
            if var.dtype == "float16"
            else "Carry the real and imaginary parts as two floats."
        )
        raise TypeError(f"{role} is {var.dtype}, which loops do not support. {remedy}")


def check_no_python_bool(role: str, members: dict[str, Any]) -> None:
    for path, value in members.items():
        if isinstance(value, bool):
            raise TypeError(
                f"{role} returns the Python value {value} as {path}. {COMPARISONS} For a constant "
                f"write np.{value}_."
            )


def check_condition(role: str, condition: Any) -> None:
    """Refuse anything but a boolean tensor, above all the Python bool that `x != 0` gives."""
    if isinstance(condition, bool):
        raise TypeError(f"{role} is the Python value {condition}, not a tensor. {COMPARISONS}")
    dtype = getattr(condition, "dtype", type(condition).__name__)
    if str(dtype) != "bool":
        raise TypeError(
            f"{role} must be a boolean tensor, got {dtype}. Use a comparison, such as `x > 0` or "
            "`pt.neq(x, 0)`."
        )
