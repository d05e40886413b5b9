"""Follow F(a, b; c; x) along its differential equation (DLMF 15.10.1), for x in [0, 1].

`from_zero` sums the power series for as far as that is well conditioned, `advance` goes on by
Taylor steps, and `toward_one` covers the rest at once with the two solutions about x = 1. `descend`
moves the parameters instead of x. All are linear, so the rounding error travels with the solution
as a second one, which shows by how much it has grown.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import converge, custom_derivative, fori_loop, while_loop
from scalarscan.ops.primitives import stop_gradient
from scalarscan.ops.tensors import elemwise
from scalarscan.special.common import polynomial

#: The rounding error of a sum, as a share of the sum of its terms' sizes.
ROUNDING = 2 * float(np.finfo("float64").eps)
#: A series ends with a term that is this small beside the sum of their sizes.
NEGLIGIBLE = 1e-17
MAX_TERMS = 5_000
MAX_STEPS = 1_000
TINY = 1e-300

#: ``expm1(t) / t`` for ``|t| < 1/2``.
_EXPREL = [1 / math.factorial(n + 1) for n in range(17)]


class Equation(NamedTuple):
    a: Variable
    b: Variable
    c: Variable
    #: c - a - b, from the parameters before any transformation rounded them.
    s: Variable


class Point(NamedTuple):
    """x and y = 1 - x, each with its own relative precision."""

    x: Variable
    y: Variable


class Jet(NamedTuple):
    """A function, and 1 - x times its derivative."""

    value: Any
    slope: Any


class Solution(NamedTuple):
    """F is ``exp(log_scale) * jet``, with an error of about ``error`` plus ``drift * jet``."""

    jet: Jet
    error: Jet
    drift: Any
    log_scale: Any


def fixed(x: Variable) -> Variable:
    """`x` without derivatives, for a choice on which the result does not depend."""
    return elemwise(stop_gradient, x)[0]


def unknown_derivatives(x: Variable, where: Variable) -> Variable:
    """`x`, with NaN derivatives `where` that holds, but only in the variables that move it."""
    return pt.switch(where, custom_derivative(lambda x: x, lambda _, x: np.nan * x)(x), x)


def reach(a: Variable, b: Variable, c: Variable, n: Any) -> Variable:
    """The x up to which the terms of F(a, b; c; x) shrink from about the n-th on."""
    return fixed(n * (abs(c) + n) / ((abs(a) + n) * (abs(b) + n)))


def _rounded(before: Solution, jet: Jet, error: Jet, size: Jet) -> Solution:
    """The solution after a step that summed terms of the given total `size`."""
    lost = Jet(ROUNDING * size.value + TINY, ROUNDING * size.slope)
    # Across the solution, on the side where the error already is, so that the two cannot cancel.
    side = pt.switch(jet.value * error.slope < jet.slope * error.value, -1.0, 1.0)
    error = Jet(
        error.value + side * pt.switch(jet.slope < 0, lost.value, -lost.value),
        error.slope + side * pt.switch(jet.value < 0, -lost.slope, lost.slope),
    )
    along = lost.value * size.slope / (abs(jet.value) * size.slope + abs(jet.slope) * size.value + TINY)
    norm = abs(jet.value) + abs(jet.slope) + TINY
    shrink = fixed(pt.switch((norm > 1e-20) & (norm < 1e20), 1, pt.reciprocal(norm)))
    return Solution(
        Jet(jet.value * shrink, jet.slope * shrink),
        Jet(error.value * shrink, error.slope * shrink),
        before.drift + along,
        before.log_scale - pt.log(shrink),
    )


def from_zero(equation: Equation, at: Point, a_low: Variable, b_low: Variable) -> Solution:
    """The power series (DLMF 15.2.1). `a_low` and `b_low` are what rounding took from a and b."""
    a, b, c, _ = equation

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        n, term, total, size, bound, peak, _ = state
        upper_a, upper_b = a + n + a_low, b + n + b_low
        # A polynomial ends before a pole in c (DLMF 15.2.5).
        inverse = pt.switch(pt.eq(c + n, 0), 0, pt.reciprocal(c + n))
        slope = term * (upper_a * upper_b * inverse)
        stride = at.x * (1 / (n + 1))
        term = slope * stride
        # A factor near 0 ends the series but not its derivatives, so the bound leaves it out.
        ratio = pt.maximum(abs(upper_a), 1) * pt.maximum(abs(upper_b), 1) * abs(inverse * stride)
        bound = bound * ratio
        peak = pt.maximum(peak, bound)
        return (
            n + 1,
            term,
            Jet(total.value + term, total.slope + slope),
            Jet(size.value + abs(term), size.slope + abs(slope)),
            bound,
            peak,
            # For c < 0 the terms can fade and then grow again, from n = -c on.
            (bound * n > NEGLIGIBLE * peak) | (ratio > 1) | ((c + n < 1) & (bound > 0)) | (n < 3),
        )

    start = Jet(1.0, 0.0)
    n, _, total, size, *_ = while_loop(
        lambda state: state[-1], step, (0.0, 1.0, start, start, 1.0, 0.0, True), max_steps=MAX_TERMS
    )
    # Each term carries the rounding of all before it.
    spread = 0.25 * pt.sqrt(n)
    size = Jet(size.value * spread, size.slope * abs(at.y) * spread)
    return _rounded(Solution(start, start, 0.0, 0.0), Jet(total.value, total.slope * at.y), Jet(0.0, 0.0), size)


def _step_length(equation: Equation, at: Point) -> Variable:
    """Half the radius of convergence, or less if the Taylor series would cancel."""
    a, b, c, s = equation
    x, y = at
    frequency = pt.sqrt(abs(a * b) * x * y)
    damping = abs(c * y + (s - 1) * x)
    slow_rate = frequency * pt.minimum(1, 2 * frequency / (damping + TINY))
    # The fast solution enters only through rounding, so its terms may grow far more.
    fast_rate = abs(c) * y + abs(s) * x
    rate = pt.maximum(pt.maximum(slow_rate / 2.5, fast_rate / 16), 2 * pt.maximum(x, y))
    return fixed(x * y / rate)


def _taylor_step(equation: Equation, solution: Solution, at: Point, h: Variable) -> Solution:
    """From x to x + h. The terms are ``F^(k) h^(k-1) / (k-1)!``, by DLMF 15.10.1 and Leibniz."""
    a, b, c, s = equation
    x, y = at
    stride = h / (x * y)
    damping, skew = (c * y + (s - 1) * x) * stride, (y - x) * stride

    def add_term(state: tuple[Any, ...]) -> tuple[Any, ...]:
        k, size, *series = state
        back, own = (a + k) * (b + k) * stride, damping + k * skew
        share, next_share = 1 / (k + 1), h * (1 / (k + 2))
        updated = []
        for total, earlier, term in series:
            slope = (back * earlier - own * term) * share
            total = Jet(total.value + slope * next_share, total.slope + slope)
            updated.append((total, term * (h * share), slope))
        added = abs(updated[0][2])
        return k + 1, Jet(size.value + added * abs(next_share), size.slope + added), *updated

    def start(jet: Jet) -> tuple[Any, ...]:
        slope = jet.slope / y
        return Jet(jet.value + h * slope, slope), jet.value, slope

    def watch(state: tuple[Any, ...]) -> Variable:
        # This changes by an irrational mix of two terms, since one alone can be 0 by accident.
        total, _, term = state[2]
        return total.slope + term * math.sqrt(0.1)

    first = abs(solution.jet.slope / y)
    size = Jet(abs(solution.jet.value) + abs(h) * first, first)
    _, size, (total, *_), (error, *_) = converge(
        add_term,
        (0.0, size, start(solution.jet), start(solution.error)),
        watch=watch,
        rtol=ROUNDING / 2,
        max_steps=MAX_TERMS,
    )
    return _rounded(solution, *(Jet(f, slope * (y - h)) for f, slope in (total, error, size)))


def advance(equation: Equation, solution: Solution, start: Point, end: Point) -> Solution:
    """Carry `solution` from `start` to `end` by Taylor steps."""

    def remaining(at: Point) -> Variable:
        return pt.switch(end.x < 0.5, end.x - at.x, at.y - end.y)

    def step(state: tuple[Solution, Point, Variable]) -> tuple[Solution, Point, Variable]:
        solution, at, _ = state
        longest = _step_length(equation, at)
        h = pt.minimum(longest, remaining(at))
        solution = _taylor_step(equation, solution, at, h)
        goes_on = (longest < remaining(at)) & (solution.drift < 1)
        return solution, Point(at.x + h, at.y - h), goes_on

    state = solution, start, remaining(start) > 0
    return while_loop(lambda state: state[-1], step, state, max_steps=MAX_STEPS)[0]


def descend(equation: Equation, solution: Solution, at: Point, n: Variable) -> Solution:
    """From F(a + n, b; c + n; x) to F(a, b; c; x), by DLMF 15.5.1 and 15.5.8."""
    a, b, c, _ = equation
    x, y = at

    def step(i: Variable, solution: Solution) -> Solution:
        k = n - 1 - i
        inverse = pt.reciprocal(c + k)
        shared, gain = b * x * inverse, (a + k) * inverse

        def lowered(jet: Jet) -> Jet:
            value = (1 - shared) * jet.value + x * inverse * jet.slope
            return Jet(value, gain * (b * y * jet.value + x * jet.slope))

        value, slope = abs(solution.jet.value), abs(x * solution.jet.slope)
        size = Jet(
            (1 + abs(shared)) * value + abs(inverse) * slope,
            abs(gain) * (abs(b * y) * value + slope),
        )
        return _rounded(solution, lowered(solution.jet), lowered(solution.error), size)

    return fori_loop(0, n.astype("int64"), step, solution)


class _Sums(NamedTuple):
    """The sums of ``term`` and ``k * term`` at the point of matching and at the end."""

    here: Any = 0.0
    here_moment: Any = 0.0
    there: Any = 0.0
    there_moment: Any = 0.0

    def plus(self, k: Variable, term: Variable, power: Variable) -> "_Sums":
        return _Sums(*(total + term * w for total, w in zip(self, (1, k, power, k * power))))


def toward_one(
    equation: Equation, solution: Solution, y0: Variable, y: Variable, log_y: Variable
) -> tuple[Solution, Variable]:
    a, b, _, s = equation
    low, high = pt.switch(s < 0, s, 0), pt.switch(s < 0, 0, s)
    gap = high - low
    m = fixed(pt.round(gap))
    offset = gap - m
    log_y0 = pt.log(y0)
    r, log_r = y / y0, log_y - log_y0

    def head_step(i: Variable, state: tuple[Any, ...]) -> tuple[Any, ...]:
        term, power, sums, size = state
        k = i.astype("float64")
        divisor = (k + 1) * pt.switch(k + 1 < m, k + 1 - gap, 1)
        following = term * ((a + low + k) * (b + low + k) * y0 * pt.reciprocal(divisor))
        return following, power * r, sums.plus(k, term, power), size + abs(term)

    count = pt.switch(m < MAX_TERMS, m, 0).astype("int64")
    link, r_m, head, head_size = fori_loop(0, count, head_step, (1.0, 1.0, _Sums(), 0.0))

    alpha, beta = a + high, b + high

    def tail_step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        k, v, w, power, v_sums, w_sums, v_size, w_size, bound = state
        p, q, j = alpha + k, beta + k, k + 1
        inverse = pt.reciprocal(j + gap) * (y0 / j)
        v_next = v * (p * q * inverse)
        forcing = y0 * ((p - offset) * (q - offset) * w + (p + q - offset) * v)
        w = (forcing - (m + 2 * j) * v_next) * pt.reciprocal((m + j) * (j - offset))
        power = power * r
        bound = bound * ((abs(p) + 0.5) * (abs(q) + 0.5) * inverse)
        return (
            j, v_next, w, power, v_sums.plus(j, v_next, power), w_sums.plus(j, w, power),
            v_size + j * abs(v_next), w_size + abs(w), bound,
        )

    first = _Sums(1.0, 0.0, 1.0, 0.0)
    *_, v, w, v_size, w_size, _ = while_loop(
        lambda state: state[-1] > NEGLIGIBLE,
        tail_step,
        (0.0, 1.0, 0.0, 1.0, first, _Sums(), 0.0, 0.0, pt.switch(m < MAX_TERMS, 1.0, np.nan)),
        max_steps=MAX_TERMS,
    )

    r_gap = pt.exp(gap * log_r)
    width = pt.switch(offset < 0, -offset, offset)
    t = width * log_r
    logarithm = pt.switch(t > -0.5, log_r * polynomial(_EXPREL, t), pt.expm1(t) / width)
    logarithm = logarithm * pt.switch(offset < 0, r_gap, r_m)

    # Slopes are in -log(y), of y**low times the function.
    def jet(value: Variable, moment: Variable, exponent: Variable) -> Jet:
        return Jet(value, -(exponent * value + moment))

    u0 = jet(head.here + link * w.here, head.here_moment + link * (m * w.here + w.here_moment + v.here), low)
    v0 = jet(v.here, v.here_moment, high)
    tail = r_m * w.there + logarithm * v.there
    tail_moment = m * tail + r_m * w.there_moment + logarithm * v.there_moment + r_gap * v.there
    u1 = jet(head.there + link * tail, head.there_moment + link * tail_moment, low)
    v1 = jet(v.there, v.there_moment, high)
    inverse = pt.reciprocal(u0.value * v0.slope - u0.slope * v0.value)

    def weights(f: Jet) -> tuple[Variable, Variable]:
        return (f.value * v0.slope - f.slope * v0.value) * inverse, (f.slope * u0.value - f.value * u0.slope) * inverse

    f = solution.jet
    u_size = head_size + abs(link) * (w_size + 1 + v_size)
    u_lost = (abs(f.value) * (high * (1 + v_size) + v_size) + abs(f.slope) * (1 + v_size)) * abs(inverse)
    v_lost = (abs(f.slope) + abs(f.value) * (gap + 2)) * u_size * abs(inverse)

    def combined(of_u: Variable, of_v: Variable) -> Jet:
        return Jet(*(of_u * p + of_v * r_gap * q for p, q in zip(u1, v1)))

    of_u, of_v = weights(f)
    u_lost = u_lost + abs(of_u) * u_size * (abs(v0.slope) + gap * abs(v0.value)) * abs(inverse)
    size = Jet(*(u_lost * abs(p) + v_lost * r_gap * abs(q) for p, q in zip(u1, v1)))
    result = _rounded(solution, combined(of_u, of_v), combined(*weights(solution.error)), size)
    # A logarithm diverges like the least of powers.
    exponent = low - pt.switch(pt.eq(s, 0) & pt.neq(of_u, 0), TINY, 0)
    return result._replace(log_scale=result.log_scale - low * log_y0), exponent
