"""What a distribution provides, and the mechanisms that derive the rest from that.

A `Law` is a distribution with its parameters. Its methods take and return float64 tensors, hold for
any value, and check nothing. A `Family` is a law of one of PyMC's classes. It states only the
formulas that PyMC lacks or has wrong, for a value inside the support.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue

from scalarscan._compat import Variable
from scalarscan.frontend import cond, custom_derivative, fori_loop, while_loop
from scalarscan.frontend.floats import TracedFunction
from scalarscan.integration.distributions.formulas import (
    LOG_TWO,
    complement,
    from_one_tail,
    log_add,
)
from scalarscan.integration.distributions.probabilities import with_exact_logs
from scalarscan.solvers.quad import quad
from scalarscan.solvers.root import root

#: What valid parameters satisfy, each with the text of PyMC's error.
type Checks = list[tuple[str, Variable]]
#: A bound, or None for an infinite one.
type Bound = Variable | None

#: An interval is narrow if it holds less than about this share of the tail that it lies in.
NARROW = 0.05
#: The relative error that the logarithm of a tail may have.
TAIL_ERROR = 3e-13
#: The nodes and weights of three-point Gauss-Legendre quadrature on [0, 1].
GAUSS = ((0.5 - math.sqrt(0.15), 5 / 18), (0.5, 8 / 18), (0.5 + math.sqrt(0.15), 5 / 18))

#: The family of each type of random Op.
FAMILIES: dict[type, type["Family"]] = {}


def unchecked(result: Variable) -> tuple[Variable, Checks]:
    """A result of PyMC's without the checks of parameters around it, and those checks."""
    checks: Checks = []
    while result.owner and isinstance(result.owner.op, CheckParameterValue):
        checks.append((result.owner.op.msg, pt.all(result.owner.inputs[1:])))
        result = result.owner.inputs[0]
    return result, checks


class Law:
    is_discrete: bool = False

    @property
    def support(self) -> Any:
        """The least and the greatest value."""
        return -np.inf, np.inf

    @property
    def centre(self) -> Any:
        """A value in the bulk, from which a search starts."""
        return 0.5

    def mends(self, method: str) -> bool:
        """Whether `logp` or `icdf` is to take the place of PyMC's, as the tails always do."""
        return True

    def checks(self) -> Checks:
        raise NotImplementedError

    def logp(self, x: Variable) -> Variable:
        raise NotImplementedError

    def log_tail(self, x: Variable, upper: bool) -> Variable:
        """The log probability of a value above `x` if `upper`, and otherwise of one up to `x`."""
        raise NotImplementedError

    def log_from(self, x: Variable) -> Variable:
        """The log probability of a value of `x` or above."""
        return self.log_tail(pt.ceil(x) - 1 if self.is_discrete else x, True)

    def log_mass(self, below: Bound, upto: Bound) -> Variable:
        """The log probability of ``below < value <= upto``."""
        if below is None or upto is None:
            return self.log_tail(upto if below is None else below, upper=upto is None)
        return self.log_between(below, upto)

    def log_between(self, below: Variable, upto: Variable) -> Variable:
        """`log_mass` with two bounds: a difference in the tail that is smaller there.

        For a narrow interval that still cancels, and quadrature of the density takes its place.
        But quadrature would be wrong over a wide range of little mass, so it must agree
        with the difference as far as that has digits.
        """
        larger, ratio, difference = self.difference_of_tails(below, upto)

        def refined() -> Variable:
            width = upto - below
            logs = [self.logp(below + node * width) + math.log(weight) for node, weight in GAUSS]
            integral = pt.log(width) + log_add(log_add(logs[0], logs[1]), logs[2])
            error = abs(pt.exp(integral - larger) + pt.expm1(ratio))
            return pt.switch(error <= TAIL_ERROR * (1 - larger), integral, difference)

        if self.is_discrete:
            return difference
        return cond(ratio > -NARROW, refined, lambda: difference)

    def difference_of_tails(self, below: Variable, upto: Variable) -> Sequence[Variable]:
        """The logarithms of the larger tail, of the other's ratio to it, and of the difference."""
        return _difference(*(self.log_tail(x, up) for up in (False, True) for x in (below, upto)))

    def icdf(self, p: Variable) -> Variable:
        """The least value at which the CDF reaches `p`, for `p` from 0 to 1."""
        low, high = self.support
        inner = pt.switch((p > 0) & (p < 1), p, 0.5)
        found = self.at_log_odds(pt.log(inner) - pt.log1p(-inner))
        return pt.switch(p > 0, pt.switch(p < 1, found, high), low)

    def at_log_odds(self, target: Variable) -> Variable:
        """The quantile whose lower tail is ``exp(target)`` times its upper one."""
        if self.is_discrete:
            return self._least_count(-pt.softplus(-target))

        def excess(x: Variable) -> Variable:
            return self.log_tail(x, False) - self.log_tail(x, True) - target

        return root(excess, self.centre, bracket=self.support)

    def _least_count(self, log_p: Variable) -> Variable:
        """Bisect between a count that falls short and one that does not, doubling to find that."""
        low, high = (pt.cast(end, "float64") for end in self.support)
        reached = log_p * (1 + TAIL_ERROR)  # A CDF that equals p may have rounded to just below it.

        def middle(short: Variable, enough: Variable) -> Variable:
            return pt.floor(pt.switch(enough < np.inf, (short + enough) / 2, 2 * abs(short) + 1))

        def is_open(ends: tuple[Variable, Variable]) -> Variable:
            return (ends[0] < middle(*ends)) & (middle(*ends) < ends[1])

        def narrow(ends: tuple[Variable, Variable]) -> tuple[Variable, Variable]:
            count = middle(*ends)
            is_short = self.log_tail(count, False) < reached
            return pt.switch(is_short, count, ends[0]), pt.switch(is_short, ends[1], count)

        return while_loop(is_open, narrow, (low - 1, high), max_steps=1100)[1]


@TracedFunction
def _difference(
    cdf_below: Variable, cdf_upto: Variable, survival_below: Variable, survival_upto: Variable
) -> tuple[Variable, Variable, Variable]:
    is_high = cdf_below > -LOG_TWO
    larger = pt.switch(is_high, survival_below, cdf_upto)
    smaller = pt.switch(is_high, survival_upto, cdf_below)
    ratio = pt.switch(pt.eq(smaller, -np.inf), -np.inf, smaller - larger)
    return larger, ratio, pt.switch(ratio >= 0, -np.inf, larger + complement(ratio))


class Family(Law):
    """A subclass annotates its parameters, in the order of those of PyMC's random Op.

    It then states what it needs of `tail`, `density` and `quantile`. These are in terms of
    ``z = (x - location) / scale``, and `support` and `centre` are in terms of x.
    """

    source: ClassVar[Any]
    support: Any = (-np.inf, np.inf)
    centre: Any = 0.5
    location: Any = None
    scale: Any = None

    def __init_subclass__(cls, of: Any = None) -> None:
        if of is not None:
            cls.source, FAMILIES[of.rv_type] = of, cls
            cls.is_discrete = issubclass(of, pm.Discrete)

    def __init__(self, *parameters: Variable) -> None:
        self.parameters = parameters
        names = type(self).__annotations__
        vars(self).update(zip(names, parameters, strict=True))

    @classmethod
    def states(cls, formula: str) -> bool:
        """Whether the family has a `formula` of its own."""
        return getattr(cls, formula) is not getattr(Family, formula)

    def mends(self, method: str) -> bool:
        if method == "icdf":
            return self.states("quantile") or not hasattr(self.source, "icdf")
        return self.states("density") or self.states("logp")

    def standard(self, x: Variable) -> Variable:
        x = x if self.location is None else x - self.location
        return x if self.scale is None else x * pt.reciprocal(self.scale)

    def density(self, z: Variable) -> Variable:
        """The log-density of z. By default it is PyMC's, which needs z to be x."""
        logp = unchecked(self.source.logp(z, *self.parameters))[0]
        return with_exact_logs(logp, z, *self.parameters)

    def tail(self, z: Variable, upper: bool) -> Variable:
        """By default, the integral or the sum of the density on the side away from the centre."""
        low, high = self.support
        step = int(self.is_discrete)
        is_upper = z + step / 2 > self.standard(self.centre)
        start, end = pt.switch(is_upper, z + step, low), pt.switch(is_upper, high, z)
        if not self.is_discrete:
            return from_one_tail(quad(self.density, start, end, log=True), is_upper, upper)

        def add(i: Variable, total: Variable) -> Variable:
            return log_add(total, self.density(start + i))

        n_terms = pt.switch(end >= start, end - start + 1, 0).astype("int64")
        return from_one_tail(fori_loop(0, n_terms, add, np.float64(-np.inf)), is_upper, upper)

    def quantile(self, p: Variable) -> Variable:
        """z at `p`. Without this, the quantile is PyMC's, or is searched for if PyMC has none."""
        raise NotImplementedError

    def checks(self) -> Checks:
        return unchecked(self.source.logp(pt.dscalar(), *self.parameters))[1]

    def logp(self, x: Variable) -> Variable:
        if not self.states("density"):
            return self.density(x)
        low, high = self.support
        outside = (x < low) | (x > high) | pt.isinf(x)
        inside = self.density(self.standard(_harmless(outside, x)))
        inside = inside if self.scale is None else inside - pt.log(self.scale)
        return pt.switch(outside, -np.inf, inside)

    def log_tail(self, x: Variable, upper: bool) -> Variable:
        standard = pt.floor if self.is_discrete else self.standard
        return self.on_support(x, lambda x: self.tail(standard(x), upper), upper)

    def on_support(self, x: Variable, tail: Callable[..., Variable], upper: bool) -> Variable:
        """`tail(x)`, except beyond the support, where the CDF is 0 or 1."""
        low, high = self.support
        below, above = x < low if self.is_discrete else x <= low, x >= high
        inside = tail(_harmless(below | above, x))
        at_below, at_above = (0, -np.inf) if upper else (-np.inf, 0)
        return pt.switch(above, at_above, pt.switch(below, at_below, inside))

    def icdf(self, p: Variable) -> Variable:
        if self.states("quantile"):
            x = self.quantile(p) if self.scale is None else self.quantile(p) * self.scale
            return x if self.location is None else x + self.location
        if hasattr(self.source, "icdf"):
            return unchecked(self.source.icdf(p, *self.parameters))[0]
        if self.is_discrete:
            return super().icdf(p)
        # The search's own slope in p loses digits where x rounds, beside an end of the support.
        return custom_derivative(super().icdf, lambda x, _: pt.exp(-self.logp(x)))(p)


class Located(Family):
    """A family on the whole line with a `location`."""

    centre = property(lambda self: self.location)


class Cornered(Family):
    """A family whose density has a corner at its centre, which quadrature must not cross."""

    def log_between(self, below: Variable, upto: Variable) -> Variable:
        corner = pt.switch(
            self.centre < below, below, pt.switch(self.centre > upto, upto, self.centre)
        )
        return log_add(super().log_between(below, corner), super().log_between(corner, upto))


def _harmless(outside: Variable, x: Variable) -> Variable:
    """`x`, but finite where its result is not used, as ``0 * inf`` would spoil a gradient."""
    return pt.switch(outside, 0.5, x)
