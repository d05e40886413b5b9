"""Write the table of the incomplete beta function's uniform expansion.

Run ``python tools/make_beta_coefficients.py``, then ``ruff format``.
"""

from fractions import Fraction

import numpy as np
from make_coefficients import write
from numpy.polynomial import polynomial as poly


def taylor_series(n_terms: int) -> list[np.ndarray]:
    """The coefficients of ``eta / v`` in powers of eta, each an exact polynomial in the skew s.

    They follow from ``v dv/deta = eta (1 + s v - (1 - s**2) v**2 / 4)`` with ``v = eta + ...``.
    """
    zero, one = np.array([Fraction(0)]), np.array([Fraction(1)])
    variance = np.array([Fraction(1, 4), Fraction(0), Fraction(-1, 4)])

    def dot(first: list[np.ndarray], second: list[np.ndarray]) -> np.ndarray:
        total = zero
        for left, right in zip(first, reversed(second), strict=True):
            total = poly.polyadd(total, poly.polymul(left, right))
        return total

    v, inverse = [zero, one], [one]
    for n in range(2, n_terms + 1):
        right_side = poly.polysub(poly.polymulx(v[-1]), poly.polymul(variance, dot(v, v)))
        v.append(poly.polysub(right_side / (n + 1), dot(v[2:], v[2:]) / 2))
        inverse.append(-dot(v[2:], inverse))
    return inverse


def uniform_table(max_eta: float, tolerance: float) -> tuple[tuple[float, ...], ...]:
    """The terms that matter up to `max_eta`, as polynomials in s**2: odd ones lack a factor s."""
    series, skews = taylor_series(30), np.linspace(0, 1, 101)
    sizes = [abs(poly.polyval(skews, row.astype(float))).max() for row in series]
    last = max(n for n, size in enumerate(sizes) if size * max_eta**n > tolerance)
    return tuple(tuple(map(float, row[n % 2 :: 2])) for n, row in enumerate(series[: last + 1]))


if __name__ == "__main__":
    min_size, max_deviations = 250, 3
    tables = {
        "UNIFORM_MIN_SIZE": min_size,
        "UNIFORM_MAX_DEVIATIONS": max_deviations,
        "UNIFORM": uniform_table(1.1 * max_deviations / min_size**0.5, 1e-17),
    }
    write("special/beta_coefficients.py", tables)
