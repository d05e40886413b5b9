"""Carry a solution of the hypergeometric equation from y = y0 to any smaller y = 1 - x at once.

The exponents at y = 0 are 0 and s. Call them ``low <= high``, split their gap as ``m + offset``
with m the nearest integer, and let ``r = y / y0``. Frobenius's method (DLMF 2.7(i)) gives::

    v = r**high * sum(v[k] r**k)
    u = r**low * (head + link * r**m * (sum(w[k] r**k) + L * sum(v[k] r**k)))
    L = (r**offset - 1) / offset

where `head` has the m terms before the two series overlap. The usual second solution has a pole at
offset = 0. Subtracting a multiple of v removes it and gives u, which is smooth in the parameters
through the logarithmic case. Matching at y0 gives the weights of u and v, with no gamma function.
"""

import math
from typing import Any, NamedTuple

import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import while_loop
from scalarscan.special.common import fixed, polynomial
from scalarscan.special.hypergeometric.solution import (
    MAX_TERMS,
    NEGLIGIBLE,
    ONE,
    TINY,
    ZERO,
    Equation,
    Jet,
    Solution,
    reach,
)

#: The series of ``expm1(t) / t``, long enough for two derivatives at ``|t| = 1/2``.
_EXPREL = [1 / math.factorial(n + 1) for n in range(17)]


class _Sums(NamedTuple):
    """Sums of ``t[k] r**k`` and ``k t[k] r**k``, at y0 (`here`) and at the final y (`there`)."""

    here: Any = ZERO
    here_moment: Any = ZERO
    there: Any = ZERO
    there_moment: Any = ZERO
    #: The sum of ``(k + 1) |t[k]|`` measures rounding, so it omits the exact leading 1 of v.
    size: Any = ZERO

    def plus(self, k: Variable, term: Variable, power: Variable) -> "_Sums":
        return _Sums(
            self.here + term,
            self.here_moment + term * k,
            self.there + term * power,
            self.there_moment + term * (k * power),
            self.size + fixed(abs(term) * (k + 1)),
        )


def matching_point(equation: Equation) -> Variable:
    """The largest y0 at which the series of u and v hardly cancel."""
    a, b, _, s = equation
    return pt.minimum(reach(a, b, 1 + abs(s), 1.5), reach(a + s, b + s, 1 + abs(s), 1.5))


def _head(
    a: Variable, b: Variable, gap: Variable, m: Variable, y0: Variable, r: Variable
) -> tuple[_Sums, Variable, Variable]:
    """Sum m terms of F(a, b; 1 - gap; y). Also return term m times ``m - gap``, and r**m."""

    def add_term(state: tuple[Any, ...]) -> tuple[Any, ...]:
        k, sums, term, power = state
        divisor = (k + 1) * pt.switch(k + 1 < m, k + 1 - gap, 1)
        ratio = (a + k) * (b + k) * y0 * pt.reciprocal(divisor)
        return k + 1, sums.plus(k, term, power), term * ratio, power * r

    init = ZERO, _Sums(), ONE, ONE
    return while_loop(lambda state: state[0] < m, add_term, init, max_steps=MAX_TERMS)[1:]


def _tails(
    a: Variable, b: Variable, gap: Variable, m: Variable, y0: Variable, r: Variable
) -> tuple[_Sums, _Sums]:
    """The sums of v, which is F(a, b; 1 + gap; y), and of w."""
    offset = gap - m

    def add_terms(state: tuple[Any, ...]) -> tuple[Any, ...]:
        v_sums, w_sums, v, w, k, power, bound = state
        p, q, k = a + k, b + k, k + 1
        forcing = y0 * ((p - offset) * (q - offset) * w + (p + q - offset) * v)
        inverse = pt.reciprocal(k + gap) * (y0 * (1 / k))
        v = v * (p * q * inverse)
        w = (forcing - (m + 2 * k) * v) * pt.reciprocal((m + k) * (k - offset))
        power = power * r
        # A zero p or q ends v, but not w or the derivatives, so the bound is kept away from 0.
        bound = bound * fixed((abs(p) + 0.5) * (abs(q) + 0.5) * inverse)
        return v_sums.plus(k, v, power), w_sums.plus(k, w, power), v, w, k, power, bound

    init = _Sums(here=ONE, there=ONE), _Sums(), ONE, ZERO, ZERO, ONE, ONE
    return while_loop(lambda s: s[-1] > NEGLIGIBLE, add_terms, init, max_steps=MAX_TERMS)[:2]


def _wronskian(f: Jet, g: Jet) -> Variable:
    return f.value * g.slope - f.slope * g.value


def toward_one(
    equation: Equation, solution: Solution, y0: Variable, y: Variable, log_y: Variable
) -> tuple[Solution, Variable]:
    """Carry `solution` from y0 to y. A factor y**e is left out, and e is returned too."""
    a, b, _, s = equation
    low, high = pt.switch(s < 0, s, 0), pt.switch(s < 0, 0, s)
    gap = high - low
    m = fixed(pt.round(gap))
    offset = gap - m
    log_y0 = pt.log(y0)
    # log_r is kept finite at y = 0, so that an exponent of 0 times log_r is 0 and not NaN.
    r, log_r = y / y0, pt.maximum(log_y, -1e100) - log_y0

    head, link, r_m = _head(a + low, b + low, gap, m, y0, r)
    v, w = _tails(a + high, b + high, gap, m, y0, r)

    # `logarithm` is r**m * L, with the larger of its two powers factored out against overflow.
    r_gap = pt.exp(gap * log_r)
    width = pt.switch(offset < 0, -offset, offset)
    t = width * log_r
    logarithm = pt.switch(t > -0.5, log_r * polynomial(_EXPREL, t), pt.expm1(t) / width)
    logarithm = logarithm * pt.switch(offset < 0, r_gap, r_m)

    def jet(total: Variable, moment: Variable, exponent: Variable) -> Jet:
        return Jet(total, -(exponent * total + moment))

    def u_jet(head: Variable, head_moment: Variable, tail: Variable, moment: Variable) -> Jet:
        return jet(head + link * tail, head_moment + link * (m * tail + moment), low)

    u0 = u_jet(head.here, head.here_moment, w.here, w.here_moment + v.here)
    u1 = u_jet(
        head.there,
        head.there_moment,
        r_m * w.there + logarithm * v.there,
        r_m * w.there_moment + logarithm * v.there_moment + r_gap * v.there,
    )
    v0 = jet(v.here, v.here_moment, high)
    v1 = jet(r_gap * v.there, r_gap * v.there_moment, high)
    inverse = pt.reciprocal(_wronskian(u0, v0))

    def carried(f: Jet) -> Jet:
        of_u, of_v = _wronskian(f, v0) * inverse, _wronskian(u0, f) * inverse
        return Jet(of_u * u1.value + of_v * v1.value, of_u * u1.slope + of_v * v1.slope)

    # The rounding of the two weights grows with the terms in their numerators and their divisor.
    f = solution.jet
    of_u = abs(_wronskian(f, v0) * inverse)
    u_size = head.size + abs(link) * (w.size + v.size + 1)
    in_u = abs(f.value) * v.size + (abs(f.value) * high + abs(f.slope)) * (v.size + 1)
    in_u = (in_u + of_u * u_size * (abs(v0.slope) + (gap + 1) * abs(v0.value))) * abs(inverse)
    in_v = (abs(f.slope) + abs(f.value) * (gap + 1)) * u_size * abs(inverse)
    size = Jet(*(in_u * abs(p) + in_v * abs(q) for p, q in zip(u1, v1, strict=True)))

    result = solution.moved(carried(f), carried(solution.error), size)
    # For s = 0, u diverges like log(y) at y = 0. A tiny negative exponent tells the caller so.
    exponent = low - pt.switch(pt.eq(s, 0) & (of_u > 0), TINY, 0)
    return result._replace(log_scale=result.log_scale - low * log_y0), exponent
