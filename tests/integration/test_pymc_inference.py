"""Real inference, on the remission times of Freireich et al. (1963), Blood 21(6), 699-716."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
import scipy.optimize
import scipy.stats

import scalarscan as ss
from tests.helpers import close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

RELAPSED = [6, 6, 6, 7, 10, 13, 16, 22, 23]
CENSORED = [6, 9, 10, 11, 17, 19, 20, 25, 32, 32, 34, 35]
WEEKS = np.array(RELAPSED + CENSORED, float)
LIMITS = np.array([np.inf] * len(RELAPSED) + CENSORED)

#: For each family: the distribution from two positive parameters, in PyMC and in SciPy.
FAMILIES = {
    "gamma": (
        lambda a, b: pm.Gamma.dist(a, b / 10),
        lambda a, b: scipy.stats.gamma(a, scale=10 / b),
    ),
    "t": (
        lambda a, b: pm.StudentT.dist(a, mu=20, sigma=10 * b),
        lambda a, b: scipy.stats.t(a, 20, 10 * b),
    ),
    "beta": (lambda a, b: pm.Beta.dist(a, b), scipy.stats.beta),
}


def data(family):
    # Exact in float32: PyMC rounds observations to floatX, and a censored one must equal its limit.
    scale = 3 / 128 if family == "beta" else 1
    return WEEKS * scale, LIMITS * scale


def model(family):
    weeks, limits = data(family)
    with pm.Model() as built:
        a, b = pm.math.exp(pm.Normal("log_a")), pm.math.exp(pm.Normal("log_b"))
        pm.Censored("y", FAMILIES[family][0](a, b), None, limits, observed=weeks)
    return built


def log_posterior(family, log_a, log_b):
    weeks, limits = data(family)
    dist = FAMILIES[family][1](np.exp(log_a)[..., None], np.exp(log_b)[..., None])
    terms = np.where(weeks == limits, dist.logsf(weeks), dist.logpdf(weeks))
    return terms.sum(-1) - (log_a**2 + log_b**2) / 2


@cache
def moments(family):
    """The posterior means and standard deviations, by quadrature."""
    grid = np.array(np.meshgrid(*[np.linspace(-5, 5, 201)] * 2))
    weights = np.exp(log_posterior(family, *grid))
    mean = np.average(grid.reshape(2, -1), axis=1, weights=weights.ravel())
    return mean, np.sqrt(np.average(grid.reshape(2, -1) ** 2, 1, weights.ravel()) - mean**2)


def check_posterior(family, **options):
    trace = pm.sample(1000, tune=500, chains=2, random_seed=1, progressbar=False, **options)
    draws = np.array([trace.posterior[name].values.ravel() for name in ("log_a", "log_b")])
    mean, deviation = moments(family)
    # Four standard errors, if the 2,000 draws are worth 300.
    assert (abs(draws.mean(1) - mean) < 4 * deviation / 300**0.5).all()
    close(draws.std(1), deviation, rtol=0.15)


@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_sampling(enabled, sampler):
    check_posterior("gamma", model=model("gamma"), nuts_sampler=sampler)


def test_without_us_the_posterior_is_the_same():
    check_posterior("gamma", model=model("gamma"), nuts_sampler="nutpie")


@pytest.mark.parametrize(("family", "gradient"), [("t", "pytensor"), ("gamma", "jax")])
def test_sampling_with_nutpies_jax_backend(enabled, family, gradient):
    options = {"backend": "jax", "compile_kwargs": {"gradient_backend": gradient}}
    check_posterior(family, model=model(family), nuts_sampler="nutpie", **options)


def test_find_map(enabled):
    found = pm.find_MAP(model=model("gamma"), progressbar=False)
    exact = scipy.optimize.minimize(lambda p: -log_posterior("gamma", *p), np.zeros(2)).x
    close([found["log_a"], found["log_b"]], exact, atol=1e-3)


def test_advi(enabled):
    fit = pm.fit(10_000, model=model("gamma"), random_seed=1, progressbar=False)
    mean, deviation = moments("gamma")
    assert (abs(fit.mean.eval() - mean) < deviation / 2).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_hessian(family):
    with ss.enable():
        hessian = model(family).compile_d2logp(negate_output=False)({"log_a": 0.5, "log_b": 0.2})
    steps = 1e-3 * np.eye(2)

    def at(offset):
        return log_posterior(family, *(np.array([0.5, 0.2]) + offset))

    differences = [[at(u + v) - at(u - v) - at(v - u) + at(-u - v) for u in steps] for v in steps]
    close(hessian, np.array(differences) / 4e-6, rtol=1e-4)
