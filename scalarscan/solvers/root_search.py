"""Search for a root of one element, and accept a point only on evidence.

A small step proves nothing, as Newton's steps are small beside a pole and on a steep wall too. A
point is a root on one of these grounds:

- `f` changes sign within the tolerance, and does not grow there as it does at a pole.
- `f` is zero there, and not zero on either side, as it would be in a tail that has underflowed.
- The point is the edge of a range of zeros, and either Newton's step from just outside leads to it,
  or `f` has opposite signs at the ends of the bracket and has not underflowed at that edge.
- Newton's steps close in on the point, as at a double root, until the floats or the steps run out.

At a coarse scale a pole or a minimum can look like a root. So the search goes on past a loose
tolerance for as long as the bracket shrinks quickly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend.loops import while_loop
from scalarscan.frontend.state import pick

#: After this many steps, a search in a bracket only bisects, which closes it within 66 more steps.
NEWTON_STEPS = 32
#: This many steps may follow `max_steps`, if they are within the tolerance and so only confirm.
CONFIRMING_STEPS = 8
#: The factor by which early bisection moves towards an end that is 0 or infinite.
LEAP = 256
#: Newton's step covers 1 / m of the distance to a root of multiplicity m. This is the largest m.
MAX_MULTIPLICITY = 20
#: An outward Newton step shorter than this many bracket widths marks a pole. A jump's is longer.
LONGEST_STEP_AT_POLE = 1000
#: Each neighbour of a zero that is tried lies this many times farther away than the one before.
WIDENING = 4
#: Where `f` is NaN at an infinite end, up to this many finite points are tried in its place.
RETREATS = 5


class Point(NamedTuple):
    x: Variable
    value: Variable
    slope: Variable

    @property
    def correction(self) -> Variable:
        """Newton's step from this point."""
        return -self.value / self.slope

    @property
    def is_blank(self) -> Variable:
        """Whether `f` is zero or NaN at this point, and so shows no sign."""
        return ~(abs(self.value) > 0)

    @property
    def has_minus_sign(self) -> Variable:
        """Whether the value is negative or -0.0, as a negative value is after underflow."""
        return (self.value < 0) | (pt.reciprocal(self.value) < 0)


class _Search(NamedTuple):
    """Two points that were evaluated, and the one that will be next."""

    first: Point
    second: Point
    x: Variable
    #: `step` is the length of the step to `x`, and `older_step` that of the step before.
    step: Variable
    older_step: Variable
    count: Variable
    #: How many of the latest steps have shrunk as they do near a multiple root.
    shrinking: Any = np.int64(0)

    @property
    def width(self) -> Variable:
        return abs(self.second.x - self.first.x)

    @property
    def changes_sign(self) -> Variable:
        return pt.sign(self.first.value) * pt.sign(self.second.value) < 0

    @property
    def inward_steps(self) -> tuple[Variable, Variable]:
        """How far Newton's step from each point leads towards the other."""
        side = pt.sign(self.second.x - self.first.x)
        return side * self.first.correction, -side * self.second.correction

    def ordered(self) -> "_Search":
        """The same search, with the point of lower value first."""
        swap = self.second.value < self.first.value
        first, second = pick(swap, (self.second, self.first), (self.first, self.second))
        return self._replace(first=first, second=second)


class RootFinder:
    """Newton's method with safeguards. ``linearize(x)`` gives the value and slope of `f` at x."""

    def __init__(
        self,
        linearize: Callable[[Variable], list[Variable]],
        rtol: Variable,
        atol: Variable,
        max_steps: Variable,
    ) -> None:
        self._linearize, self._rtol, self._atol = linearize, rtol, atol
        self._max_steps = pt.minimum(max_steps.astype("int64"), 2**62)
        self._float = np.finfo(rtol.dtype)
        #: The relative width within which rounding in `f` may hide a root, or make it flat.
        self._blur = self._float.eps ** np.float32(0.4)

    def from_start(self, x0: Variable) -> tuple[Variable, Variable]:
        """The root that Newton's method reaches from `x0`, and whether there is one."""

        def step(old: _Search) -> _Search:
            point = self._at(old.x)
            x, length = self._newton(point, old.second, old.step)
            shrinks = length <= old.step * (1 - 1 / MAX_MULTIPLICITY)
            shrinking = pt.switch(shrinks, old.shrinking + 1, 0)
            return _Search(old.second, point, x, length, old.step, old.count + 1, shrinking)

        def is_bracket(search: _Search) -> Variable:
            """A wide sign change may hold only a pole, so it counts only after `NEWTON_STEPS`."""
            near = self._tolerance(search.second.x) + self._blur * abs(search.second.x)
            return search.changes_sign & ((search.width <= near) | (search.count >= NEWTON_STEPS))

        def touches(search: _Search) -> Variable:
            one, other = search.inward_steps
            is_short = search.width <= 2 * self._resolution(search.second.x)
            return is_short & (one > 0) & (other > 0) & (one + other <= search.width)

        def goes_on(search: _Search) -> Variable:
            has_ended = pt.eq(search.second.value, 0) | is_bracket(search) | touches(search)
            return pt.isfinite(search.x) & ~has_ended

        unknown, infinity = self._number(np.nan), self._number(np.inf)
        nowhere = Point(unknown, unknown, unknown)
        start = _Search(nowhere, nowhere, x0, infinity, infinity, np.int64(0))
        last = self._repeat(goes_on, step, start)
        at_zero = pt.eq(last.second.value, 0)
        ends = last._replace(first=pick(at_zero, last.second, last.first)).ordered()
        x, found = self._in_bracket(ends, at_zero | is_bracket(last), -infinity, infinity)
        is_near = MAX_MULTIPLICITY * last.step <= self._tolerance(last.x)
        closes_in = goes_on(last) & is_near & (last.shrinking > pt.maximum(last.count // 2, 16))
        is_multiple = closes_in | (touches(last) & ~last.changes_sign)
        x = pt.switch(is_multiple, last.second.x + last.second.correction, x)
        return x, found | is_multiple

    def within(self, x0: Variable, lo: Variable, hi: Variable) -> tuple[Variable, Variable]:
        """A root between `lo` and `hi`, and whether one was found."""
        lo, hi = pt.minimum(lo, hi), pt.maximum(lo, hi)
        low, high = self._at_end(lo, lo, hi), self._at_end(hi, lo, hi)
        prefers_hi = pt.neq(low.value, 0) | (pt.eq(high.value, 0) & self._is_flat(low))
        end, reach = pick(prefers_hi, high, low), self._blur * pt.minimum(hi - lo, 1)
        # If lo = hi, the neighbours that confirm a zero have to lie outside the bracket.
        limits = pick(lo < hi, (lo, hi), (self._number(-np.inf), self._number(np.inf)))
        is_end = self._is_isolated_zero(end, np.True_, reach, self._number(0), *limits)

        # An end that shows no sign is presumed to have the opposite of the other's.
        rises = pt.switch(low.is_blank & ~high.is_blank, ~high.has_minus_sign, low.has_minus_sign)
        first, second = pick(rises, (low, high), (high, low))
        start = _Search(first, second, pt.clip(x0, lo, hi), hi - lo, hi - lo, np.int64(0))
        may_cross = start.changes_sign | low.is_blank | high.is_blank
        is_defined = ~pt.isnan(low.value) | ~pt.isnan(high.value)
        x, found = self._in_bracket(start, may_cross & is_defined & (lo < hi) & ~is_end, lo, hi)
        return pt.switch(is_end, end.x, x), found | is_end

    def _in_bracket(
        self, start: _Search, is_bracket: Variable, lo: Variable, hi: Variable
    ) -> tuple[Variable, Variable]:
        """Close the bracket `start`, whose first end is the negative one, and judge the result."""
        last = self._repeat(
            lambda search: is_bracket & ~pt.isnan(search.x) & ~self._is_closed(search),
            self._narrow,
            start,
        )
        negative, positive = last.first, last.second
        is_better = (abs(negative.value) < abs(positive.value)) | pt.isnan(positive.value)
        best = pick(is_better, negative, positive)
        low, high = pt.minimum(negative.x, positive.x), pt.maximum(negative.x, positive.x)
        x = best.x + best.correction
        x = pt.switch(pt.isfinite(x), pt.clip(x, low, high), pt.clip(0, low, high))

        is_resolved = last.width <= self._resolution(x)
        is_narrow = is_bracket & (is_resolved | (last.width <= self._tolerance(x)))
        is_pole = pt.isinf(negative.value) | pt.isinf(positive.value)
        for inward in last.inward_steps:
            is_short = inward > -LONGEST_STEP_AT_POLE * last.width
            is_pole |= (inward <= 0) & (is_short | ~is_resolved)
        are_zeros = pt.eq(negative.value, 0) & pt.eq(positive.value, 0)
        zeros_cross = are_zeros & negative.has_minus_sign & ~positive.has_minus_sign
        other = pick(is_better, positive, negative)
        is_edge = pt.eq(best.value, 0) & self._is_in_range(other)
        ends_at_zero = start.changes_sign & (zeros_cross | is_edge)
        crosses = is_narrow & (ends_at_zero | (last.changes_sign & ~is_pole))
        x = pt.switch(is_edge, best.x, x)

        # Rounding widens a zero of small slope, so reach farther. A flat zero may be underflow.
        wide = self._blur * abs(x) + 16 * last.older_step
        reach = self._blur + pt.switch(self._is_flat(best) | ~pt.isfinite(wide), 0, wide)
        step = pt.switch(pt.isfinite(last.older_step), last.older_step, 0)
        is_zero = self._is_isolated_zero(best, is_narrow & ~crosses, reach, step, lo, hi)
        return pt.switch(is_zero, best.x, pt.switch(crosses, x, last.x)), crosses | is_zero

    def _narrow(self, old: _Search) -> _Search:
        """Replace an end of the bracket, and choose the next point by Newton or by bisection."""
        point, negative, positive = self._at(old.x), old.first, old.second
        joins_blank_end = point.is_blank & (negative.is_blank ^ positive.is_blank)
        is_negative = pt.switch(joins_blank_end, negative.is_blank, point.has_minus_sign)
        newton, length = self._newton(point, pick(is_negative, negative, positive), old.step)
        is_root = pt.eq(point.value, 0) & ~self._is_flat(point) & old.changes_sign
        negative, positive = pick(
            is_root,
            tuple(point._replace(value=self._number(zero)) for zero in (-0.0, 0.0)),
            pick(is_negative, (point, positive), (negative, point)),
        )

        low, high = pt.minimum(negative.x, positive.x), pt.maximum(negative.x, positive.x)
        # Newton's step from an exact zero has no direction, so it is pointed into the bracket.
        inward = pt.switch(point.x > low, point.x - length, point.x + length)
        newton = pt.switch(pt.eq(point.value, 0) & ~self._is_flat(point), inward, newton)
        gains = (2 * length <= old.older_step) | (length > abs(point.correction))
        is_early = old.count < NEWTON_STEPS
        helps = (low < newton) & (newton < high) & gains & is_early
        x = pt.switch(helps, newton, self._middle(low, high, is_early))
        return _Search(negative, positive, x, abs(x - point.x), old.step, old.count + 1)

    def _is_closed(self, search: _Search) -> Variable:
        """Whether to stop: at the resolution, or in tolerance if `f` is linear and steps stall."""
        size = pt.minimum(pt.minimum(abs(search.first.x), abs(search.second.x)), self._float.max)
        one, other = search.inward_steps
        is_linear = (one > 0) & (other > 0) & (4 * abs(one + other - search.width) <= search.width)
        is_linear &= abs(search.first.slope / search.second.slope - 1) <= 1e-3
        stalls = (4 * search.step > search.older_step) & (search.count > 2)
        is_enough = is_linear & stalls & (search.width <= self._tolerance(size))
        return is_enough | (search.width <= self._resolution(size))

    def _is_isolated_zero(
        self, point: Point, is_wanted: Any, reach: Variable, step: Variable, *limits: Variable
    ) -> Variable:
        """Whether `f` is zero at `point`, and crosses or leaves zero within about `reach`.

        Rounding in the `step` that led to `point` may have carried it into a range of zeros.
        """
        x, is_zero = point.x, pt.eq(point.value, 0) & pt.isfinite(point.x) & is_wanted
        nearest = self._resolution(x) + self._float.eps * reach
        overshoot = WIDENING * nearest + WIDENING**3 * self._float.eps * step

        def try_one(state: tuple[Any, ...]) -> tuple[Any, ...]:
            """Test one neighbour. Successive neighbours alternate sides and lie ever farther."""
            offset, other_sign, other_grows, _ = state
            neighbour = self._at(pt.clip(x + offset, *limits))
            sign = pt.sign(neighbour.value)
            is_outside = pt.eq(neighbour.x, x) | pt.isnan(neighbour.value)
            grows = is_outside | (sign * pt.sign(neighbour.slope) * pt.sign(offset) > 0)
            steps_back = -neighbour.correction / offset
            leads_here = (abs(offset) <= overshoot) & (steps_back > 0) & (steps_back <= 2)
            passes = (sign * other_sign < 0) | (grows & other_grows) | leads_here
            return -WIDENING * offset, sign, grows, passes

        farthest = WIDENING**2 * nearest + WIDENING * reach
        return while_loop(
            lambda state: is_zero & ~state[-1] & (abs(state[0]) <= farthest),
            try_one,
            (nearest, self._number(0), np.False_, np.False_),
            on_max_steps="last",
        )[-1]

    def _repeat(
        self,
        goes_on: Callable[[_Search], Variable],
        step: Callable[[_Search], _Search],
        start: _Search,
    ) -> _Search:
        def has_steps(search: _Search) -> Variable:
            is_confirming = search.step <= self._tolerance(search.x) + self._resolution(search.x)
            return search.count < self._max_steps + is_confirming * CONFIRMING_STEPS

        return while_loop(
            lambda search: goes_on(search) & has_steps(search),
            step,
            start,
            max_steps=self._max_steps + CONFIRMING_STEPS,
            on_max_steps="last",
        )

    def _newton(self, point: Point, before: Point, last_step: Variable) -> tuple[Variable, ...]:
        """Newton's next point and step length. A tiny step is lengthened to cross the root."""
        # Where rounding has made `f` a staircase, the steps grow until they reach the next stair.
        is_level = pt.eq(point.value, before.value) & pt.neq(point.x, before.x)
        # 0.6 of the resolution is over half the spacing of the floats, so x always changes.
        least = pt.maximum(0.6 * self._resolution(point.x), pt.switch(is_level, 4 * last_step, 0))
        length = pt.maximum(abs(point.correction), least)
        return point.x - pt.sign(point.value) * pt.sign(point.slope) * length, length

    def _middle(self, low: Variable, high: Variable, is_early: Variable) -> Variable:
        """The midpoint, or the geometric mean if the ends differ by orders of magnitude.

        While `is_early`, the point stays clear of the extreme floats, where `f` is often NaN.
        """
        small, large = pt.minimum(abs(low), abs(high)), pt.maximum(abs(low), abs(high))
        roots = (pt.sqrt(pt.clip(x, self._float.tiny, self._float.max)) for x in (small, large))
        size = next(roots) * next(roots)
        size = pt.switch(is_early & pt.eq(small, 0), large / LEAP, size)
        size = pt.switch(is_early & pt.isinf(large), pt.maximum(small * LEAP, 1), size)
        holds_zero = (low < 0) & (high > 0)
        is_wide = pt.switch(is_early, large > 4 * LEAP * small, holds_zero | (large > 2 * small))
        by_exponents = pt.switch(holds_zero, 0, pt.switch(high > 0, size, -size))
        return pt.switch(is_wide | pt.isinf(large), by_exponents, low / 2 + high / 2)

    def _at(self, x: Variable) -> Point:
        return Point(x, *self._linearize(x))

    def _at_end(self, end: Variable, lo: Variable, hi: Variable) -> Point:
        """Evaluate `f` at `end`, or at a far point if `f` is NaN at infinity, like x**3 - x."""

        def retreat(state: tuple[Point, Variable]) -> tuple[Point, Variable]:
            _, x = state
            nearer = pt.sign(x) * pt.sqrt(pt.minimum(abs(x), self._float.max))
            return self._at(x), pt.clip(nearer, lo, hi)

        unknown = self._number(np.nan)
        point, _ = while_loop(
            lambda state: pt.isnan(state[0].value),
            retreat,
            (Point(unknown, unknown, unknown), end),
            max_steps=1 + RETREATS * pt.isinf(end),
            on_max_steps="last",
        )
        return point._replace(x=end)

    def _number(self, value: float) -> Any:
        return self._float.dtype.type(value)

    def _is_flat(self, point: Point) -> Variable:
        return abs(point.slope) < self._float.tiny

    def _is_in_range(self, point: Point) -> Variable:
        """Whether `f` is finite here, and far from underflow."""
        size = pt.maximum(abs(point.value), abs(point.slope))
        return pt.isfinite(point.value) & (size > self._float.tiny / self._float.eps)

    def _tolerance(self, x: Variable) -> Variable:
        return self._atol + self._rtol * abs(x)

    def _resolution(self, x: Variable) -> Variable:
        """The narrowest width to search: one to four float spacings, as the tolerance asks."""
        spacing = self._float.eps * abs(x)
        return pt.clip(self._tolerance(x), spacing, 4 * spacing) + 2 * self._float.tiny
