"""The regularised incomplete gamma functions P(k, x) and Q(k, x), and their logarithms.

Each region computes whichever of P and Q is not close to 1, and the other follows from it:

=====================================  ==================================================
k > 1e4 and |x - k| > 100 sqrt(k)      Legendre's continued fraction (DLMF 8.9.2)
k >= 8 and 0.3 k <= x <= 2.35 k        Temme's uniform expansion (8.12)
k < 1/2 and x < 2                      Gautschi's form of the alternating series (8.7.1)
otherwise, x < k + 3/2                 The power series of P (8.7.1, 8.11.4)
otherwise                              Legendre's continued fraction
=====================================  ==================================================

The continued fraction converges to Q. But in the first region, for x < k, it settles on -P to
within exp(-5000) and turns to Q only after thousands of terms, so stopping early gives P.

All elements of a region take the same number of terms, so a term needs no division and no test,
and no lane waits for another. Every derivative in k is by automatic differentiation.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import cond, custom_derivative, fori_loop
from scalarscan.frontend.floats import TracedFunction
from scalarscan.special import coefficients
from scalarscan.special.coefficients import LARGE_K
from scalarscan.special.common import (
    LOG_SQRT_TWO_PI,
    expm1_ratio,
    fixed,
    in_float64,
    log1p_ratio,
    polynomial,
    stirling_error,
    surface,
    undefined,
)

#: The range of x / k in which Temme's eta stays within the interval that its table was fitted on.
TEMME_RATIOS = 0.3, 2.35

#: Beyond this many standard deviations, the second derivatives of Temme's formula would cancel.
FAR_DEVIATIONS = 100

#: Enough terms for the slowest points of the series, (8, 9.5), and of the fraction, near x = 2.
SERIES_TERMS, FRACTION_TERMS = 40, 44


def gammainc(k: Any, x: Any) -> Variable:
    """The regularised lower incomplete gamma function P(k, x): the CDF of Gamma(k, 1).

    It is NaN unless ``k >= 0`` and ``x >= 0``, and at (0, 0) and (inf, inf).
    """
    return in_float64(traced_gammainc, k, x)


def gammaincc(k: Any, x: Any) -> Variable:
    """The regularised upper incomplete gamma function ``Q(k, x) = 1 - P(k, x)``."""
    return in_float64(traced_gammaincc, k, x)


def log_gammainc(k: Any, x: Any) -> Variable:
    """``log(gammainc(k, x))``, accurate also where P underflows or rounds to 1."""
    return in_float64(traced_log_gammainc, k, x)


def log_gammaincc(k: Any, x: Any) -> Variable:
    """``log(gammaincc(k, x))``, accurate also where Q underflows or rounds to 1."""
    return in_float64(traced_log_gammaincc, k, x)


class _Tail(NamedTuple):
    """P or Q, as ``exp(exponent) * factor``."""

    exponent: Variable
    factor: Variable
    is_upper: Any
    #: The absolute derivative of log(tail) in log(x), which is ``x * density / tail``.
    elasticity: Variable

    @property
    def log_factor(self) -> Variable:
        return pt.log(self.factor)


def _in_temme_ratios(k: Variable, x: Variable) -> Variable:
    return (x >= TEMME_RATIOS[0] * k) & (x <= TEMME_RATIOS[1] * k)


def _is_far(k: Variable, x: Variable) -> Variable:
    return (x - k) * ((x - k) * FAR_DEVIATIONS**-2) > k


def _eta(k: Variable, x: Variable) -> Variable:
    """Temme's eta, with ``eta**2 / 2 = x/k - 1 - log(x/k)``, smooth and accurate through x = k.

    With t = (x - k) / (x + k), log(x/k) is 2 atanh(t), whose first term cancels (Loader 2000).
    """
    mean = 0.5 * x + 0.5 * k
    t = 0.5 * (x - k) / mean
    return 2 * t * pt.sqrt(pt.reciprocal(1 - t) - t * polynomial(coefficients.ATANH_TAIL, t * t))


def _temme(k: Variable, x: Variable) -> _Tail:
    eta, inverse, root = _eta(k, x), pt.reciprocal(k), pt.sqrt(k)
    series = surface(coefficients.TEMME, eta, inverse)
    sign = pt.switch(x >= k, 1.0, -1.0)
    scale = root * inverse * (1 / math.sqrt(2 * math.pi))
    factor = 0.5 * pt.erfcx(sign * eta * root * math.sqrt(0.5)) + sign * series * scale
    elasticity = k * scale * pt.exp(-stirling_error(k)) / factor
    return _Tail(-0.5 * k * eta * eta, factor, x >= k, elasticity)


def _gautschi(k: Variable, x: Variable) -> _Tail:
    # The sum of (-x)**n / (n! (k + n)) from n = 1. All but its first term are fitted.
    total = x * (x * surface(coefficients.GAUTSCHI, x, k) - pt.reciprocal(k + 1))
    # Every term of log P is of the order of k, so Q keeps its digits as k tends to 0.
    log_root = pt.log(x) - polynomial(coefficients.GAMMALN_1P, k)
    log_p = k * log_root + pt.log1p(k * total)
    is_upper = log_p > -math.log(2)
    # The density and Q share a factor k. It is divided out, or derivatives cancel like 1 / k.
    q_over_k = -(log_root + total * log1p_ratio(k * total)) * expm1_ratio(log_p)
    ratio = pt.switch(is_upper, 1, k) / pt.switch(is_upper, q_over_k, 1 + k * total)
    elasticity = ratio * pt.exp(pt.switch(is_upper, k * log_root, 0) - x)
    factor = pt.switch(is_upper, -pt.expm1(log_p), 1)
    return _Tail(pt.switch(is_upper, 0, log_p), factor, is_upper, elasticity)


def _log_poisson(k: Variable, x: Variable) -> Variable:
    """``log(x**k exp(-x) / gamma(k + 1))``"""

    def by_stirling() -> Variable:
        log_k = pt.log(k)

        def by_ratio() -> Variable:
            ratio = x / k
            return k * pt.switch(ratio > 1e-290, pt.log(ratio), pt.log(x) - log_k) + (k - x)

        exponent = cond(_in_temme_ratios(k, x), lambda: -0.5 * k * _eta(k, x) ** 2, by_ratio)
        return exponent - (0.5 * log_k + LOG_SQRT_TWO_PI + stirling_error(k))

    return cond(k < LARGE_K, lambda: k * pt.log(x) - x - pt.gammaln(k + 1), by_stirling)


def _series(k: Variable, x: Variable) -> Variable:
    """``1 + x / (k + 1) (1 + x / (k + 2) (1 + ...))``, as a ratio that is built from the inside."""

    # The scale cancels. It prevents overflow where JAX has no float64.
    scale = fixed(pt.reciprocal(k + SERIES_TERMS / 2))
    scaled_k, scaled_x = k * scale, x * scale

    def step(_: Variable, state: tuple[Variable, ...]) -> tuple[Variable, ...]:
        top, bottom, n = state
        bottom = bottom * (scaled_k + n * scale)
        return bottom + scaled_x * top, bottom, n - 1

    top, bottom, _ = fori_loop(0, SERIES_TERMS, step, (1.0, 1.0, float(SERIES_TERMS)))
    return top / bottom


def _continued_fraction(k: Variable, x: Variable) -> Variable:
    """``1 (k - 1) / (x + 3 - k + 2 (k - 2) / (x + 5 - k + ...))``, built from the inside.

    Adding ``x + 1 - k`` to the fraction gives the elasticity of Q, or minus the elasticity of P.
    """
    # Each denominator is ``top / bottom / scale``. The scale cancels, and only prevents overflow.
    scale = fixed(pt.reciprocal(x - k + 3))
    scaled_k, base = k * scale, (x - k - 1) * scale

    def step(_: Variable, state: tuple[Variable, ...]) -> tuple[Variable, ...]:
        top, bottom, n = state
        scaled_n = n * scale
        return (base + 2 * scaled_n) * top + scaled_n * (scaled_k - scaled_n) * bottom, top, n - 1

    # Where the fraction is slowest, its denominator number n is close to x - k + 1.25 n.
    innermost = base + 1.25 * FRACTION_TERMS * scale
    top, bottom, _ = fori_loop(1, FRACTION_TERMS, step, (innermost, 1.0, float(FRACTION_TERMS)))
    return (k - 1) * scale * (bottom / top)


def _away_from_centre(k: Variable, x: Variable) -> _Tail:
    is_upper = x - k >= 1.5

    def by_fraction() -> tuple[Variable, Variable]:
        elasticity = abs((x - k) + 1 + _continued_fraction(k, x))
        # For a huge x, k / x could underflow, and the divisor is lost in the rounding of log(Q).
        return k / pt.switch((x > 1e19) & (k < 1), 1, elasticity), elasticity

    def by_series() -> tuple[Variable, Variable]:
        total = _series(k, x)
        return total, k / total

    factor, elasticity = cond(is_upper | ((x < k) & _is_far(k, x)), by_fraction, by_series)
    return _Tail(_log_poisson(k, x), factor, is_upper, elasticity)


@TracedFunction
def gamma_tail(k: Variable, x: Variable) -> _Tail:
    """The one of P and Q that is not close to 1, for finite ``k >= 0`` and finite ``x > 0``."""
    return cond(
        (k >= LARGE_K) & _in_temme_ratios(k, x) & ~_is_far(k, x),
        lambda: _temme(k, x),
        lambda: cond((k < 0.5) & (x < 2), lambda: _gautschi(k, x), lambda: _away_from_centre(k, x)),
    )


def _is_interior(k: Variable, x: Variable) -> Variable:
    return (k >= 0) & (k < np.inf) & (x > 0) & (x < np.inf)


def _at_edge(k: Variable, x: Variable, at_zero: Any, at_infinity: Any) -> Variable:
    """Choose the limit at an edge where x / k tends to 0 or to infinity, and NaN elsewhere."""
    other = pt.switch(pt.eq(x, np.inf) & (k >= 0) & (k < np.inf), at_infinity, undefined(k, x))
    return pt.switch((k > 0) & (x >= 0) & (x < np.inf), at_zero, other)


def _log_density_slope(k: Variable, x: Variable) -> Variable:
    """``(k - 1) / x - 1``, in the order that is exact near the mode."""
    return pt.switch(k < 2, (k - 1) - x, (k - x) - 1) / x


def _density_slope_at_edge(k: Variable, x: Variable) -> Variable:
    below_two = pt.switch(k > 1, np.inf, pt.switch(k < 1, -np.inf, -1))
    return _at_edge(k, x, pt.switch(k < 2, below_two, pt.eq(k, 2)), 0.0)


@TracedFunction
def _density(k: Variable, x: Variable) -> Variable:
    """The derivative of P in x."""

    def density(k: Variable, x: Variable) -> Variable:
        at_zero = pt.switch(k > 1, 0, pt.switch(k < 1, np.inf, 1))
        return cond(
            _is_interior(k, x),
            lambda: k * pt.exp(_log_poisson(k, x) - pt.log(x)),
            lambda: _at_edge(k, x, at_zero, 0.0),
        )

    def in_x(density: Variable, k: Variable, x: Variable) -> Variable:
        inside = density * _log_density_slope(k, x)
        return pt.switch(_is_interior(k, x), inside, _density_slope_at_edge(k, x))

    return custom_derivative(density, None, in_x)(k, x)


def _probability(k: Variable, x: Variable, upper: bool) -> Variable:
    def inside() -> Variable:
        tail = gamma_tail(k, x)
        value = pt.exp(tail.exponent) * tail.factor
        return pt.switch((tail.is_upper if upper else ~tail.is_upper), value, 1 - value)

    return cond(_is_interior(k, x), inside, lambda: _at_edge(k, x, float(upper), float(not upper)))


@TracedFunction
def traced_gammainc(k: Variable, x: Variable) -> Variable:
    return custom_derivative(
        lambda k, x: _probability(k, x, upper=False), None, lambda p, k, x: _density(k, x)
    )(k, x)


@TracedFunction
def traced_gammaincc(k: Variable, x: Variable) -> Variable:
    return custom_derivative(
        lambda k, x: _probability(k, x, upper=True), None, lambda q, k, x: -_density(k, x)
    )(k, x)


def _log_and_slope(k: Variable, x: Variable, upper: bool) -> tuple[Variable, Variable]:
    """log(P) or log(Q), and its derivative in x. As density / tail, that could be 0 / 0."""
    sign = -1.0 if upper else 1.0

    def inside() -> tuple[Variable, Variable]:
        tail = gamma_tail(k, x)
        is_own = tail.is_upper if upper else ~tail.is_upper
        other = pt.exp(tail.exponent) * tail.factor
        value = pt.switch(is_own, tail.exponent + tail.log_factor, pt.log1p(-other))
        odds = pt.exp(tail.exponent - pt.log(x)) * tail.factor / (1 - other)
        return value, sign * pt.switch(is_own, tail.elasticity / x, tail.elasticity * odds)

    def edge() -> tuple[Variable, Variable]:
        # The logarithm that tends to -inf has the derivative log(x / k) in k.
        empty = custom_derivative(
            lambda k: pt.full_like(k, -np.inf), lambda _, k: pt.log(x) - pt.log(k)
        )
        density = _density(k, x)
        if upper:
            return _at_edge(k, x, 0.0, empty(k)), _at_edge(k, x, -density, -1.0)
        return _at_edge(k, x, empty(k), 0.0), _at_edge(k, x, np.inf, 0.0)

    return cond(_is_interior(k, x), inside, edge)


def _log_curvature(slope: Variable, k: Variable, x: Variable, upper: bool) -> Variable:
    """The second derivative in x of log(P) or log(Q), given the first derivative `slope`."""

    def by_density() -> Variable:
        return slope * (_log_density_slope(k, x) - slope)

    def at_edge() -> Variable:
        if upper:
            return _at_edge(k, x, -_density_slope_at_edge(k, x) - slope * slope, 0.0)
        return _at_edge(k, x, -np.inf, 0.0)

    def inside() -> Variable:
        # In a tail the two terms of `by_density` cancel. The fraction gives their difference.
        in_tail = (x - k > 3 + 4 * pt.sqrt(k)) if upper else (x < k) & _is_far(k, x)
        return cond(in_tail, lambda: slope * (_continued_fraction(k, x) / x), by_density)

    return cond(_is_interior(k, x), inside, at_edge)


def _log_probability(k: Variable, x: Variable, upper: bool) -> Variable:
    def in_x(result: tuple[Variable, Variable], k: Variable, x: Variable) -> tuple[Variable, ...]:
        _, slope = result
        return slope, _log_curvature(slope, k, x, upper)

    return custom_derivative(lambda k, x: _log_and_slope(k, x, upper), None, in_x)(k, x)[0]


@TracedFunction
def traced_log_gammainc(k: Variable, x: Variable) -> Variable:
    return _log_probability(k, x, upper=False)


@TracedFunction
def traced_log_gammaincc(k: Variable, x: Variable) -> Variable:
    return _log_probability(k, x, upper=True)
