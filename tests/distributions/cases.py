"""The distributions of the crossed test, and where each is evaluated.

A case builds its distribution from a namespace `d` and its continuous parameters. The test gives it
PyMC's distributions, and tools/make_distribution_reference.py gives it mpmath's. Each group of
points is a tuple of parameters and a list of values. The values run from the bulk out to
log-probabilities of about -1e4 in both tails, or as far towards that as floats reach.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

METHODS = ("logp", "logcdf", "logccdf", "icdf")


class Case(NamedTuple):
    build: Callable
    groups: tuple


def case(build, *groups):
    return Case(build, groups)


LINE = [-210, -60, -9, 0.1, 0.5, 2, 11, 60, 213]
EXPONENTIAL = [-15000, -1200, -60, -1, 0.4, 2, 60, 1200, 15000]
HEAVY = [-1e60, -1e9, -30, 0.1, 0.5, 2, 30, 1e9, 1e60]
NEAR_ONE = [0.999, 1 - 1e-9, 1 - 1e-15]

FAMILIES = {
    "AsymmetricLaplace": case(
        lambda d, k, m, b: d.AsymmetricLaplace(kappa=k, mu=m, b=b), ((1.3, 0.5, 0.7), EXPONENTIAL)
    ),
    "Beta": case(
        lambda d, a, b: d.Beta(a, b),
        ((2.5, 4), [1e-60, 0.1, 0.6, *NEAR_ONE]),
        ((120.5, 290.5), [1e-36, 0.01, 0.3, *NEAR_ONE]),
    ),
    "Cauchy": case(lambda d, m, s: d.Cauchy(m, s), ((0.5, 1.5), HEAVY)),
    "ChiSquared": case(lambda d, nu: d.ChiSquared(nu), ((3.5,), [1e-60, 0.1, 3, 90, 20000])),
    "ExGaussian": case(
        lambda d, m, s, nu: d.ExGaussian(m, s, nu=nu),
        ((0.5, 1.5, 2), [*LINE, 20000]),
        ((0, 1, 0.04), [-140, -5, 0.3, 2, 24, 30, 410]),
        ((0, 1, 300), [-140, -5, 2, 3e6]),
    ),
    "Exponential": case(lambda d, lam: d.Exponential(lam), ((2,), [1e-60, 1e-9, 0.3, 30, 5000])),
    "Gamma": case(
        lambda d, a, b: d.Gamma(a, b),
        ((2.5, 2), [1e-60, 0.1, 2, 30, 5000]),
        ((150.5, 1), [1e-27, 20, 150, 700, 11000]),
    ),
    "Gumbel": case(
        lambda d, m, s: d.Gumbel(m, s), ((0.5, 1.5), [-13.3, -8.5, -4, 0.5, 2, 60, 1200, 15000])
    ),
    "HalfCauchy": case(lambda d, s: d.HalfCauchy(s), ((1.5,), [1e-60, 1e-9, 1, 30, 1e9, 1e60])),
    "HalfNormal": case(lambda d, s: d.HalfNormal(s), ((1.5,), [1e-60, 1e-9, 0.5, 3, 14, 50, 212])),
    "HalfStudentT": case(
        lambda d, nu, s: d.HalfStudentT(nu, s),
        ((3.5, 1.5), [1e-60, 1e-9, 1, 30, 1e60]),
        ((150.5, 1.5), [1, 30, 1e30]),
    ),
    "Interpolated": case(
        lambda d: d.Interpolated(np.array([0, 0.5, 2, 3]), np.array([0, 2, 1.5, 0])),
        ((), [1e-60, 0.3, 0.5, 1, 2.5, 3 - 1e-12]),
    ),
    "InverseGamma": case(
        lambda d, a, b: d.InverseGamma(a, b),
        ((2.5, 2), [2e-4, 0.03, 1, 1e9, 1e60]),
        ((150.5, 1), [0.007, 1e27]),
    ),
    "Kumaraswamy": case(
        lambda d, a, b: d.Kumaraswamy(a, b),
        ((2.5, 4), [1e-60, 0.1, 0.6, *NEAR_ONE]),
        ((120.5, 340), [1e-36, 0.01, 0.95, *NEAR_ONE]),
    ),
    "Laplace": case(lambda d, m, s: d.Laplace(m, s), ((0.5, 1.5), EXPONENTIAL)),
    "LogNormal": case(
        lambda d, m, s: d.LogNormal(m, s), ((0.5, 0.7), [2e-43, 1e-9, 0.1, 2, 900, 1e9, 1e43])
    ),
    "Logistic": case(lambda d, m, s: d.Logistic(m, s), ((0.5, 1.5), [*EXPONENTIAL, 0.5])),
    "LogitNormal": case(
        lambda d, m, s: d.LogitNormal(m, s), ((0.5, 0.25), [1e-15, 1e-3, 0.4, 0.7, *NEAR_ONE])
    ),
    "Moyal": case(lambda d, m, s: d.Moyal(m, s), ((1, 0.5), [-3.95, -3, -1, 1, 2, 30, 900, 10000])),
    "Normal": case(lambda d, m, s: d.Normal(m, s), ((0.5, 1.5), LINE)),
    "Pareto": case(
        lambda d, a, m: d.Pareto(a, m),
        ((2.5, 1.5), [1.5 + 1e-12, 1.6, 4, 1e9, 1e60]),
        ((150, 1.5), [1.51, 1e29]),
    ),
    "Rice": case(
        lambda d, nu, s: d.Rice(nu=nu, sigma=s),
        ((3, 1.2), [1e-60, 0.5, 4, 20, 54, 173]),
        ((150, 1), [9, 120, 151]),
    ),
    "SkewNormal": case(
        lambda d, a, m, s: d.SkewNormal(alpha=a, mu=m, sigma=s),
        ((3, 0.5, 1.5), [-66, -15, -3.25, 0.5, 1.5, 11, 60, 213]),
        ((-40, 0, 1), [-141, -0.3, 0.1, 3.5]),
    ),
    "SkewStudentT": case(
        lambda d, a, b, m, s: d.SkewStudentT(a, b, mu=m, sigma=s),
        ((2.5, 4.25, 0.5, 1.5), HEAVY),
        ((80.5, 70.25, 0, 1), [-1e28, 1e32]),
    ),
    "StudentT": case(
        lambda d, nu, m, s: d.StudentT(nu, m, sigma=s),
        ((3.5, 0.5, 1.5), HEAVY),
        ((150.5, 0, 1), [-1e30, -20, 1e30]),
    ),
    "Triangular": case(
        lambda d, low, high, c: d.Triangular(low, high, c),
        ((-1, 1, 0.25), [-1 + 1e-12, -0.5, 0.2, 0.3, *NEAR_ONE[:2]]),
    ),
    "TruncatedNormal": case(
        lambda d, m, s, low, high: d.TruncatedNormal(m, s, lower=low, upper=high),
        ((0.5, 1.5, -1, 4), [-1 + 1e-12, 0, 3, 4 - 1e-12]),
        ((0, 1, 40, 150), [40.001, 41, 147]),
        ((0, 1, -300, 300), [-140, 0.5, 140]),
        ((0, 1, -141, -140), [-140.9, -140.001]),
    ),
    "Uniform": case(
        lambda d, low, high: d.Uniform(low, high), ((-1.3, 1), [-1.3 + 1e-12, 0.2, 1 - 1e-12])
    ),
    "VonMises": case(
        lambda d, m, k: d.VonMises(m, k),
        ((0.5, 2), [-3.14, -1, 0.5, 2, 3.14]),
        ((0.1, 5500), [-2.4, -0.3, 0.11, 0.6, 2.7]),
        ((9.4, 300), [-3.1, 0, 3.1]),
    ),
    "Wald": case(
        lambda d, m, lam, a: d.Wald(m, lam, alpha=a),
        ((1.5, 2, 0.25), [0.2501, 0.27, 1, 4, 90, 2000, 22000]),
    ),
    "Weibull": case(
        lambda d, a, b: d.Weibull(a, b),
        ((3, 2), [1e-60, 1e-4, 1, 3, 7, 15, 43]),
        ((150, 2), [1e-29, 2.01]),
    ),
    "Bernoulli": case(lambda d, p: d.Bernoulli(p), *(((p,), [0, 1]) for p in (0.35, 1e-60))),
    "Bernoulli(logit_p)": case(
        lambda d, w: d.Bernoulli(logit_p=w), *(((w,), [0, 1]) for w in (0.3, 40, -40, 1e4, -1e4))
    ),
    "BetaBinomial": case(
        lambda d, a, b: d.BetaBinomial(a, b, n=60),
        ((2.5, 4), [0, 20, 40, 59]),
        ((900, 0.01), [0, 30, 59]),
        ((0.01, 900), [0, 30, 59]),
    ),
    "Binomial": case(
        lambda d, p: d.Binomial(300, p),
        ((0.35,), [0, 20, 110, 200, 299]),
        ((1e-15,), [0, 3, 299]),
    ),
    "Binomial(logit_p)": case(
        lambda d, w: d.Binomial(10, logit_p=w),
        *(((w,), [0, 5, 9]) for w in (0.3, 37, -37, 120, 1000, -1000)),
    ),
    "Categorical": case(
        lambda d, a, b: d.Categorical(d.stack([a, 0.35 - a, 0.65 - b, b])),
        ((0.1, 0.2), [0, 1, 2, 3]),
        ((1e-60, 1e-60), [0, 1, 2, 3]),
    ),
    "Categorical(logit_p)": case(
        lambda d, a, b: d.Categorical(logit_p=d.stack([a, 0 * a, b])),
        *((logits, [0, 1, 2]) for logits in ((0.3, 1), (-40, 40), (5000, -5000))),
    ),
    "DiracDelta": case(lambda d: d.DiracDelta(3), ((), [2, 3, 4])),
    "DiscreteUniform": case(lambda d: d.DiscreteUniform(-3, 10**12), ((), [-3, 7, 10**12 - 1])),
    "DiscreteWeibull": case(
        lambda d, q, b: d.DiscreteWeibull(q, b),
        ((0.8, 1.5), [0, 1, 5, 40, 300, 1260]),
        ((1 - 1e-12, 0.7), [0, 3, 10**9]),
    ),
    "Geometric": case(
        lambda d, p: d.Geometric(p), ((0.35,), [1, 3, 100, 23000]), ((1e-15,), [1, 9, 3 * 10**15])
    ),
    "HyperGeometric": case(
        lambda d: d.HyperGeometric(N=16000, k=8000, n=7500), ((), [0, 3000, 3750, 4400, 7499])
    ),
    "NegativeBinomial": case(
        lambda d, mu, a: d.NegativeBinomial(mu=mu, alpha=a),
        ((4, 2.5), [0, 3, 9, 100, 20000]),
        ((1e-17, 2.5), [0, 1, 250]),
        ((1e20, 240.5), [0, 5]),
    ),
    "OrderedLogistic": case(
        lambda d, eta, a, b: d.OrderedLogistic(eta, d.stack([a, b, b + 1.5])),
        *(((eta, -1, 0.5), [0, 1, 2, 3]) for eta in (0.2, -40, 40, -1e4, 1e4)),
        ((0.2, 0.5, 0.5 + 1e-11), [1]),
    ),
    "OrderedProbit": case(
        lambda d, eta, a, b: d.OrderedProbit(eta, d.stack([a, b, b + 1.5])),
        *(((eta, -1, 0.5), [0, 1, 2, 3]) for eta in (0.2, -9, 9, -140, 140)),
        ((0.2, 0.5, 0.5 + 1e-11), [1]),
    ),
    "Poisson": case(
        lambda d, mu: d.Poisson(mu),
        ((4.5,), [0, 4, 40, 1950]),
        ((1e4,), [0, 7000, 10000]),
        ((1e-17,), [0, 1, 230]),
    ),
}

COMPOSITIONS = {
    "Censored": case(
        lambda d, a, b: d.Censored(d.Weibull(a, b), 1e-3, 30),
        ((3, 2), [1e-3, 1, 20, 30]),
        ((900, 29.9), [1e-3, 29, 30]),
    ),
    "Censored of counts": case(
        lambda d, p: d.Censored(d.Geometric(p), 2, 900), ((0.35,), [2, 3, 899, 900])
    ),
    "Censored of a mixture": case(
        lambda d, w, a: d.Censored(
            d.Mixture(d.stack([w, 1 - w]), [d.Exponential(a), d.HalfNormal(a)]), None, 5000
        ),
        ((0.3, 2), [1e-30, 1, 30, 5000]),
    ),
    "Censored of truncated": case(
        lambda d, a: d.Censored(d.Truncated(d.Gamma(a, 1), 1, None), None, 900),
        ((3.5,), [1 + 1e-12, 2, 50, 900]),
    ),
    "Truncated": case(
        lambda d, lam, low, high: d.Truncated(d.Exponential(lam), low, high),
        ((2, 400, 401), [400 + 1e-10, 400.5, 401 - 1e-10]),
        ((2, 1, 6000), [1.5, 30, 5000]),
        ((2, 1e-30, 3e-30), [2e-30]),
    ),
    "Truncated of counts": case(
        lambda d, p: d.Truncated(d.Geometric(p), 3000, 25000), ((0.35,), [3000, 3002, 24999])
    ),
    "Mixture": case(
        lambda d, w, m: d.Mixture(d.stack([w, 1 - w]), [d.Normal(m, 1), d.Laplace(3, 0.02)]),
        ((0.3, 0.5), [-140, -9, 0.2, 3.01, 12, 200]),
    ),
    "NormalMixture": case(
        lambda d, w, m: d.NormalMixture(d.stack([w, 1 - w]), d.stack([m, m + 3]), 1.5),
        ((0.3, 0.5), LINE),
    ),
    "HurdleGamma": case(
        lambda d, psi, a: d.HurdleGamma(psi, a, 2), ((0.75, 2.5), [0, 1e-60, 1, 30, 5000])
    ),
    "HurdleLogNormal": case(
        lambda d, psi, m: d.HurdleLogNormal(psi, m, 0.7), ((0.75, 0.5), [0, 2e-43, 2, 900, 1e43])
    ),
    "HurdleNegativeBinomial": case(
        lambda d, mu: d.HurdleNegativeBinomial(0.75, mu=mu, alpha=2.5),
        ((4,), [0, 1, 9, 20000]),
        ((1e-17,), [0, 1, 250]),
    ),
    "HurdlePoisson": case(
        lambda d, psi, mu: d.HurdlePoisson(psi, mu),
        ((0.75, 4.5), [0, 1, 40, 1950]),
        ((0.75, 1e-17), [0, 1, 230]),
    ),
    "ZeroInflatedBinomial": case(
        lambda d, psi, p: d.ZeroInflatedBinomial(psi, 300, p), ((0.75, 0.35), [0, 20, 110, 299])
    ),
    "ZeroInflatedNegativeBinomial": case(
        lambda d, mu: d.ZeroInflatedNegativeBinomial(0.75, mu=mu, alpha=2.5),
        ((4,), [0, 3, 20000]),
        ((1e-17,), [0, 1, 250]),
    ),
    "ZeroInflatedPoisson": case(
        lambda d, w, mu: d.ZeroInflatedPoisson(d.sigmoid(w), mu),
        ((1, 4.5), [0, 4, 40, 1950]),
        ((60, 900), [0, 5, 900]),
        ((-900, 4.5), [0, 4]),
    ),
}
CASES = FAMILIES | COMPOSITIONS
