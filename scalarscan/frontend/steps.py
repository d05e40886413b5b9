"""Trace the function that takes a state to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from scalarscan._compat import Variable
from scalarscan.frontend import errors
from scalarscan.frontend.dtypes import Kind, join
from scalarscan.frontend.state import flatten, flatten_like, unflatten
from scalarscan.frontend.trace import Trace
from scalarscan.ops.capacity import check_state_size
from scalarscan.ops.dataflow import feeders
from scalarscan.ops.primitives import is_float


@dataclass
class TracedStep:
    """A traced step of a loop, as scalar variables."""

    #: The state of stand-ins that the callable received.
    argument: Any
    kinds: list[Kind]
    init: list[Variable]
    state: list[Variable]
    update: list[Variable]


def initial_members(trace: Trace, init: Any) -> dict[str, Any]:
    if not (members := flatten(init)):
        raise TypeError(f"{trace.role('init')} has no values. Give a tensor or a tuple of tensors.")
    return members


def trace_step(
    trace: Trace,
    argument: str,
    function: Callable[..., Any],
    init: Any,
    before: Sequence[Any] = (),
    after: Sequence[Any] = (),
) -> TracedStep:
    """Trace ``function(*before, state, *after)`` until its result fits the dtypes of `state`."""
    members = initial_members(trace, init)
    check_state_size(trace.role("init"), len(members))
    initial = trace.tensors(members, "init")
    kinds = [trace.kind(var) for var in initial]
    key = argument, getattr(function, "__code__", None), *members
    kinds = list(map(join, kinds, trace.history.kinds.get(key, kinds)))
    # Widening is followed along the paths between members at once, which spares a trace for each
    # link of a chain. `proven` holds the kinds that traces alone have shown.
    proven, paths, follows_paths = kinds, [[j] for j in range(len(kinds))], True
    while True:
        stand_ins = [trace.stand_in(kind, path) for kind, path in zip(kinds, members, strict=True)]
        state = unflatten(init, stand_ins)
        result = trace.call(argument, function, *before, unflatten(init, stand_ins), *after)
        returned = flatten_like(init, result, trace.role(argument))
        errors.check_no_python_bool(trace.role(argument), returned)
        update = trace.tensors(returned, argument)
        widened = [join(kind, trace.kind(var)) for kind, var in zip(kinds, update, strict=True)]
        earlier, paths = paths, feeders(stand_ins, update)
        if follows_paths and any({*a} - {*b} for a, b in zip(earlier, paths, strict=True)):
            # A cast on one of the paths left no node while its operand had that dtype already.
            kinds, follows_paths = proven, False
            trace.history.forget_nested()
            continue
        if widened == kinds:
            trace.history.kinds[key] = kinds
            return TracedStep(
                state,
                kinds,
                trace.read_as(initial, kinds, "init"),
                trace.read(stand_ins),
                trace.read_as(update, kinds, argument),
            )
        proven = kinds = widened
        if follows_paths:
            kinds = [
                join(kind, *(widened[k] for k in sources if is_float(widened[k].dtype)))
                for kind, sources in zip(widened, paths, strict=True)
            ]
