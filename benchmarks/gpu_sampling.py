"""Sample a model on the GPU, beside NumPyro on the same GPU and beside our kernels on the CPU.

Fails unless the posterior means agree within Monte Carlo error. The chains run at once. Seconds are
the wall time of tuning and drawing, without compiling.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import scalarscan as ss
from benchmarks import models, never_worse
from benchmarks.sampling import HEADER, describe, disagreement, draws_of, free_names


def _whole_model(name: str, size: int) -> Any:
    return never_worse.MODELS[name][0](size=size)[0]


MODELS: dict[str, Callable[[int], Any]] = {
    "censored-gamma": lambda size: models.Regression(models.GAMMA, size, size).model(),
    "regression-logistic": partial(_whole_model, "regression-logistic"),
}


def by_nutpie(
    target: str, make: Callable[[], Any], dense: bool, **options: Any
) -> tuple[Any, Any, float]:
    import nutpie

    with ss.enable():
        model, backend = make(), ss.mode("cuda") if target == "cuda" else "numba"
        compiled = nutpie.compile_pymc_model(model, backend=backend, var_names=free_names(model))
    options["adaptation"], start = "low_rank" if dense else "diag", time.perf_counter()
    trace = nutpie.sample(compiled, cores=options["chains"], progress_bar=False, **options)
    return model, trace, time.perf_counter() - start


def by_numpyro(
    make: Callable[[], Any], seed: int, dense: bool, **options: Any
) -> tuple[Any, Any, float]:
    """JAX compiles inside the run, so the time that it reports for that is taken off."""
    import jax
    import pymc as pm

    model, compiling = make(), []

    def note(event: str, duration_secs: float, **_: Any) -> None:
        compiling.append(duration_secs * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    start = time.perf_counter()
    trace = pm.sample(
        model=model,
        nuts_sampler="numpyro",
        nuts={"chain_method": "vectorized", "dense_mass": dense},
        random_seed=seed,
        var_names=free_names(model),
        quiet=True,
        compute_convergence_checks=False,
        **options,
    )
    return model, trace, time.perf_counter() - start - sum(compiling)


CONTENDERS = {
    "gpu": partial(by_nutpie, "cuda"),
    "cpu": partial(by_nutpie, "cpu"),
    "numpyro": by_numpyro,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_sampling", description=__doc__)
    parser.add_argument("name", choices=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=[*CONTENDERS])
    for option, default in {"size": 1_000_000, "chains": 4, "tune": 300, "draws": 300}.items():
        parser.add_argument(f"--{option}", type=int, default=default, help=f"by default {default}")
    parser.add_argument("--dense", action="store_true", help="let the metric learn correlations")
    options = vars(parser.parse_args())
    make, labels = (
        partial(MODELS[options.pop("name")], options.pop("size")),
        options.pop("contenders"),
    )

    print(HEADER)
    samples = []
    for seed, label in enumerate(labels):
        model, trace, seconds = CONTENDERS[label](make, seed=seed, **options)
        samples.append(draws_of(trace, model))
        print(describe(label, trace, samples[-1], seconds), flush=True)
    for label, draws in zip(labels[1:], samples[1:], strict=True):
        largest, allowed = disagreement(samples[0], draws)
        print(f"{label} is up to {largest:.1f} standard errors away; chance allows {allowed:.1f}.")
        if not largest <= allowed:
            sys.exit(f"The posteriors of {labels[0]} and {label} disagree.")


if __name__ == "__main__":
    main()
