"""The families on the whole real line."""

import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.integration.distributions.formulas import (
    LOG_TWO,
    from_hazard,
    from_one_tail,
    hazard,
    log_half_normal_tail,
    log_normal_density,
    log_tilted_normal,
    log_tilted_normal_tail,
    traced,
)
from scalarscan.integration.distributions.law import Cornered, Located
from scalarscan.special import log_ndtr
from scalarscan.special.beta import log_beta_tail
from scalarscan.special.common import fixed
from scalarscan.special.quantiles import beta_quantile

#: Beyond this many scales from the centre, a square overflows.
REACH = 1e150


class Normal(Located, of=pm.Normal):
    location: Variable
    scale: Variable

    def tail(self, z: Variable, upper: bool) -> Variable:
        return log_ndtr(-z if upper else z)


class SkewNormal(Located, of=pm.SkewNormal):
    """Its tails are integrals. The closed form with Owen's function cancels in the short one."""

    location: Variable
    scale: Variable
    alpha: Variable

    def density(self, z: Variable) -> Variable:
        return LOG_TWO + log_normal_density(z) + log_ndtr(self.alpha * z)


class ExGaussian(Located, of=pm.ExGaussian):
    location: Variable
    sigma: Variable
    nu: Variable

    @traced
    def density(self, z: Variable) -> Variable:
        sigma, nu = self.sigma, self.nu
        return log_tilted_normal(-z / sigma, sigma / nu, -z / nu) - pt.log(nu)

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        sigma, nu = self.sigma, self.nu
        return log_tilted_normal_tail(-z / sigma, sigma / nu, -z / nu, not upper)


def _as_beta(z: Variable, total: Variable) -> tuple[Variable, Variable]:
    """``(1 + z / sqrt(total + z**2)) / 2`` and its complement, each with all its digits.

    It has a beta distribution if z has a t distribution, and is smooth at z = 0.
    """
    radius = pt.sqrt(total + z * z)
    far = radius + pt.switch(z < 0, -z, z)
    large, small = far / (2 * radius), total / (2 * radius) / far
    return pt.switch(z < 0, small, large), pt.switch(z < 0, large, small)


class _Student(Located):
    """The t distribution of Jones and Faddy, which is Student's if `a` and `b` are equal."""

    a: Variable
    b: Variable

    @traced
    def log_tail(self, x: Variable, upper: bool) -> Variable:
        """It is traced whole, since far out the curvature in z alone underflows."""
        distance = x - self.location
        far = pt.switch(distance < 0, -np.inf, np.inf)
        return super().log_tail(pt.switch(abs(distance) >= REACH * self.scale, far, x), upper)

    def tail(self, z: Variable, upper: bool) -> Variable:
        return log_beta_tail(self.a, self.b, *_as_beta(z, self.a + self.b), upper=upper)

    @traced
    def quantile(self, p: Variable) -> Variable:
        x, y = beta_quantile(self.a, self.b, p)
        z = pt.sqrt(self.a + self.b) * (x - y) / (2 * pt.sqrt(x * y))
        return z - pt.switch(pt.eq(p, 0.5) & pt.eq(self.a, self.b), fixed(z), 0)  # Exactly 0 there.


class StudentT(_Student, of=pm.StudentT):
    nu: Variable
    location: Variable
    scale: Variable
    a = b = property(lambda self: self.nu / 2)


class SkewStudentT(_Student, of=pm.SkewStudentT):
    a: Variable
    b: Variable
    location: Variable
    scale: Variable

    @traced
    def density(self, z: Variable) -> Variable:
        a, b = self.a, self.b
        x, y = _as_beta(z, a + b)
        powers = (a + 0.5) * pt.log(x) + (b + 0.5) * pt.log(y)
        log_beta = pt.gammaln(a) + pt.gammaln(b) - pt.gammaln(a + b)
        return powers + 2 * LOG_TWO - log_beta - 0.5 * pt.log(a + b)


class Cauchy(Located, of=pm.Cauchy):
    location: Variable
    scale: Variable

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        distance = pt.switch(z > 0, z, -z)
        angle = pt.switch(distance > 1, pt.arctan(1 / distance), math.pi / 2 - pt.arctan(distance))
        return from_one_tail(pt.log(angle / math.pi), z > 0, upper)

    @traced
    def quantile(self, p: Variable) -> Variable:
        return pt.sin(math.pi * (p - 0.5)) / pt.sin(math.pi * pt.minimum(p, 1 - p))


class Logistic(Located, of=pm.Logistic):
    location: Variable
    scale: Variable

    @traced
    def density(self, z: Variable) -> Variable:
        return -pt.softplus(z) - pt.softplus(-z)

    def tail(self, z: Variable, upper: bool) -> Variable:
        return -pt.softplus(z if upper else -z)


class Laplace(Located, Cornered, of=pm.Laplace):
    location: Variable
    scale: Variable

    def tail(self, z: Variable, upper: bool) -> Variable:
        return from_one_tail(pt.switch(z > 0, -z, z) - LOG_TWO, z > 0, upper)


class AsymmetricLaplace(Located, Cornered, of=pm.AsymmetricLaplace):
    b: Variable
    kappa: Variable
    location: Variable
    scale = property(lambda self: pt.reciprocal(self.b))

    @traced
    def tail(self, z: Variable, upper: bool) -> Variable:
        rate = pt.switch(z > 0, self.kappa, 1 / self.kappa)
        return from_one_tail(rate * pt.switch(z > 0, -z, z) - pt.log1p(rate**2), z > 0, upper)

    @traced
    def quantile(self, p: Variable) -> Variable:
        kappa = self.kappa
        left = kappa * (pt.log(p) + pt.log1p(1 / kappa**2))
        return pt.switch(left <= 0, left, -(pt.log1p(-p) + pt.log1p(kappa**2)) / kappa)


class Gumbel(Located, of=pm.Gumbel):
    location: Variable
    scale: Variable

    def tail(self, z: Variable, upper: bool) -> Variable:
        return from_hazard(-z, not upper)


class Moyal(Located, of=pm.Moyal):
    location: Variable
    scale: Variable

    def tail(self, z: Variable, upper: bool) -> Variable:
        return log_half_normal_tail(hazard(-z / 2), -z / 2, not upper)
