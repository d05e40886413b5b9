"""Build one function with and without `enable`, and look at what runs over the rows."""

from contextlib import nullcontext

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

import scalarscan as ss
from tests.helpers import close, kernels, mode_for

INTERPRETER, AS_WRITTEN = mode_for("interpreter"), Mode("py", None)


def mode_of(target):
    return ss.mode("cuda") if "cuda" in target else mode_for(target)


def function_of(inputs, outputs, mode=INTERPRETER, *, enable=True):
    with ss.enable() if enable else nullcontext():
        return pytensor.function(inputs, outputs, mode, on_unused_input="ignore")


def with_gradients(total, parameters):
    return [total, *pt.grad(total, parameters)]


def passes(function):
    """The kernels that run over more than one element."""
    return [node for node in kernels(function) if not all(node.op.kernel.access.pattern)]


def all_close(results, expectations, rtol=1e-10):
    for got, expected in zip(results, expectations, strict=True):
        close(got, expected, rtol=rtol, atol=rtol)


def check_in_kernels(outputs, values, mode=INTERPRETER):
    """`outputs` run in kernels, and at `values` they are what they are with no rewrites."""
    function = function_of(list(values), outputs, mode)
    upstream = function_of(list(values), outputs, AS_WRITTEN, enable=False)
    assert passes(function)
    with np.errstate(all="ignore"):
        all_close(function(*values.values()), upstream(*values.values()))
    return function


def costly(x):
    """Work that is worth a kernel, beside any gathers and scatters."""
    return pt.exp(pt.sin(x))
