"""Laws that are made of others: truncated, censored and mixed ones."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend.floats import TracedFunction
from scalarscan.integration.distributions.formulas import LOG_TWO, log_add, traced
from scalarscan.integration.distributions.law import Bound, Checks, Law
from scalarscan.integration.distributions.probabilities import log_of, unrounded
from scalarscan.special.common import fixed

#: At most this many components or categories along a static axis get a formula each.
MAX_SEPARATED = 10


class Foreign(Law):
    """A part that has only PyMC's methods, such as a `CustomDist`. They do their own checks."""

    def __init__(self, rv: Variable) -> None:
        self.rv, self.is_discrete = rv, rv.dtype.startswith("int")

    def checks(self) -> Checks:
        return []

    def logp(self, x: Variable) -> Variable:
        return pm.logp(self.rv, self._as_value(x))

    def log_tail(self, x: Variable, upper: bool) -> Variable:
        """A formula of the user's need not hold at infinity, so it is not asked there."""
        is_end = abs(x) >= (np.iinfo(self.rv.dtype).max if self.is_discrete else np.inf)
        tail = (pm.logccdf if upper else pm.logcdf)(
            self.rv, self._as_value(pt.switch(is_end, 1, x))
        )
        return pt.switch(is_end, pt.switch(x < 0 if upper else x > 0, 0, -np.inf), tail)

    def _as_value(self, x: Variable) -> Variable:
        """A count is an integer again, since the methods may index by it."""
        return pt.floor(x).astype(self.rv.dtype) if self.is_discrete else x

    def log_between(self, below: Variable, upto: Variable) -> Variable:
        return self.difference_of_tails(below, upto)[-1]  # A body may be unable to hold its logp.

    def icdf(self, p: Variable) -> Variable:
        return pm.icdf(self.rv, p)

    def at_log_odds(self, target: Variable) -> Variable:
        return self.icdf(pt.sigmoid(target))


class _Bounded(Law):
    def __init__(self, base: Law, lower: Bound, upper: Bound) -> None:
        self.base, self.lower, self.upper = base, lower, upper
        self.is_discrete = base.is_discrete

    @property
    def support(self) -> tuple[Any, Any]:
        low, high = self.base.support
        return self.clipped(low), self.clipped(high)

    @property
    def centre(self) -> Variable:
        return self.clipped(self.base.centre)

    def clipped(self, x: Any) -> Variable:
        x = x if self.lower is None else pt.switch(x < self.lower, self.lower, x)
        return x if self.upper is None else pt.switch(x > self.upper, self.upper, x)

    def checks(self) -> Checks:
        if self.lower is None or self.upper is None:
            return self.base.checks()
        return [
            *self.base.checks(),
            ("lower_bound <= upper_bound", pt.all(self.lower <= self.upper)),
        ]

    def within(self, x: Variable, logp: Variable) -> Variable:
        logp = logp if self.lower is None else pt.switch(x < self.lower, -np.inf, logp)
        return logp if self.upper is None else pt.switch(x > self.upper, -np.inf, logp)


class Truncated(_Bounded):
    @property
    def below(self) -> Bound:
        """The point above which the values are those from `lower` on."""
        is_count = self.is_discrete and self.lower is not None
        return pt.ceil(self.lower) - 1 if is_count else self.lower

    def clipped(self, x: Any) -> Variable:
        x = super().clipped(x)
        if not self.is_discrete:
            return x
        return pt.ceil(x) if self.upper is None else pt.minimum(pt.ceil(x), pt.floor(self.upper))

    def _inside(self, x: Variable) -> Variable:
        x = x if self.below is None else pt.switch(x < self.below, self.below, x)
        return x if self.upper is None else pt.switch(x > self.upper, self.upper, x)

    def log_total(self) -> Variable:
        if self.below is None and self.upper is None:
            return pt.zeros((), "float64")
        return self.base.log_mass(self.below, self.upper)

    def logp(self, x: Variable) -> Variable:
        return self.within(x, self.base.logp(x) - self.log_total())

    def log_tail(self, x: Variable, upper: bool) -> Variable:
        """Each side of `x` is weighed against the other, so a tail near 1 keeps its digits too."""
        x = self._inside(x)
        sides = self.base.log_mass(self.below, x), self.base.log_mass(x, self.upper)
        return _log_share(sides[upper], sides[not upper])

    def log_between(self, below: Variable, upto: Variable) -> Variable:
        return self.base.log_between(self._inside(below), self._inside(upto)) - self.log_total()

    def at_log_odds(self, target: Variable) -> Variable:
        if self.is_discrete:
            return super().at_log_odds(target)
        lower, upper = (self.log_total() - pt.softplus(w) for w in (-target, target))
        if self.lower is not None:
            lower = log_add(lower, self.base.log_tail(self.lower, False))
        if self.upper is not None:
            upper = log_add(upper, self.base.log_tail(self.upper, True))
        return _rounded_into(self.base.at_log_odds(lower - upper), self.clipped)


@traced
def _rounded_into(x: Variable, clipped: Callable[[Variable], Variable]) -> Variable:
    """`x` with its derivatives, but within bounds that only rounding has taken it past."""
    return x + fixed(clipped(x) - x)


@TracedFunction
def _log_share(own: Variable, other: Variable) -> Variable:
    """``own - logaddexp(own, other)``. Far above 0, `softplus` has no accurate curvature."""
    share = pt.switch(
        own < other, own - other - pt.softplus(own - other), -pt.softplus(other - own)
    )
    return pt.switch(pt.eq(own, -np.inf), -np.inf, pt.switch(pt.eq(other, -np.inf), 0, share))


class Censored(_Bounded):
    def __init__(self, base: Law, lower: Bound, upper: Bound) -> None:
        if isinstance(base, Censored):  # The masses at equal bounds must not be counted apart.
            lower = _tighter(pt.maximum, lower, base.lower)
            upper = _tighter(pt.minimum, upper, base.upper)
            base = base.base
        super().__init__(base, lower, upper)

    def logp(self, x: Variable) -> Variable:
        logp = self.base.logp(x)
        if self.upper is not None:
            logp = pt.switch(pt.eq(x, self.upper), self.base.log_from(x), logp)
        if self.lower is not None:
            at_lower = self.base.log_tail(x, False)
            if self.upper is not None:
                at_lower = pt.switch(pt.eq(self.lower, self.upper), 0, at_lower)
            logp = pt.switch(pt.eq(x, self.lower), at_lower, logp)
        return self.within(x, logp)

    def _uncensored(self, x: Variable) -> Variable:
        """The point at which the base has the tails that this law has at `x`."""
        moved = x if self.lower is None else pt.switch(x < self.lower, -np.inf, x)
        return moved if self.upper is None else pt.switch(x >= self.upper, np.inf, moved)

    def log_tail(self, x: Variable, upper: bool) -> Variable:
        return self.base.log_tail(self._uncensored(x), upper)

    def log_from(self, x: Variable) -> Variable:
        tail = self.base.log_from(x)
        tail = tail if self.lower is None else pt.switch(x <= self.lower, 0, tail)
        return tail if self.upper is None else pt.switch(x > self.upper, -np.inf, tail)

    def log_between(self, below: Variable, upto: Variable) -> Variable:
        return self.base.log_between(self._uncensored(below), self._uncensored(upto))

    def icdf(self, p: Variable) -> Variable:
        return self.clipped(self.base.icdf(p))


def _tighter(choose: Callable[..., Variable], first: Bound, second: Bound) -> Bound:
    return second if first is None else first if second is None else choose(first, second)


def _log_sum(logs: Variable) -> Variable:
    """`logsumexp` along the last axis, with no NaN in its derivatives if all terms are -inf."""
    is_empty = pt.eq(logs, -np.inf).all(-1)
    total = pt.logsumexp(pt.switch(is_empty[..., None], 0, logs), axis=-1)
    return pt.switch(is_empty, -np.inf, total)


def log_mixed_tail(weights: Variable, log_tails: Variable) -> Variable:
    """The tail of a mixture from those of its components, which run along the last axis."""
    missing = (unrounded(weights) * pt.expm1(log_tails)).sum(-1)
    return _nearer(_log_sum(log_of(weights) + log_tails), missing)


@TracedFunction
def _nearer(log_total: Variable, missing: Variable) -> Variable:
    """`log_total`, or close to 0 the same from `missing`, which is the total less 1."""
    return pt.switch(log_total > -LOG_TWO, pt.log1p(missing), log_total)


class Mixture(Law):
    """Its `parts` are its components. Or one part holds them all along its last axis, and is not
    separable because their number is unknown. Of `lengths`, each must be the number of parts.
    """

    def __init__(
        self, weights: Variable, parts: Sequence[Law], is_discrete: bool, lengths: list[Variable]
    ) -> None:
        self.weights, self.parts, self.lengths = weights, parts, lengths
        self.is_discrete = is_discrete
        self.shares = [log_of(weights[..., i]) for i in range(len(parts))]

    @property
    def support(self) -> tuple[Any, Any]:
        """Only a search for a quantile needs it, also that of a mixture which holds this one."""
        if len(self.parts) == 1 or any(isinstance(part, Foreign) for part in self.parts):
            raise NotImplementedError(
                "The quantiles of a mixture need components that are PyMC's own distributions, "
                "and whose number is known. Pass the components as a list."
            )
        lows, highs = zip(*(part.support for part in self.parts), strict=True)
        return reduce(pt.minimum, lows), reduce(pt.maximum, highs)

    @property
    def centre(self) -> Any:
        return self.parts[0].centre

    def mends(self, method: str) -> bool:
        return method == "icdf"

    def checks(self) -> Checks:
        weights = self.weights
        is_valid = pt.all((weights >= 0) & (weights <= 1)) & pt.all(pt.isclose(weights.sum(-1), 1))
        own = [("0 <= weights <= 1, sum(weights) == 1", is_valid)]
        own += [("one weight for each component", pt.eq(n, len(self.parts))) for n in self.lengths]
        return [*own, *(check for part in self.parts for check in part.checks())]

    def _mixed(self, method: Callable[..., Variable], *points: Variable) -> Variable:
        if len(self.parts) == 1:
            logs = method(self.parts[0], *(x[..., None] for x in points))
            return _log_sum(log_of(self.weights) + logs)
        terms = zip(self.shares, self.parts, strict=True)
        return reduce(log_add, (share + method(part, *points) for share, part in terms))

    def logp(self, x: Variable) -> Variable:
        return self._mixed(lambda part, x: part.logp(x), x)

    def log_tail(self, x: Variable, upper: bool) -> Variable:
        return self._mixed_tail(lambda part, x: part.log_tail(x, upper), x)

    def log_from(self, x: Variable) -> Variable:
        return self._mixed_tail(lambda part, x: part.log_from(x), x)

    def _mixed_tail(self, method: Callable[..., Variable], x: Variable) -> Variable:
        if len(self.parts) == 1:
            return log_mixed_tail(self.weights, method(self.parts[0], x[..., None]))
        tails = [method(part, x) for part in self.parts]
        weights = unrounded(self.weights)
        missing = sum(weights[..., i] * pt.expm1(tail) for i, tail in enumerate(tails))
        return _nearer(reduce(log_add, map(pt.add, self.shares, tails)), missing)

    def log_between(self, below: Variable, upto: Variable) -> Variable:
        return self._mixed(lambda part, *ends: part.log_between(*ends), below, upto)


class Hurdle(Mixture):
    """A mixture of 0 and a law that has no mass at 0 or below."""

    def mends(self, method: str) -> bool:
        return True

    def logp(self, x: Variable) -> Variable:
        rest = self.shares[1] + self.parts[1].logp(pt.switch(pt.eq(x, 0), 1, x))
        return pt.switch(pt.eq(x, 0), self.shares[0], rest)

    def checks(self) -> Checks:
        psi = self.weights[..., 1]
        return [("0 <= psi <= 1", pt.all((psi >= 0) & (psi <= 1))), *self.parts[1].checks()]

    def icdf(self, p: Variable) -> Variable:
        if self.is_discrete:
            return super().icdf(p)
        zero, psi = self.weights[..., 0], self.weights[..., 1]
        log_odds = pt.log(pt.switch(p > zero, p - zero, psi)) - pt.log1p(-pt.switch(p < 1, p, 0))
        rest = pt.switch(p < 1, self.parts[1].at_log_odds(log_odds), np.inf)
        return pt.switch(p > zero, rest, 0)
