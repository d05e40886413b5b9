"""The continuous families on an interval."""

import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.integration.distributions.formulas import (
    NEGLIGIBLE,
    complement,
    from_hazard,
    from_shares,
    from_smaller_tail,
    traced,
)
from scalarscan.integration.distributions.law import Checks, Cornered, Family
from scalarscan.integration.distributions.real import Normal
from scalarscan.integration.patterns import uncast
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.primitives import i0e
from scalarscan.special.beta import log_beta_tail
from scalarscan.special.common import times


class Beta(Family, of=pm.Beta):
    alpha: Variable
    beta: Variable
    support = (0.0, 1.0)

    def tail(self, z: Variable, upper: bool) -> Variable:
        return log_beta_tail(self.alpha, self.beta, z, 1 - z, upper=upper)


class Kumaraswamy(Family, of=pm.Kumaraswamy):
    a: Variable
    b: Variable
    support = (0.0, 1.0)

    @traced
    def density(self, z: Variable) -> Variable:
        a, b, log_z = self.a, self.b, pt.log(z)
        return pt.log(a * b) + times(a - 1, log_z) + times(b - 1, complement(a * log_z))

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        log_power = self.a * pt.log(z)
        rest = pt.switch(log_power < NEGLIGIBLE, log_power, pt.log(-complement(log_power)))
        return from_hazard(pt.log(self.b) + rest, upper)

    @traced
    def quantile(self, p: Variable) -> Variable:
        return pt.exp(from_hazard(pt.log(-pt.log1p(-p)) - pt.log(self.b), False) / self.a)


class LogitNormal(Family):
    """PyMC's is a `CustomDist`, so `reading.py` knows it by its graph."""

    mu: Variable
    sigma: Variable
    support = (0.0, 1.0)
    latent = property(lambda self: Normal(self.mu, self.sigma))

    def checks(self) -> Checks:
        return self.latent.checks()

    @traced
    def density(self, z: Variable) -> Variable:
        log_z, log_rest = pt.log(z), pt.log1p(-z)
        inside = self.latent.logp(log_z - log_rest) - log_z - log_rest
        return pt.switch((z > 0) & (z < 1), inside, -math.inf)

    def tail(self, z: Variable, upper: bool) -> Variable:
        return self.latent.log_tail(pt.log(z) - pt.log1p(-z), upper)

    def quantile(self, p: Variable) -> Variable:
        return pt.sigmoid(self.latent.icdf(p))


class Uniform(Family, of=pm.Uniform):
    low: Variable
    high: Variable
    support = property(lambda self: (self.low, self.high))

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        return from_shares(z - self.low, self.high - z, self.high - self.low, upper)


class Triangular(Cornered, of=pm.Triangular):
    low: Variable
    centre: Variable
    high: Variable
    support = property(lambda self: (self.low, self.high))

    @traced
    def density(self, z: Variable) -> Variable:
        end = pt.switch((z < self.centre) | pt.eq(self.centre, self.high), self.low, self.high)
        slope = pt.log(2 / (self.high - self.low)) - pt.log(abs(self.centre - end))
        return slope + pt.log(abs(z - end))

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        def log_share(end: Variable, opposite: Variable) -> Variable:
            """The mass between `z` and `end`, as a sum of terms of one sign."""
            mode, is_beyond = self.centre, (z - self.centre) * (end - self.centre) < 0
            across = (mode - z) * (1 + (z - opposite) / (mode - opposite)) + (end - mode)
            near = 2 * pt.log(abs(end - z)) - pt.log(abs(end - mode))
            is_beyond |= pt.eq(end, mode)
            return pt.switch(is_beyond, pt.log(abs(across)), near) - pt.log(self.high - self.low)

        low, high = self.support
        return from_smaller_tail(log_share(low, high), log_share(high, low), upper)


class Interpolated(Family, of=pm.Interpolated):
    """Its density is linear between constant points."""

    points: Variable
    heights: Variable
    cdf: Variable
    support = property(lambda self: (self.points.min(), self.points.max()))

    def mends(self, method: str) -> bool:
        return method == "icdf"

    def checks(self) -> Checks:
        return []

    def _from_end(self, upper: bool) -> tuple[Variable, Variable, Variable]:
        """The points, their heights and the masses up to them, mirrored for the upper tail."""
        x, y = self.points.ravel(), self.heights.ravel()
        x, y = (-x[::-1], y[::-1]) if upper else (x, y)
        return x, y, pt.concatenate([[0], (pt.diff(x) * (y[:-1] + y[1:]) / 2).cumsum()])

    def _height_and_mass(self, z: Variable, upper: bool) -> tuple[Variable, Variable]:
        (x, y, masses), z = self._from_end(upper), -z if upper else z
        i = pt.searchsorted(x[1:-1], z)
        height = (y[i] * (x[i + 1] - z) + y[i + 1] * (z - x[i])) / (x[i + 1] - x[i])
        return height, masses[i] + (z - x[i]) * (y[i] + height) / 2

    def logp(self, x: Variable) -> Variable:
        low, high = self.support
        return pt.switch(
            (x < low) | (x > high), -math.inf, pt.log(self._height_and_mass(x, False)[0])
        )

    def tail(self, z: Variable, upper: bool) -> Variable:
        below, above = (self._height_and_mass(z, side)[1] for side in (False, True))
        return from_shares(below, above, below + above, upper)

    def quantile(self, p: Variable) -> Variable:
        def reaching(mass: Variable, upper: bool) -> Variable:
            x, y, masses = self._from_end(upper)
            i = pt.searchsorted(masses[1:-1], mass)
            rest, slope = mass - masses[i], (y[i + 1] - y[i]) / (x[i + 1] - x[i])
            height = pt.sqrt(pt.maximum(y[i] ** 2 + 2 * slope * rest, 0))
            return x[i] + pt.switch(rest > 0, 2 * rest / (y[i] + height), 0)

        is_low = p <= 0.5
        lower, upper = pt.switch(is_low, p, 0.5), pt.switch(is_low, 0.5, 1 - p)
        return pt.switch(is_low, reaching(lower, False), -reaching(upper, True))

    def at_log_odds(self, target: Variable) -> Variable:
        return self.quantile(pt.sigmoid(target))


class VonMises(Family, of=pm.VonMises):
    """As in PyMC's density, the support runs from -pi to pi whatever `mu` is."""

    mu: Variable
    kappa: Variable
    support = (-math.pi, math.pi)
    centre = property(lambda self: (self.mu + math.pi) % math.tau - math.pi)

    def logp(self, x: Variable) -> Variable:
        if uncast(x).dtype == "float32":  # That rounds pi up, and out of the support.
            end = np.float64(np.float32(math.pi))
            x = pt.switch(pt.eq(abs(x), end), x - pt.sign(x) * (end - math.pi), x)
        return super().logp(x)

    def density(self, z: Variable) -> Variable:
        [scaled_bessel] = elemwise(i0e, self.kappa)
        return -2 * self.kappa * pt.sin((z - self.mu) / 2) ** 2 - pt.log(math.tau * scaled_bessel)
