"""A solution of the hypergeometric equation (DLMF 15.10.1), with its running error.

The equation is linear, so an error, once made, evolves as a second solution. Every method carries
that one along, and so sees by how much it has outgrown the solution that is wanted.
"""

from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.primitives import stop_gradient

#: The rounding error of a sum, as a share of the sum of its terms' sizes.
ROUNDING = 2 * float(np.finfo("float64").eps)
#: A series ends with a term that is this small beside the sum of their sizes.
NEGLIGIBLE = 2e-17
MAX_TERMS = 5_000
TINY = 1e-300

# A loop that starts from Python numbers is traced twice, and these loops nest deeply.
ZERO, ONE = np.float64(0), np.float64(1)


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


class Solution(NamedTuple):
    """``exp(log_scale) * jet``, where `jet` is off by about `error`, and by `drift` of itself."""

    jet: Jet
    error: Jet
    drift: Any
    log_scale: Any

    def moved(self, jet: Jet, error: Jet, size: Jet) -> "Solution":
        """After a linear step that gave `jet` and `error` as sums of terms of total `size`."""
        lost = Jet(ROUNDING * size.value + TINY, ROUNDING * size.slope)
        # The new error goes across the solution, on the side of the old, so they cannot cancel.
        side = pt.switch(jet.value * error.slope < jet.slope * error.value, -1.0, 1.0)
        error = Jet(
            error.value + side * pt.switch(jet.slope < 0, lost.value, -lost.value),
            error.slope + side * pt.switch(jet.value < 0, -lost.slope, lost.slope),
        )
        spread = abs(jet.value) * size.slope + abs(jet.slope) * size.value
        norm = abs(jet.value) + abs(jet.slope) + TINY
        shrink = fixed(pt.switch((norm > 1e-20) & (norm < 1e20), 1, pt.reciprocal(norm)))
        return Solution(
            Jet(jet.value * shrink, jet.slope * shrink),
            Jet(fixed(error.value * shrink), fixed(error.slope * shrink)),
            fixed(self.drift + lost.value * (size.slope / (spread + TINY))),
            self.log_scale - pt.log(shrink),
        )


def reach(a: Variable, b: Variable, c: Variable, n: Any) -> Variable:
    """The x up to which the terms of the series of F(a, b; c; x) shrink from about the n-th on."""
    return fixed(n * (abs(c) + n) / ((abs(a) + n) * (abs(b) + n)))


def fixed(x: Variable) -> Variable:
    """`x` without derivatives: an error estimate, or a choice that does not change the result."""
    return elemwise(stop_gradient, x)[0]
