"""The families on a half of the real line."""

import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.integration.distributions.formulas import (
    from_hazard,
    from_shares,
    hazard,
    log_gamma_tail,
    log_half_normal_tail,
    log_tilted_normal_tail,
    traced,
)
from scalarscan.integration.distributions.law import Checks, Family
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.primitives import i0e
from scalarscan.special import gammainccinv, log_ndtr
from scalarscan.special.beta import log_beta_tail
from scalarscan.special.common import polynomial
from scalarscan.special.quantiles import beta_quantile


class Positive(Family):
    support = (0.0, np.inf)


class Exponential(Positive, of=pm.Exponential):
    scale: Variable

    def tail(self, z: Variable, upper: bool) -> Variable:
        return -z if upper else traced(lambda: from_hazard(pt.log(z), upper))()

    def quantile(self, p: Variable) -> Variable:
        return -pt.log1p(-p)


class Gamma(Positive, of=pm.Gamma):
    """`ChiSquared` is a Gamma too."""

    alpha: Variable
    scale: Variable

    def tail(self, z: Variable, upper: bool) -> Variable:
        return log_gamma_tail(self.alpha, z, upper)


class InverseGamma(Positive, of=pm.InverseGamma):
    alpha: Variable
    beta: Variable

    def tail(self, z: Variable, upper: bool) -> Variable:
        return log_gamma_tail(self.alpha, self.beta / z, not upper)

    @traced
    def quantile(self, p: Variable) -> Variable:
        return self.beta / gammainccinv(self.alpha, p)


class Weibull(Positive, of=pm.Weibull):
    """It is written so that a censored likelihood takes one exponential for each row.

    The density shares that with the tail. The value is often data and `beta` an exponential, so
    their logarithms are taken apart, and `beta` is checked by its logarithm.
    """

    alpha: Variable
    beta: Variable

    def checks(self) -> Checks:
        is_valid = pt.all(self.alpha > 0) & pt.all(pt.log(self.beta) > -np.inf)
        return [("alpha > 0, beta > 0", is_valid)]

    def _log_ratio(self, x: Variable) -> Variable:
        """``log(x / beta)``, or a harmless 0 outside the open support."""
        outside = (x <= 0) | (x >= np.inf)
        return pt.switch(outside, 0, pt.log(pt.switch(outside, 1, x)) - pt.log(self.beta))

    def logp(self, x: Variable) -> Variable:
        alpha, log_beta, log_ratio = self.alpha, pt.log(self.beta), self._log_ratio(x)
        inside = pt.log(alpha) - log_beta + (alpha - 1) * log_ratio - hazard(alpha * log_ratio)
        at_zero = pt.switch(alpha < 1, np.inf, pt.switch(alpha > 1, -np.inf, -log_beta))
        outside = pt.switch(pt.eq(x, 0), at_zero, -np.inf)
        return pt.switch((x <= 0) | (x >= np.inf), outside, inside)

    def log_tail(self, x: Variable, upper: bool) -> Variable:
        return self.on_support(
            x, lambda _: from_hazard(self.alpha * self._log_ratio(x), upper), upper
        )

    def quantile(self, p: Variable) -> Variable:
        return self.beta * (-pt.log1p(-p)) ** (1 / self.alpha)


class LogNormal(Positive, of=pm.LogNormal):
    mu: Variable
    sigma: Variable

    def tail(self, z: Variable, upper: bool) -> Variable:
        return log_ndtr((self.mu - pt.log(z) if upper else pt.log(z) - self.mu) / self.sigma)


class HalfNormal(Family, of=pm.HalfNormal):
    location: Variable
    scale: Variable
    support = property(lambda self: (self.location, np.inf))

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        return log_half_normal_tail(z, pt.log(z), upper)

    def quantile(self, p: Variable) -> Variable:
        return math.sqrt(2) * pt.erfinv(p)


class HalfCauchy(Positive, of=pm.HalfCauchy):
    scale: Variable

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        return from_shares(pt.arctan(z), pt.arctan(1 / z), np.float64(math.pi / 2), upper)

    @traced
    def quantile(self, p: Variable) -> Variable:
        return pt.sin(math.pi / 2 * p) / pt.sin(math.pi / 2 * (1 - p))


class HalfStudentT(Positive, of=pm.HalfStudentT):
    """``z**2 / (nu * sigma**2 + z**2)`` has a beta distribution."""

    nu: Variable
    sigma: Variable

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        odds = (z / self.sigma) ** 2 / self.nu
        x, y = pt.switch(odds > 1, 1 / (1 + 1 / odds), odds / (1 + odds)), 1 / (1 + odds)
        return log_beta_tail(0.5, self.nu / 2, x, y, upper=upper)

    @traced
    def quantile(self, p: Variable) -> Variable:
        x, y = beta_quantile(0.5, self.nu / 2, p)
        return self.sigma * pt.sqrt(self.nu * x / y)


class Pareto(Family, of=pm.Pareto):
    alpha: Variable
    scale: Variable
    location = property(lambda self: self.scale)
    support = property(lambda self: (self.scale, np.inf))

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        return from_hazard(pt.log(self.alpha) + pt.log(pt.log1p(z)), upper)


class Wald(Family, of=pm.Wald):
    mu: Variable
    lam: Variable
    location: Variable
    support = property(lambda self: (self.location, np.inf))
    centre = property(lambda self: self.location + self.mu)

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        precision = pt.sqrt(self.lam / z)
        deviation, tilt = precision * (z - self.mu) / self.mu, 2 * precision
        return log_tilted_normal_tail(deviation, tilt, deviation * tilt, upper)


def _log_scaled_bessel(x: Variable) -> Variable:
    """``log(i0e(x))``. For a large x its slope would cancel, so there it is Hankel's series."""
    terms = [math.prod((2 * j + 1) ** 2 / (8 * (j + 1)) for j in range(n)) for n in range(12)]
    far = pt.log(polynomial(terms, 1 / x)) - 0.5 * pt.log(math.tau * x)
    return pt.switch(x > 60, far, pt.log(elemwise(i0e, x)[0]))


class Rice(Positive, of=pm.Rice):
    b: Variable
    scale: Variable
    centre = property(lambda self: self.scale * pt.sqrt(1 + self.b**2))

    def logp(self, x: Variable) -> Variable:
        """0 counts as outside the support, since PyMC allows a `scale` of 0."""
        return super().logp(pt.switch(pt.eq(x, 0), -np.inf, x))

    @traced
    def density(self, z: Variable) -> Variable:
        """For a small ``z * b`` the slope in `b` would cancel, so there I0 is left unscaled."""
        b, x = self.b, z * self.b
        near = polynomial([0, 1 / 4, -1 / 64, 1 / 576], x * x) - 0.5 * (z * z + b * b)
        return pt.log(z) + pt.switch(x < 0.01, near, _log_scaled_bessel(x) - 0.5 * (z - b) ** 2)
