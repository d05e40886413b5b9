"""Tell a loop that has settled from one that stands still because its state has overflowed."""

import math
from collections.abc import Sequence

from scalarscan._compat import Variable, ancestors, ps
from scalarscan.frontend.steps import Step
from scalarscan.ops.algebra import call, cast, constant, op_of
from scalarscan.ops.graph import captured, substitute
from scalarscan.ops.primitives import MulAdd, is_float

#: An infinite operand makes the result of each of these infinite.
_GROWING = (ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Abs, ps.Sqr, ps.Cast, MulAdd)


def overflowed(step: Step, watched: Variable, final: Sequence[Variable]) -> Variable:
    """Whether the watched value, or a member that it depends on, has become infinite.

    A sum settles at once when a denominator in its state overflows. But -inf may be the logarithm
    of a term that is zero, so it counts only in the watched value and in a divisor.
    """
    updates = dict(zip(step.state, step.update, strict=True))
    sources = set(captured([watched], ()))
    while wider := set(captured([updates[x] for x in sources & updates.keys()], ())) - sources:
        sources |= wider
    members = [x for x in step.state if x in sources]
    divisors = _divisors([watched, *(updates[x] for x in members)])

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


def _divisors(expressions: Sequence[Variable]) -> dict[Variable, str]:
    """The values whose overflow would make a quotient zero, each with the narrowest such dtype."""
    everything = list(ancestors(expressions))
    quotients = [x for x in everything if isinstance(op_of(x), ps.TrueDiv | ps.Reciprocal)]
    others = {x for x in everything if not isinstance(op_of(x), _GROWING)}
    return {
        var: dtype
        for dtype in ("float64", "float32")
        for var in ancestors([x.owner.inputs[-1] for x in quotients if x.dtype == dtype], others)
    }
