"""The PyTensor internals that move between releases, and all that differs among those we support.

PyTensor 3.4 types a Python number by the operands beside it, and asks a scalar Op for its dtypes
through `resolve_dtypes`. PyTensor 3.3 types a number by its value, so that 2 is int8 and 0.1 is
float64, and asks through `output_types`. The rest of scalarscan is written for the rules of 3.4,
and this module supplies them on 3.3.
"""

import scalarscan._requirements  # noqa: F401  Explains what would be an obscure ImportError below.

# isort: split
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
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
    "float64_numbers",
    "ps",
    "resolve_dtypes",
    "toposort",
    "weak_python_numbers",
]

#: The dtypes of an Op's operands, with `int` or `float` standing for a Python number.
type GivenDtypes = Sequence[Any]
type Signature = tuple[tuple[str, ...], tuple[str, ...]]

_HAS_WEAK_NUMBERS = hasattr(ps.ScalarOp, "resolve_dtypes")


def resolve_dtypes(op: ps.ScalarOp, given: GivenDtypes) -> Signature:
    """The dtypes of the operands of `op`, Python numbers among them, and those of its results."""
    if hasattr(op, "resolve_dtypes"):
        return op.resolve_dtypes(tuple(given))
    return _resolve_by_output_types(op, given)


@contextmanager
def weak_python_numbers() -> Iterator[None]:
    """Type Python numbers as PyTensor 3.4 does, in the graphs that this thread builds meanwhile."""
    with nullcontext() if _HAS_WEAK_NUMBERS else _overriding():
        yield


@contextmanager
def float64_numbers() -> Iterator[None]:
    """Make Python numbers weak, and float64 on their own, whatever the user has configured."""
    policy = {"cast_policy": "numpy+floatX"} if _HAS_WEAK_NUMBERS else {}
    with config.change_flags(floatX="float64", **policy), weak_python_numbers():
        yield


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


def _build_symbolic_op(op: SymbolicOp, *args: Any, **kwargs: Any) -> None:
    """Such an Op's inner graph was written for the rules of its own PyTensor."""
    context = copy_context()
    context.run(_overrides_apply.set, False)
    context.run(SymbolicOp.__init__, op, *args, **kwargs)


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


ScalarOp: Any = ps.ScalarOp if _HAS_WEAK_NUMBERS else _ResolvingScalarOp

_overrides_apply = ContextVar("scalarscan_overrides_apply", default=False)


class _Override:
    """An attribute of a class that is PyTensor's own, except within `_overriding`."""

    def __init__(self, cls: type, name: str, replacement: Any) -> None:
        self.cls, self.name = cls, name
        self.original, self.replacement = vars(cls)[name], replacement

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        chosen = self.replacement if _overrides_apply.get() else self.original
        return chosen.__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        self.original.__set__(instance, value)


@cache
def _overrides() -> list[_Override]:
    return [
        _Override(type(config), "cast_policy", property(lambda config: "numpy+floatX")),
        _Override(ps.ScalarOp, "make_node", _weak_scalar_node),
        _Override(Elemwise, "make_node", _weak_elemwise_node),
        _Override(TensorSymbolicOp, "filter_inputs", _weak_symbolic_inputs),
        _Override(SymbolicOp, "__init__", _build_symbolic_op),
    ]


_lock = threading.Lock()
_open_blocks = 0


@contextmanager
def _overriding() -> Iterator[None]:
    """Apply the overrides in this thread. They leave the classes when no thread needs them."""
    token = _overrides_apply.set(True)
    _count_blocks(+1)
    try:
        yield
    finally:
        _count_blocks(-1)
        _overrides_apply.reset(token)


def _count_blocks(change: int) -> None:
    global _open_blocks
    with _lock:
        _open_blocks += change
        for each in _overrides():
            setattr(each.cls, each.name, each if _open_blocks else each.original)
