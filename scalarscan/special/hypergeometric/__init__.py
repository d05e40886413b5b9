"""Gauss's hypergeometric function F(a, b; c; z), for real z <= 1.

Pfaff's transformation (DLMF 15.8.1) maps z < 0 to an x in (0, 1], and Euler's gives a second form
to choose from. F is then followed along its differential equation, from 0 to x:

=====================================  ==================================================
Up to x = 0.8, or until terms cancel   The power series (15.2.1)
Then, for large parameters             Taylor steps (15.10.1)
From x = 0.6 or later, to any x <= 1   The two series about x = 1, matched to F
Near a polynomial, or for c < 0        If need be, descent from a larger a and c (15.5)
=====================================  ==================================================

Integer values of c - a - b and a - b need no special case, and the work does not grow as z tends
to 1 or to -inf. Every derivative in a, b and c is by automatic differentiation.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import cond, custom_derivative
from scalarscan.frontend.floats import TracedFunction
from scalarscan.special.common import in_float64, without_derivatives
from scalarscan.special.hypergeometric.polynomial import MAX_DEGREE, degree, polynomial
from scalarscan.special.hypergeometric.routes import Arguments, distance_to_pole, search

#: Derivatives in z up to this order use DLMF 15.5.1, which also holds at z = 0, 1 and -inf.
CLOSED_FORM_ORDERS = 6


def hyp2f1(a: Any, b: Any, c: Any, z: Any) -> Variable:
    """Gauss's hypergeometric function F(a, b; c; z).

    At z = 1 and z = -inf it is the limit, which may be infinite. At c = 0, -1, -2, ... it is inf,
    unless a or b is an integer in [c, 0] and so ends the series first.

    It is NaN for z > 1, and where its running estimate of the relative error exceeds 1e-9. That
    happens for parameters in the thousands, a large negative c, or an F within about 1e-7 of a
    polynomial of high degree. A polynomial's derivative in its degree can be NaN where its value
    is not. A derivative far smaller than F is accurate only relative to F.
    """
    return in_float64(_hyp2f1, a, b, c, z)


@TracedFunction
def _shifted(a: Variable, b: Variable, c: Variable, z: Variable, k: Variable) -> Variable:
    """F(a + k, b + k; c + k; z)"""

    def ends_series(p: Variable) -> Variable:
        return pt.eq(distance_to_pole(p + k), 0) & (p >= c)

    is_pole = pt.eq(distance_to_pole(c + k), 0)
    swap = is_pole & ends_series(b) & ~(ends_series(a) & (a > b))
    a, b = pt.switch(swap, b, a), pt.switch(swap, a, b)
    in_domain = (abs(a) < np.inf) & (abs(b) < np.inf) & (z <= 1)
    is_regular = in_domain & (abs(c) < np.inf) & (~is_pole | ends_series(a) | pt.eq(z, 0))

    def regular() -> Variable:
        # Where F is finite only because a or b is an integer, F has no derivative in that integer.
        diverges = pt.eq(z, -np.inf) | (pt.eq(z, 1) & (c - a - b <= k))
        p = _nan_slopes_if(a, is_pole | (diverges & pt.eq(a + k, 0)))
        q = _nan_slopes_if(b, diverges & pt.eq(b + k, 0))
        return search(Arguments(p, q, c, z, k))

    def edge() -> Variable:
        other = without_derivatives(a + b + c) + pt.switch(in_domain & is_pole, np.inf, np.nan)
        return pt.switch(in_domain & pt.eq(c, np.inf) & (z > -np.inf), 1.0, other)

    return cond(is_regular, regular, edge)


def _nan_slopes_if(x: Variable, where: Variable) -> Variable:
    return pt.switch(where, without_derivatives(x), x)


def _with_slopes(a: Variable, b: Variable, c: Variable, z: Variable, k: int) -> Variable:
    """F(a + k, b + k; c + k; z), whose derivative in z is a multiple of the same with k + 1."""

    def value(a: Variable, b: Variable, c: Variable, z: Variable) -> Variable:
        return _shifted(a, b, c, z, k)

    def slope(result: Variable, a: Variable, b: Variable, c: Variable, z: Variable) -> Variable:
        upper = (a + k) * (b + k)
        product = upper / (c + k) * _with_slopes(a, b, c, z, k + 1)
        # If a + k or b + k is 0, F is constant in z, though the formula may give 0 * inf.
        is_constant = pt.eq(upper, 0) & pt.isnan(product) & ~pt.isnan(result)
        return pt.switch(is_constant, without_derivatives(upper), product)

    if k < CLOSED_FORM_ORDERS:
        return custom_derivative(value, None, None, None, slope)(a, b, c, z)
    return value(a, b, c, _nan_slopes_if(z, pt.eq(z, 0) | pt.eq(z, 1) | pt.isinf(z)))


@TracedFunction
def _hyp2f1(a: Variable, b: Variable, c: Variable, z: Variable) -> Variable:
    return _with_slopes(a, b, c, z, 0)


@TracedFunction
def hyp2f1_or_polynomial(a: Variable, b: Variable, c: Variable, z: Variable) -> Variable:
    """F, extended to z > 1 where a or b makes it a polynomial, to match PyTensor's hyp2f1."""
    n = degree(a, b)
    meets_pole = pt.eq(distance_to_pole(c), 0) & (c > -n)

    def beyond_one() -> Variable:
        infinite = without_derivatives(a + b + c) + np.inf
        return pt.switch(meets_pole, infinite, polynomial(a, b, c, z).value)

    return cond((z > 1) & (n <= MAX_DEGREE), beyond_one, lambda: _hyp2f1(a, b, c, z))
