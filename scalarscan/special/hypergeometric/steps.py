"""Ways to reach F(a, b; c; x) in steps: from x = 0, from another x, or from other parameters."""

import math
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import converge, fori_loop, while_loop
from scalarscan.special.common import fixed
from scalarscan.special.hypergeometric.solution import (
    MAX_TERMS,
    NEGLIGIBLE,
    ONE,
    ROUNDING,
    TINY,
    ZERO,
    Equation,
    Jet,
    Point,
    Solution,
)

MAX_STEPS = 1_000

#: A Taylor step's terms may exceed their sum by exp(SLOW_GROWTH) for the slowly varying solution.
#: The fast solution cancels only where it is rounding noise, so it is allowed exp(FAST_GROWTH).
SLOW_GROWTH, FAST_GROWTH = 2.5, 16


class _PowerSeries(NamedTuple):
    n: Any
    term: Any
    total: Jet
    size: Jet
    #: `bound` bounds the term and its derivatives, and `bounds` is the sum of the bounds so far.
    bound: Any
    bounds: Any
    #: `faded` bounds what underflow has taken from the term, and `missed` from the sum.
    faded: Any
    missed: Any
    goes_on: Any


def from_zero(equation: Equation, at: Point, a_low: Variable, b_low: Variable) -> Solution:
    """Sum the power series (DLMF 15.2.1). `a_low` and `b_low` are rounding errors of a and b."""
    a, b, c, _ = equation
    # For c < 0 the terms can fade and grow again after n = -c, to about the size of the solution
    # x**(1 - c) y**s F(1 - a, 1 - b; 2 - c; x) times a power of c. The sum must not stop before.
    weight = abs(a) + abs(b) + 2
    may_return = c * pt.log(abs(at.x) / at.y) < 80 + weight * pt.log(weight + abs(c))
    min_terms = fixed(pt.switch(may_return, 1 - c, 0))

    def add_term(state: _PowerSeries) -> _PowerSeries:
        n, term, total, size, bound, bounds, faded, missed, _ = state
        p, q = a + n + a_low, b + n + b_low
        # At a pole in c the series is a polynomial that has ended (DLMF 15.2.5), so the term is 0.
        inverse = pt.reciprocal(pt.switch(pt.eq(c + n, 0), np.inf, c + n))
        stride = at.x * (1 / (n + 1))
        slope = term * (p * q * inverse)
        term = slope * stride
        # A zero p or q ends the series but not its derivatives, so the bound is kept away from 0.
        ratio = fixed((abs(p) + 0.0625) * (abs(q) + 0.0625) * abs(inverse * stride))
        bound = bound * ratio
        return _PowerSeries(
            n + 1,
            term,
            Jet(total.value + term, total.slope + slope),
            Jet(size.value + fixed(abs(term)), size.slope + fixed(abs(slope))),
            bound,
            bounds + bound,
            faded * ratio + 1e-280,
            missed + faded,
            (bound * (n + 1) > NEGLIGIBLE * bounds) | (ratio > 1) | (n < min_terms),
        )

    one = Jet(ONE, ZERO)
    start = _PowerSeries(ZERO, ONE, one, one, ONE, ZERO, ZERO, ZERO, True)
    end = while_loop(lambda state: state.goes_on, add_term, start, max_steps=MAX_TERMS)
    spread = 0.25 * pt.sqrt(end.n)  # Each term inherits the rounding errors of the earlier terms.
    size = Jet(end.size.value * spread, end.size.slope * at.y * spread)
    jet, exact = Jet(end.total.value, end.total.slope * at.y), Jet(ZERO, ZERO)
    return Solution(one, exact, ZERO, ZERO).moved(jet, Jet(end.missed, ZERO), size)


def _step_length(equation: Equation, at: Point) -> Variable:
    """Half the radius of convergence, or less if the Taylor series would cancel."""
    a, b, c, s = equation
    x, y = at
    # `slow` and `fast` bound the two roots of the characteristic equation, times x y.
    frequency = pt.sqrt(abs(a * b) * x * y)
    slow = frequency * pt.minimum(1, 2 * frequency / (abs(c * y + (s - 1) * x) + TINY))
    fast = abs(c) * y + abs(s) * x
    rate = pt.maximum(slow / SLOW_GROWTH, fast / FAST_GROWTH)
    return fixed(x * y / pt.maximum(rate, 2 * pt.maximum(x, y)))


class _TaylorSeries(NamedTuple):
    """The series of F(x + h) and of F'(x + h), with the latest term of each."""

    value: Variable
    derivative: Variable
    #: This term is one order behind `derivative_term`, because the recurrence needs two orders.
    value_term: Variable
    derivative_term: Variable


def _taylor_step(equation: Equation, solution: Solution, at: Point, h: Variable) -> Solution:
    """From x to x + h, by the recurrence that DLMF 15.10.1 gives when differentiated k times."""
    a, b, c, s = equation
    x, y = at
    stride = h / (x * y)
    damping, skew = (c * y + (s - 1) * x) * stride, (y - x) * stride

    def start(jet: Jet) -> _TaylorSeries:
        derivative = jet.slope / y
        return _TaylorSeries(jet.value + h * derivative, derivative, jet.value, derivative)

    def extend(series: _TaylorSeries, k: Variable) -> _TaylorSeries:
        value, derivative, earlier, latest = series
        term = (a + k) * (b + k) * stride * earlier - (damping + k * skew) * latest
        term = term * (1 / (k + 1))
        value = value + term * (h * (1 / (k + 2)))
        return _TaylorSeries(value, derivative + term, latest * (h * (1 / (k + 1))), term)

    def add_term(state: tuple[Any, ...]) -> tuple[Any, ...]:
        series, error, size, k = state
        series, error = extend(series, k), _TaylorSeries(*map(fixed, extend(error, k)))
        added = fixed(abs(series.derivative_term))
        size = Jet(size.value + added * fixed(abs(h) * (1 / (k + 2))), size.slope + added)
        return series, error, size, k + 1

    def watch(state: tuple[Any, ...]) -> Variable:
        # One term alone can be 0 by symmetry, so the watched value changes by a mix of two terms.
        return state[0].derivative + state[0].derivative_term * math.sqrt(0.1)

    first = fixed(abs(solution.jet.slope / y))
    size = Jet(fixed(abs(solution.jet.value) + abs(h) * first), first)
    init = start(solution.jet), start(solution.error), size, ZERO
    *sums, _ = converge(add_term, init, watch=watch, rtol=ROUNDING / 2, max_steps=MAX_TERMS)
    return solution.moved(*(Jet(each[0], each[1] * (y - h)) for each in sums))


def advance(equation: Equation, solution: Solution, start: Point, end: Point) -> Solution:
    """Carry `solution` from `start` up to `end`, by Taylor steps."""

    def remaining(at: Point) -> Variable:
        return pt.switch(end.x < 0.5, end.x - at.x, at.y - end.y)

    def step(state: tuple[Solution, Point, Variable]) -> tuple[Solution, Point, Variable]:
        solution, at, _ = state
        longest = _step_length(equation, at)
        h = pt.minimum(longest, remaining(at))
        solution = _taylor_step(equation, solution, at, h)
        goes_on = (longest < remaining(at)) & (solution.drift < np.inf)
        return solution, Point(at.x + h, at.y - h), goes_on

    init = solution, start, remaining(start) > 0
    return while_loop(lambda state: state[-1], step, init, max_steps=MAX_STEPS)[0]


def descend(equation: Equation, solution: Solution, at: Point, n: Variable) -> Solution:
    """From F(a + n, b; c + n; x) to F(a, b; c; x), by the contiguous relations of DLMF 15.5."""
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
        return solution.moved(lowered(solution.jet), lowered(solution.error), size)

    return fori_loop(0, n.astype("int64"), step, solution)
