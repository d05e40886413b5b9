"""Write the coefficient tables: ``python tools/make_coefficients.py``, then ``ruff format``.

Each polynomial, or ratio of two, interpolates its function at Chebyshev points, at the lowest
degree whose error is below the stated tolerance. All arithmetic is mpmath's.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 70
PACKAGE = Path(__file__).parents[1] / "scalarscan"
#: The largest distance from 1 that `log_steps` leaves.
LOG_REACH = 0.045

type Function = Callable[[mp.mpf], mp.mpf]
#: The ends of an interval, and a number of points in it.
type Grid = tuple[float, float, int]


def chebyshev_points(low: float, high: float, n: int) -> list[mp.mpf]:
    middle, radius = (mp.mpf(low) + high) / 2, (mp.mpf(high) - low) / 2
    return [middle + radius * mp.cospi((j + mp.mpf(0.5)) / n) for j in range(n)]


def chebyshev_series(values: Sequence[mp.mpf]) -> list[mp.mpf]:
    """The coefficients of the series that takes `values` at `chebyshev_points`."""
    n = len(values)
    return [
        mp.fsum(v * mp.cospi(k * (j + mp.mpf(0.5)) / n) for j, v in enumerate(values))
        * (2 - (k == 0))
        / n
        for k in range(n)
    ]


def to_monomials(series: Sequence[mp.mpf], low: float, high: float) -> list[mp.mpf]:
    middle, radius = (mp.mpf(low) + high) / 2, (mp.mpf(high) - low) / 2
    t = np.array([-middle / radius, 1 / radius], dtype=object)
    total = np.zeros(len(series), dtype=object)
    previous, current = np.array([mp.mpf(1)], dtype=object), t
    for coefficient in series:
        total[: len(previous)] += previous * coefficient
        following = np.convolve(current, t) * 2
        following[: len(previous)] -= previous
        previous, current = current, following
    return list(total)


def truncate(series: Sequence[mp.mpf], tolerance: float) -> list[mp.mpf]:
    n = next(n for n in range(len(series) + 1) if mp.fsum(map(abs, series[n:])) < tolerance)
    return list(series[:n])


def fit(f: Function, low: float, high: float, tolerance: float) -> tuple[float, ...]:
    """A polynomial within `tolerance` of `f` on [low, high]."""
    series = chebyshev_series([f(x) for x in chebyshev_points(low, high, 48)])
    return tuple(map(float, to_monomials(truncate(series, tolerance), low, high)))


def fit_ratio(
    f: Function, low: float, high: float, tolerance: float
) -> tuple[tuple[float, ...], ...]:
    """The numerator and monic denominator of a ratio within `tolerance` of `f` on [low, high]."""
    checks = [(x, f(x)) for x in chebyshev_points(low, high, 64)]
    for size in itertools.count(3):
        n_top, degree = (size + 1) // 2, size // 2
        points = [(x, f(x)) for x in chebyshev_points(low, high, size)]
        rows = [
            [x**i for i in range(n_top)] + [-y * x**i for i in range(degree)] for x, y in points
        ]
        solution = list(mp.lu_solve(rows, [y * x**degree for x, y in points]))
        top, bottom = solution[:n_top], [*solution[n_top:], 1]
        errors = (mp.polyval(top[::-1], x) / mp.polyval(bottom[::-1], x) - y for x, y in checks)
        if max(map(abs, errors)) < tolerance:
            break
    return tuple(map(float, top)), tuple(map(float, bottom))


def fit_surface(
    f: Callable[[mp.mpf, mp.mpf], mp.mpf], xs: Grid, ys: Grid, tolerance: float
) -> tuple[tuple[float, ...], ...]:
    """``f(x, y)`` as a polynomial in y, whose coefficients are polynomials in x."""
    in_x = [
        chebyshev_series([f(x, y) for x in chebyshev_points(*xs)]) for y in chebyshev_points(*ys)
    ]
    columns = [truncate(chebyshev_series(column), tolerance) for column in zip(*in_x, strict=True)]
    columns = [to_monomials(column, *ys[:2]) for column in columns]
    rows = []
    for n in range(max(map(len, columns))):
        width = 1 + max(j for j, column in enumerate(columns) if len(column) > n)
        series = [column[n] if len(column) > n else mp.mpf(0) for column in columns[:width]]
        rows.append(tuple(map(float, to_monomials(series, *xs[:2]))))
    return tuple(rows)


def split(value: mp.mpf, *bits: int) -> tuple[float, ...]:
    """`value` as a sum of floats with the given numbers of significant bits."""
    parts = []
    for precision in bits:
        with mp.workprec(precision):
            part = +value
        parts.append(float(part))
        value -= part
    return tuple(parts)


def exp_tail(r: mp.mpf) -> mp.mpf:
    return (mp.expm1(r) - r) / r**2


def sixteenths(bits: int) -> tuple[tuple[float, ...], ...]:
    """``2**(j / 16)`` rounded to `bits`, and the relative errors of that."""
    parts = [split(mp.mpf(2) ** (mp.mpf(j) / 16), bits, 53) for j in range(16)]
    return tuple(high for high, _ in parts), tuple(low / high for high, low in parts)


def log_steps(bits: int, grid_bits: int) -> tuple[tuple[float, ...], ...]:
    """For each m near ``1 + j / 15``, a factor c that makes ``c m - 1`` small and exact.

    Then come the two parts of ``-log(c)``, of which the first is a multiple of ``2**-grid_bits``.
    """

    def reach(factor: float, j: int) -> float:
        return max(abs(factor * (1 + (j + side) / 15) - 1) for side in (-0.501, 0.501))

    def best(j: int) -> float:
        # With a factor of p binary places, the product's last place is 2**-p of that of m.
        factors = [(i / 2**p, p) for p in range(8) for i in range(2**p)]
        return min((c for c, p in factors if reach(c, j) < 2 ** (1 - p)), key=partial(reach, j=j))

    factors = [1.0, *map(best, range(1, 15)), 0.5]
    assert max(reach(c, j) for j, c in enumerate(factors)) < LOG_REACH
    highs = [mp.nint(-mp.log(c) * 2**grid_bits) / 2**grid_bits for c in factors]
    lows = [split(-mp.log(c) - high, bits)[0] for c, high in zip(factors, highs, strict=True)]
    return tuple(factors), tuple(map(float, highs)), tuple(lows)


def atanh_tail(z: mp.mpf, first: int) -> mp.mpf:
    """The series of ``atanh(s) / s`` in ``z = s**2`` from term `first`, over ``z**first``."""
    return mp.hyp2f1(1, first + 0.5, first + 1.5, z) / (2 * first + 1)


def stirling(z: mp.mpf) -> mp.mpf:
    """The error of Stirling's formula for ``log gamma(x)`` times x, at ``z = 1 / x**2``."""
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def bessel_tail(order: int, z: mp.mpf) -> mp.mpf:
    """The series of ``I(x) / (x / 2)**order`` in ``z = x**2`` without its first term, over z."""
    return (mp.hyp0f1(order + 1, z / 4) - 1) / z


def scaled_bessel(order: int, start: float, t: mp.mpf) -> mp.mpf:
    """``I(x) exp(-x) sqrt(x)``, where t falls from 1 at ``x = start`` to -1 at infinity."""
    x = 2 * start / (t + 1)
    return mp.besseli(order, x) * mp.exp(-x) * mp.sqrt(x)


def elementary_tables() -> dict[str, object]:
    reduced, s_squared, quarter = 0.3467, 0.02944, 0.6169  # log(2)/2, (3 - sqrt 8)**2, (pi/4)**2
    pivot, asymptotic, large_bessel = 3.75, 3, 8
    root = mp.findroot(mp.digamma, 1.46)

    def erfcx(t: mp.mpf) -> mp.mpf:
        x = pivot * (1 + t) / (1 - t)
        return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1

    def psi_tail(z: mp.mpf) -> mp.mpf:
        x = 1 / mp.sqrt(z)
        return (mp.log(x) - 0.5 / x - mp.digamma(x)) / z

    def by_dtype(f: Function, low: float, high: float, weight: float) -> dict[str, object]:
        """`weight` is the most that an error of `f` counts in the final result."""
        return {
            dtype: fit(f, low, high, float(np.finfo(dtype).eps) / 8 / weight)
            for dtype in ("float32", "float64")
        }

    return {
        "LN2": {"float32": split(+mp.ln2, 16, 24), "float64": split(+mp.ln2, 42, 53)},
        "EXP": by_dtype(exp_tail, -reduced, reduced, 0.17),
        # These tolerances give even degrees, and so an exponential that is nowhere negative.
        "EXP_NEAR_ZERO": {
            dtype: fit(exp_tail, -reduced / 16, reduced / 16, tolerance)
            for dtype, tolerance in (("float32", 1e-6), ("float64", 1e-13))
        },
        "SIXTEENTHS": {"float32": sixteenths(24), "float64": sixteenths(53)},
        "LOG": by_dtype(lambda z: 2 * atanh_tail(z, 1), 0, s_squared, 0.015),
        "LOG_STEPS": {"float32": log_steps(24, 16), "float64": log_steps(53, 42)},
        "LOG_NEAR_ONE": by_dtype(lambda r: (mp.log1p(r) - r) / r**2, -LOG_REACH, LOG_REACH, 0.1),
        "LOG1P": by_dtype(lambda z: 2 * atanh_tail(z, 1), 0, 0.04, 0.02),
        "TWO_THIRDS": split(mp.mpf(2) / 3, 53, 53),
        "PRECISE_LOG": fit(lambda z: 2 * atanh_tail(z, 2), 0, s_squared, 3e-17),
        "HALF_PI": split(mp.pi / 2, 53, 53, 53),
        "SIN": fit(lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z, 0, quarter, 3e-17),
        "COS": fit(lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2, 0, quarter, 3e-17),
        "ARCTAN": fit(lambda z: -atanh_tail(-z, 1), 0, 0.625**2, 3e-17),
        "ERF": fit(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 0, 1, 2e-17),
        "ERFCX_PIVOT": pivot,
        "ERFCX": fit(erfcx, -1, 1, 3e-17),
        # These two are fitted less a constant, which keeps the ratio's rounding errors small.
        "GAMMALN": fit_ratio(lambda t: mp.loggamma(1 + t) / (t * (t - 1)) - 0.5, 0, 1, 1e-17),
        "PSI": fit_ratio(lambda t: mp.digamma(1 + t) / (1 + t - root) - 1, 0, 1, 2e-17),
        "PSI_ROOT_MINUS_ONE": split(root - 1, 53, 53),
        "STIRLING": fit_ratio(stirling, 0, asymptotic**-2, 1e-16),
        "PSI_ASYMPTOTIC": fit_ratio(psi_tail, 0, asymptotic**-2, 3e-16),
        "SIN_PI": fit(lambda z: (mp.sincpi(mp.sqrt(z)) - 1) / z, 0, 0.25, 1e-16),
        "BESSEL_ASYMPTOTIC_FROM": large_bessel,
        "BESSEL": tuple(fit(partial(bessel_tail, n), 0, large_bessel**2, 3e-17) for n in (0, 1)),
        "BESSEL_ASYMPTOTIC": tuple(
            fit(partial(scaled_bessel, n, large_bessel), -1, 1, 1e-17) for n in (0, 1)
        ),
        "EULER_MACLAURIN": tuple(
            float(mp.bernoulli(2 * j) / mp.factorial(2 * j)) for j in range(1, 11)
        ),
    }


def temme_table(min_k: float, max_eta: float, tolerance: float) -> tuple[tuple[float, ...], ...]:
    """The sum in DLMF 8.12.8 as a polynomial in 1/k whose coefficients are polynomials in eta.

    It is fitted to the function itself, not truncated from the divergent series, which lets it
    reach a smaller k with fewer terms.
    """

    def remainder(eta: mp.mpf, inverse: mp.mpf) -> mp.mpf:
        k = 1 / inverse
        ratio = -mp.lambertw(-mp.exp(-1 - eta**2 / 2), -1 if eta > 0 else 0).real
        x, z = k * ratio, abs(eta) * mp.sqrt(k / 2)
        if eta > 0:
            tail = mp.gammainc(k, x, mp.inf, regularized=True)
        else:
            tail = mp.gammainc(k, 0, x, regularized=True)
        return mp.sign(eta) * (tail - mp.erfc(z) / 2) * mp.exp(z * z) * mp.sqrt(2 * mp.pi * k)

    return fit_surface(remainder, (-max_eta, max_eta, 32), (0, 1 / min_k, 16), tolerance)


def gautschi_tail(x: mp.mpf, k: mp.mpf) -> mp.mpf:
    """The sum of ``(-x)**n / (n! (k + n))`` from n = 2, over ``x**2``."""
    return mp.fsum((-x) ** (n - 2) / (mp.factorial(n) * (k + n)) for n in range(2, 60))


def incomplete_gamma_tables() -> dict[str, object]:
    large_k = 8
    return {
        "LARGE_K": large_k,
        "STIRLING": fit(stirling, 0, large_k**-2, 1e-16),
        "GAMMALN_1P": fit(lambda k: mp.loggamma(1 + k) / k, 0, 0.5, 1e-18),
        "ATANH_TAIL": fit(lambda z: atanh_tail(z, 1), 0, 0.3, 2e-17),
        "GAUTSCHI": fit_surface(gautschi_tail, (0, 2, 24), (0, 0.5, 24), 2e-19),
        "TEMME": temme_table(large_k, 1.01, 2e-17),
    }


def debye_remainder(p_squared: mp.mpf, inverse: mp.mpf) -> mp.mpf:
    """The logarithm of the sum in Debye's expansions (DLMF 10.41(ii)), divided by `inverse`.

    With ``r = hypot(v, x)`` and ``p = v / r``, `inverse` is 1 / r for I and -1 / r for K.
    """
    r = 1 / abs(inverse)
    v, x = r * mp.sqrt(p_squared), r * mp.sqrt(1 - p_squared)
    exponent = r - v * mp.asinh(v / x)
    if inverse > 0:
        return (mp.log(mp.besseli(v, x) * mp.sqrt(2 * mp.pi * r)) - exponent) / inverse
    return (mp.log(mp.besselk(v, x) * mp.sqrt(2 * r / mp.pi)) + exponent) / inverse


def bessel_tables() -> dict[str, object]:
    radius = 20

    def gamma_part(sign: int, z: mp.mpf) -> mp.mpf:
        """The even part of ``gamma(1 + t)``, or its odd part over t, at ``z = t**2``."""
        t = mp.sqrt(z)
        return (mp.gamma(1 + t) + sign * mp.gamma(1 - t)) / (2 if sign > 0 else 2 * t)

    return {
        "DEBYE_RADIUS": radius,
        "DEBYE": fit_surface(debye_remainder, (0, 1, 22), (-1 / radius, 1 / radius, 22), 5e-16),
        "GAMMA_EVEN": fit(partial(gamma_part, 1), 0, 0.25, 1e-17),
        "GAMMA_ODD": fit(partial(gamma_part, -1), 0, 0.25, 1e-17),
    }


def write(path: str, tables: dict[str, object]) -> None:
    body = "".join(f"\n{name} = {value!r}\n" for name, value in tables.items())
    script = Path(sys.argv[0]).name
    header = f'"""Generated by tools/{script}. Polynomials list their constant first."""\n'
    (PACKAGE / path).write_text(header + body)


if __name__ == "__main__":
    write("targets/maths/coefficients.py", elementary_tables())
    write("special/coefficients.py", incomplete_gamma_tables())
    write("special/bessel_coefficients.py", bessel_tables())
