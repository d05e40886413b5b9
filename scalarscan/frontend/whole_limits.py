"""`converge` with ``elementwise=False``."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import pytensor.tensor as pt

from scalarscan._compat import Apply, Variable, ancestors
from scalarscan.arrays import unroll
from scalarscan.arrays.limit import Iteration, Limit
from scalarscan.arrays.loop import Loop, Results, Variables
from scalarscan.arrays.reader import routine_of
from scalarscan.arrays.stacks import stack, unstack
from scalarscan.frontend import whole
from scalarscan.frontend.options import OnMaxSteps, check_on_max_steps, overflow_message, tolerances
from scalarscan.frontend.overflow import any_overflowed
from scalarscan.frontend.state import unflatten, watched_member
from scalarscan.frontend.trace import Trace
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.graph import freeze
from scalarscan.ops.loop import Converge


def converge(
    step: Callable[[Any], Any],
    init: Any,
    watch: Callable[[Any], Any] | None,
    rtol: Any,
    atol: Any,
    max_steps: Any,
    on_max_steps: OnMaxSteps,
) -> Any:
    trace = Trace("converge")
    check_on_max_steps(trace.name, on_max_steps)
    limit = whole.checked_count(trace, max_steps, "max_steps", signed=False)
    traced = whole.trace_whole_step(trace, "step", step, init)

    def watched_in(state: Variables) -> Variable:
        [var, *_] = state
        if watch is not None:
            picked = whole.call_traced(trace, "watch", watch, unflatten(init, state))
            [var] = trace.tensors(watched_member(trace.role("watch"), picked), "watch")
        return var.astype("int8") if var.dtype == "bool" else var

    first, watched = watched_in([*traced.init.values()]), watched_in([*traced.init])
    given = zip(("rtol", "atol"), tolerances(trace, rtol, atol, watched.dtype), strict=True)
    run = partial(
        _limit, [whole.without_axes(var, trace.role(argument)) for argument, var in given]
    )
    loop = Loop(trace.name, limit, traced.init, traced.update, emitted=[watched])
    older = traced.older | set(ancestors([first]))
    *final, has_settled = whole.run_loop(trace, "step", loop, older, run).final
    exhausted = ~has_settled | any_overflowed(traced.init, traced.update, watched, final)
    message = overflow_message(trace.name, step)
    return unflatten(init, whole.guarded_state(final, exhausted, on_max_steps, message))


def _limit(tolerances: Variables, node: Apply) -> Results:
    """The limit of the loop in `node`, which emits its watched value, and whether it has one."""
    routine_of(node.op.alone(node))
    max_steps, *operands = node.inputs
    iteration, controls = Iteration(node.op.step, node.op.name), [max_steps, *tolerances]
    final = _unrolled(iteration, controls, operands) or Limit.of(iteration, [*controls, *operands])
    return Results(final, (), max_steps)


def _unrolled(iteration: Iteration, controls: Variables, operands: Variables) -> Variables | None:
    if (found := unroll.small_step(iteration.step, iteration.n_state, is_forward=True)) is None:
        return None
    inputs, (*update, watched) = found
    leaves = [x for entries in inputs for x in entries]
    step = freeze(leaves, [x for array in update for x in array.flat])
    op = Converge(step, freeze(leaves, list(watched.flat)), iteration.name)
    pairs = zip(operands, iteration.step.inputs, strict=True)
    columns = [x for var, like in pairs for x in unstack(pt.as_tensor(var)[None], like.type.shape)]
    results = iter(elemwise(op, *controls, *columns))
    final = [stack(list(islice(results, array.size)), array.shape) for array in update]
    return [var.squeeze(0) for var in (*final, *results)]
