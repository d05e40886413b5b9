"""Loops over elements."""

from collections.abc import Callable
from typing import Any

from scalarscan._compat import Variable, ps
from scalarscan.frontend import errors, whole, whole_limits
from scalarscan.frontend.dtypes import Kind
from scalarscan.frontend.options import (
    MAX_COUNT,
    OnMaxSteps,
    check_on_max_steps,
    exhaustion_message,
    guard,
    integer,
    overflow_message,
    tolerances,
)
from scalarscan.frontend.overflow import overflowed
from scalarscan.frontend.state import unflatten, watched_member
from scalarscan.frontend.steps import trace_step
from scalarscan.frontend.trace import Trace
from scalarscan.ops.algebra import apply, call, cast, constant, is_constant
from scalarscan.ops.graph import freeze, substitute
from scalarscan.ops.loop import Converge, ScalarLoop


def fori_loop(
    lower: Any, upper: Any, body: Callable[[Any, Any], Any], init: Any, *, elementwise: bool = True
) -> Any:
    """For each element::

        state = init
        for i in range(lower, upper):
            state = body(i, state)
        return state

    Parameters
    ----------
    lower, upper
        Integers, or integer tensors that give each element its own bounds.
    body
        An elementwise function. The counter `i` takes the dtype of any float that it meets.
    init
        A tensor or number, or a tuple, named tuple, dataclass or dict of them, nested at will.
    elementwise
        If False there is one loop, whose callables see every tensor whole, and whose bounds and
        conditions have no axes. They may index, reduce and multiply arrays, but members keep their
        shapes, and `i` is an int64. Unless the arrays are small and static, a gradient stores the
        steps. For a batch, use `pt.vectorize`.
    """
    if not elementwise:
        return whole.fori_loop(lower, upper, body, init)
    with Trace("fori_loop") as trace:
        first, last = _count(trace, lower, "lower"), _count(trace, upper, "upper")
        counter = trace.stand_in(Kind.weak_like("int64"), "i")
        step = trace_step(trace, "body", body, init, before=[counter])
        [i] = trace.read([counter])
        _, *final = ScalarLoop.build(
            _steps_between(first, last),
            [first, *step.init],
            [i, *step.state],
            [call(ps.add, i, constant(1, "int64")), *step.update],
            None,
            trace.name,
        )
        return unflatten(init, trace.finish(final, step.kinds))


def while_loop(
    cond: Callable[[Any], Any],
    body: Callable[[Any], Any],
    init: Any,
    *,
    max_steps: Any = 10_000,
    on_max_steps: OnMaxSteps = "nan",
    elementwise: bool = True,
) -> Any:
    """For each element::

        state = init
        while cond(state):
            state = body(state)
        return state

    Derivatives are those of the steps taken. To differentiate a limit, use `converge` or `root`.

    Parameters
    ----------
    cond
        An elementwise function that returns a boolean tensor.
    body, init, elementwise
        As in `fori_loop`.
    max_steps
        An integer or an integer tensor. An element is exhausted if `cond` holds after that many.
    on_max_steps
        What an exhausted element gives. With "nan" its floats and their derivatives are NaN and
        its integers keep their last value; a state with no float raises instead. With "raise" the
        call raises `RuntimeError`. With "last" it gives the state as it stands.
    """
    if not elementwise:
        return whole.while_loop(cond, body, init, max_steps, on_max_steps)
    with Trace("while_loop") as trace:
        check_on_max_steps(trace.name, on_max_steps)
        limit = _count(trace, max_steps, "max_steps", signed=False)
        step = trace_step(trace, "body", body, init)
        condition = trace.call("cond", cond, step.argument)
        errors.check_condition(f"The result of {trace.role('cond')}", condition)
        [test] = trace.read([trace.tensor(condition, trace.role("cond"))], "cond")

        [starts] = substitute([test], dict(zip(step.state, step.init, strict=True)))
        [goes_on] = substitute([test], dict(zip(step.state, step.update, strict=True)))
        zero = constant(0, "int64")
        *final, done = ScalarLoop.build(
            call(ps.switch, starts, limit, zero),
            step.init,
            step.state,
            step.update,
            call(ps.invert, goes_on),
            trace.name,
        )
        never_ran = call(ps.and_, starts, call(ps.le, limit, zero))
        exhausted = call(ps.or_, call(ps.invert, done), never_ran)
        final = guard(final, exhausted, on_max_steps, exhaustion_message(trace.name, body))
        return unflatten(init, trace.finish(final, step.kinds))


def converge(
    step: Callable[[Any], Any],
    init: Any,
    *,
    watch: Callable[[Any], Any] | None = None,
    rtol: Any = None,
    atol: Any = 0,
    max_steps: Any = 10_000,
    on_max_steps: OnMaxSteps = "nan",
    elementwise: bool = True,
) -> Any:
    """For each element, ``state = step(state)`` until ``watch(state)`` stops changing.

    Derivatives are those of the limit: the iteration goes on privately until they have settled
    too, and one that does not within `max_steps` is NaN. They never change the value.

    Parameters
    ----------
    step, init
        As `body` and `init` in `fori_loop`.
    watch
        Picks the value to watch from the state. By default it is the first member.
    rtol, atol
        The loop ends with the step that changes that value by at most
        ``atol + rtol * abs(value)``, or makes it NaN. By default `rtol` is four times the machine
        epsilon of its dtype.
    max_steps, on_max_steps
        As in `while_loop`. An element whose state overflows is exhausted too.
    elementwise
        As in `fori_loop`. The loop ends when every entry of the watched value has settled.
    """
    if not elementwise:
        return whole_limits.converge(step, init, watch, rtol, atol, max_steps, on_max_steps)
    with Trace("converge") as trace:
        check_on_max_steps(trace.name, on_max_steps)
        limit = _count(trace, max_steps, "max_steps", signed=False)
        body = trace_step(trace, "step", step, init)
        watched = body.state[0]
        if watch is not None:
            picked = watched_member(trace.role("watch"), trace.call("watch", watch, body.argument))
            [watched] = trace.read(trace.tensors(picked, "watch"), "watch")
        if watched.dtype == "bool":
            watched = cast(watched, "int8")

        closed_over = trace.closed_over([*body.update, watched])
        inputs = [*body.state, *closed_over]
        op = Converge(freeze(inputs, body.update), freeze(inputs, [watched]), trace.name)
        rtol, atol = tolerances(trace, rtol, atol, watched.dtype)
        *final, settled = apply(op, limit, *trace.read([rtol, atol]), *body.init, *closed_over)
        exhausted = call(ps.or_, call(ps.invert, settled), overflowed(body, watched, final))
        final = guard(final, exhausted, on_max_steps, overflow_message(trace.name, step))
        return unflatten(init, trace.finish(final, body.kinds))


def _steps_between(first: Variable, last: Variable) -> Variable:
    """``last - first``, or the nearest count to it where that wraps around."""
    if is_constant(first, 0):
        return last
    zero, gap = constant(0, "int64"), call(ps.sub, last, first)
    count = call(ps.switch, call(ps.lt, gap, zero), constant(MAX_COUNT, "int64"), gap)
    return call(ps.switch, call(ps.lt, first, last), count, zero)


def _count(trace: Trace, value: Any, argument: str, *, signed: bool = True) -> Variable:
    [count] = trace.read([integer(trace, value, argument, signed=signed)], argument)
    return cast(count, "int64")
