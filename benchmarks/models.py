"""PyMC models with censored or truncated likelihoods, with and without `ss.enable()`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

import scalarscan as ss
from benchmarks.harness import Build, Workload

ROWS = 10_000


def _censor(draws: np.ndarray) -> tuple[np.ndarray, float]:
    limit = float(np.median(draws))
    return np.minimum(draws, limit), limit


def censored_gamma(pm: Any, rng: np.random.Generator, z: np.ndarray, eta: Any) -> None:
    observed, limit = _censor(rng.gamma(2.5, np.exp(-0.3 * z)))
    shape = pm.LogNormal("shape", np.log(2.5), 0.5, initval=2.5)
    pm.Censored("y", pm.Gamma.dist(shape, pm.math.exp(eta)), None, limit, observed=observed)


def censored_student_t(pm: Any, rng: np.random.Generator, z: np.ndarray, eta: Any) -> None:
    observed, limit = _censor(0.3 * z + rng.standard_t(4, ROWS))
    nu = pm.LogNormal("nu", np.log(4), 0.5, initval=4.0)
    pm.Censored("y", pm.StudentT.dist(nu, mu=eta, sigma=1), None, limit, observed=observed)


def censored_beta(pm: Any, rng: np.random.Generator, z: np.ndarray, eta: Any) -> None:
    observed, limit = _censor(rng.beta(2.5, 3 * np.exp(0.3 * z)))
    shape = pm.LogNormal("shape", np.log(2.5), 0.5, initval=2.5)
    pm.Censored("y", pm.Beta.dist(shape, 3 * pm.math.exp(eta)), None, limit, observed=observed)


def truncated_negative_binomial(pm: Any, rng: np.random.Generator, z: np.ndarray, eta: Any) -> None:
    p, counts = 2.5 / (2.5 + 3 * np.exp(0.3 * z)), np.zeros(ROWS, "int64")
    while (zero := counts == 0).any():
        counts[zero] = rng.negative_binomial(2.5, p[zero])
    alpha = pm.LogNormal("alpha", np.log(2.5), 0.5, initval=2.5)
    base = pm.NegativeBinomial.dist(mu=3 * pm.math.exp(eta), alpha=alpha)
    pm.Truncated("y", base, lower=1, observed=counts)


def _contender(likelihood: Callable[..., None], context: Callable[[], Any]) -> Build:
    def build() -> Callable[[], Any]:
        import pymc as pm

        rng = np.random.default_rng(0)
        z = rng.normal(size=ROWS)
        with context(), pm.Model() as model:
            b0, b1 = pm.Normal("b0"), pm.Normal("b1")
            likelihood(pm, rng, z, b0 + b1 * z)
            start = {var.name: np.array(0.9) for var in model.value_vars}
            start |= {"b0": np.array(0.05), "b1": np.array(0.25)}
            function = model.logp_dlogp_function(ravel_inputs=True, initial_point=start)
        function.set_extra_values({})
        point = np.array([start[var.name] for var in model.value_vars])
        return lambda: function(point)

    return build


def model(likelihood: Callable[..., None]) -> Workload:
    import pymc  # noqa: F401  So that no contender pays for it.

    contenders = {
        "with ss.enable()": _contender(likelihood, ss.enable),
        "PyMC alone": _contender(likelihood, nullcontext),
    }
    return Workload(likelihood.__name__.replace("_", " "), ROWS, contenders, None, rtol=1e-6)
