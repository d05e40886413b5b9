"""Try routes to F(a, b; c; z) in turn, until the error estimate of one is small.

The first route suffices unless the equation's other solution outgrows F on the way, which needs
c < 0 or an F that is nearly a polynomial times a power of 1 - z. All routes run through one loop
and differ only in its arguments, so the kernel holds the code once.
"""

from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import cond, fori_loop
from scalarscan.frontend.state import pick
from scalarscan.special.common import fixed, with_derivatives_of, without_derivatives_in
from scalarscan.special.hypergeometric.near_one import matching_point, toward_one
from scalarscan.special.hypergeometric.polynomial import MAX_DEGREE, degree, polynomial
from scalarscan.special.hypergeometric.solution import (
    GOOD_ERROR,
    MAX_ERROR,
    MAX_TERMS,
    TINY,
    Equation,
    Estimate,
    Parameter,
    Point,
    best_of,
    difference,
    reach,
)
from scalarscan.special.hypergeometric.steps import advance, descend, from_zero

# Each route is tried in the form with the better series, and then in the other.
ROUTES = (
    CONTINUED,  # Sum the power series while it is well conditioned, then follow the equation.
    FROM_DEGREE_ZERO,  # Do the same with a negative `a` raised to about 0, then descend to `a`.
    WITHOUT_PFAFF,  # For z < 0, sum the power series in z itself.
    LONG_SERIES,  # Sum the power series as far as it converges at a fair rate.
    FROM_POSITIVE_C,  # Raise `a` and `c` together until c > 0, then descend.
    FROM_POSITIVE_C_BY_B,  # Raise `b` and `c` together until c > 0, then descend.
) = range(6)

#: The largest ``|x|`` to which a series that shrinks like ``x**n`` is summed.
LONG_REACH = 0.97
#: With a parameter this near to 0, -1, -2, ..., F counts as a polynomial.
NEAR_INTEGER = 1e-3


class Arguments(NamedTuple):
    """Arguments of F(a + k, b + k; c + k; z). k is kept apart so that c - a stays exact."""

    a: Variable
    b: Variable
    c: Variable
    z: Variable
    k: Variable


class _Form(NamedTuple):
    """``y**power * F(a, b; c; x)``"""

    a: Parameter
    b: Parameter
    c: Variable
    s: Variable
    power: Any
    at: Point
    log_y: Variable

    @property
    def equation(self) -> Equation:
        return Equation(self.a.value, self.b.value, self.c, self.s)

    def shifted(self, by: Variable) -> "_Form":
        """The form with `by` added to a, and s = c - a - b adjusted to match."""
        return self._replace(a=self.a._replace(value=self.a.value + by), s=self.s - by)

    def swapped(self, where: Variable) -> "_Form":
        return pick(where, self._replace(a=self.b, b=self.a), self)


def distance_to_pole(x: Variable) -> Variable:
    """The distance to the nearest of 0, -1, -2, ..."""
    return fixed(abs(x - pt.minimum(pt.round(x), 0)))


def _benign_reach(equation: Equation) -> Variable:
    """The x beyond which the power series cancels or, if its terms have one sign, grows huge."""
    a, b, c, _ = equation
    of_one_sign = pt.switch((a >= 0) & (b >= 0), np.inf, -pt.maximum(a, b))
    return reach(a, b, c, pt.clip(pt.switch(c > 0, of_one_sign, 0), 2.5, 100))


def _is_quick(equation: Equation) -> Variable:
    """Whether the power series converges in a few hundred terms even at x = 1."""
    a, b, c, s = equation
    return (s > 20) & (c > 0) & (2 * abs(a * b) < s * s) & (_benign_reach(equation) > 1)


def _form(arguments: Arguments, by_pfaff: Variable, is_other: Variable) -> _Form:
    """The better of two forms (DLMF 15.8.1), or else the other. `by_pfaff` uses z / (z - 1)."""
    a, b, c, z, k = arguments
    c_less_a, c_less_b, b_less_a = difference(c, a), difference(c, b), b - a
    s = (c_less_a.value - b - k) + c_less_a.low
    a, b, c = a + k, b + k, c + k
    y, log_y = pt.reciprocal(1 - z), pt.log1p(-z)
    mapped = Point(pt.switch(z < -1, 1 - y, -z * y), y)
    first = pick(
        by_pfaff,
        _Form(Parameter(a), c_less_b, c, b_less_a, a, mapped, -log_y),
        _Form(Parameter(a), Parameter(b), c, s, 0.0, Point(z, 1 - z), log_y),
    )
    second = first._replace(
        a=c_less_a,
        b=pick(by_pfaff, Parameter(b), c_less_b),
        s=-first.s,
        power=pt.switch(by_pfaff, b, s),
    )
    is_smaller = abs(second.a.value * second.b.value) < abs(first.a.value * first.b.value)
    is_better = ~_is_quick(first.equation) & (is_smaller | _is_quick(second.equation))
    # At a pole in c, F exists only because `a` ends the series. The second form lacks `a`.
    return pick((is_better ^ is_other) & (distance_to_pole(c) > 0), second, first)


def _waypoints(equation: Equation, at: Point, is_long: Variable) -> tuple[Point, Point, Variable]:
    """Where the series ends, where Taylor steps end, and whether `toward_one` must go on."""
    a, b, c, _ = equation
    x, y = at
    y0 = pt.minimum(matching_point(equation), 0.4)
    # The series takes about 40 / y terms, and the Taylor steps from there about 3 c y.
    thrifty = pt.maximum(pt.minimum(1 - y0, 0.7), 1 - 2.5 / pt.sqrt(abs(c) + 1))
    usual = pt.minimum(pt.switch(x < 0.8, 0.8, thrifty), _benign_reach(equation))
    long = pt.minimum(pt.switch(x < LONG_REACH, LONG_REACH, 0.8), reach(a, b, c, 100))
    x0 = fixed(pt.switch(_is_quick(equation), 1, pt.switch(is_long, long, usual)))
    y0 = pt.minimum(y0, 1 - x0)
    is_close = y < 0.7 * y0
    return pick(x <= x0, at, Point(x0, 1 - x0)), pick(is_close, Point(1 - y0, y0), at), is_close


def _evaluate(form: _Form, n: Variable, is_long: Variable, is_one: Variable) -> Estimate:
    """Evaluate `form` by descent from F(a + n, b; c + n; x), which is exactly 1 if `is_one`."""
    (a, a_low), (b, b_low), c, s, power, at, log_y = form
    raised = Equation(a + n + pt.switch(n > 0, a_low, 0), b, c + n, s)
    start, end, is_close = _waypoints(raised, pick(is_one, Point(0.0, 1.0), at), is_long)

    solution = from_zero(raised, start, pt.switch(n > 0, 0, a_low), b_low)
    solution = advance(raised, solution, start, end)
    solution, exponent = cond(
        is_close, lambda: toward_one(raised, solution, end.y, at.y, log_y), lambda: (solution, 0.0)
    )
    jet, error, drift, log_scale = descend(form.equation, solution, at, n)

    x, y = at
    power = power + exponent
    root = pt.exp(0.5 * (log_scale + pt.switch(y > 0, power * log_y, 0)))
    limit = pt.switch((y > 0) | pt.eq(power, 0), 1.0, pt.switch(power > 0, 0.0, np.inf))
    value = jet.value * root * root * limit
    # Slopes enter the estimate because the error, or F itself, may happen to be near a zero.
    rate = 1 + abs(s) + pt.sqrt(abs(a * b * y) / (abs(x) + TINY))
    size = abs(jet.value) + 1e-3 * abs(jet.slope) * pt.minimum(abs(x) / (y + TINY), 1)
    return Estimate(value, fixed(drift + (abs(error.value) + abs(error.slope) / rate) / size))


def _follow(form: _Form, route: Variable, nothing: Estimate) -> Estimate:
    """Evaluate `form` by `route`, or return `nothing` if the route does not apply.

    Near a polynomial, F and its derivative in the degree, -a, behave as different solutions, so
    the error of F says little about the derivative. Up to three more evaluations deal with that:

    - F at a + 0.4 behaves like the derivative, so its error tests the route for the derivative.
    - Descent from degree 0 suits only F, and continuation only the derivative. So the descent holds
      `a` constant, and the derivative comes from a free continuation minus one with `a` held.
    """
    a, b, c, _ = form.equation
    from_a, from_b = distance_to_pole(a), distance_to_pole(b)
    form = form.swapped((from_b < from_a) | (pt.eq(from_b, from_a) & (b > a)))
    (a, a_low), b = form.a, form.b.value

    by_degree, by_c = pt.eq(route, FROM_DEGREE_ZERO), route >= FROM_POSITIVE_C
    is_long = pt.eq(route, WITHOUT_PFAFF) | pt.eq(route, LONG_SERIES)
    n = pt.switch(by_degree, -pt.round(a), pt.switch(by_c, pt.ceil(-c), 0))
    n = fixed(pt.maximum(n, 0))
    is_polynomial = distance_to_pole(a) < NEAR_INTEGER
    is_split = is_polynomial & by_degree
    is_tested = is_polynomial & (by_degree | is_long | (c < 0))
    # If only the other form is a polynomial, descent is refused, as no test covers its derivative.
    hides_polynomial = pt.minimum(distance_to_pole(c - a), distance_to_pole(c - b)) < NEAR_INTEGER
    # For a large c the series in z serves far below -1, since its terms fade long before they grow.
    lowest_z = -pt.maximum(LONG_REACH, 0.5 * reach(a, b, c, 100))
    applies = (
        (pt.neq(route, WITHOUT_PFAFF) | ((form.at.x < 0) & (form.at.x > lowest_z)))
        & (~by_degree | is_polynomial | (n > 0))
        & (~by_c | ((c < 0) & (distance_to_pole(c) > 0)))
        & (~hides_polynomial | is_polynomial | pt.eq(n, 0))
        & (n < MAX_TERMS)
    )
    motion = a - fixed(a)
    moving, held, testing, final, done = range(5)

    def run(stage: Variable, results: tuple[Estimate, ...]) -> tuple[Estimate, ...]:
        shift = pt.switch(pt.eq(stage, testing), 0.4, 0)
        shift = pt.switch(is_split & (pt.eq(stage, held) | pt.eq(stage, final)), -motion, shift)
        descends = ~is_split | pt.eq(stage, final)
        is_one = is_split & descends & pt.eq(a + n + a_low, 0)
        posed = form.shifted(shift).swapped(pt.eq(route, FROM_POSITIVE_C_BY_B))
        return *results[1:], _evaluate(posed, pt.switch(descends, n, 0), is_long, is_one)

    first = pt.switch(is_split, moving, pt.switch(is_tested, testing, final))
    free, still, test, found = fori_loop(
        pt.switch(applies, first, done), done, run, (nothing,) * done
    )
    change = pt.switch(is_split, free.value - still.value, 0)
    is_sound = (~is_tested | (test.error < MAX_ERROR)) & pt.eq(change, 0)
    # A route that fails for the derivative in the degree is penalised, so that a sound one wins.
    return Estimate(
        pt.switch(is_sound, found.value + change, without_derivatives_in(found.value, motion)),
        found.error + pt.switch(is_sound, 0, MAX_ERROR / 10),
    )


def search(arguments: Arguments) -> Variable:
    """F for finite parameters and z <= 1. At a pole in c, a must end the series before it."""
    nothing = Estimate.nothing(*arguments)

    def attempt(count: Variable) -> Estimate:
        route = count // 2
        by_pfaff = (arguments.z < 0) & pt.neq(route, WITHOUT_PFAFF)
        return _follow(_form(arguments, by_pfaff, pt.eq(count % 2, 1)), route, nothing)

    best = best_of(attempt, 2 * len(ROUTES), nothing)
    a, b, c, z, k = arguments

    def as_polynomial() -> Variable:
        found = polynomial(a + k, b + k, c + k, z)
        # `polynomial` has no derivative in the degree, so a route supplies it if one succeeded.
        value = pt.switch(
            best.error < MAX_ERROR, with_derivatives_of(found.value, best.value), found.value
        )
        return pt.switch(found.error < best.error, value, best.value)

    has_last_resort = (best.error > GOOD_ERROR) & (degree(a + k, b + k) <= MAX_DEGREE)
    return cond(has_last_resort, as_polynomial, lambda: best.value)
