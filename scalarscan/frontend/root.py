"""Roots by Newton's method, differentiated by the implicit function theorem."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.autodiff.derivative import Derivative
from scalarscan.frontend.dtypes import Kind, join
from scalarscan.frontend.functions import custom_derivative
from scalarscan.frontend.loops import while_loop
from scalarscan.frontend.options import (
    OnMaxSteps,
    check_on_max_steps,
    exhaustion_message,
    guard,
    integer,
    tolerances,
)
from scalarscan.frontend.trace import Trace
from scalarscan.ops.block import Block
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.graph import freeze
from scalarscan.ops.primitives import is_float

#: The value and the slope of the function at a point.
type Linearize = Callable[[Variable], list[Variable]]

#: The factor by which bisection moves towards an end that is 0 or infinite.
LEAP = 256


def root(
    f: Callable[[Any], Any],
    x0: Any,
    *,
    bracket: tuple[Any, Any] | None = None,
    rtol: Any = None,
    atol: Any = 0,
    max_steps: Any = 100,
    on_max_steps: OnMaxSteps = "nan",
) -> Variable:
    """For each element, an `x` with ``f(x) = 0``, by Newton's method from `x0`.

    Its derivatives in the tensors that `f` closes over follow from the implicit function theorem,
    whatever steps were taken. Those in `x0` and `bracket` are zero.

    Parameters
    ----------
    f
        An elementwise function of one float.
    x0
        Where to start.
    bracket
        A pair ``(lo, hi)`` across which `f` changes sign. The search stays inside it, and bisects
        where Newton's step would leave it or gain too little.
    rtol, atol
        The search ends with a step of at most ``atol + rtol * abs(x)``, as in `converge`.
    max_steps, on_max_steps
        As in `while_loop`. An element whose bracket holds no root counts as exhausted.
    """
    with Trace("root") as trace:
        check_on_max_steps(trace.name, on_max_steps)
        if bracket is not None and not (isinstance(bracket, tuple | list) and len(bracket) == 2):
            raise TypeError(f"{trace.role('bracket')} must be a pair (lo, hi), got {bracket!r}.")
        points = [trace.tensor(x0, trace.role("x0"))]
        points += [trace.tensor(end, trace.role("bracket")) for end in bracket or ()]
        kind, function, parameters = _trace_function(trace, f, points)
        points = [var.astype(kind.dtype) for var in points]
        limit = integer(trace, max_steps, "max_steps", signed=False)
        controls = [*tolerances(trace, rtol, atol, kind.dtype), limit]
        n = len(parameters)

        def at(x: Variable, args: tuple[Variable, ...], *orders: tuple[int, ...]) -> list[Variable]:
            return elemwise(Derivative(function, orders), x, *args[:n])

        def search(*args: Variable) -> tuple[Variable, Variable]:
            method = _newton if bracket is None else _safeguarded_newton
            return method(lambda x: at(x, args, (), (0,)), *args[n:])

        def implicit(i: int) -> Callable[..., Any]:
            def partial(found: tuple[Variable, Variable], *args: Variable) -> tuple[Any, bool]:
                if i >= n or not is_float(args[i].dtype):
                    return 0, False
                in_x, in_parameter = at(found[0], args, (0,), (i + 1,))
                return -in_parameter / in_x, False

            return partial

        args = [*parameters, *points, *controls]
        found = custom_derivative(search, *map(implicit, range(len(args))))(*args)
        x, failed = trace.read(found, "f")
        message = exhaustion_message(trace.name, f)
        if bracket is not None:
            message += " This also happens if f has the same sign at both ends of the bracket."
        return trace.finish(guard([x], failed, on_max_steps, message), [kind])[0]


def _trace_function(
    outer: Trace, f: Callable[[Any], Any], points: list[Variable]
) -> tuple[Kind, Block, list[Variable]]:
    """The kind of the root, `f` as an Op of ``(x, *parameters)``, and the parameters."""
    kind = join(Kind.weak_like("float64"), *map(outer.kind, points))
    with Trace(outer.name) as trace:
        while True:
            x = trace.dummy(kind, "x")
            value = trace.tensor(trace.call("f", f, x), f"The result of {trace.role('f')}")
            if not is_float(value.dtype):
                raise TypeError(
                    f"{trace.role('f')} must return a float, got {value.dtype}. To solve "
                    "g(x) = y, return g(x) - y."
                )
            if (widened := join(kind, trace.kind(value))) == kind:
                break
            kind = widened
        outputs = trace.read_as([value], [kind], "f")
        closed_over = trace.closed_over(outputs)
        function = Block(freeze([*trace.read([x]), *closed_over], outputs), "f")
        return kind, function, [trace.outside(var) for var in closed_over]


class _Search(NamedTuple):
    x: Variable
    step: Variable
    value: Variable
    found: Variable


def _newton(
    linearize: Linearize, x0: Variable, rtol: Variable, atol: Variable, max_steps: Variable
) -> tuple[Variable, Variable]:
    noise = float(np.sqrt(np.finfo(x0.dtype).eps))

    def advance(old: _Search) -> _Search:
        value, slope = linearize(old.x)
        step = pt.switch(pt.eq(value, 0), 0, value / slope)
        x = old.x - step
        # Rounding in f can keep tiny steps from shrinking: f is then flat, or they cross the root.
        is_flat = pt.eq(value, old.value) & pt.eq(step, old.step)
        stalls = is_flat | ((pt.sign(value) * old.value < 0) & (abs(step) >= abs(old.step)))
        found = (abs(step) <= atol + rtol * abs(x)) | (stalls & (abs(step) < noise * abs(x)))
        found &= pt.eq(value, 0) | pt.isfinite(slope)
        return _Search(x, step, value, found & pt.isfinite(x))

    last = while_loop(
        lambda search: ~search.found & pt.isfinite(search.x),
        advance,
        _Search(x0, pt.zeros_like(x0), pt.zeros_like(x0), np.False_),
        max_steps=max_steps,
        on_max_steps="last",
    )
    return last.x, ~last.found


class _BracketedSearch(NamedTuple):
    x: Variable
    #: The ends of the bracket, by the sign of f at each.
    negative: Variable
    positive: Variable
    step: Variable
    older_step: Variable
    value: Variable
    found: Variable


def _safeguarded_newton(
    linearize: Linearize,
    x0: Variable,
    lo: Variable,
    hi: Variable,
    rtol: Variable,
    atol: Variable,
    max_steps: Variable,
) -> tuple[Variable, Variable]:
    def advance(old: _BracketedSearch) -> _BracketedSearch:
        value, slope = linearize(old.x)
        negative = pt.switch(value < 0, old.x, old.negative)
        positive = pt.switch(value < 0, old.positive, old.x)
        low, high = pt.minimum(negative, positive), pt.maximum(negative, positive)
        newton = old.x - value / slope
        helps = (low <= newton) & (newton <= high) & (2 * abs(newton - old.x) <= old.older_step)
        x = pt.switch(helps & pt.isfinite(slope) & pt.isfinite(newton), newton, _middle(low, high))
        x = pt.switch(pt.eq(value, 0), old.x, pt.switch(pt.isnan(value), np.nan, x))
        step = abs(x - old.x)
        found = step <= atol + rtol * abs(x)
        return _BracketedSearch(x, negative, positive, step, old.step, value, found)

    at_lo, at_hi = linearize(lo)[0], linearize(hi)[0]
    on_end = pt.eq(at_lo, 0) | pt.eq(at_hi, 0)
    changes_sign = pt.sign(at_lo) * pt.sign(at_hi) <= 0
    inside = pt.clip(x0, pt.minimum(lo, hi), pt.maximum(lo, hi))
    start = _BracketedSearch(
        pt.switch(on_end, pt.switch(pt.eq(at_lo, 0), lo, hi), inside),
        pt.switch(at_lo < 0, lo, hi),
        pt.switch(at_lo < 0, hi, lo),
        abs(hi - lo),
        abs(hi - lo),
        pt.zeros_like(x0),
        on_end,
    )
    last = while_loop(
        lambda search: changes_sign & ~search.found & ~pt.isnan(search.x),
        advance,
        start,
        max_steps=max_steps,
        on_max_steps="last",
    )
    # A sign change can also be a pole, where f grows as the bracket closes.
    at_pole = abs(last.value) > 1e3 * (1 + pt.maximum(abs(at_lo), abs(at_hi)))
    return last.x, ~last.found | at_pole


def _middle(low: Variable, high: Variable) -> Variable:
    """The midpoint, or of the exponents if the ends differ by orders of magnitude."""
    small, large = pt.minimum(abs(low), abs(high)), pt.maximum(abs(low), abs(high))
    geometric = pt.switch(pt.eq(small, 0), large / LEAP, pt.sqrt(small) * pt.sqrt(large))
    size = pt.switch(pt.isinf(large), pt.maximum(small * LEAP, 1), geometric)
    is_wide = large > 4 * LEAP * small
    one_signed = pt.switch(low >= 0, size, pt.switch(high <= 0, -size, 0))
    return pt.switch(is_wide | pt.isinf(large), one_signed, low / 2 + high / 2)
