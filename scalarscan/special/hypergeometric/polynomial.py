"""The polynomial F(-n, b; c; z) in n steps, for any real z and parameters of any size.

It has three forms, each a multiple of such a polynomial in another variable (DLMF 15.8.1, 15.8.7)::

    F(-n, b; c; z)
    F(-n, c - b; c; z / (z - 1)) * (1 - z)**n
    F(-n, b; b - c - n + 1; 1 - z) * (c - b)_n / (c)_n

A form is either summed, which suits terms of one sign, or built up from degree 0, which suits the
range in which it oscillates. With F[i] of degree i, Gauss's relation in a (15.5.11) reads::

    (c + i) D[i] = i (1 - z) D[i - 1] - b z F[i],  where D[i] = F[i + 1] - F[i]

All six methods share one loop, whose state is a total and its last change. Each step also applies
one factor of the form's multiplier, which cancels the poles of the second and third forms.
"""

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import fori_loop
from scalarscan.special.common import fixed, without_derivatives_in
from scalarscan.special.hypergeometric.solution import (
    ONE,
    ZERO,
    Estimate,
    Jet,
    Solution,
    best_of,
    difference,
)

#: Far above this degree, the rounding errors of the steps would add up to `MAX_ERROR`.
MAX_DEGREE = 10_000

FORMS = (PLAIN, PFAFF, REFLECTED) = range(3)


def _estimate(
    n: Variable, b: Variable, c: Variable, z: Variable, form: Variable, is_sum: Variable
) -> Estimate:
    def by_form(plain: Variable, pfaff: Variable, reflected: Variable) -> Variable:
        return pt.switch(pt.eq(form, PLAIN), plain, pt.switch(pt.eq(form, PFAFF), pfaff, reflected))

    c_less_b, low = difference(c, b)
    x, y = by_form(z, -z, z - 1), by_form(1 - z, ONE, -z)

    def step(i: Variable, solution: Solution) -> Solution:
        inverse = pt.reciprocal(c + i)
        k = pt.switch(is_sum, i, 0)
        upper = pt.switch(pt.eq(form, PFAFF), c_less_b + k + low, b + k) * (x * inverse)
        of_change = pt.switch(is_sum, upper * ((i - n) / (i + 1)), i * (y * inverse))
        of_total = pt.switch(is_sum, 0, -upper)
        factor = by_form(ONE, 1 - z, (c_less_b + (n - 1 - i) + low) * inverse)

        def stepped(jet: Jet) -> Jet:
            change = of_change * jet.slope + of_total * jet.value
            return Jet(factor * jet.value + change, change)

        total, change = solution.jet
        size = abs(of_change * change) + abs(of_total * total)
        sizes = Jet(abs(factor * total) + size, size)
        return solution.moved(stepped(solution.jet), stepped(solution.error), sizes)

    start = Solution(Jet(ONE, ONE), Jet(ZERO, ZERO), ZERO, ZERO)
    (total, change), error, drift, log_scale = fori_loop(0, n.astype("int64"), step, start)
    # Near a zero of F, the error is measured against the last change, z F' / n (DLMF 15.5.20).
    nearby = 1e-3 * abs(change) * pt.minimum(abs((1 - z) / z), 1)
    size = abs(total) + pt.switch(pt.eq(form, PLAIN) & ~is_sum, nearby, 0)
    root = pt.exp(0.5 * log_scale)
    return Estimate(total * root * root, fixed(drift + abs(error.value) / size))


def degree(a: Variable, b: Variable) -> Variable:
    """The degree of F(a, b; c; z) in z, or infinity if it is no polynomial."""
    degrees = (pt.switch((p <= 0) & pt.eq(p, pt.round(p)), -p, np.inf) for p in (a, b))
    return fixed(pt.minimum(*degrees))


def polynomial(a: Variable, b: Variable, c: Variable, z: Variable) -> Estimate:
    """F, for a `degree` up to `MAX_DEGREE`. The derivative in the degree's parameter is NaN."""
    n = degree(a, b)
    ending, other = pt.switch(pt.eq(a, -n), a, b), pt.switch(pt.eq(a, -n), b, a)

    def attempt(count: Variable) -> Estimate:
        return _estimate(n, other, c, z, count // 2, pt.eq(count % 2, 0))

    value, error = best_of(attempt, 2 * len(FORMS), Estimate.nothing(a, b, c, z))
    return Estimate(without_derivatives_in(value, ending + n), error)
