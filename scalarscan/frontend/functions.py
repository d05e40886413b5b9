"""Lazy branches, and functions with their own derivatives."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from scalarscan._compat import Variable
from scalarscan.frontend import errors, whole
from scalarscan.frontend.dtypes import join
from scalarscan.frontend.state import flatten, flatten_like, unflatten
from scalarscan.frontend.trace import Trace
from scalarscan.ops.algebra import apply
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import freeze
from scalarscan.ops.subgraph import CustomDerivative


def cond(
    pred: Any, if_true: Callable[[], Any], if_false: Callable[[], Any], *, elementwise: bool = True
) -> Any:
    """For each element, ``if_true() if pred else if_false()``.

    Unlike `pt.switch`, an element does not pay for the arm that it does not take, and nothing in
    that arm raises or puts a NaN in its value or gradient.

    Parameters
    ----------
    pred
        A boolean tensor.
    if_true, if_false
        Functions of no argument that return states of one structure. Only what they compute
        themselves is lazy, not the tensors that they close over.
    elementwise
        If False, `pred` has no axes, and the arms see and return whole tensors of equal shapes.
    """
    if not elementwise:
        return whole.cond(pred, if_true, if_false)
    with Trace("cond") as trace:
        errors.check_condition(trace.role("pred"), pred)
        [test] = trace.read([trace.tensor(pred, trace.role("pred"))])
        template = trace.call("if_true", if_true)
        first = trace.tensors(flatten(template, "result"), "if_true")
        _check_not_empty(first, trace.role("if_true"))
        other = trace.call("if_false", if_false)
        second = trace.tensors(
            flatten_like(template, other, trace.role("if_false"), "result"), "if_false"
        )
        kinds = [join(trace.kind(a), trace.kind(b)) for a, b in zip(first, second, strict=True)]
        arms = trace.read_as(first, kinds, "if_true"), trace.read_as(second, kinds, "if_false")
        return unflatten(template, trace.finish(Branch.build(test, *arms), kinds))


def custom_derivative(
    f: Callable[..., Any], *partials: Callable[..., Any] | None
) -> Callable[..., Any]:
    """The elementwise function `f`, with ``partials[i](f(*args), *args)`` as its derivative in
    argument `i`.

    Parameters
    ----------
    f
        An elementwise function of tensors that returns a state.
    *partials
        For each argument, a function that returns the derivative of every member of that state.
        Higher derivatives come from differentiating it. None, or a missing entry, leaves the
        argument to automatic differentiation, as are the tensors that `f` closes over.
    """

    @wraps(f)
    def function(*args: Any, **keywords: Any) -> Any:
        if keywords:
            args = _positional(f, args, keywords)
        name = getattr(f, "__name__", "<lambda>").replace("<lambda>", "custom_derivative")
        if len(partials) > len(args):
            raise TypeError(
                f"{name} has {len(partials)} partial derivatives but was called with "
                f"{len(args)} arguments. Give at most one for each argument."
            )
        with Trace(name) as trace:
            return _trace_with_partials(trace, f, partials, args)

    return function


def _positional(f: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    bound = inspect.signature(f).bind(*args, **keywords)
    if bound.kwargs:
        raise TypeError(
            f"Arguments {', '.join(bound.kwargs)} have no position, so no partial derivative "
            "belongs to them. Pass every argument up to them, or bind them with functools.partial."
        )
    return bound.args


def _trace_with_partials(
    trace: Trace,
    f: Callable[..., Any],
    partials: tuple[Callable[..., Any] | None, ...],
    args: tuple[Any, ...],
) -> Any:
    tensors = [trace.tensor(arg, f"Argument {i} of {trace.name}") for i, arg in enumerate(args)]
    stand_ins = [trace.stand_in(trace.kind(var), f"argument {i}") for i, var in enumerate(tensors)]
    template = trace.call("f", f, *stand_ins)
    results = trace.tensors(flatten(template, "result"), "f")
    _check_not_empty(results, trace.role("f"))
    kinds = [trace.kind(var) for var in results]
    values = trace.read_as(results, kinds, "f")

    outputs = [trace.stand_in(kind, "result") for kind in kinds]
    slopes: dict[int, list[Variable]] = {}
    for i, partial in enumerate(partials):
        if partial is not None:
            argument = f"partials[{i}]"
            slope = trace.call(argument, partial, unflatten(template, outputs), *stand_ins)
            members = flatten_like(template, slope, trace.role(argument), "result")
            slopes[i] = trace.read_as(trace.tensors(members, argument), kinds, argument)

    closed_over = trace.closed_over([*values, *(var for each in slopes.values() for var in each)])
    inputs = [*trace.read(stand_ins), *closed_over]
    graphs = [
        freeze([*trace.read(outputs), *inputs], slopes[i]) if i in slopes else None
        for i in range(len(inputs))
    ]
    op = CustomDerivative(freeze(inputs, values), graphs, trace.name)
    actual = trace.read_as(tensors, [trace.kind(var) for var in tensors])
    return unflatten(template, trace.finish(apply(op, *actual, *closed_over), kinds))


def _check_not_empty(members: list[Variable], role: str) -> None:
    if not members:
        raise TypeError(f"{role} returns no values. Return a tensor or a tuple of tensors.")
