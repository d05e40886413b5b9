"""Functions of floats: the dtype of their result, and tracing one for all its callers."""

from collections.abc import Callable
from contextvars import Context
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import config

from scalarscan._compat import Variable, float64_numbers
from scalarscan.frontend.dtypes import Kind, join
from scalarscan.frontend.state import flatten, unflatten
from scalarscan.frontend.trace import Trace
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.graph import freeze
from scalarscan.ops.primitives import is_float
from scalarscan.ops.subgraph import Subgraph


def float_dtype(name: str, *values: Any) -> str:
    """The dtype that the float function `name` returns. Weak `values` take that of the rest."""
    with Trace(name) as trace:
        tensors = [
            trace.tensor(x, f"argument {i} of {trace.name}") for i, x in enumerate(values, 1)
        ]
        trace.check_shapes(*tensors)
        kinds = list(map(trace.kind, tensors))
    floats = [kind for kind in kinds if is_float(kind.dtype) or kind.weak]
    wide_integer = any(np.dtype(kind.dtype).itemsize > 2 for kind in kinds if kind not in floats)
    return join(Kind("float64", weak=True), *floats, *[Kind(config.floatX)] * wide_integer).settled


class TracedFunction:
    """A function of float64 scalars, closing over no tensor, as one Op that is built once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name = function.__name__.removeprefix("traced").strip("_")
        self._op: Subgraph | None = None
        self._template: Any = None

    def __call__(self, *args: Any) -> Any:
        if self._op is None:
            Context().run(self._trace, len(args))  # A new context hides any trace under way.
        return unflatten(self._template, elemwise(self._op, *map(_as_float64, args)))

    def computes(self, var: Variable) -> bool:
        """Whether `var` is a result of this function."""
        op = getattr(var.owner and var.owner.op, "scalar_op", None)
        return op is not None and op == self._op

    def _trace(self, n_args: int) -> None:
        name = self.name
        # Nobody sees these tensors, so PyTensor need not record a stack trace for each.
        with config.change_flags(traceback__limit=0), float64_numbers(), Trace(name) as trace:
            args = [trace.stand_in(Kind("float64"), f"argument {i}") for i in range(n_args)]
            self._template = self._function(*args)
            outputs = trace.read(trace.tensors(flatten(self._template), name), name)
            self._op = Subgraph(freeze(trace.read(args), outputs), name)


def _as_float64(value: Any) -> Variable:
    var = pt.as_tensor_variable(value if isinstance(value, Variable) else np.asarray(value))
    return var.astype("float64")
