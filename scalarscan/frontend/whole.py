"""The constructs with ``elementwise=False``, whose callables see every tensor whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import config
from pytensor.compile import optdb
from pytensor.compile.builders import infer_shape
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import GraphRewriter, SequentialGraphRewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.tensor.rewriting.basic import topo_constant_folding

from scalarscan._compat import (
    Apply,
    Constant,
    Variable,
    ancestors,
    ps,
    toposort,
    weak_python_numbers,
)
from scalarscan.arrays.builder import Unsupported
from scalarscan.arrays.loop import Loop, Results, is_small_constant, row_of
from scalarscan.arrays.simplify import simplified
from scalarscan.arrays.unroll import results_of
from scalarscan.frontend import errors
from scalarscan.frontend.options import (
    OnMaxSteps,
    check_on_max_steps,
    exhaustion_message,
    guard,
    integer,
)
from scalarscan.frontend.rows import checked_axis, checked_reverse, members_of_rows
from scalarscan.frontend.stabilize import REWRITES
from scalarscan.frontend.state import flatten, flatten_like, unflatten
from scalarscan.frontend.steps import initial_members
from scalarscan.frontend.trace import Trace
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.graph import captured, dependents, freeze, placeholders
from scalarscan.ops.primitives import is_float
from scalarscan.ops.subgraph import Subgraph


def fori_loop(lower: Any, upper: Any, body: Callable[[Any, Any], Any], init: Any) -> Any:
    trace = Trace("fori_loop")
    first, last = checked_count(trace, lower, "lower"), checked_count(trace, upper, "upper")
    counter = pt.lscalar("i")
    step = trace_whole_step(trace, "body", body, init, before=[counter])
    # The difference wraps around if it is beyond the largest count.
    gap = pt.switch(last - first < 0, np.iinfo("int64").max, last - first)
    n_steps = pt.switch(first < last, gap, 0)
    loop = Loop(trace.name, n_steps, {**step.init, counter: first}, [*step.update, counter + 1])
    return unflatten(init, run_loop(trace, "body", loop, step.older).final)


def while_loop(
    cond: Callable[[Any], Any],
    body: Callable[[Any], Any],
    init: Any,
    max_steps: Any,
    on_max_steps: OnMaxSteps,
) -> Any:
    trace = Trace("while_loop")
    check_on_max_steps(trace.name, on_max_steps)
    limit = checked_count(trace, max_steps, "max_steps", signed=False)
    step = trace_whole_step(trace, "body", body, init)

    def stops(state: Sequence[Variable]) -> Variable:
        condition = call_traced(trace, "cond", cond, unflatten(init, state))
        return ~_condition(trace, condition, f"The result of {trace.role('cond')}")

    first, following = stops(list(step.init.values())), stops(step.update)
    members = {**step.init, pt.scalar(dtype="bool"): first}
    loop = Loop(trace.name, limit, members, [*step.update, following], is_while=True)
    older = step.older | set(ancestors([first]))
    *final, has_stopped = run_loop(trace, "body", loop, older).final
    message = exhaustion_message(trace.name, body)
    return unflatten(init, guarded_state(final, ~has_stopped, on_max_steps, message))


def along_axis(
    name: str, step: Callable[[Any, Any], Any], init: Any, xs: Any, axis: Any, reverse: Any
) -> Any:
    """`fold` or `accumulate`, by its `name`."""
    trace = Trace(name)
    members = members_of_rows(trace, xs)
    tensors = [
        pt.moveaxis(x, checked_axis(trace, axis, x.ndim), 0) for x in trace.tensors(members, "xs")
    ]
    lengths = {path: x.type.shape[0] for path, x in zip(members, tensors, strict=True)}
    if len({*lengths.values()} - {None}) > 1:
        shown = ", ".join(f"{path} has {n}" for path, n in lengths.items() if n is not None)
        raise ValueError(f"The members of {trace.role('xs')} need as many steps, but {shown}.")
    for n in {*lengths.values()} - {None}:  # Or a small loop would broadcast a single step.
        tensors = [pt.specify_shape(x, (n, *x.type.shape[1:])) for x in tensors]
    rows = list(map(row_of, tensors))
    traced = trace_whole_step(trace, "step", step, init, after=[unflatten(xs, rows)])
    loop = Loop(
        name,
        tensors[0].shape[0],
        traced.init,
        traced.update,
        dict(zip(rows, tensors, strict=True)),
        traced.update if name == "accumulate" else (),
        reverse=checked_reverse(trace, reverse),
    )
    final, traces, _ = run_loop(trace, "step", loop, traced.older)
    for path, states in zip(flatten(init), traces, strict=False):
        if not -states.ndim <= axis < states.ndim:
            raise ValueError(
                f"{trace.role('axis')} is {axis}, but the states of {path} have {states.ndim} "
                "dimensions with their steps. Use 0 or -1, which suit every member."
            )
    return unflatten(init, [pt.moveaxis(states, 0, axis) for states in traces] or final)


def cond(pred: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Each arm is a loop of one step or none, whose state holds the tensors that it reads."""
    trace = Trace("cond")
    test = _condition(trace, pred, trace.role("pred"))
    template = call_traced(trace, "if_true", if_true)
    if not (paths := flatten(template, "result")):
        raise TypeError(f"{trace.role('if_true')} returns no values. Return a tensor or a tuple.")

    def members(argument: str, arm: Callable[[], Any]) -> dict[str, Any]:
        result = call_traced(trace, argument, arm)
        return flatten_like(template, result, trace.role(argument), "result")

    arms = {"if_true": if_true, "if_false": if_false}
    given = {argument: members(argument, arm) for argument, arm in arms.items()}
    first, second = (trace.tensors(values, argument) for argument, values in given.items())
    dtypes = [_common_dtype(*pair) for pair in zip(first, second, strict=True)]
    for path, a, b in zip(paths, first, second, strict=True):
        if _merged_shape(a, b) is None:
            raise ValueError(
                f"The arms of cond give {path} the shapes {a.type.shape} and {b.type.shape}. With "
                "elementwise=False nothing is broadcast: give it one shape, as with pt.zeros_like."
            )
    shapes = infer_shape(first, [], [])
    state = [
        pt.specify_shape(pt.zeros(shape, dtype), _merged_shape(a, b))
        for shape, dtype, a, b in zip(shapes, dtypes, first, second, strict=True)
    ]
    for (argument, arm), results, is_taken in zip(
        arms.items(), (first, second), (test, ~test), strict=True
    ):
        older = set(ancestors(trace.tensors(members(argument, arm), argument)))
        reads = {x: x.type() for x in captured(results, older) if isinstance(x.type, pt.TensorType)}
        results = graph_replace([*results, *reads], reads, strict=False)
        init = {x.type(): x for x in state} | {new: old for old, new in reads.items()}
        update = [y.astype(x.dtype) for x, y in zip(init, results, strict=True)]
        loop = Loop(trace.name, is_taken, init, update)
        state = list(run_loop(trace, argument, loop, older).final[: len(state)])
    return unflatten(template, state)


@dataclass
class _Step:
    #: The initial value for the stand-in of each member.
    init: dict[Variable, Variable]
    update: list[Variable]
    #: The tensors that the callable does not make afresh, as an earlier call of it shows.
    older: set[Variable]


def trace_whole_step(
    trace: Trace,
    argument: str,
    function: Callable[..., Any],
    init: Any,
    before: Sequence[Any] = (),
    after: Sequence[Any] = (),
) -> _Step:
    """Trace ``function(*before, state, *after)`` until its result has the types of `state`."""
    members = initial_members(trace, init)
    initial, role = trace.tensors(members, "init"), trace.role(argument)
    # A Python float starts with the dtype of the other floats that the callable gets.
    floats = [x.dtype for x in (*initial, *flatten(tuple(after)).values()) if _is_strong_float(x)]
    usual = ps.upcast(*floats) if floats else config.floatX
    types = [
        x.type.clone(dtype=usual) if _is_weak(x) and is_float(x.dtype) else x.type for x in initial
    ]
    older: set[Variable] = set()
    while True:
        state = [each(path) for each, path in zip(types, members, strict=True)]
        result = call_traced(trace, argument, function, *before, unflatten(init, state), *after)
        errors.check_no_python_bool(role, returned := flatten_like(init, result, role))
        update = trace.tensors(returned, argument)
        widened = [_widened(role, *each) for each in zip(members, state, update, strict=True)]
        if older and widened == types:
            break
        types, older = widened, set(ancestors(update))
    starts = (
        pt.specify_shape(x.astype(t.dtype), t.shape) for x, t in zip(initial, types, strict=True)
    )
    update = [y.astype(x.dtype) for x, y in zip(state, update, strict=True)]
    return _Step(dict(zip(state, starts, strict=True)), update, older)


def _widened(role: str, path: str, member: Variable, update: Variable) -> pt.TensorType:
    if (shape := _merged_shape(member, update)) is None:
        raise ValueError(
            f"{role} changes the shape of {path} from {member.type.shape} to {update.type.shape}. "
            "With elementwise=False each member keeps its shape: give `init` the shape that the "
            "steps have, as with pt.zeros."
        )
    return pt.TensorType(_common_dtype(member, update), shape)


def _merged_shape(a: Variable, b: Variable) -> tuple[int | None, ...] | None:
    """All that is known of the shape that two tensors share, or None if they cannot share one."""
    pairs = list(zip(a.type.shape, b.type.shape, strict=False))
    if a.ndim != b.ndim or any(len({*pair} - {None}) > 1 for pair in pairs):
        return None
    return tuple(n if m is None else m for m, n in pairs)


def _is_weak(var: Variable) -> bool:
    return isinstance(var, Constant) and getattr(var.tag, "weak", False)


def _is_strong_float(var: Variable) -> bool:
    return is_float(var.dtype) and not _is_weak(var)


def _common_dtype(a: Variable, b: Variable) -> str:
    return np.result_type(*(x.data.item() if _is_weak(x) else x.dtype for x in (a, b))).name


def call_traced(trace: Trace, argument: str, function: Callable[..., Any], *args: Any) -> Any:
    with weak_python_numbers():
        return errors.call_traced(trace.role(argument), function, args, None, errors.WHOLE_TENSORS)


def without_axes(var: Variable, role: str) -> Variable:
    if var.ndim:
        raise TypeError(
            f"{role} has {var.ndim} dimensions, and with elementwise=False it must have none. "
            "Reduce it, as with `.any()` or `.max()`, or use pt.vectorize for a batch of loops."
        )
    return var


def checked_count(trace: Trace, value: Any, argument: str, *, signed: bool = True) -> Variable:
    count = integer(trace, value, argument, signed=signed)
    return without_axes(count, trace.role(argument)).astype("int64")


def _condition(trace: Trace, value: Any, role: str) -> Variable:
    errors.check_condition(role, value)
    return without_axes(trace.tensor(value, role), role)


def guarded_state(
    state: Sequence[Variable], exhausted: Variable, on_max_steps: OnMaxSteps, message: str
) -> list[Variable]:
    flag, entries = placeholder("bool"), placeholders(state)

    def guarded(member: Variable, entry: Variable, result: Variable) -> Variable:
        op = Subgraph(freeze([flag, entry], [result]), "on_max_steps")
        return member if result is entry else elemwise(op, exhausted, member)[0]

    return list(map(guarded, state, entries, guard(entries, flag, on_max_steps, message)))


@cache
def _stabilizer() -> GraphRewriter:
    query = RewriteDatabaseQuery(include=[*REWRITES, "local_log_sum_exp"])
    return SequentialGraphRewriter(topo_constant_folding, optdb["stabilize"].query(query))


def run_loop(
    trace: Trace,
    argument: str,
    loop: Loop,
    older: set[Variable],
    results: Callable[[Apply], Results] = results_of,
) -> Results:
    """Numbers that the callable wrote stay in its step, where their zeros and ones are used.

    Any other tensor that does not vary is an input, so that `pt.grad` can reach it.
    """

    def is_root(var: Variable) -> bool:
        if isinstance(var, Constant):
            return var in older and is_float(getattr(var, "dtype", ""))
        return var in older or var.owner is None

    roots = filter(is_root, ancestors(loop.outputs))
    symbolic = dependents(toposort(loop.outputs), roots)
    outer = loop.invariants(lambda var: var not in symbolic)
    loop = loop.with_outputs(simplified([*loop.stand_ins, *outer], loop.outputs, _stabilizer()))
    try:
        return results(loop.node(lambda var: is_small_constant(var) and var not in outer))
    except Unsupported as error:
        raise TypeError(
            f"{trace.role(argument)} {error}, which a loop cannot do in its steps. Do it before or "
            "after the loop, or use pytensor.scan."
        ) from None
