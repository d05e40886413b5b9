"""The discrete families. Their tails take the count k, a whole number inside the support."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import cond
from scalarscan.frontend.floats import TracedFunction
from scalarscan.integration.distributions.compositions import Truncated
from scalarscan.integration.distributions.formulas import (
    complement,
    from_hazard,
    from_shares,
    log_gamma_tail,
    traced,
)
from scalarscan.integration.distributions.law import Family
from scalarscan.integration.distributions.probabilities import (
    is_input,
    lesser_odds,
    log_odds,
    log_of,
    shares,
)
from scalarscan.integration.patterns import before_broadcasting
from scalarscan.special.beta import log_beta_tail
from scalarscan.special.common import log1p_ratio, with_derivatives_of

#: Beyond these log-odds, a beta distribution's tail is a power of the odds.
EXTREME_LOG_ODDS = 100.0
#: If each count is at most this share as likely as the one before, four of them are a whole tail.
RARE = 1e-5


def _log_beta_tail(a: Variable, b: Variable, p: Variable, upper: bool) -> Variable:
    """A tail of Beta(a, b) at `p`, from the log-odds of `p` if the user gave those."""
    if (w := log_odds(p)) is None:
        return log_beta_tail(a, b, p, 1 - p, upper=upper)
    return _log_beta_cdf_at_log_odds(*((b, a, -w) if upper else (a, b, w)))


@TracedFunction
def _log_beta_cdf_at_log_odds(a: Variable, b: Variable, w: Variable) -> Variable:
    near = pt.clip(w, -EXTREME_LOG_ODDS, EXTREME_LOG_ODDS)
    log_cdf = log_beta_tail(a, b, pt.sigmoid(near), pt.sigmoid(-near), upper=False)

    def extended() -> Variable:
        high = pt.log1p(pt.expm1(log_cdf) * pt.exp(b * (near - w)))
        return pt.switch(w > 0, high, log_cdf + a * (w - near))

    return cond(abs(w) > EXTREME_LOG_ODDS, extended, lambda: log_cdf)


class Bernoulli(Family, of=pm.Bernoulli):
    p: Variable
    support = (0.0, 1.0)

    def tail(self, z: Variable, upper: bool) -> Variable:
        return traced(lambda: log_of(self.p if upper else 1 - self.p))()


class Binomial(Family, of=pm.Binomial):
    n: Variable
    p: Variable
    support = property(lambda self: (0.0, self.n))

    def tail(self, z: Variable, upper: bool) -> Variable:
        return _log_beta_tail(z + 1, self.n - z, self.p, not upper)


class Events(Family):
    """A Poisson count, or a mixture of such. Its tails hold logarithms of `mean`.

    Where that is tiny, their derivatives in it cancel, so there they come from a short series.
    """

    support = (0.0, np.inf)
    #: The mean if it `is_input`, and otherwise None.
    mean: Any
    #: The variance is ``mean + dispersion * mean**2``.
    dispersion: Any

    def log_hazard(self) -> Variable:
        """``log(-log(p))`` for the probability p of 0."""
        raise NotImplementedError

    def is_rare(self) -> Variable:
        return self.mean * (1 + self.dispersion) < RARE

    def log_rest(self, k: Variable) -> Variable:
        """The logarithm of the probability from `k` on over that of `k`, if `is_rare`."""
        rate, total = self.mean / (1 + self.mean * self.dispersion), 0
        for step in (2, 1, 0):
            total = (1 + total) * rate * (1 + (k + step) * self.dispersion) / (k + step + 1)
        return pt.log1p(total)


class Poisson(Events, of=pm.Poisson):
    mu: Variable
    mean = property(lambda self: self.mu if is_input(self.mu) else None)
    dispersion = 0.0

    def log_hazard(self) -> Variable:
        return pt.log(self.mu)

    def tail(self, z: Variable, upper: bool) -> Variable:
        return log_gamma_tail(z + 1, self.mu, not upper)


class NegativeBinomial(Events, of=pm.NegativeBinomial):
    n: Variable
    p: Variable
    dispersion = property(lambda self: 1 / self.n)

    @property
    def mean(self) -> Any:
        w = log_odds(self.p)
        pair = None if w is None else shares(w)
        if pair is None:
            return None
        first, n = (before_broadcasting(x) for x in (pair[0], self.n))
        return pair[1] if first is n else self.n / pair[0] * pair[1]

    def log_hazard(self) -> Variable:
        if (w := log_odds(self.p)) is None:
            return pt.log(self.n) + pt.log(-pt.log(self.p))
        return pt.log(self.n) + _log_hazard_at_log_odds(w)

    def tail(self, z: Variable, upper: bool) -> Variable:
        if self.mean is None:
            return _log_beta_tail(self.n, z + 1, self.p, upper)
        return self._tail_in_mean(z, upper)

    @traced
    def _tail_in_mean(self, z: Variable, upper: bool) -> Variable:
        tail = _log_beta_tail(self.n, z + 1, self.p, upper)
        # The value stays, since a difference of `gammaln` loses digits for a large n.
        rare = with_derivatives_of(tail, self._rare_tail(z, upper))
        return pt.switch(self.is_rare(), rare, tail)

    def _rare_tail(self, z: Variable, upper: bool) -> Variable:
        n, mean, k = self.n, self.mean, z + 1
        log_zero = -mean * log1p_ratio(mean / n)
        ways = pt.gammaln(n + k) - pt.gammaln(n) - pt.gammaln(k + 1)
        above = ways + k * (pt.log(mean) - pt.log(mean + n)) + log_zero + self.log_rest(k)
        return above if upper else pt.switch(z > 0, complement(above), log_zero)


@traced
def _log_hazard_at_log_odds(w: Variable) -> Variable:
    """``log(-log(sigmoid(w)))``"""
    odds = lesser_odds(w)
    return pt.switch(w < 0, pt.log(pt.log1p(odds) - w), pt.log(log1p_ratio(odds)) - w)


class ZeroTruncated(Truncated):
    """The positive counts of a hurdle model, whose total has a closed form."""

    base: Events

    def __init__(self, base: Events) -> None:
        super().__init__(base, pt.constant(1.0, dtype="float64"), None)

    def log_total(self) -> Variable:
        return from_hazard(self.base.log_hazard(), False)

    def logp(self, x: Variable) -> Variable:
        return self._with_rare_one(x, super().logp(x))

    def log_tail(self, x: Variable, upper: bool) -> Variable:
        tail = super().log_tail(x, upper)
        return tail if upper else self._with_rare_one(pt.floor(x), tail)

    def _with_rare_one(self, x: Variable, log_probability: Variable) -> Variable:
        if self.base.mean is None:
            return log_probability
        is_rare_one = pt.eq(x, 1) & self.base.is_rare()
        return cond(is_rare_one, lambda: -self.base.log_rest(1.0), lambda: log_probability)


class Geometric(Family, of=pm.Geometric):
    p: Variable
    support = (1.0, np.inf)

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        log_survival = z * log_of(1 - self.p)
        return log_survival if upper else from_hazard(pt.log(-log_survival), upper)


class DiscreteWeibull(Family, of=pm.DiscreteWeibull):
    q: Variable
    beta: Variable
    support = (0.0, np.inf)

    def _log_survival(self, k: Variable) -> Variable:
        return log_of(self.q) * (k + 1) ** self.beta

    def _log_hazard(self, k: Variable) -> Variable:
        return pt.log(-log_of(self.q)) + self.beta * pt.log1p(k)

    @traced
    def density(self, z: Variable) -> Variable:
        """The probability of reaching the count, times that of then stopping at it."""
        reaching = pt.switch(z > 0, self._log_survival(z - 1), 0)
        last_share = pt.switch(z > 0, complement(-self.beta * pt.log1p(1 / z)), 0)
        return reaching + from_hazard(self._log_hazard(z) + last_share, False)

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        return self._log_survival(z) if upper else from_hazard(self._log_hazard(z), upper)


class BetaBinomial(Family, of=pm.BetaBinomial):
    n: Variable
    alpha: Variable
    beta: Variable
    support = property(lambda self: (0.0, self.n))
    centre = property(lambda self: self.n * self.alpha / (self.alpha + self.beta))


class HyperGeometric(Family, of=pm.HyperGeometric):
    good: Variable
    bad: Variable
    n: Variable
    support = property(lambda x: (pt.maximum(0, x.n - x.bad), pt.minimum(x.good, x.n)))
    centre = property(lambda self: self.n * self.good / (self.good + self.bad))


class DiscreteUniform(Family, of=pm.DiscreteUniform):
    low: Variable
    high: Variable
    support = property(lambda self: (self.low, self.high))

    def tail(self, z: Variable, upper: bool) -> Variable:
        return from_shares(z - self.low + 1, self.high - z, self.high - self.low + 1, upper)


class DiracDelta(Family, of=pm.DiracDelta):
    centre: Variable
    support = property(lambda self: (self.centre, self.centre))

    def tail(self, z: Variable, upper: bool) -> Variable:
        return z + np.nan  # Only NaN is neither below the support nor at or above its end.

    def log_from(self, x: Variable) -> Variable:
        return pt.switch(x > self.centre, -np.inf, np.float64(0))

    def quantile(self, p: Variable) -> Variable:
        return pt.second(p, self.centre)
