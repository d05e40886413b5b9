"""Tell a loop that has settled from one that stands still because its state has overflowed."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.subtensor import Subtensor

from scalarscan._compat import Constant, Variable, ancestors, ps
from scalarscan.frontend.steps import TracedStep
from scalarscan.ops.algebra import call, cast, constant
from scalarscan.ops.graph import captured, substitute
from scalarscan.ops.primitives import MulAdd, is_float

#: An infinite operand makes the result of each of these infinite.
_GROWING = (ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Abs, ps.Sqr, ps.Cast, MulAdd)
#: These Ops on whole arrays may pass an infinite entry on.
_PASSING = (Blockwise, DimShuffle, Dot, Subtensor, Sum)


def overflowed(step: TracedStep, watched: Variable, final: Sequence[Variable]) -> Variable:
    """Whether the watched value, or a member that it depends on, has become infinite.

    A sum settles at once when a denominator in its state overflows. But -inf may be the logarithm
    of a term that is zero, so it counts only in the watched value and in a divisor.
    """
    updates = dict(zip(step.state, step.update, strict=True))
    everything = list(ancestors([watched, *map(updates.get, _members_behind([watched], updates))]))
    divisors = _divisors(everything)
    # Testing a member costs an output of the loop. So a member is tested only if its overflow
    # could leave the watched value finite.
    hidden = _members_behind([x for var in everything for x in _absorbed_by(var)], updates)
    [next_watched] = substitute([watched], updates)
    shown = _shown_in([next_watched])
    # A divisor that is cast to float32 can overflow in the cast while the member stays finite.
    members = [
        x
        for x in hidden
        if not _is_counter(x, updates[x])
        and (updates[x] not in shown or divisors.get(x, x.dtype) != x.dtype)
    ]

    flag = constant(False, "bool")
    for var in dict.fromkeys([watched, *members]):
        if is_float(var.dtype):
            start, end = (
                substitute([var], dict(zip(step.state, values, strict=True)))[0]
                for values in (step.init, final)
            )
            size = call(ps.abs, end) if var is watched or var in divisors else end
            size = cast(size, "float32") if divisors.get(var) == "float32" else size
            is_infinite = call(ps.eq, size, constant(math.inf, size.dtype))
            flag = call(ps.or_, flag, call(ps.and_, is_infinite, call(ps.neq, start, end)))
    return flag


def any_overflowed(
    init: Mapping[Variable, Variable],
    update: Sequence[Variable],
    watched: Variable,
    final: Sequence[Variable],
) -> Variable:
    """The same test for a state of whole tensors, whose stand-ins are the keys of `init`."""
    updates = dict(zip(init, update, strict=True))
    members = _members_behind([watched], updates)
    divisors = _divisors(list(ancestors([watched, *map(updates.get, members)])))
    tested = [var for var in dict.fromkeys([watched, *members]) if is_float(var.dtype)]
    flag = pt.constant(np.False_)
    for var in tested:
        start, end = (
            graph_replace(var, dict(zip(init, values, strict=True)), strict=False)
            for values in (init.values(), final)
        )
        size = abs(end) if var is watched or var in divisors else end
        size = size.astype("float32") if divisors.get(var) == "float32" else size
        flag |= (pt.eq(size, math.inf) & pt.neq(start, end)).any()
    return disconnected_grad(flag)  # Its zero gradient would be float64, and widen the others.


def _op_of(var: Variable) -> Op | None:
    """The Op that makes a scalar or a tensor, or its scalar Op if it has one."""
    return getattr(var.owner_op, "scalar_op", var.owner_op)


def _members_behind(values: list[Variable], updates: dict[Variable, Variable]) -> list[Variable]:
    """The members that `values` depend on, in this step or through earlier ones."""
    sources = set(captured(values, ()))
    while wider := set(captured([updates[x] for x in sources & updates.keys()], ())) - sources:
        sources |= wider
    return [x for x in updates if x in sources]


def _absorbed_by(var: Variable) -> list[Variable]:
    """The operands that may be infinite while `var` is finite."""
    if not var.owner or _is_growing(var):
        return []
    return var.owner.inputs[isinstance(_op_of(var), ps.TrueDiv) :]


def _shown_in(values: list[Variable]) -> set[Variable]:
    """The variables that cannot be infinite while all `values` are finite."""
    return set(ancestors(values, [x for x in ancestors(values) if not _is_growing(x)]))


def _is_growing(var: Variable) -> bool:
    return isinstance(_op_of(var), _GROWING + _PASSING) and is_float(var.dtype)


def _is_counter(member: Variable, update: Variable) -> bool:
    """Whether each step adds a constant to `member` that is too small ever to overflow it."""
    match update.owner.inputs if isinstance(_op_of(update), ps.Add) else []:
        case [x, Constant() as stride] | [Constant() as stride, x]:
            return x is member and abs(float(stride.data)) < 2**64
    return False


def _divisors(everything: list[Variable]) -> dict[Variable, str]:
    """The values whose overflow would make a quotient zero, each with the narrowest such dtype."""
    quotients = [x for x in everything if isinstance(_op_of(x), ps.TrueDiv | ps.Reciprocal)]
    return {
        var: dtype
        for dtype in ("float64", "float32")
        for var in _shown_in([x.owner.inputs[-1] for x in quotients if x.dtype == dtype])
    }
