"""The regularised incomplete beta function I(a, b, x), its complement, and their logarithms.

Everything here takes ``y = 1 - x`` beside x, so the complement is I with the arguments swapped.
This module adds the end points and the derivatives in x to the methods of `beta_regions`. Every
derivative in a and b is by automatic differentiation.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import cond, custom_derivative
from scalarscan.frontend.floats import TracedFunction
from scalarscan.special.beta_regions import beta_tail, has_fraction, slope_elasticity, swap_if
from scalarscan.special.common import in_float64, undefined

#: A value and its total derivative in x, with y = 1 - x changing too.
type Sloped = tuple[Variable, Variable]

TINY = float(np.finfo("float64").tiny)


def betainc(a: Any, b: Any, x: Any) -> Variable:
    """The regularised incomplete beta function I(a, b, x): the CDF of Beta(a, b).

    It is NaN unless ``a >= 0``, ``b >= 0`` and ``0 <= x <= 1``. A shape of 0 or infinity gives the
    limit, unless both are 0 or both infinite. As in SciPy, it is 0 at x = 0 and 1 at x = 1.
    """
    return in_float64(traced_betainc, a, b, x)


def betaincc(a: Any, b: Any, x: Any) -> Variable:
    """``1 - betainc(a, b, x)``, accurate also where I rounds to 1."""
    return in_float64(traced_betaincc, a, b, x)


def log_betainc(a: Any, b: Any, x: Any) -> Variable:
    """``log(betainc(a, b, x))``, accurate also where I underflows or rounds to 1."""
    return in_float64(traced_log_betainc, a, b, x)


def log_betaincc(a: Any, b: Any, x: Any) -> Variable:
    """``log(betaincc(a, b, x))``, accurate also where 1 - I underflows or rounds to 1."""
    return in_float64(traced_log_betaincc, a, b, x)


def log_beta_tail(a: Any, b: Any, x: Any, y: Any, *, upper: bool) -> Variable:
    """`log_betaincc` if `upper`, else `log_betainc`, for a caller who knows ``y = 1 - x`` too.

    Each of x and y must be accurate relative to its own size; the larger may round to 1. Only the
    smaller receives a derivative, so an input that both depend on is not counted twice.
    """
    return in_float64(_log_probability, *((b, a, y, x) if upper else (a, b, x, y)))


def in_domain(a: Variable, b: Variable, x: Variable, y: Variable) -> Variable:
    """Whether I has a value or a limit."""
    signs = (a >= 0) & (b >= 0) & (x >= 0) & (y >= 0)
    return signs & (a + b > 0) & ((a < np.inf) | (b < np.inf))


def density_at_zero(a: Variable, b: Variable) -> Variable:
    # Multiplying by b / a gives an infinite density the derivatives -inf in a and +inf in b.
    return pt.switch((a > 1) | pt.eq(b, 0), 0, pt.switch(a < 1, np.inf * (b / a), b))


def _has_finite_shapes(a: Variable, b: Variable) -> Variable:
    return (a < np.inf) & (b < np.inf)


def _is_interior(a: Variable, b: Variable, x: Variable, y: Variable) -> Variable:
    return in_domain(a, b, x, y) & _has_finite_shapes(a, b) & (x > 0) & (y > 0)


def _is_empty(a: Variable, x: Variable, y: Variable) -> Variable:
    """Whether I is 0 rather than 1, at a point of the domain that is not interior."""
    return pt.eq(x, 0) | (pt.eq(a, np.inf) & (y > 0))


def _density_at_edge(a: Variable, b: Variable, x: Variable, y: Variable) -> Variable:
    return pt.switch((x > 0) & (y > 0), 0, density_at_zero(*swap_if(y < x, a, b)))


def _density_slope(density: Variable, a: Variable, b: Variable, x: Variable, y: Variable) -> Any:
    """The derivative in x of `density`, which may be the density times any constant factor."""
    (a, b), (near, far) = swap_if(y < x, a, b), swap_if(y < x, x, y)
    inside = density * (pt.switch(pt.eq(a, 1) & pt.eq(near, 0), 0, (a - 1) / near) - (b - 1) / far)
    vanishing = pt.switch((a > 2) | (near > 0), 0, pt.switch(a < 2, np.inf, b * (b + 1)))
    slope = pt.switch(pt.eq(density, 0), vanishing, inside)
    return pt.switch(y < x, -slope, slope)


def _with_slope(
    function: Callable[..., Sloped], curvature: Callable[..., Variable]
) -> Callable[..., Sloped]:
    """Give `function` its derivative in x, through the smaller of x and y so it counts once."""

    def in_x(result: Sloped, a: Variable, b: Variable, x: Variable, y: Variable) -> Any:
        _, slope = result
        return tuple(pt.switch(y < x, 0, d) for d in (slope, curvature(slope, a, b, x, y)))

    def in_y(result: Sloped, a: Variable, b: Variable, x: Variable, y: Variable) -> Any:
        _, slope = result
        return tuple(pt.switch(x <= y, 0, -d) for d in (slope, curvature(slope, a, b, x, y)))

    return custom_derivative(function, None, None, in_x, in_y)


def _value_and_density(a: Variable, b: Variable, x: Variable, y: Variable) -> Sloped:
    def inside() -> Sloped:
        tail = beta_tail(a, b, x, y)
        density = pt.exp(tail.exponent - pt.log(x * y)) * tail.front
        return pt.switch(tail.is_upper, 1 - tail.value, tail.value), density

    def edge() -> Sloped:
        limits = pt.switch(_is_empty(a, x, y), 0.0, 1.0), _density_at_edge(a, b, x, y)
        value, density = (pt.switch(valid, limit, undefined(a, b, x, y)) for limit in limits)
        return value, density

    valid = in_domain(a, b, x, y)
    return cond(_is_interior(a, b, x, y), inside, edge)


def _log_and_slope(a: Variable, b: Variable, x: Variable, y: Variable) -> Sloped:
    """log(I) and its derivative in x. As density / I, that would be 0 / 0 far in a tail."""

    def inside() -> Sloped:
        # At x = 0 or b = 0, only the term a * log(x) or log(b) is infinite. The other terms are
        # evaluated at a nearby point, so that the remaining derivatives take their limits.
        point = pt.switch(x > 0, x, TINY)
        tail = beta_tail(a, pt.switch(b > 0, b, 1e-100), point, y)
        infinite = pt.switch(x > 0, 0, -np.inf * (a + TINY)) + pt.switch(b > 0, 0, pt.log(b))
        value = pt.switch(tail.is_upper, pt.log1p(-tail.value), tail.exponent + tail.log_factor)
        opposite = pt.exp(tail.exponent - pt.log(point * y)) * tail.opposite_front
        slope = pt.switch(tail.is_upper, opposite, tail.elasticity / (point * y))
        return value + infinite, pt.switch(x > 0, slope, np.inf * a)

    def edge() -> Sloped:
        nothing = custom_derivative(
            lambda a, b: pt.full_like(a, -np.inf), lambda *_: pt.log(x), lambda *_: np.inf
        )
        is_empty = _is_empty(a, x, y)
        limits = (
            pt.switch(is_empty, nothing(a, b), 0),
            pt.switch(is_empty, np.inf, _density_at_edge(a, b, x, y)),
        )
        value, slope = (pt.switch(valid, limit, undefined(a, b, x, y)) for limit in limits)
        return value, slope

    valid = in_domain(a, b, x, y)
    return cond(valid & _has_finite_shapes(a, b) & (y > 0), inside, edge)


@TracedFunction
def _log_curvature(slope: Variable, a: Variable, b: Variable, x: Variable, y: Variable) -> Variable:
    def by_density() -> Variable:
        limit = pt.switch(_is_empty(a, x, y), -np.inf, np.inf)
        return pt.switch(pt.isinf(slope), limit, _density_slope(slope, a, b, x, y) - slope * slope)

    # In the tail the two terms of `by_density` cancel.
    in_tail = _is_interior(a, b, x, y) & has_fraction(a, b, x, y)
    return cond(in_tail, lambda: slope * (slope_elasticity(a, b, x, y) / (x * y)), by_density)


@TracedFunction
def _probability(a: Variable, b: Variable, x: Variable, y: Variable) -> Variable:
    return _with_slope(_value_and_density, _density_slope)(a, b, x, y)[0]


@TracedFunction
def _log_probability(a: Variable, b: Variable, x: Variable, y: Variable) -> Variable:
    return _with_slope(_log_and_slope, _log_curvature)(a, b, x, y)[0]


@TracedFunction
def traced_betainc(a: Variable, b: Variable, x: Variable) -> Variable:
    return _probability(a, b, x, 1 - x)


@TracedFunction
def traced_betaincc(a: Variable, b: Variable, x: Variable) -> Variable:
    return _probability(b, a, 1 - x, x)


@TracedFunction
def traced_log_betainc(a: Variable, b: Variable, x: Variable) -> Variable:
    return _log_probability(a, b, x, 1 - x)


@TracedFunction
def traced_log_betaincc(a: Variable, b: Variable, x: Variable) -> Variable:
    return _log_probability(b, a, 1 - x, x)
