"""A solution of the hypergeometric equation (DLMF 15.10.1), with its running error.

The equation is linear, so an error, once made, evolves as a second solution. Every method carries
the error along with the wanted solution, and so measures how much faster the error has grown.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import while_loop
from scalarscan.frontend.state import pick
from scalarscan.special.common import fixed, without_derivatives

#: The rounding error of a sum, as a share of the sum of its terms' sizes.
ROUNDING = 2 * float(np.finfo("float64").eps)
#: A series ends at a term that is this small relative to the sum of the terms' sizes.
NEGLIGIBLE = 2e-17
#: `best_of` tries no further method once the estimated relative error is this small.
GOOD_ERROR = 1e-11
#: The result is NaN if every method estimates a larger relative error than this.
MAX_ERROR = 1e-9
MAX_TERMS = 5_000
TINY = 1e-300

# A loop that starts from Python numbers is traced twice, and these loops nest deeply.
ZERO, ONE = np.float64(0), np.float64(1)


class Parameter(NamedTuple):
    value: Variable
    #: The rounding error of `value`, which matters when `value` is within rounding of an integer.
    low: Any = 0.0


class Equation(NamedTuple):
    a: Variable
    b: Variable
    c: Variable
    #: c - a - b, from the parameters as they were before a transformation rounded them.
    s: Variable


class Point(NamedTuple):
    """x and y = 1 - x, each with its own relative precision."""

    x: Any
    y: Any


class Jet(NamedTuple):
    """A function, and y times its derivative in x."""

    value: Any
    slope: Any

    def times(self, factor: Variable) -> "Jet":
        return Jet(self.value * factor, self.slope * factor)


class Solution(NamedTuple):
    """``exp(log_scale) * jet``. `jet` has the absolute `error` and the relative error `drift`."""

    jet: Jet
    error: Jet
    drift: Any
    log_scale: Any

    def moved(self, jet: Jet, error: Jet, size: Jet) -> "Solution":
        """The solution after a linear step gave `jet` and `error`, from terms of total `size`."""
        norm = abs(jet.value) + abs(jet.slope) + TINY
        shrink = fixed(pt.switch((norm > 1e-20) & (norm < 1e20), 1, pt.reciprocal(norm)))
        lost = Jet(ROUNDING * size.value + TINY, ROUNDING * size.slope).times(shrink)
        jet, error = jet.times(shrink), error.times(shrink)

        # The part of the old error that is parallel to the solution moves into `drift`. Its sign
        # is dropped, so that later errors cannot cancel it.
        spread = abs(jet.value) * lost.slope + abs(jet.slope) * lost.value + TINY
        signs = Jet(*(pt.switch(each < 0, -1.0, 1.0) for each in jet))
        weights = Jet(lost.slope / spread, lost.value / spread)
        along = (
            signs.value * error.value * weights.value + signs.slope * error.slope * weights.slope
        )
        # New rounding is added across the solution, with the old error's sign so as not to cancel.
        side = pt.switch(jet.value * error.slope < jet.slope * error.value, -1.0, 1.0)
        across = Jet(
            fixed(error.value - along * jet.value - side * signs.slope * lost.value),
            fixed(error.slope - along * jet.slope + side * signs.value * lost.slope),
        )
        drift = fixed(self.drift + abs(along) + lost.value * weights.value)
        return Solution(jet, across, drift, self.log_scale - pt.log(shrink))


class Estimate(NamedTuple):
    value: Variable
    #: The estimated relative error of `value`.
    error: Any

    @classmethod
    def nothing(cls, *arguments: Variable) -> "Estimate":
        """A NaN with the error `MAX_ERROR`, so that any acceptable estimate replaces it."""
        return cls(without_derivatives(np.nan * pt.add(*arguments)), ZERO + MAX_ERROR)


def best_of(attempt: Callable[[Variable], Estimate], count: int, nothing: Estimate) -> Estimate:
    """Try ``attempt(i)`` for i < `count` until one is within `GOOD_ERROR`. Return the best."""

    def step(state: tuple[Estimate, Variable]) -> tuple[Estimate, Variable]:
        best, i = state
        found = attempt(i)
        return pick(found.error < best.error, found, best), i + 1

    return while_loop(
        lambda state: state[0].error > GOOD_ERROR,
        step,
        (nothing, 0),
        max_steps=count,
        on_max_steps="last",
    )[0]


def difference(x: Variable, y: Variable) -> Parameter:
    """``x - y`` exactly, by Knuth's two-sum."""
    value = x - y
    rounded_y = x - value
    return Parameter(value, fixed((x - (value + rounded_y)) + (rounded_y - y)))


def reach(a: Variable, b: Variable, c: Variable, n: Any) -> Variable:
    """The largest x at which the terms of F(a, b; c; x) shrink after about the first n."""
    return fixed(n * (abs(c) + n) / ((abs(a) + n) * (abs(b) + n)))
