"""The log-density and gradient of each whole model, with `ss.enable()` against without."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

import scalarscan as ss
from benchmarks import whole_models as models
from benchmarks.harness import Contender, Workload

#: Each model, and its usual number of rows or steps.
MODELS: dict[str, tuple[Callable[..., models.Described], int]] = {
    **{f"regression-{y}": (partial(models.regression, y), 20_000) for y in models.LIKELIHOODS},
    "mixture": (models.mixture, 20_000),
    "small": (models.small, 8),
    **{f"hmm-{n}": (partial(models.hmm, n), 500) for n in (3, 10)},
    **{f"kalman-{n}": (partial(models.kalman, n), 200) for n in (2, 13, 27)},
    **{f"learning-{n}": (partial(models.learning, n), 500) for n in (1, 100)},
    "generative": (models.generative, 500),
    **{f"seasonal-{n}": (partial(models.seasonal, n), 500) for n in (12, 52, 168)},
}


def _by_pytensor(mode: str, model: Any, point: dict[str, np.ndarray]) -> Callable[..., Any]:
    function = model.logp_dlogp_function(ravel_inputs=True, initial_point=point, mode=mode)
    function._pytensor_function.trust_input = True
    return function._pytensor_function


def _by_jax_grad(model: Any, point: dict[str, np.ndarray]) -> Callable[..., Any]:
    """As the JAX samplers do it: PyTensor gives only the log-density."""
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    logp = get_jaxified_logp(model)
    return jax.jit(jax.value_and_grad(lambda flat: logp(list(_split(flat, point).values()))))


ROUTES = {
    "": partial(_by_pytensor, "NUMBA"),
    "-jax": partial(_by_pytensor, "JAX"),
    "-jax-grad": _by_jax_grad,
}


def _split(flat: Any, like: dict[str, np.ndarray]) -> dict[str, Any]:
    ends = np.cumsum([value.size for value in like.values()])
    parts = zip(like.items(), ends, strict=True)
    return {name: flat[end - x.size : end].reshape(x.shape) for (name, x), end in parts}


def expected(model: Any, likelihood: Callable[..., float], point: dict[str, Any]) -> list[Any]:
    """The log-density, with its likelihood from NumPy, and the gradient of PyMC alone."""
    rvs = model.free_RVs
    outputs = [model.varlogp, *model.replace_rvs_by_values(rvs)]
    prior, *values = model.compile_fn(outputs, inputs=model.value_vars, mode="FAST_COMPILE")(point)
    logp = prior + likelihood(**{rv.name: x for rv, x in zip(rvs, values, strict=True)})
    return [logp, model.compile_dlogp(mode="FAST_COMPILE")(point)]


def _start_jax() -> None:
    """So that the first contender does not pay for it."""
    import pymc.sampling.jax  # noqa: F401

    x = pt.dvector()
    pytensor.function([x], x.cumsum() + 1, mode="JAX")(np.ones(2))


def workload(name: str, route: str, size: int | None = None) -> Workload:
    if route:
        _start_jax()
    describe, usual = MODELS[name]
    describe = partial(describe, size=size or usual)
    model, likelihood = describe()
    rng, start = np.random.default_rng(0), model.initial_point(0)
    point = {x.name: np.asarray(rng.normal(start[x.name], 0.1)) for x in model.value_vars}
    flat = np.concatenate([value.ravel() for value in point.values()])

    def build(context: Callable[[], Any]) -> Callable[..., Any]:
        with context():
            return ROUTES[route](describe()[0], point)

    def wait(results: Any) -> Any:
        return list(map(np.asarray, results)) if route else results

    contenders = {
        "with ss.enable()": Contender(partial(build, ss.enable), [flat], wait=wait),
        "PyMC alone": Contender(partial(build, nullcontext), [flat], wait=wait),
    }
    return Workload(
        name + route,
        size or usual,
        contenders,
        expected(model, likelihood, point),
        rtol=1e-8,
        atol=1e-10,
        bytes_moved=8 * (size or usual),  # An observation for each row or step.
        compiles_its_data=True,
        largest_size=50 * usual,
    )


WORKLOADS = {name + route: partial(workload, name, route) for name in MODELS for route in ROUTES}
