"""PyMC models with censored or truncated likelihoods, with and without `ss.enable()`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

import scalarscan as ss
from benchmarks.harness import Call, Contender, Workload


def _censor(draws: np.ndarray) -> tuple[np.ndarray, float]:
    limit = float(np.median(draws))
    return np.minimum(draws, limit), limit


def censored_gamma(pm: Any, rng: np.random.Generator, z: np.ndarray, eta: Any) -> None:
    observed, limit = _censor(rng.gamma(2.5, np.exp(-0.3 * z)))
    shape = pm.LogNormal("shape", np.log(2.5), 0.5, initval=2.5)
    pm.Censored("y", pm.Gamma.dist(shape, pm.math.exp(eta)), None, limit, observed=observed)


def censored_student_t(pm: Any, rng: np.random.Generator, z: np.ndarray, eta: Any) -> None:
    observed, limit = _censor(0.3 * z + rng.standard_t(4, z.size))
    nu = pm.LogNormal("nu", np.log(4), 0.5, initval=4.0)
    pm.Censored("y", pm.StudentT.dist(nu, mu=eta, sigma=1), None, limit, observed=observed)


def censored_beta(pm: Any, rng: np.random.Generator, z: np.ndarray, eta: Any) -> None:
    observed, limit = _censor(rng.beta(2.5, 3 * np.exp(0.3 * z)))
    shape = pm.LogNormal("shape", np.log(2.5), 0.5, initval=2.5)
    pm.Censored("y", pm.Beta.dist(shape, 3 * pm.math.exp(eta)), None, limit, observed=observed)


def truncated_negative_binomial(pm: Any, rng: np.random.Generator, z: np.ndarray, eta: Any) -> None:
    p, counts = 2.5 / (2.5 + 3 * np.exp(0.3 * z)), np.zeros(z.size, "int64")
    while (zero := counts == 0).any():
        counts[zero] = rng.negative_binomial(2.5, p[zero])
    alpha = pm.LogNormal("alpha", np.log(2.5), 0.5, initval=2.5)
    base = pm.NegativeBinomial.dist(mu=3 * pm.math.exp(eta), alpha=alpha)
    pm.Truncated("y", base, lower=1, observed=counts)


def _model(likelihood: Callable[..., None], rows: int) -> tuple[Any, dict[str, np.ndarray]]:
    """The model, and the point at which it is evaluated."""
    import pymc as pm

    rng = np.random.default_rng(0)
    z = rng.normal(size=rows)
    with pm.Model() as model:
        b0, b1 = pm.Normal("b0"), pm.Normal("b1")
        likelihood(pm, rng, z, b0 + b1 * z)
    point = {var.name: np.array(0.9) for var in model.value_vars}
    return model, point | {"b0": np.array(0.05), "b1": np.array(0.25)}


def _logp_and_gradient(model: Any, point: dict[str, np.ndarray]) -> Call:
    function = model.logp_dlogp_function(ravel_inputs=True, initial_point=point)
    function.set_extra_values({})
    raveled = np.array([point[var.name] for var in model.value_vars])
    return lambda: function(raveled)


def _gradient(model: Any, point: dict[str, np.ndarray], **options: Any) -> Call:
    function = model.compile_dlogp(**options)
    return lambda: [function(point)]


def _compare(
    likelihood: Callable[..., None], rows: int, ours: Callable[..., Call], peer: Callable[..., Call]
) -> Workload:
    import pymc  # noqa: F401  So that no contender pays for it.

    def contender(context: Callable[[], Any], compile_call: Callable[..., Call]) -> Contender:
        def build() -> Call:
            with context():
                return compile_call(*_model(likelihood, rows))

        return Contender(build, ())

    contenders = {
        "with ss.enable()": contender(ss.enable, ours),
        "PyMC alone": contender(nullcontext, peer),
    }
    name = likelihood.__name__.replace("_", " ")
    # A call reads a covariate and an observation for each row.
    return Workload(
        name, rows, contenders, None, rtol=1e-6, bytes_moved=16 * rows, compiles_its_data=True
    )


def on_cpu(likelihood: Callable[..., None], size: int = 10_000) -> Workload:
    return _compare(likelihood, size, _logp_and_gradient, _logp_and_gradient)


def on_gpu(likelihood: Callable[..., None], size: int = 1_000_000) -> Workload:
    return _compare(likelihood, size, partial(_gradient, mode=ss.mode("cuda")), _gradient)


WORKLOADS = {
    "censored-gamma": partial(on_cpu, censored_gamma),
    "censored-t": partial(on_cpu, censored_student_t),
    "censored-beta": partial(on_cpu, censored_beta),
    "truncated-counts": partial(on_cpu, truncated_negative_binomial),
}
GPU_WORKLOADS = {"censored-gamma": partial(on_gpu, censored_gamma)}
