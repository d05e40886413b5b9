"""Turn `Converge` into a loop that runs until the value and its derivatives have all settled."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from scalarscan._compat import Apply, Graph, Variable, ps
from scalarscan.autodiff.control_flow import extend_body, record
from scalarscan.autodiff.orders import Order, Orders, closure, highest
from scalarscan.autodiff.tangents import Tangents, differentiate
from scalarscan.ops.algebra import call, cast, constant, is_constant
from scalarscan.ops.dataflow import Positions, live_variables, positions
from scalarscan.ops.loop import Converge, ScalarLoop
from scalarscan.ops.primitives import MulAdd, is_float, nan_if
from scalarscan.ops.scope import Scope

#: A derivative's rounding noise is larger than its value's, and it must be able to settle anyway.
MIN_DERIVATIVE_RTOL_IN_EPS = 16
#: Rounding in large entries shakes small ones, by up to this many epsilons of the largest.
NOISE_IN_EPS = 1024

FALSE = constant(False, "bool")


@dataclass
class _Loop:
    """A loop under construction: its scope, and the update of each member of its state."""

    scope: Scope
    update: dict[Variable, Variable]


def _all(flags: list[Variable]) -> Variable:
    return reduce(partial(call, ps.and_), flags)


def _larger(a: Variable, b: Variable) -> Variable:
    return call(ps.switch, call(ps.lt, a, b), b, a)


def _within(before: Variable, after: Variable, tolerance: Variable) -> Variable:
    """Whether the change is at most `tolerance`, or is NaN."""
    if is_float(after.dtype):
        change = call(ps.abs, call(ps.sub, after, before))
    else:
        change = call(ps.sub, _larger(before, after), call(ps.minimum, before, after))
    return call(ps.invert, call(ps.gt, change, tolerance))


@differentiate.register
def converge_as_loop(
    op: Converge, node: Apply, inputs: list[Variable], d: Tangents, orders: Orders
) -> list[Variable]:
    max_steps, rtol, atol, init, arguments = op.split_inputs(inputs)
    body = extend_body(op.step, init, arguments, d, orders)
    scope, inner = body.scope, body.tangents
    rtol, atol = scope.capture(rtol), scope.capture(atol)
    before = inner.propagate(op.watch, [*record(body.state, inner), *body.parameters], orders)
    after = inner.propagate(op.watch, [*body.outputs, *body.parameters], orders)
    loop = _Loop(scope, {member: body.update[slot] for slot, member in body.state.items()})

    settled: dict[Order, Variable] = {}
    was_settled: dict[Order, Variable] = {}
    pairs = list(zip(before, after, strict=True))
    carried = closure(order for order, _ in body.state)
    for order in ((), *carried):
        # A derivative can rest by accident while those below it still move.
        flags = [settled[below] for below in ((), *closure([order])) if below != order]
        if not order:
            flags += [_value_steady(*pair, rtol, atol) for pair in pairs]
        elif moved := [pair for pair in pairs if inner.any_of(pair, (order,))]:
            steady = [
                _derivative_steady(loop, inner, *x, order, rtol, _may_cycle(op)) for x in moved
            ]
            is_noise = _is_noise(loop, inner, moved, order) if len(moved) > 1 else FALSE
            flags += _history(loop, call(ps.or_, _all(steady), is_noise), _delay(op))
        settled[order] = _all(flags)
        if closure([order]) != carried:
            # Other derivatives may keep the loop going, so this one is held once it has settled.
            was_settled[order] = scope.carry(FALSE)
            settled[order] = call(ps.or_, was_settled[order], settled[order])
            loop.update[was_settled[order]] = settled[order]

    results = dict(body.state)
    for (order, j), update in body.update.items():
        if order in was_settled:
            latch = results[order, j] = scope.carry(scope.init[body.state[order, j]])
            loop.update[latch] = call(ps.switch, was_settled[order], latch, update)

    until = _all([settled[order] for order in highest((), *carried)])
    updates = [loop.update[member] for member in scope.init]
    *finals, done = ScalarLoop.from_scope(max_steps, scope, [*updates, until], op.name)
    final = dict(zip(scope.init, finals, strict=True))
    done = call(ps.and_, done, call(ps.gt, max_steps, constant(0, "int64")))

    def has_settled(order: Order) -> Variable:
        return final[was_settled[order]] if order in was_settled else done

    outputs = {
        (order, j): call(nan_if, call(ps.invert, has_settled(order)), final[member])
        if order
        else final[member]
        for (order, j), member in results.items()
    }
    return [*record(outputs, d), has_settled(())]


def _delay(op: Converge) -> int:
    """The most steps that a change in the state or an input takes to reach the watched value.

    A derivative can rest for fewer steps than that and then move again.
    """

    def read(graph: Graph, outputs: Positions) -> Positions:
        return positions(graph.inputs, live_variables(graph, outputs))

    members = frozenset(range(op.n_state))
    watched = _watched_members(op)
    steps, reached = 1, read(op.step, watched)
    while (wider := read(op.step, (watched | reached) & members)) != reached:
        steps, reached = steps + 1, wider
    return steps


def _watched_members(op: Converge) -> Positions:
    results = frozenset(range(len(op.watch.outputs)))
    return positions(op.watch.inputs[: op.n_state], live_variables(op.watch, results))


def _history(loop: _Loop, flag: Variable, steps: int) -> list[Variable]:
    """`flag` in each of the last `steps` steps."""
    flags = [flag]
    for _ in range(steps - 1):
        earlier = loop.scope.carry(FALSE)
        loop.update[earlier] = flags[-1]
        flags.append(earlier)
    return flags


def _value_steady(before: Variable, after: Variable, rtol: Variable, atol: Variable) -> Variable:
    tolerance = call(ps.mul, rtol, call(ps.abs, cast(after, rtol.dtype)))
    if not is_constant(atol, 0):
        tolerance = call(ps.add, atol, tolerance)
    return _within(before, after, tolerance)


def _derivative_steady(
    loop: _Loop,
    d: Tangents,
    before: Variable,
    after: Variable,
    order: Order,
    rtol: Variable,
    may_cycle: bool,
) -> Variable:
    """Whether a derivative has stopped changing.

    Its change is compared with the largest size that it has had, because it may tend to zero.
    """
    before, after = d.or_zero(before, order), d.or_zero(after, order)
    largest = loop.scope.carry(constant(0, after.dtype))
    size, infinity = call(ps.abs, after), constant(np.inf, after.dtype)
    is_infinite = call(ps.eq, size, infinity) if may_cycle else FALSE
    loop.update[largest] = call(ps.switch, is_infinite, largest, _larger(largest, size))
    floor = constant(MIN_DERIVATIVE_RTOL_IN_EPS * np.finfo(after.dtype).eps, after.dtype)
    steady = _within(before, after, call(ps.mul, _larger(rtol, floor), loop.update[largest]))
    if not may_cycle:
        return steady
    # A value that flips between neighbouring floats shakes a small derivative by more than that.
    earlier = loop.scope.carry(constant(np.nan, after.dtype))
    loop.update[earlier] = before
    noise = constant(np.sqrt(np.finfo(after.dtype).eps), after.dtype)
    is_small = _within(before, after, call(ps.mul, noise, loop.update[largest]))
    steady = call(ps.or_, steady, call(ps.and_, call(ps.eq, after, earlier), is_small))
    # At a repelling fixed point the derivative grows until it overflows, which is not settling. A
    # derivative that is truly infinite gets there in one step, without having been huge.
    was_huge = call(ps.gt, largest, constant(np.sqrt(np.finfo(after.dtype).max), after.dtype))
    return call(ps.and_, steady, call(ps.invert, call(ps.and_, is_infinite, was_huge)))


def _is_noise(
    loop: _Loop, d: Tangents, pairs: list[tuple[Variable, Variable]], order: Order
) -> Variable:
    """Whether the derivatives of several entries change only by rounding, and by no less."""
    slopes = [(d.or_zero(before, order), d.or_zero(after, order)) for before, after in pairs]
    add, dtype = partial(call, ps.add), slopes[0][1].dtype
    change = reduce(add, (call(ps.abs, call(ps.sub, *pair)) for pair in slopes))
    size = reduce(add, (call(ps.abs, after) for _, after in slopes))
    earlier, largest = (loop.scope.carry(constant(x, dtype)) for x in (np.inf, 0))
    loop.update |= {earlier: change, largest: _larger(largest, size)}
    noise = call(ps.mul, constant(NOISE_IN_EPS * np.finfo(dtype).eps, dtype), largest)
    return call(ps.and_, call(ps.ge, change, earlier), call(ps.lt, change, noise))


def _may_cycle(op: Converge) -> bool:
    """Whether the watched value feeds back into the step, unlike a running sum or product."""
    for member in (op.step.inputs[j] for j in _watched_members(op)):
        uses = [node for node in op.step.toposort() for var in node.inputs if var is member]
        if len(uses) != 1 or not isinstance(uses[0].op, ps.Add | ps.Sub | ps.Mul | MulAdd):
            return True
        if uses[0].outputs[0] not in op.step.outputs:
            return True
    return False
