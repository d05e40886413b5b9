"""PyMC models of many shapes, chosen before the kernels for them existed and tuned for nothing.

They show what a user can expect of a model that nobody has measured, so do not rewrite one to make
it faster. None has a likelihood in NumPy: the expected values are those of PyMC alone.
"""

import warnings

import numpy as np
import pytensor.tensor as pt
from scipy import special
from scipy.interpolate import BSpline

from benchmarks.whole_models import Described


def varying_slopes(size: int) -> Described:
    """An intercept and two slopes for each of 60 groups, correlated by an LKJ prior."""
    import pymc as pm

    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(size), rng.normal(size=(size, 2))])
    group = rng.integers(60, size=size)
    y = rng.normal((x * rng.normal([1, 0.5, -0.5], 0.4, (60, 3))[group]).sum(axis=1))
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
        b = pm.Normal("mean", shape=3) + pm.Normal("z", shape=(60, 3)) @ chol.T
        pm.Normal("y", (x * b[group]).sum(axis=1), pm.HalfNormal("sigma"), observed=y)
    return model, None


def two_way_table(size: int) -> Described:
    """Successes out of a few trials, with an effect for each cell of a 12 by 8 table."""
    import pymc as pm

    rng = np.random.default_rng(0)
    i, j, trials = (rng.integers(*ends, size) for ends in ((0, 12), (0, 8), (1, 20)))
    y = rng.binomial(trials, special.expit(rng.normal(0, 0.7, (12, 8))[i, j]))
    with pm.Model() as model:
        row, column = pm.Normal("row", shape=12), pm.Normal("column", shape=8)
        cell = pm.Normal("cell", 0, pm.HalfNormal("scale"), shape=(12, 8))
        pm.Binomial("y", trials, pm.math.invlogit(row[i] + column[j] + cell[i, j]), observed=y)
    return model, None


def poisson_offset(size: int) -> Described:
    """Insurance claims, in proportion to each policy's exposure."""
    import pymc as pm

    rng = np.random.default_rng(0)
    x, region = rng.normal(size=(size, 4)), rng.integers(22, size=size)
    exposure = rng.uniform(0.05, 1, size)
    y = rng.poisson(exposure * np.exp(x @ [0.3, -0.2, 0.1, 0] + rng.normal(-1, 0.3, 22)[region]))
    with pm.Model() as model:
        a, b = pm.Normal("a", -1, 2), pm.Normal("b", shape=4)
        u = pm.ZeroSumNormal("u", pm.HalfNormal("scale"), shape=22)
        pm.Poisson("y", pm.math.exp(a + x @ b + u[region] + np.log(exposure)), observed=y)
    return model, None


def zero_inflated(size: int) -> Described:
    """Counts, with a regression for their mean and another for the chance of an extra zero."""
    import pymc as pm

    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, size))
    counts = rng.negative_binomial(2, 2 / (2 + np.exp(1 + 0.5 * x)))
    y = counts * rng.binomial(1, special.expit(0.8 + w))
    with pm.Model() as model:
        psi = pm.math.sigmoid(pm.Normal("g0") + pm.Normal("g1") * w)
        mu = pm.math.exp(pm.Normal("b0") + pm.Normal("b1") * x)
        alpha = pm.Exponential("alpha", 0.5)
        pm.ZeroInflatedNegativeBinomial("y", psi=psi, mu=mu, alpha=alpha, observed=y)
    return model, None


def beta_binomial(size: int) -> Described:
    import pymc as pm

    rng = np.random.default_rng(0)
    dose, trials = rng.normal(size=size), rng.integers(5, 60, size)
    mean = special.expit(-0.5 + 0.8 * dose)
    y = rng.binomial(trials, rng.beta(10 * mean, 10 * (1 - mean)))
    with pm.Model() as model:
        p = pm.math.invlogit(pm.Normal("a") + pm.Normal("b") * dose)
        kappa = pm.Gamma("kappa", 2, 0.2)
        pm.BetaBinomial("y", n=trials, alpha=p * kappa, beta=(1 - p) * kappa, observed=y)
    return model, None


def multinomial_logit(size: int) -> Described:
    """A choice among five, of which the first is the baseline, from six covariates."""
    import pymc as pm

    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, 6))
    y = rng.gumbel(x @ rng.normal(0, 0.5, (6, 5))).argmax(axis=1)
    with pm.Model() as model:
        eta = pm.Normal("a", shape=4) + x @ pm.Normal("b", shape=(6, 4))
        pm.Categorical("y", logit_p=pt.concatenate([pt.zeros((size, 1)), eta], axis=1), observed=y)
    return model, None


def football(size: int) -> Described:
    """The goals of both sides of each match, from the attack and the defence of 20 teams."""
    import pymc as pm

    rng = np.random.default_rng(0)
    home, away = np.resize(np.argwhere(~np.eye(20, dtype=bool)), (size, 2)).T
    skill = rng.normal(0, 0.2, 20)
    lead = skill[home] - skill[away]
    with pm.Model() as model:
        base, advantage = pm.Normal("base"), pm.Normal("advantage")
        attack = pm.Normal("attack", 0, pm.HalfNormal("attack_scale"), shape=20)
        defence = pm.Normal("defence", 0, pm.HalfNormal("defence_scale"), shape=20)
        attack, defence = attack - attack.mean(), defence - defence.mean()
        home_rate = pm.math.exp(base + advantage + attack[home] - defence[away])
        away_rate = pm.math.exp(base + attack[away] - defence[home])
        pm.Poisson("home_goals", home_rate, observed=rng.poisson(np.exp(0.4 + lead)))
        pm.Poisson("away_goals", away_rate, observed=rng.poisson(np.exp(0.1 - lead)))
    return model, None


def wide(size: int) -> Described:
    """A linear regression on 50 covariates, with a horseshoe prior."""
    import pymc as pm

    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, 50))
    y = rng.normal(x[:, :5] @ rng.normal(size=5))
    with pm.Model() as model:
        scales = pm.HalfCauchy("tau", 0.1) * pm.HalfCauchy("lam", 1, shape=50)
        mu = pm.Normal("a") + pm.math.dot(x, scales * pm.Normal("z", shape=50))
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=y)
    return model, None


def spline(size: int) -> Described:
    """A positive response whose mean follows a penalised cubic spline."""
    import pymc as pm

    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(size=size))
    basis = BSpline.design_matrix(t, np.linspace(-0.25, 1.25, 19), 3).toarray()
    y = rng.gamma(5, np.exp(np.sin(6 * t)) / 5)
    with pm.Model() as model:
        weights = pm.HalfNormal("scale") * pm.Normal("steps", shape=basis.shape[1]).cumsum()
        mu, shape = pm.math.exp(pm.Normal("a") + basis @ weights), pm.Gamma("shape", 2, 0.5)
        pm.Gamma("y", shape, shape / mu, observed=y)
    return model, None


def hsgp(size: int) -> Described:
    """Gaussian processes for the mean and for the log of the noise, in a Hilbert space basis."""
    import pymc as pm

    rng = np.random.default_rng(0)
    t = np.linspace(0, 10, size)
    y = rng.normal(np.sin(t), np.exp(-1 + 0.1 * t))
    with pm.Model() as model:
        curves = []
        for name in ("mean", "log_noise"):
            length, height = pm.InverseGamma(f"{name}_length", 5, 5), pm.HalfNormal(f"{name}_sd")
            process = pm.gp.HSGP([30], c=1.5, cov_func=height**2 * pm.gp.cov.Matern52(1, length))
            curves.append(process.prior(name, t[:, None]))
        pm.Normal("y", curves[0], pm.math.exp(curves[1]), observed=y)
    return model, None


def multivariate(size: int) -> Described:
    """Four correlated responses to one covariate."""
    import pymc as pm

    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, 1))
    y = x * [1, 0.5, 0, -1] + rng.multivariate_normal(np.zeros(4), 0.5 + 0.5 * np.eye(4), size)
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=4, eta=2, sd_dist=pm.Exponential.dist(1))
        mu = pm.Normal("a", shape=4) + x * pm.Normal("b", shape=4)
        pm.MvNormal("y", mu, chol=chol, observed=y)
    return model, None


def joint(size: int) -> Described:
    """Three likelihoods of different lengths, which share an effect for each of 300 patients."""
    import pymc as pm

    rng = np.random.default_rng(0)
    health, time = rng.normal(size=300), rng.uniform(0, 2, size)
    visit, survey = rng.integers(300, size=size), rng.integers(300, size=size // 3 + 1)
    marker = rng.lognormal(0.5 * health[visit] - 0.2 * time, 0.4)
    mean = special.expit(0.7 * health[survey])
    score, relapsed = rng.beta(8 * mean, 8 * (1 - mean)), rng.binomial(1, special.ndtr(-health))
    with pm.Model() as model:
        u, a, b = pm.Normal("u", shape=300), pm.Normal("a", shape=3), pm.Normal("b", shape=3)
        mu = a[0] + b[0] * u[visit] + pm.Normal("trend") * time
        pm.LogNormal("marker", mu, pm.HalfNormal("sigma"), observed=marker)
        mu = pm.math.invlogit(a[1] + b[1] * u[survey])
        pm.Beta("score", mu=mu, nu=pm.Gamma("nu", 2, 0.25), observed=score)
        pm.Bernoulli("relapsed", pm.math.invprobit(a[2] + b[2] * u), observed=relapsed)
    return model, None


def missing(size: int) -> Described:
    """A logistic regression on a covariate of which PyMC imputes a tenth."""
    import pymc as pm

    rng = np.random.default_rng(0)
    w = rng.normal(size=size)
    x = rng.normal(0.5 * w)
    y = rng.binomial(1, special.expit(x - w))
    x[rng.permutation(size)[: size // 10]] = np.nan
    with pm.Model() as model, warnings.catch_warnings():
        warnings.simplefilter("ignore", pm.exceptions.ImputationWarning)
        x = pm.Normal("x", pm.Normal("c") * w, pm.HalfNormal("sigma"), observed=x)
        b = pm.Normal("b", shape=3)
        pm.Bernoulli("y", logit_p=b[0] + b[1] * x + b[2] * w, observed=y)
    return model, None


#: Each model, and its usual number of rows.
MODELS = {
    "varying-slopes": (varying_slopes, 5_000),
    "two-way-table": (two_way_table, 8_000),
    "poisson-offset": (poisson_offset, 50_000),
    "zero-inflated": (zero_inflated, 4_000),
    "beta-binomial": (beta_binomial, 600),
    "multinomial-logit": (multinomial_logit, 3_000),
    "football": (football, 380),
    "wide": (wide, 10_000),
    "spline": (spline, 1_500),
    "hsgp": (hsgp, 800),
    "multivariate": (multivariate, 2_000),
    "joint": (joint, 3_000),
    "missing": (missing, 2_500),
}
