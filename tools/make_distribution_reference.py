"""Write the table of the crossed test of distributions, from textbook formulas in mpmath.

    python -m tools.make_distribution_reference [NAME ...]

With names, it computes those cases of tests/distributions/cases.py and keeps the rest. Derivatives
are central differences in 70 digits. Probabilities are plain numbers, as mpmath never underflows.
"""

import json
import sys
from functools import cache, partial
from itertools import combinations, pairwise
from pathlib import Path

import mpmath as mp
from mpmath import exp, inf, log, mpf, ncdf, npdf, pi, sqrt

from tests.distributions.cases import CASES, METHODS

TABLE = Path(__file__).parents[1] / "tests/distributions/reference.json"
mp.mp.dps = 70
STEP = mpf(2) ** -80
PROBABILITIES = [1e-100, 1e-9, 0.31, 0.5, 0.93, 1 - 1e-13]


class Law:
    """A density, and the lower and upper tails inside the support, each accurate if it is small."""

    def __init__(self, pdf, tails, low=-inf, high=inf, discrete=False):
        self._pdf, self._tails = pdf, tails
        self.low, self.high, self.discrete = mpf(low), mpf(high), discrete

    def pdf(self, x):
        return self._pdf(x) if self.low <= x <= self.high else mpf(0)

    def tails(self, x):
        if x < self.low or x >= self.high:
            return mpf(x >= self.high), mpf(x < self.low)
        return self._tails(x)

    def between(self, below, upto):
        (a, b), (c, d) = self.tails(below), self.tails(upto)
        return c - a if a < b else b - d

    def excess(self, x, p):
        lower, upper = self.tails(x)
        return lower - p if p < 0.5 else (1 - p) - upper

    def quantile(self, p, starts, key):
        """`starts` keeps the result, from which Newton's method follows a small change."""
        if self.discrete:
            short, enough = self.low - 1, min(self.high, self.low + 1)
            while self.excess(enough, p) < 0:
                short, enough = enough, min(self.high, 2 * abs(enough) + 1)
            while enough - short > 1:
                middle = mp.floor((short + enough) / 2)
                short, enough = (middle, enough) if self.excess(middle, p) < 0 else (short, middle)
            return enough
        if key not in starts:
            starts[key] = self._newton(self._search(p), p)
        return self._newton(starts[key], p)

    def _newton(self, x, p):
        for _ in range(2):
            x -= self.excess(x, p) / self.pdf(x)
        return x

    def _search(self, p):
        def point(u):
            if self.high < inf:
                return self.low + (self.high - self.low) / (1 + exp(-u))
            return self.low + exp(u) if self.low > -inf else mp.sinh(u)

        def excess(u):
            lower, upper = self.tails(point(u))
            return mp.asinh(log(lower / upper)) - mp.asinh(log(p / (1 - p)))

        near, far = mpf(0), mpf(1 if excess(0) < 0 else -1)
        while excess(far) * far < 0:
            near, far = far, 1.5 * far
        return point(mp.findroot(excess, (near, far), solver="pegasus", tol=1e-25, maxsteps=99))


def shifted(law, m, s):
    exact_product = partial(mp.fmul, exact=True)  # A far quantile would round the steps away.
    ends = m + s * law.low, m + s * law.high
    moved = Law(lambda x: law.pdf((x - m) / s) / s, lambda x: law.tails((x - m) / s), *ends)
    moved.quantile = lambda *args: mp.fadd(m, exact_product(s, law.quantile(*args)), exact=True)
    return moved


def by_hazard(hazard):
    return -mp.expm1(-hazard), exp(-hazard)


def gamma_tails(a, x):
    small = mp.gammainc(a, *((0, x) if x < a else (x,)), regularized=True)
    return (small, 1 - small) if x < a else (1 - small, small)


def beta_tails(a, b, x, y):
    if x > (a + 1) / (a + b + 2):
        return beta_tails(b, a, y, x)[::-1]
    small = x**a * y**b / (a * mp.beta(a, b)) * mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**6)
    return small, 1 - small


@cache
def gauss_nodes():
    return mp.calculus.quadrature.GaussLegendre(mp.mp).calc_nodes(4, mp.mp.prec)


def integral(pdf, low, start, end):
    """From `start`, the end of greater density, in panels of a few e-folds until nothing is left.

    The panels move smoothly with the parameters, so the differences do not magnify their error.
    """
    total, h = mpf(0), mpf(1e-9) * min(1, start - low or 1)
    while start != end:
        left, here, right = (log(pdf(start + k * h)) for k in (-1, 0, 1))
        width = 8 * h / (abs(right - left) / 2 + 3 * sqrt(abs(right - 2 * here + left)))
        stop = min(start + width, end) if end > start else max(start - width, end)
        middle, half = (start + stop) / 2, abs(stop - start) / 2
        part = half * sum(w * pdf(middle + half * t) for t, w in gauss_nodes())
        total, start = total + part, stop
        if part < 1e-24 * total:
            break
    return total


def by_integral(pdf, centre, low=-inf, high=inf, turns=()):
    centre += 1e-9  # A difference at the centre itself must not change sides.

    def tails(x):
        a, b = (x, high) if x > centre else (low, x)
        pieces = pairwise([a, *(t for t in sorted(turns) if a < t < b), b])
        height = lambda t: pdf(t) if mp.isfinite(t) else 0  # noqa: E731
        small = sum(integral(pdf, low, *sorted(ends, key=height, reverse=True)) for ends in pieces)
        return (1 - small, small) if x > centre else (small, 1 - small)

    return Law(pdf, tails, low, high)


def by_sum(masses):
    def tails(k):
        return mp.fsum(masses[: int(k) + 1]), mp.fsum(masses[int(k) + 1 :])

    return Law(lambda k: masses[int(k)], tails, 0, len(masses) - 1, True)


def odds_pair(p, logit_p):
    return (p, 1 - p) if logit_p is None else (1 / (1 + exp(-logit_p)), 1 / (1 + exp(logit_p)))


class Laws:
    """PyMC's distributions, with its names for them and their arguments."""

    stack = list

    def sigmoid(w):
        return odds_pair(None, w)

    def AsymmetricLaplace(kappa, mu, b):
        def tails(z):
            small = (exp(-kappa * z) if z > 0 else kappa**2 * exp(z / kappa)) / (1 + kappa**2)
            return (1 - small, small) if z > 0 else (small, 1 - small)

        def pdf(z):
            return exp(-kappa * z if z > 0 else z / kappa) / (kappa + 1 / kappa)

        return shifted(Law(pdf, tails), mu, 1 / b)

    def Beta(a, b):
        def pdf(x):
            return x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b)

        return Law(pdf, lambda x: beta_tails(a, b, x, 1 - x), 0, 1)

    def Cauchy(m, s):
        def tails(z):
            return mp.atan2(1, -z) / pi, mp.atan2(1, z) / pi

        return shifted(Law(lambda z: 1 / (pi * (1 + z * z)), tails), m, s)

    def ChiSquared(nu):
        return Laws.Gamma(nu / 2, 0.5)

    def ExGaussian(m, s, nu):
        def moved(z):
            return exp((s / nu) ** 2 / 2 - z * s / nu) * ncdf(z - s / nu)

        def tails(z):
            return ncdf(z) - moved(z), ncdf(-z) + moved(z)

        return shifted(Law(lambda z: s / nu * moved(z), tails), m, s)

    def Exponential(lam):
        return Law(lambda x: lam * exp(-lam * x), lambda x: by_hazard(lam * x), 0)

    def Gamma(a, b):
        def pdf(x):
            return b * (b * x) ** (a - 1) * exp(-b * x) / mp.gamma(a)

        return Law(pdf, lambda x: gamma_tails(a, b * x), 0)

    def Gumbel(m, s):
        return shifted(Law(lambda z: exp(-z - exp(-z)), lambda z: by_hazard(exp(-z))[::-1]), m, s)

    def HalfCauchy(s):
        def tails(z):
            return 2 * mp.atan(z) / pi, 2 * mp.acot(z) / pi

        return shifted(Law(lambda z: 2 / (pi * (1 + z * z)), tails, 0), 0, s)

    def HalfNormal(s):
        def tails(z):
            return mp.erf(z / sqrt(2)), 2 * ncdf(-z)

        return shifted(Law(lambda z: 2 * npdf(z), tails, 0), 0, s)

    def HalfStudentT(nu, s):
        def tails(z):
            return beta_tails(mpf(0.5), nu / 2, z * z / (nu + z * z), nu / (nu + z * z))

        return shifted(Law(lambda z: 2 * Laws.StudentT(nu, 0, 1).pdf(z), tails, 0), 0, s)

    def Interpolated(points, heights):
        knots = [(mpf(float(x)), mpf(float(y))) for x, y in zip(points, heights, strict=True)]
        total = sum((b - a) * (y + z) / 2 for (a, y), (b, z) in pairwise(knots))

        def pdf(x):
            (a, y), (b, z) = next(pair for pair in pairwise(knots) if x <= pair[1][0])
            return (y * (b - x) + z * (x - a)) / (b - a) / total

        def mass(start, end):
            edges = [start, *(x for x, _ in knots if start < x < end), end]
            return sum((b - a) * pdf((a + b) / 2) for a, b in pairwise(edges))

        low, high = knots[0][0], knots[-1][0]
        return Law(pdf, lambda x: (mass(low, x), mass(x, high)), low, high)

    def InverseGamma(a, b):
        gamma = Laws.Gamma(a, b)
        return Law(lambda x: gamma.pdf(1 / x) / x**2, lambda x: gamma.tails(1 / x)[::-1], 0)

    def Kumaraswamy(a, b):
        def pdf(x):
            return a * b * x ** (a - 1) * (1 - x**a) ** (b - 1)

        return Law(pdf, lambda x: by_hazard(-b * mp.log1p(-(x**a))), 0, 1)

    def Laplace(m, s):
        return Laws.AsymmetricLaplace(mpf(1), m, 1 / mpf(s))

    def LogNormal(m, s):
        normal = Laws.Normal(m, s)
        return Law(lambda x: normal.pdf(log(x)) / x, lambda x: normal.tails(log(x)), 0)

    def Logistic(m, s):
        return shifted(Law(lambda z: mp.fprod(Laws.sigmoid(z)), Laws.sigmoid), m, s)

    def LogitNormal(m, s):
        def pdf(x):
            return Laws.Normal(m, s).pdf(log(x / (1 - x))) / (x * (1 - x))

        return Law(pdf, lambda x: Laws.Normal(m, s).tails(log(x / (1 - x))), 0, 1)

    def Moyal(m, s):
        def tails(z):
            return Laws.HalfNormal(1).tails(exp(-z / 2))[::-1]

        return shifted(Law(lambda z: exp(-(z + exp(-z)) / 2) / sqrt(2 * pi), tails), m, s)

    def Normal(m, s):
        return shifted(Law(npdf, lambda z: (ncdf(z), ncdf(-z))), m, s)

    def Pareto(a, m):
        return Law(lambda x: a * (m / x) ** a / x, lambda x: by_hazard(a * log(x / m)), m)

    def Rice(nu, sigma):
        b = nu / sigma

        def pdf(z):
            return z * exp(-(z * z + b * b) / 2) * mp.besseli(0, z * b)

        return shifted(by_integral(pdf, b + 0.5, 0), 0, sigma)

    def SkewNormal(alpha, mu, sigma):
        # A panel that starts far from the step at 0 would not see it.
        turns = [k / abs(alpha) for k in (-12, -4, 0.1, 4, 12)]
        law = by_integral(lambda z: 2 * npdf(z) * ncdf(alpha * z), 0, turns=turns)
        return shifted(law, mu, sigma)

    def SkewStudentT(a, b, mu, sigma):
        def point(z):
            radius = sqrt(a + b + z * z)
            small = (a + b) / (2 * radius * (radius + abs(z)))
            return (small, 1 - small) if z < 0 else (1 - small, small)

        def pdf(z):
            x, y = point(z)
            return 4 * x ** (a + 0.5) * y ** (b + 0.5) / (mp.beta(a, b) * sqrt(a + b))

        return shifted(Law(pdf, lambda z: beta_tails(a, b, *point(z))), mu, sigma)

    def StudentT(nu, m, sigma):
        def pdf(z):
            return (1 + z * z / nu) ** (-(nu + 1) / 2) / (sqrt(nu) * mp.beta(0.5, nu / 2))

        def tails(z):
            small = beta_tails(nu / 2, mpf(0.5), nu / (nu + z * z), z * z / (nu + z * z))[0] / 2
            return (small, 1 - small) if z < 0 else (1 - small, small)

        return shifted(Law(pdf, tails), m, sigma)

    def Triangular(low, high, c):
        def pdf(x):
            return 2 * min((x - low) / (c - low), (high - x) / (high - c)) / (high - low)

        def tails(x):
            small = pdf(x) * (x - low if x < c else high - x) / 2
            return (small, 1 - small) if x < c else (1 - small, small)

        return Law(pdf, tails, low, high)

    def TruncatedNormal(m, s, lower, upper):
        return Laws.Truncated(Laws.Normal(m, s), lower, upper)

    def Uniform(low, high):
        return shifted(Law(lambda z: mpf(1), lambda z: (z, 1 - z), 0, 1), low, high - low)

    def VonMises(m, k):
        mode, total = (m + pi) % (2 * pi) - pi, 2 * pi * mp.besseli(0, k)
        turns = [mode - pi, mode + pi]
        return by_integral(lambda x: exp(k * mp.cos(x - m)) / total, mode, -pi, pi, turns)

    def Wald(m, lam, alpha):
        def pdf(x):
            return sqrt(lam / (2 * pi * x**3)) * exp(-lam * (x - m) ** 2 / (2 * m * m * x))

        def tails(x):
            z, far = (sqrt(lam / x) * (x / m + k) for k in (-1, 1))
            moved = exp(2 * lam / m) * ncdf(-far)
            return ncdf(z) + moved, ncdf(-z) - moved

        return shifted(Law(pdf, tails, 0), alpha, 1)

    def Weibull(a, b):
        law = Law(lambda z: a * z ** (a - 1) * exp(-(z**a)), lambda z: by_hazard(z**a), 0)
        return shifted(law, 0, b)

    def Bernoulli(p=None, logit_p=None):
        return by_sum(odds_pair(p, logit_p)[::-1])

    def BetaBinomial(a, b, n):
        total = mp.beta(a, b)
        return by_sum([mp.binomial(n, k) * mp.beta(k + a, n - k + b) / total for k in range(n + 1)])

    def Binomial(n, p=None, logit_p=None):
        p, q = odds_pair(p, logit_p)
        return by_sum([mp.binomial(n, k) * p**k * q ** (n - k) for k in range(n + 1)])

    def Categorical(p=None, logit_p=None):
        return by_sum(p or [exp(w) / sum(map(exp, logit_p)) for w in logit_p])

    def DiracDelta(c):
        return Law(lambda k: mpf(1), None, c, c, True)

    def DiscreteUniform(low, high):
        n = mpf(high - low + 1)
        return Law(lambda k: 1 / n, lambda k: ((k - low + 1) / n, (high - k) / n), low, high, True)

    def DiscreteWeibull(q, b):
        def tails(k):
            return by_hazard(-log(q) * (k + 1) ** b)

        return Law(lambda k: q ** (k**b) - q ** ((k + 1) ** b), tails, 0, discrete=True)

    def Geometric(p):
        def tails(k):
            return by_hazard(-k * log(1 - p))

        return Law(lambda k: p * (1 - p) ** (k - 1), tails, 1, discrete=True)

    @staticmethod
    @cache
    def HyperGeometric(N, k, n):
        choose = mp.binomial
        return by_sum([choose(k, i) * choose(N - k, n - i) / choose(N, n) for i in range(n + 1)])

    def NegativeBinomial(mu, alpha):
        p, q = alpha / (mu + alpha), mu / (mu + alpha)

        def pdf(k):
            return mp.binomial(k + alpha - 1, k) * p**alpha * q**k

        return Law(pdf, lambda k: beta_tails(mpf(alpha), k + 1, p, q), 0, discrete=True)

    def ordered(latent, eta, cutpoints):
        return by_sum([latent(eta, 1).between(*ends) for ends in pairwise([-inf, *cutpoints, inf])])

    OrderedLogistic, OrderedProbit = partial(ordered, Logistic), partial(ordered, Normal)

    def Poisson(mu):
        def pdf(k):
            return mu**k * exp(-mu) / mp.factorial(k)

        return Law(pdf, lambda k: gamma_tails(k + 1, mu)[::-1], 0, discrete=True)

    def Censored(base, lower, upper):
        low = base.low if lower is None else mpf(lower)

        def pdf(x):
            if x == upper:
                return base.tails(x - base.discrete)[1]
            return base.tails(x)[0] if x == lower else base.pdf(x)

        law = Law(pdf, base.tails, low, upper, base.discrete)
        law.quantile = lambda *args: min(max(base.quantile(*args), low), law.high)
        return law

    def Truncated(base, lower, upper):
        below, upper = mpf(lower) - base.discrete, inf if upper is None else mpf(upper)
        total = base.between(below, upper)

        def tails(x):
            return base.between(below, x) / total, base.between(x, upper) / total

        return Law(lambda x: base.pdf(x) / total, tails, lower, upper, base.discrete)

    def Mixture(weights, parts):
        def tails(x):
            return [
                mp.fdot(weights, side) for side in zip(*(p.tails(x) for p in parts), strict=True)
            ]

        def pdf(x):
            return mp.fdot(weights, [part.pdf(x) for part in parts])

        ends = min(part.low for part in parts), max(part.high for part in parts)
        return Law(pdf, tails, *ends, parts[-1].discrete)

    def NormalMixture(weights, means, s):
        return Laws.Mixture(weights, [Laws.Normal(m, s) for m in means])

    def inflated(family, psi, *args, **keywords):
        weights = psi if isinstance(psi, tuple) else (mpf(psi), 1 - mpf(psi))
        return Laws.Mixture(weights[::-1], [Laws.DiracDelta(0), family(*args, **keywords)])

    def hurdle(family, psi, *args, **keywords):
        base = family(*args, **keywords)
        if base.discrete:
            return Laws.inflated(Laws.Truncated, psi, base, 1, None)
        law = Laws.inflated(lambda: base, psi)
        law.pdf = lambda x: psi * base.pdf(x) if x else 1 - psi
        law.quantile = lambda p, *rest: (
            base.quantile(1 - (1 - p) / psi, *rest) if p > 1 - psi else 0
        )
        return law

    HurdleGamma, HurdleLogNormal = partial(hurdle, Gamma), partial(hurdle, LogNormal)
    HurdleNegativeBinomial = partial(hurdle, NegativeBinomial)
    HurdlePoisson = partial(hurdle, Poisson)
    ZeroInflatedBinomial = partial(inflated, Binomial)
    ZeroInflatedNegativeBinomial = partial(inflated, NegativeBinomial)
    ZeroInflatedPoisson = partial(inflated, Poisson)


def log_of(own, other):
    return log(own) if own < 0.5 else mp.log1p(-other)


def with_derivatives(function, at):
    """For each result of `function`: its value, then its gradient, then its Hessian by rows."""
    steps, axes = [STEP * (abs(x) or 1) for x in at], range(len(at))

    @cache
    def moved(sign, *which):
        return function(*(x + sign * steps[i] * (i in which) for i, x in enumerate(at)))

    def derivatives(n):
        value = moved(0)[n]
        if not mp.isfinite(value):
            return [value] + [0] * (len(at) + len(at) ** 2)

        def bend(*which):
            return (moved(1, *which)[n] - value) + (moved(-1, *which)[n] - value)

        bends = {(i, i): bend(i) for i in axes}
        for i, j in combinations(axes, 2):
            bends[i, j] = bends[j, i] = (bend(i, j) - bend(i) - bend(j)) / 2
        gradient = [(moved(1, i)[n] - moved(-1, i)[n]) / (2 * steps[i]) for i in axes]
        return [
            value,
            *gradient,
            *(bends[i, j] / (steps[i] * steps[j]) for i in axes for j in axes),
        ]

    return [derivatives(n) for n in range(len(moved(0)))]


def tabulate(case):
    """For each method, rows of: the value, the parameters, the result and its derivatives.

    A row of `icdf` ends with the derivative in the probability.
    """
    rows = {method: [] for method in METHODS}
    for parameters, values in case.groups:
        for x in values:

            def logs(*at, x=x):
                law = case.build(Laws, *at)
                lower, upper = law.tails(mpf(x))
                return log(law.pdf(mpf(x))), log_of(lower, upper), log_of(upper, lower)

            # A step is relative to its parameter, so a tiny parameter needs more digits.
            with mp.extradps(-2 * int(mp.log10(min([1, *(abs(a) for a in parameters if a)])))):
                results = with_derivatives(logs, [mpf(a) for a in parameters])
            for method, result in zip(METHODS, results, strict=False):
                rows[method].append([x, *parameters, *map(rounded, result)])
    parameters, starts = case.groups[0][0], {}
    at = [mpf(a) for a in parameters]
    law = case.build(Laws, *at)
    # No float lies between an end other than 0 and the quantile of the least probability.
    for p in PROBABILITIES[mp.isfinite(law.low) and law.low != 0 and not law.discrete :]:
        [result] = with_derivatives(
            lambda *at, p=p: [case.build(Laws, *at).quantile(mpf(p), starts, p)], at
        )
        beside = [law.quantile(p * (1 + k * STEP), starts, p) for k in (-1, 1)]
        slope = 0 if law.discrete else (beside[1] - beside[0]) / (2 * p * STEP)
        rows["icdf"].append([p, *parameters, *map(rounded, [*result, slope])])
    return rows


def rounded(x):
    return float(f"{float(x):.13e}")


if __name__ == "__main__":
    table = json.loads(TABLE.read_text()) if sys.argv[1:] else {}
    for name in sys.argv[1:] or CASES:
        print(name, flush=True)
        table[name] = tabulate(CASES[name])
    lines = (f'"{name}":{json.dumps(table[name], separators=(",", ":"))}' for name in CASES)
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
