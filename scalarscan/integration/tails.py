"""The log-CDF, or with `upper` the log-survival function, of distributions as PyMC states them.

Each takes the parameters of the distribution's random Op, and also returns their conditions.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.special import log_gammainc, log_gammaincc
from scalarscan.special.beta import log_beta_tail

#: What valid parameters satisfy, by the text of PyMC's error.
type Conditions = dict[str, Variable]
type LogTail = Callable[..., tuple[Variable, Conditions]]


def _on_support(
    value: Variable, below: Variable, above: Variable, inside: Callable[..., Variable], upper: bool
) -> Variable:
    """`inside(value)`, except where the CDF is 0 or 1 whatever the parameters.

    There the value is swapped for a harmless one, as ``0 * inf`` would spoil a gradient.
    """
    at_below, at_above = (0, -np.inf) if upper else (-np.inf, 0)
    result = inside(pt.switch(below | above, 0.5, value))
    return pt.switch(below, at_below, pt.switch(above, at_above, result))


def _log_gamma_tail(k: Any, x: Any, upper: bool) -> Variable:
    return (log_gammaincc if upper else log_gammainc)(k, x)


def gamma(
    value: Variable, alpha: Variable, scale: Variable, *, upper: bool
) -> tuple[Variable, Conditions]:
    rate = pt.reciprocal(scale)

    def inside(x: Variable) -> Variable:
        return _log_gamma_tail(alpha, rate * x, upper)

    result = _on_support(value, value <= 0, value >= np.inf, inside, upper)
    return result, {"alpha > 0": alpha > 0, "beta > 0": rate > 0}


def inverse_gamma(
    value: Variable, alpha: Variable, beta: Variable, *, upper: bool
) -> tuple[Variable, Conditions]:
    def inside(x: Variable) -> Variable:
        return _log_gamma_tail(alpha, beta / x, not upper)

    result = _on_support(value, value <= 0, value >= np.inf, inside, upper)
    return result, {"alpha > 0": alpha > 0, "beta > 0": beta > 0}


def beta(
    value: Variable, alpha: Variable, beta: Variable, *, upper: bool
) -> tuple[Variable, Conditions]:
    def inside(x: Variable) -> Variable:
        return log_beta_tail(alpha, beta, x, 1 - x, upper=upper)

    result = _on_support(value, value <= 0, value >= 1, inside, upper)
    return result, {"alpha > 0": alpha > 0, "beta > 0": beta > 0}


def student_t(
    value: Variable, nu: Variable, mu: Variable, sigma: Variable, *, upper: bool
) -> tuple[Variable, Conditions]:
    def inside(x: Variable) -> Variable:
        # (1 + t / sqrt(nu + t**2)) / 2 is Beta(nu/2, nu/2), a form that is smooth at t = 0.
        t = (x - mu) / sigma
        radius = pt.sqrt(nu + t * t)
        far = radius + pt.switch(t < 0, -t, t)
        large, small = far / (2 * radius), nu / (2 * radius) / far
        ends = pt.switch(t < 0, small, large), pt.switch(t < 0, large, small)
        return log_beta_tail(nu / 2, nu / 2, *ends, upper=upper)

    reach = 1e150 * sigma  # Beyond it t**2 overflows.
    result = _on_support(value, value - mu <= -reach, value - mu >= reach, inside, upper)
    return result, {"nu > 0": nu > 0, "sigma > 0": sigma > 0}


def poisson(value: Variable, mu: Variable, *, upper: bool) -> tuple[Variable, Conditions]:
    def inside(x: Variable) -> Variable:
        return _log_gamma_tail(pt.floor(x) + 1, mu, not upper)

    return _on_support(value, value < 0, value >= np.inf, inside, upper), {"mu >= 0": mu >= 0}


def binomial(
    value: Variable, n: Variable, p: Variable, *, upper: bool
) -> tuple[Variable, Conditions]:
    def inside(x: Variable) -> Variable:
        return log_beta_tail(pt.floor(x) + 1, n - pt.floor(x), p, 1 - p, upper=not upper)

    result = _on_support(value, value < 0, value >= n, inside, upper)
    return result, {"n >= 0": n >= 0, "0 <= p <= 1": (p >= 0) & (p <= 1)}


def negative_binomial(
    value: Variable, n: Variable, p: Variable, *, upper: bool
) -> tuple[Variable, Conditions]:
    def inside(x: Variable) -> Variable:
        return log_beta_tail(n, pt.floor(x) + 1, p, 1 - p, upper=upper)

    result = _on_support(value, value < 0, value >= np.inf, inside, upper)
    return result, {"n > 0": n > 0, "0 <= p <= 1": (p >= 0) & (p <= 1)}


def _log_ratio(value: Variable, beta: Variable) -> Variable:
    """``log(value / beta)``, or a harmless 0 outside the open support.

    It is a difference, since `value` is often data and `beta` an exponential.
    """
    outside = (value <= 0) | (value >= np.inf)
    return pt.switch(outside, 0, pt.log(pt.switch(outside, 1, value)) - pt.log(beta))


def _hazard(log_hazard: Variable) -> Variable:
    """The exponential, with no slope once it overflows, as ``0 * inf`` would spoil a gradient."""
    overflows = log_hazard > np.log(np.finfo("float64").max)
    return pt.switch(overflows, np.inf, pt.exp(pt.switch(overflows, 0, log_hazard)))


def _weibull_conditions(alpha: Variable, beta: Variable) -> Conditions:
    # Testing the logarithm means that a `beta` of ``exp(eta)`` need never be computed.
    return {"alpha > 0": alpha > 0, "beta > 0": pt.log(beta) > -np.inf}


def weibull(
    value: Variable, alpha: Variable, beta: Variable, *, upper: bool
) -> tuple[Variable, Conditions]:
    log_hazard = alpha * _log_ratio(value, beta)
    if upper:
        inside = -_hazard(log_hazard)
    else:
        # The cumulative hazard is clipped where the CDF rounds to it or to 1.
        hazard = pt.exp(pt.clip(log_hazard, -40, 7))
        inside = pt.switch(log_hazard < -40, log_hazard, pt.log1mexp(-hazard))
    result = _on_support(value, value <= 0, value >= np.inf, lambda _: inside, upper)
    return result, _weibull_conditions(alpha, beta)


def weibull_density(
    value: Variable, alpha: Variable, beta: Variable
) -> tuple[Variable, Conditions]:
    """The log-density, written so that a censored one shares its exponential with the tail."""
    log_ratio = _log_ratio(value, beta)
    inside = pt.log(alpha) - pt.log(beta) + (alpha - 1) * log_ratio - _hazard(alpha * log_ratio)
    at_zero = pt.switch(alpha < 1, np.inf, pt.switch(alpha > 1, -np.inf, -pt.log(beta)))
    outside = pt.switch(pt.eq(value, 0), at_zero, -np.inf)
    result = pt.switch((value > 0) & (value < np.inf), inside, outside)
    return result, _weibull_conditions(alpha, beta)
