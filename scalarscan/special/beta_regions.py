"""Compute whichever tail of the beta distribution is not close to 1, for 0 < x < 1.

Since ``I(a, b, x) = 1 - I(b, a, y)`` with ``y = 1 - x``, the arguments are first swapped so that
``x <= (a + 3/2) / (a + b + 3)``. Then, with ``size = a b / (a + b)``:

==============================================  ================================================
a < 1/2                                         The power series in x (DLMF 8.17.7)
size >= 250, x within 3 standard deviations     Temme's uniform expansion (of the kind of 8.18.9)
otherwise                                       The even part of the continued fraction 8.17.22
==============================================  ================================================

No region takes more than about 70 terms, however large or unequal the shapes are.
"""

import math
from typing import Any, NamedTuple

import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import cond, converge, custom_derivative, fori_loop
from scalarscan.frontend.floats import TracedFunction
from scalarscan.special import coefficients
from scalarscan.special.beta_coefficients import UNIFORM, UNIFORM_MAX_DEVIATIONS, UNIFORM_MIN_SIZE
from scalarscan.special.common import (
    expm1_ratio,
    log1p_ratio,
    polynomial,
    stirling_error,
    with_derivatives_of,
)

#: A small argument of the gamma function is raised by SHIFT (DLMF 5.5.1), for Stirling's series.
SHIFT = 8

#: The range of 1 + e for which the polynomial in `_log1p_deficit` was fitted.
DEFICIT_RATIOS = 0.3, 3.3


class Tail(NamedTuple):
    """I or 1 - I, whose `value` is ``exp(exponent) * factor``."""

    value: Variable
    exponent: Variable
    is_upper: Any
    #: ``x**a y**b / B(a, b)``, the density of log(x / y), is ``exp(exponent) * front``.
    front: Variable
    #: ``front / factor``: the absolute derivative of the tail's logarithm in log(x / y).
    elasticity: Variable
    #: ``log(factor)``, differentiated with the log of a tiny shape as a separate term. Inside the
    #: logarithm of a product, that shape would make mixed derivatives cancel terms like 1 / shape.
    log_factor: Variable
    #: `front` divided by the opposite tail, ``1 - value``.
    opposite_front: Variable


def swap_if(condition: Variable, first: Variable, second: Variable) -> tuple[Variable, Variable]:
    return pt.switch(condition, second, first), pt.switch(condition, first, second)


def _product_over(a: Variable, b: Variable, total: Variable) -> Variable:
    """``a b / total``, in an order that neither overflows nor lets a derivative underflow."""
    smaller, larger = swap_if(a > b, a, b)
    return smaller * (larger / total)


def _leading_bits(value: Variable) -> Variable:
    return pt.minimum(value, 1e38).astype("float32").astype("float64")


def _compensated_gap(a: Variable, b: Variable, x: Variable, y: Variable) -> Variable:
    """``a y - b x``, which is a + b times the distance from x up to the mean.

    Near the mean, plain products would lose half the digits. So the gap is computed from the
    smaller of x and y, as in ``a - (a + b) x``, with the leading product exact (Dekker 1971).
    """
    shape, point = pt.switch(x <= y, a, b), pt.minimum(x, y)
    total_high, point_high = _leading_bits(a + b), _leading_bits(point)
    total_low = (pt.maximum(a, b) - total_high) + pt.minimum(a, b)
    rest = total_high * (point - point_high) + total_low * point
    gap = (shape - total_high * point_high) - rest
    return pt.switch(x <= y, gap, -gap)


_gap = custom_derivative(
    _compensated_gap,
    lambda _, a, b, x, y: y,
    lambda _, a, b, x, y: -x,
    lambda _, a, b, x, y: -b,
    lambda _, a, b, x, y: a,
)


def _log_product(x: Variable, factor: Variable) -> Variable:
    """``log(x * factor)``, without rounding a product that would be subnormal."""
    is_tiny = (x < 1e-300) & (factor < 1e100)
    value = pt.log(pt.switch(is_tiny, x * 2.0**64, x) * factor) - is_tiny * (64 * math.log(2))
    return with_derivatives_of(value, pt.log(x) + pt.log(factor))


def _log1p_deficit(e: Variable) -> Variable:
    """``(e - log1p(e)) / e**2``, through ``log1p(e) = 2 atanh(e / (2 + e))`` (DLMF 4.6.4)."""
    inverse = pt.reciprocal(2 + e)
    t = e * inverse
    return inverse * (1 - 2 * t * inverse * polynomial(coefficients.ATANH_TAIL, t * t))


class _Gamma(NamedTuple):
    """``gamma(z) = sqrt(2 pi) moved**(z - 1/2) exp(stirling_error(moved) - moved) / rising``."""

    shift: Variable
    moved: Variable
    #: `rising` is ``vanishing * others``. `vanishing` is z itself for a small z, and else 1.
    vanishing: Variable
    others: Variable

    @classmethod
    def of(cls, z: Variable) -> "_Gamma":
        is_small = z < SHIFT
        shift = pt.switch(is_small, float(SHIFT), 0.0)
        pair = z * (z + 7)  # The factors of z (z + 1) ... (z + 7), paired from both ends.
        product = (z + 7) * (pair + 6) * ((pair + 10) * (pair + 12))
        scale = pt.sqr(pt.sqr(pt.sqr(pt.reciprocal(z + shift))))
        vanishing, others = pt.switch(is_small, z, 1.0), pt.switch(is_small, product * scale, 1.0)
        return cls(shift, z + shift, vanishing, others)

    @property
    def rising(self) -> Variable:
        return self.vanishing * self.others


def _front(
    a: Variable, b: Variable, x: Variable, y: Variable, gap: Variable
) -> tuple[Variable, Variable, Variable]:
    """``x**a y**b / B(a, b)`` as an exponent and two factors, of which the last vanishes with b.

    Stirling's formula turns the expression into powers of x and y over their means. The linear
    terms of those powers' logarithms cancel, so they are left out and nothing large is subtracted.
    """
    first, second, total = _Gamma.of(a), _Gamma.of(b), _Gamma.of(a + b)

    def log_power(
        shape: Variable, other: Variable, gamma: _Gamma, point: Variable, excess: Variable
    ) -> Variable:
        # Written as total.moved / gamma.moved, the ratio's derivative in a large shape cancels.
        ratio = 1 + (other + (total.shift - gamma.shift)) / gamma.moved
        linear = excess + total.shift * point - gamma.shift
        e = with_derivatives_of(linear / gamma.moved, point * ratio)
        is_near = (e > DEFICIT_RATIOS[0] - 1) & (e < DEFICIT_RATIOS[1] - 1)
        near = -e * (shape * e * _log1p_deficit(e) + gamma.shift)
        far = shape * _log_product(point, ratio) - linear
        return pt.switch(is_near, near, far) - stirling_error(gamma.moved)

    exponent = log_power(a, b, first, x, -gap) + log_power(b, a, second, y, gap)
    root = pt.sqrt(_product_over(first.moved, second.moved, total.moved) * (0.5 / math.pi))
    factor = root * first.rising * (second.others / total.rising)
    return exponent + stirling_error(total.moved), factor, second.vanishing


def _continued_fraction(
    a: Variable, b: Variable, x: Variable, y: Variable, gap: Variable, *, whole: bool = True
) -> Variable:
    """The elasticity of I, by Steed's method. The leading term is left out unless `whole`.

    With the denominators written in `gap` (DiDonato and Morris 1992), they do not cancel when a
    is large and x is close to 1.
    """

    def step(state: tuple[Variable, ...]) -> tuple[Variable, ...]:
        total, weight, ratio, share, n = state  # share = n / (a + 2 n - 1)
        rest = (b - n) * x
        even = rest * share
        numerator = rest * (1 - share) * (even + n * x)
        share = (n + 1) * pt.reciprocal(a + (2 * n + 1))
        denominator = (1 - share) * (gap + (n * (1 + y) + 1)) + (even + n)
        ratio = pt.reciprocal(denominator + numerator * ratio)
        change = numerator * ratio * weight
        return total + change, -change * ratio, ratio, share, n + 1

    share = pt.reciprocal(a + 1)
    leading = (1 - share) * (gap + 1) if whole else 0.0
    return converge(step, (leading, 1.0, 0.0, share, 1.0))[0]


def _uniform_expansion(a: Variable, b: Variable, size: Variable, gap: Variable) -> Variable:
    """The elasticity of I near the mean of a narrow distribution.

    Up to a constant, I is the integral of ``exp(-size eta**2 / 2) f(eta)`` above eta. Integrating
    f's Taylor series by parts leaves an error function and a polynomial (Temme 1996, 11.3.3).
    """
    share, inverse = a / (a + b), pt.reciprocal(size)
    skew = 2 * share - 1
    spread = (1 - share) * _log1p_deficit(-gap / a) + share * _log1p_deficit(gap / b)
    eta = gap * inverse * pt.sqrt(2 * spread)

    reduced: dict[int, Variable] = {}
    for n, row in reversed(list(enumerate(UNIFORM))):
        term = polynomial(row, skew * skew)
        term = skew * term if n % 2 else term
        reduced[n] = term + (n + 1) * inverse * reduced[n + 2] if n + 2 in reduced else term
    series, *lower_terms, leading = reduced.values()
    for term in lower_terms:
        series = series * eta + term

    root = pt.sqrt(0.5 * size)
    return size / (leading * math.sqrt(math.pi) * root * pt.erfcx(eta * root) + series)


def _is_central(size: Variable, gap: Variable) -> Variable:
    return (size >= UNIFORM_MIN_SIZE) & (gap * gap <= UNIFORM_MAX_DEVIATIONS**2 * size)


def _by_elasticity(a: Variable, b: Variable, x: Variable, y: Variable, gap: Variable) -> Tail:
    size = _product_over(a, b, a + b)
    elasticity = cond(
        _is_central(size, gap),
        lambda: _uniform_expansion(a, b, size, gap),
        lambda: _continued_fraction(a, b, x, y, gap),
    )
    exponent, rest, vanishing = _front(a, b, x, y, gap)
    factor = rest / elasticity * vanishing
    log_factor = with_derivatives_of(pt.log(factor), pt.log(rest / elasticity) + pt.log(vanishing))
    value, front = pt.exp(exponent) * factor, rest * vanishing
    return Tail(value, exponent, False, front, elasticity, log_factor, front / (1 - value))


def _stirling_slope(z: Variable, step: Variable) -> Variable:
    """``(stirling_error(z + step) - stirling_error(z)) / step``, accurate for a tiny step."""
    u, v = pt.reciprocal(z), pt.reciprocal(z + step)
    value, slope = coefficients.STIRLING[-1], 0.0
    for term in reversed(coefficients.STIRLING[:-1]):  # Horner's rule for a divided difference.
        value, slope = value * (v * v) + term, slope * (u * u) + value
    return -u * v * (value + u * (u + v) * slope)


def _log_leading_root(a: Variable, b: Variable, x: Variable) -> Variable:
    """``log(x**a gamma(1 + a + b) / (gamma(1 + a) gamma(1 + b))) / a``, accurate for a tiny a."""
    moved = b + SHIFT
    # `excess` is (product - 1) / a, for the product of 1 + a / (b + n) over 0 < n < SHIFT.
    excess = fori_loop(1, SHIFT, lambda n, excess: excess + (1 + a * excess) / (b + n), 0.0)
    power = _log_product(x, moved) - polynomial(coefficients.GAMMALN_1P, a)
    e = a / moved
    deficit = e * _log1p_deficit(e)
    rest = (a - 0.5) / moved * (1 - deficit) - deficit  # (moved + a - 1/2) log1p(e) / a - 1
    return power + rest + _stirling_slope(moved, a) - excess * log1p_ratio(a * excess)


def _power_series(a: Variable, b: Variable, x: Variable) -> Tail:
    """Sum I as ``b / (a + b) * exp(log_rest)``, so that 1 - I keeps its digits as a tends to 0."""

    def step(state: tuple[Variable, ...]) -> tuple[Variable, ...]:
        total, power, n = state
        power = power * ((n - b) * (x * (1 / n)))
        return total + power / (a + n), power, n + 1

    total, _, _ = converge(step, (0.0, 1.0, 1.0))
    log_root = _log_leading_root(a, b, x)
    log_rest = a * log_root + pt.log1p(a * total)
    # Both arms equal b / (a + b), but the derivative of a quotient near 1 would cancel.
    share = pt.switch(a < b, 1 - a / (a + b), b / (a + b))
    complement = a / (a + b) - share * pt.expm1(log_rest)
    is_upper = complement < 0.5
    exponent, factor = pt.switch(is_upper, 0, log_rest), pt.switch(is_upper, complement, share)

    # `factor` is own / (a + b), times `surplus` in the upper tail. See `Tail.log_factor` for why.
    own = pt.switch(is_upper, a, b)
    surplus = 1 - b * ((log_root + total * log1p_ratio(a * total)) * expm1_ratio(log_rest))
    terms = pt.log(own) - pt.log(a + b) + pt.switch(is_upper, pt.log(surplus), 0)
    log_factor = with_derivatives_of(pt.log(factor), terms)

    power, scale = pt.exp(b * pt.log1p(-x)), pt.exp(a * log_root)
    of_lower, of_upper = power * (a / (1 + a * total)), power * scale * (b / surplus)
    front = share * pt.switch(is_upper, a * power * scale, of_lower)
    elasticity = pt.switch(is_upper, of_upper, of_lower)
    opposite_front = pt.switch(is_upper, of_lower, front / complement)
    value = pt.exp(exponent) * factor
    return Tail(value, exponent, is_upper, front, elasticity, log_factor, opposite_front)


def _needs_swap(x: Variable, y: Variable, gap: Variable) -> Variable:
    return gap < 1.5 * (x - y)


@TracedFunction
def beta_tail(a: Variable, b: Variable, x: Variable, y: Variable) -> Tail:
    """The shapes must be finite, >= 0 and not both 0. x and y must be positive and sum to 1."""
    gap = _gap(a, b, x, y)
    swapped = _needs_swap(x, y, gap)
    (a, b), (x, y) = swap_if(swapped, a, b), swap_if(swapped, x, y)
    gap = pt.switch(swapped, -gap, gap)
    tail = cond(a < 0.5, lambda: _power_series(a, b, x), lambda: _by_elasticity(a, b, x, y, gap))
    return tail._replace(is_upper=tail.is_upper ^ swapped)


def has_fraction(a: Variable, b: Variable, x: Variable, y: Variable) -> Variable:
    """Whether I itself, at an interior point, is in the region of the continued fraction."""
    gap, size = _gap(a, b, x, y), _product_over(a, b, a + b)
    return (a >= 0.5) & ~_needs_swap(x, y, gap) & ~_is_central(size, gap)


def slope_elasticity(a: Variable, b: Variable, x: Variable, y: Variable) -> Variable:
    """The derivative of ``log(density / I)`` in log(x / y), where `has_fraction` holds.

    The derivative is ``(a - 1) y - (b - 1) x`` minus the elasticity of I. The fraction's leading
    term nearly cancels the first part, so that subtraction is done algebraically.
    """
    rest = _continued_fraction(a, b, x, y, _gap(a, b, x, y), whole=False)
    return x * ((1 - b) / (a + 1)) - y - rest
