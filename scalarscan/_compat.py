"""The PyTensor internals that move between releases, and all that differs among those we support.

PyTensor 3.4 types a Python number by the operands beside it, and asks a scalar Op for its dtypes
through `resolve_dtypes`. PyTensor 3.3 types a number by its value, so that 2 is int8 and 0.1 is
float64, and asks through `output_types`. The rest of scalarscan is written for the rules of 3.4,
and this module supplies them on 3.3.
"""

import scalarscan._requirements  # noqa: F401  Explains what would be an obscure ImportError below.

# isort: split
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor import config
from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.graph.basic import Apply, Constant, FrozenApply, NominalVariable, Variable
from pytensor.graph.fg import FrozenFunctionGraph as Graph
from pytensor.graph.fg import FunctionGraph, Output
from pytensor.graph.op import HasMultipleInnerGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar.loop import ScalarLoop as UpstreamLoop
from pytensor.scan.op import Scan, ScanInfo
from pytensor.tensor import as_tensor_variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.symbolic import TensorSymbolicOp

__all__ = [
    "Apply",
    "Constant",
    "FrozenApply",
    "FunctionGraph",
    "Graph",
    "HasMultipleInnerGraph",
    "NominalVariable",
    "OpFromGraph",
    "Output",
    "ScalarOp",
    "Scan",
    "ScanInfo",
    "SymbolicOp",
    "UpstreamLoop",
    "Variable",
    "ancestors",
    "ps",
    "resolve_dtypes",
    "toposort",
    "weak_python_numbers",
]

#: The dtypes of an Op's operands, with `int` or `float` standing for a Python number.
type GivenDtypes = Sequence[Any]
type Signature = tuple[tuple[str, ...], tuple[str, ...]]


def resolve_dtypes(op: ps.ScalarOp, given: GivenDtypes) -> Signature:
    """The dtypes of the operands of `op`, Python numbers among them, and those of its results."""
    if hasattr(op, "resolve_dtypes"):
        return op.resolve_dtypes(tuple(given))
    return _resolve_by_output_types(op, given)


@contextmanager
def weak_python_numbers() -> Iterator[None]:
    """Type Python numbers in the graphs built meanwhile as PyTensor 3.4 does by default."""
    originals = [(cls, name, vars(cls)[name]) for cls, name in _WEAK_METHODS]
    with config.change_flags(cast_policy="numpy+floatX"):
        try:
            for (cls, name), method in _WEAK_METHODS.items():
                setattr(cls, name, method)
            yield
        finally:
            for cls, name, method in originals:
                setattr(cls, name, method)


# What follows serves PyTensor 3.3 alone.


def _resolve_by_output_types(op: ps.ScalarOp, given: GivenDtypes) -> Signature:
    # These leading operands are a condition, a shape and an order, which promote nothing.
    apart = int(isinstance(op, ps.Switch | ps.Second | ps.PolyGamma))
    leading, operands = _promote_numbers(given[:apart]), _promote_numbers(given[apart:])
    types = [ps.get_scalar_type(dtype) for dtype in leading + operands]
    results = tuple(result.dtype for result in op.output_types(types))
    if results[0].startswith("float") and not isinstance(op, ps.Cast):
        # An integer that is divided, or given to a function of floats, is read as a float.
        operands = tuple(
            results[0] if dtype is int else resolved
            for dtype, resolved in zip(given[apart:], operands, strict=True)
        )
    return leading + operands, results


def _promote_numbers(given: GivenDtypes) -> tuple[str, ...]:
    """Numbers take the dtype of the other operands, if that is of a kind that can hold them."""
    typed = [dtype for dtype in given if isinstance(dtype, str)]
    if not typed:
        return tuple("int64" if dtype is int else config.floatX for dtype in given)
    common = ps.upcast(*typed)
    if float in given and common in ps.discrete_dtypes:
        common = config.floatX
    elif common == "bool":
        common = "int64"
    return tuple(dtype if isinstance(dtype, str) else common for dtype in given)


def _typed(op: ps.ScalarOp, inputs: Sequence[Any], as_variable: Callable[..., Any]) -> list[Any]:
    """The `inputs` of `op` as variables, each Python number in the dtype that it has there."""
    inputs = [x if type(x) in (int, float) else as_variable(x) for x in inputs]
    if len({isinstance(x, Variable) for x in inputs}) < 2:
        return list(map(as_variable, inputs))
    dtypes, _ = resolve_dtypes(op, [getattr(x, "dtype", type(x)) for x in inputs])
    return [
        x if isinstance(x, Variable) else as_variable(np.asarray(x, dtype))
        for x, dtype in zip(inputs, dtypes, strict=True)
    ]


_make_scalar_node, _make_elemwise_node = ps.ScalarOp.make_node, Elemwise.make_node


def _weak_scalar_node(op: ps.ScalarOp, *inputs: Any) -> Apply:
    return _make_scalar_node(op, *_typed(op, inputs, ps.as_scalar))


def _weak_elemwise_node(op: Elemwise, *inputs: Any) -> Apply:
    return _make_elemwise_node(op, *_typed(op.scalar_op, inputs, as_tensor_variable))


def _weak_symbolic_inputs(op: TensorSymbolicOp, *inputs: Any) -> tuple[Variable, ...]:
    """Functions such as `logaddexp` and `xlogy` promote their operands as a sum does."""
    return tuple(_typed(ps.add, inputs, as_tensor_variable))


class _ResolvingScalarOp(ps.ScalarOp):
    """A scalar Op that defines its dtypes by `resolve_dtypes`."""

    name: str | None = None
    output_types_preference = None
    make_node = _weak_scalar_node

    def __init__(self) -> None:
        """The inherited method would erase a name that a subclass has set."""

    def output_types(self, types: Sequence[ps.ScalarType]) -> list[ps.ScalarType]:
        _, results = self.resolve_dtypes(tuple(scalar.dtype for scalar in types))
        return list(map(ps.get_scalar_type, results))


_WEAK_METHODS: dict[tuple[type, str], Callable[..., Any]] = {}

if hasattr(ps.ScalarOp, "resolve_dtypes"):
    ScalarOp = ps.ScalarOp
else:
    ScalarOp = _ResolvingScalarOp
    _WEAK_METHODS = {
        (ps.ScalarOp, "make_node"): _weak_scalar_node,
        (Elemwise, "make_node"): _weak_elemwise_node,
        (TensorSymbolicOp, "filter_inputs"): _weak_symbolic_inputs,
    }
