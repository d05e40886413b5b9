"""Trace the user's callables into the dummy Ops. Every graph-building error is raised here."""

from scalarscan.frontend import lookups as _lookups  # noqa: F401  Registers its rules.
from scalarscan.frontend.axis import (
    accumulate,
    associative_reduce,
    associative_scan,
    fold,
    linear_recurrence,
)
from scalarscan.frontend.cumulative import cummax, cumprod, cumsum, mean_var
from scalarscan.frontend.functions import cond, custom_derivative
from scalarscan.frontend.loops import converge, fori_loop, while_loop

__all__ = [
    "accumulate",
    "associative_reduce",
    "associative_scan",
    "cond",
    "converge",
    "cummax",
    "cumprod",
    "cumsum",
    "custom_derivative",
    "fold",
    "fori_loop",
    "linear_recurrence",
    "mean_var",
    "while_loop",
]
