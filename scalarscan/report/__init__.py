"""Say what runs in kernels, in a compiled function or in a PyMC model."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from pytensor.compile import Function

from scalarscan.report.function import describe_function

if TYPE_CHECKING:
    from pymc import Model


def explain(function: "Function | Model") -> str:
    """Text that says what runs in kernels, and why anything else does not.

    Parameters
    ----------
    function
        For a compiled function, the text lists the kernels. For each it gives the target and lane
        count, what was fused into it, its loops, and whatever takes a slow path, with the reason.

        For a PyMC model, it says for each observed variable and `Potential` whether its
        log-density and gradient would run in a kernel on the CPU if the model were sampled now,
        and if not, why and what to change. The model is rewritten, but not compiled.
    """
    if isinstance(function, Function):
        return describe_function(function)
    if "pymc" in sys.modules and isinstance(function, sys.modules["pymc"].Model):
        return import_module(f"{__name__}.model").describe_model(function)
    raise TypeError(
        "explain takes a PyMC model or what pytensor.function returns, got "
        f"{type(function).__name__}. For a function that PyMC compiled, pass its attribute `f`."
    )
