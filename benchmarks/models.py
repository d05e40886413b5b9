"""PyMC models with censored or truncated likelihoods, with and without `ss.enable()`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from scipy import stats

import scalarscan as ss
from benchmarks.harness import Call, Contender, Workload

#: The intercept, the slope and the logarithm of the shape, at which a model is evaluated.
POINT = np.array([0.05, 0.25, 0.9])
PRIOR_SCALES = np.array([1, 1, 0.5])


@dataclass(frozen=True)
class Family:
    """A distribution as a function of its shape and of the linear predictor."""

    name: str
    in_scipy: Callable[[Any, Any], Any]
    in_pymc: Callable[[Any, Any, Any], Any]
    true_shape: float = 2.5
    #: Zeros go unseen. Otherwise, the upper half is censored.
    is_truncated: bool = False


GAMMA = Family(
    "censored gamma",
    lambda shape, eta: stats.gamma(shape, scale=np.exp(-eta)),
    lambda pm, shape, eta: pm.Gamma.dist(shape, pm.math.exp(eta)),
)
STUDENT_T = Family(
    "censored student t",
    lambda nu, eta: stats.t(nu, eta),
    lambda pm, nu, eta: pm.StudentT.dist(nu, mu=eta, sigma=1),
    true_shape=4,
)
BETA = Family(
    "censored beta",
    lambda shape, eta: stats.beta(shape, 3 * np.exp(eta)),
    lambda pm, shape, eta: pm.Beta.dist(shape, 3 * pm.math.exp(eta)),
)
NEGATIVE_BINOMIAL = Family(
    "truncated negative binomial",
    lambda alpha, eta: stats.nbinom(alpha, alpha / (alpha + 3 * np.exp(eta))),
    lambda pm, alpha, eta: pm.NegativeBinomial.dist(mu=3 * pm.math.exp(eta), alpha=alpha),
    is_truncated=True,
)


class Regression:
    """Data of `size` rows, which repeat after `distinct` so that SciPy can check them quickly."""

    def __init__(self, family: Family, size: int, distinct: int, seed: int = 0) -> None:
        self.family, self.size = family, size
        rng = np.random.default_rng(seed)
        self.z = rng.normal(size=min(size, distinct))
        truth = family.in_scipy(family.true_shape, 0.3 * self.z)
        self.y = truth.rvs(size=self.z.shape, random_state=rng)
        if family.is_truncated:
            while (zero := self.y == 0).any():
                self.y[zero] = truth.rvs(size=self.z.shape, random_state=rng)[zero]
        else:
            self.limit = float(np.median(self.y))
            self.y = np.minimum(self.y, self.limit)

    def model(self, name: str = "") -> Any:
        import pymc as pm

        family = self.family
        z, y = (np.resize(column, self.size) for column in (self.z, self.y))
        with pm.Model(name) as model:
            b0, b1 = pm.Normal("b0"), pm.Normal("b1")
            shape = pm.LogNormal("shape", np.log(family.true_shape), PRIOR_SCALES[-1])
            base = family.in_pymc(pm, shape, b0 + b1 * z)
            if family.is_truncated:
                pm.Truncated("y", base, lower=1, observed=y)
            else:
                pm.Censored("y", base, None, self.limit, observed=y)
        return model

    def log_density(self, point: np.ndarray) -> float:
        b0, b1, log_shape = point
        rows = self.family.in_scipy(np.exp(log_shape), b0 + b1 * self.z)
        if self.family.is_truncated:
            terms = rows.logpmf(self.y) - rows.logsf(0)
        else:
            terms = np.where(self.y < self.limit, rows.logpdf(self.y), rows.logsf(self.y))
        prior = stats.norm([0, 0, np.log(self.family.true_shape)], PRIOR_SCALES)
        return np.resize(terms, self.size).sum() + prior.logpdf(point).sum()

    def expected(self) -> list[Any]:
        at = self.log_density
        return [at(POINT), [(at(POINT + h) - at(POINT - h)) / 2e-5 for h in 1e-5 * np.eye(3)]]


class Regressions:
    """Several in one model, each with data and parameters of its own."""

    def __init__(self, family: Family, size: int, count: int) -> None:
        self.parts = [Regression(family, size // count, size, seed) for seed in range(count)]
        self.family, self.size = replace(family, name=f"{count} of {family.name}"), size

    def model(self) -> Any:
        import pymc as pm

        with pm.Model() as model:
            for number, part in enumerate(self.parts):
                part.model(f"part{number}")
        return model

    def expected(self) -> list[Any]:
        values, gradients = zip(*(part.expected() for part in self.parts), strict=True)
        return [sum(values), np.concatenate(gradients)]


def _point_of(model: Any) -> dict[str, np.ndarray]:
    return {var.name: np.array(x) for var, x in zip(model.value_vars, cycle(POINT))}


def _logp_and_gradient(model: Any) -> Call:
    function = model.logp_dlogp_function(ravel_inputs=True, initial_point=_point_of(model))
    function.set_extra_values({})
    return partial(function, np.resize(POINT, len(model.value_vars)))


def _gradient(model: Any, **options: Any) -> Call:
    function, point = model.compile_dlogp(**options), _point_of(model)
    return lambda: [function(point)]


def _compare(
    data: Regression | Regressions, ours: Callable[[Any], Call], peer: Callable[[Any], Call]
) -> Workload:
    import pymc  # noqa: F401  So that no contender pays for it.

    def build(context: Callable[[], Any], compile_call: Callable[[Any], Call]) -> Call:
        with context():
            return compile_call(data.model())

    contenders = {
        "with ss.enable()": Contender(partial(build, ss.enable, ours), ()),
        "PyMC alone": Contender(partial(build, nullcontext, peer), ()),
    }
    return Workload(
        data.family.name,
        data.size,
        contenders,
        data.expected(),
        rtol=1e-6,
        bytes_moved=16 * data.size,  # A covariate and an observation for each row.
        compiles_its_data=True,
    )


def on_cpu(family: Family, size: int = 10_000) -> Workload:
    return _compare(Regression(family, size, 10_000), _logp_and_gradient, _logp_and_gradient)


def several(family: Family, size: int = 800) -> Workload:
    return _compare(Regressions(family, size, 4), _logp_and_gradient, _logp_and_gradient)


def on_gpu(family: Family, size: int = 1_000_000) -> Workload:
    data = Regression(family, size, 1_000_000)
    workload = _compare(data, partial(_gradient, mode=ss.mode("cuda")), _gradient)
    _, gradient = workload.expected
    return replace(workload, expected=[gradient])


WORKLOADS = {
    "censored-gamma": partial(on_cpu, GAMMA),
    "censored-four": partial(several, GAMMA),
    "censored-t": partial(on_cpu, STUDENT_T),
    "censored-beta": partial(on_cpu, BETA),
    "truncated-counts": partial(on_cpu, NEGATIVE_BINOMIAL),
}
GPU_WORKLOADS = {"censored-gamma": partial(on_gpu, GAMMA)}
