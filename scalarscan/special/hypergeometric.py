"""Gauss's hypergeometric function"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import cond, custom_derivative, fori_loop, while_loop
from scalarscan.frontend.trace import traced_once
from scalarscan.special.common import in_float64
from scalarscan.special.hypergeometric_equation import (
    TINY, Equation, Point, advance, descend, fixed, from_zero, reach, toward_one, unknown_derivatives,
)

#: The search for a route ends at this estimate of the relative error.
GOOD_ERROR = 1e-12
#: With a larger estimate on every route the result is NaN.
MAX_ERROR = 1e-9


def hyp2f1(a: Any, b: Any, c: Any, z: Any) -> Variable:
    return in_float64(_hyp2f1, a, b, c, z)


class _Route(IntEnum):
    CONTINUATION = 0
    DEGREE = 1
    PLAIN_SERIES = 2
    LONG_SERIES = 3
    LIFT_A = 4
    LIFT_B = 5


class _Parameter(NamedTuple):
    value: Any
    low: Any = 0.0


class _Form(NamedTuple):
    a: _Parameter
    b: _Parameter
    c: Variable
    s: Variable
    power: Variable
    at: Point
    log_y: Variable


class _Estimate(NamedTuple):
    value: Any
    error: Any


def _pick(test: Variable, first: Any, second: Any) -> Any:
    if isinstance(first, tuple):
        return type(first)(*(_pick(test, *pair) for pair in zip(first, second, strict=True)))
    return first if first is second else pt.switch(test, first, second)


def _difference(x: Variable, y: Variable) -> _Parameter:
    value = x - y
    rounded_y = x - value
    return _Parameter(value, fixed((x - (value + rounded_y)) + (rounded_y - y)))


def _from_pole(x: Variable) -> Variable:
    return abs(x - pt.minimum(pt.round(x), 0))


def _form(a, b, c, z, use_pfaff, use_other) -> _Form:
    log_y = pt.log1p(-z)
    y = pt.reciprocal(1 - z)
    c_less_b = _difference(c, b)
    pfaff = _Form(_Parameter(a), c_less_b, c, b - a, a, Point(pt.switch(z < -1, 1 - y, -z * y), y), -log_y)
    c_less_a = _difference(c, a)
    s = (c_less_a.value - b) + c_less_a.low
    own = _Form(_Parameter(a), _Parameter(b), c, s, 0.0, Point(z, 1 - z), log_y)
    first = _pick(use_pfaff, pfaff, own)
    second = first._replace(
        a=c_less_a, b=_pick(use_pfaff, _Parameter(b), c_less_b), s=-first.s, power=pt.switch(use_pfaff, b, s)
    )
    def cost(form):
        return abs(form.a.value * form.b.value)
    prefers_second = cost(second) < cost(first)
    is_second = ~_is_quick(first.a.value, first.b.value, c, first.s) & (prefers_second | _is_quick(second.a.value, second.b.value, c, second.s))
    return _pick(pt.neq(is_second, use_other) & (_from_pole(c) > 0), second, first)


def _is_quick(a, b, c, s):
    return (s > 20) & (c > 0) & (reach(a, b, c, pt.switch(a * b < 0, 3, 20)) > 1)


def _evaluate(form: _Form, n: Variable, is_long: Variable, is_one: Variable) -> _Estimate:
    (a, a_low), (b, b_low), c, s, power, at, log_y = form
    x, y = at
    lifted = Equation(a + n + a_low, b, c + n, s)
    a_low = pt.switch(n > 0, 0, a_low)

    one_sign = (lifted.a * b >= 0) & (lifted.c > 0)
    x0 = reach(lifted.a, b, lifted.c, pt.switch(is_long | one_sign, 100, 2.5))
    cap = pt.switch(is_long, pt.switch(x < 0.97, 0.97, 0.8), pt.switch(x < 0.75, 0.75, 0.6))
    x0 = pt.minimum(x0, pt.switch(_is_quick(*lifted), 1, cap))
    is_direct = (x <= x0) | is_one
    start = _pick(is_direct, _pick(is_one, Point(0.0, 1.0), at), Point(x0, 1 - x0))
    y0 = pt.minimum(
        reach(lifted.a, b, 1 + abs(s), 1.5), reach(lifted.a + s, b + s, 1 + abs(s), 1.5)
    )
    y0 = pt.minimum(y0, 1 - pt.maximum(x0, 0.6))
    is_close = ~is_direct & (y < 0.7 * y0)
    end = _pick(is_close, Point(1 - y0, y0), _pick(is_one, start, at))

    solution = advance(lifted, from_zero(lifted, start, a_low, b_low), start, end)
    solution, exponent = cond(
        is_close,
        lambda: toward_one(lifted, solution, y0, y, pt.maximum(log_y, -1e100)),
        lambda: (solution, 0.0),
    )
    jet, error, drift, log_scale = descend(Equation(a, b, c, s), solution, at, n)

    power = power + exponent
    root = pt.exp(0.5 * (log_scale + pt.switch(y > 0, power * log_y, 0)))
    value = jet.value * root * root * pt.switch(y > 0, 1, _zero_to_the(power))
    rate = 1 + abs(s) + pt.sqrt(abs(a * b * y) / (abs(x) + TINY))
    size = abs(jet.value) + 1e-3 * abs(jet.slope) * pt.minimum(abs(x) / (y + TINY), 1)
    return _Estimate(value, fixed(drift + (abs(error.value) + abs(error.slope) / rate) / size))


def _zero_to_the(power: Variable) -> Variable:
    return custom_derivative(
        lambda p: pt.switch(p > 0, 0.0, pt.switch(p < 0, np.inf, 1.0)),
        lambda _, p: pt.switch(p > 0, 0.0, -np.inf),
    )(power)


def _attempt(a, b, c, z, attempt) -> _Estimate:
    route, use_other = attempt // 2, pt.eq(attempt % 2, 1)
    is_plain, by_degree = pt.eq(route, _Route.PLAIN_SERIES.value), pt.eq(route, _Route.DEGREE.value)
    is_lifted = route >= _Route.LIFT_A.value
    form = _form(a, b, c, z, (z < 0) & ~is_plain, use_other)
    p, q = form.a.value, form.b.value
    b_is_nearer = (_from_pole(q) < _from_pole(p)) | (pt.eq(_from_pole(q), _from_pole(p)) & (q > p))
    swap = pt.switch(by_degree, b_is_nearer, pt.eq(route, _Route.LIFT_B.value))
    form = _pick(swap, form._replace(a=form.b, b=form.a), form)
    p = form.a.value
    n = fixed(pt.maximum(pt.switch(by_degree, -pt.round(p), pt.switch(is_lifted, pt.ceil(-c), 0)), 0))
    is_long = is_plain | pt.eq(route, _Route.LONG_SERIES.value)
    is_split = by_degree & (_from_pole(p) < 1e-3)

    def run(i, state):
        is_last = pt.eq(i, 2)
        is_frozen = is_split & (i > 0)
        motion = pt.switch(is_frozen, p - fixed(p), 0)
        held = form._replace(a=form.a._replace(value=p - motion), s=form.s + motion)
        is_one = is_split & is_last & pt.eq(p + n + form.a.low, 0)
        value, error = _evaluate(held, pt.switch(is_last, n, 0), is_long, is_one)
        change = state.value - value
        change = pt.switch(pt.eq(change, 0), change, unknown_derivatives(p - fixed(p), np.True_))
        return _Estimate(pt.switch(pt.eq(i, 1), change, state.value + value), error)

    applies = pt.switch(is_plain, (z < 0) & (z > -0.97), pt.switch(is_lifted, (c < 0) & (_from_pole(c) > 0), ~by_degree | is_split | (n > 0))) & (n < 1e4)
    return fori_loop(pt.switch(applies, pt.switch(is_split, 0, 2), 3), 3, run, _Estimate(0.0, np.inf))


def _search(a, b, c, z) -> Variable:
    def step(state):
        attempt, best = state
        found = _attempt(a, b, c, z, attempt)
        return attempt + 1, _pick(found.error < best.error, found, best)

    _, best = while_loop(
        lambda state: (state[1].error > GOOD_ERROR) & (state[0] < 2 * len(_Route)), step, (0, _Estimate(0.0, np.inf))
    )
    return pt.switch(best.error <= MAX_ERROR, best.value, np.nan * (a + b + c + z))


@traced_once
def _function(a: Variable, b: Variable, c: Variable, z: Variable) -> Variable:
    def ends_series(p):
        return pt.eq(_from_pole(p), 0) & (p >= c)

    is_pole = pt.eq(_from_pole(c), 0)
    swap = is_pole & ends_series(b) & ~(ends_series(a) & (a > b))
    a, b = pt.switch(swap, b, a), pt.switch(swap, a, b)
    is_finite = (abs(a) < np.inf) & (abs(b) < np.inf)
    is_regular = is_finite & (abs(c) < np.inf) & (z <= 1) & (~is_pole | ends_series(a) | pt.eq(z, 0))

    def edge():
        undefined = np.nan * (a + b + c + z)
        pole = np.inf + unknown_derivatives(a + b + c + z, np.True_)
        other = pt.switch(is_finite & is_pole & (z <= 1), pole, undefined)
        return pt.switch(is_finite & pt.eq(c, np.inf) & (z <= 1) & (z > -np.inf), 1.0, other)

    return cond(is_regular, lambda: _search(unknown_derivatives(a, is_pole), b, c, z), edge)


def _with_slopes(a, b, c, z, order):
    def slope(_, a, b, c, z):
        return a * b / c * _with_slopes(a + 1, b + 1, c + 1, z, order - 1)
    if not order:
        return _function(a, b, c, z)
    return custom_derivative(_function, None, None, None, slope)(a, b, c, z)


@traced_once
def _hyp2f1(a: Variable, b: Variable, c: Variable, z: Variable) -> Variable:
    return _with_slopes(a, b, c, z, 2)
