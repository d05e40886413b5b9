"""Sample a whole model with and without `ss.enable()`, by nutpie and by PyMC's NUTS.

Fails unless the posterior means agree within Monte Carlo error. The chains run in turn on one core.
Seconds are the processor time of tuning and drawing, without compiling. Gradients and divergences
are counted after tuning.
"""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from scipy import stats
from threadpoolctl import threadpool_limits

import scalarscan as ss
from benchmarks.never_worse import MODELS, OURS, PYMC
from benchmarks.published_models import MissingData

#: The chance that two samples of the same posterior are said to disagree in any of its means.
FALSE_ALARM = 0.001
ROW = "{:28}{:>9}{:>11}{:>13}{:>11}{:>11}{:>13}{:>8}"
HEADER = ROW.format(
    "", "seconds", "gradients", "divergences", "least ESS", "a second", "median ESS/s", "R-hat"
)


def by_nutpie(model: Any, **options: Any) -> tuple[Any, float]:
    import nutpie

    compiled = nutpie.compile_pymc_model(model, var_names=_free_names(model))
    start = time.process_time()
    trace = nutpie.sample(compiled, cores=1, progress_bar=False, save_warmup=False, **options)
    return trace, time.process_time() - start


def by_pymc(model: Any, seed: int, **options: Any) -> tuple[Any, float]:
    import pymc as pm

    times: list[float] = []  # Of each draw. All is compiled by the first.
    trace = pm.sample(
        model=model,
        nuts_sampler="pymc",
        cores=1,
        random_seed=seed,
        var_names=_free_names(model),
        callback=lambda **_: times.append(time.process_time()),
        quiet=True,
        compute_convergence_checks=False,
        **options,
    )
    return trace, times[-1] - times[0]


SAMPLERS = {"nutpie": by_nutpie, "pymc": by_pymc}


def _free_names(model: Any) -> list[str]:
    return [rv.name for rv in model.free_RVs]


def _draws(trace: Any, model: Any) -> np.ndarray:
    """By chain, draw and parameter."""
    arrays = [trace.posterior[name].values for name in _free_names(model)]
    return np.concatenate([x.reshape(*x.shape[:2], -1) for x in arrays], axis=-1)


def _each(statistic: Callable[..., Any], draws: np.ndarray) -> np.ndarray:
    return statistic(draws, chain_axis=0, draw_axis=1)


def disagreement(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """The largest difference of two samples' means in standard errors, and what chance allows."""
    import arviz as az

    difference = first.mean(axis=(0, 1)) - second.mean(axis=(0, 1))
    error = np.hypot(_each(az.mcse, first), _each(az.mcse, second))
    return np.abs(difference / error).max(), stats.norm.isf(FALSE_ALARM / (2 * difference.size))


def describe(label: str, trace: Any, draws: np.ndarray, seconds: float) -> str:
    import arviz as az

    ess, record = _each(az.ess, draws), trace.sample_stats
    return ROW.format(
        label,
        f"{seconds:.1f}",
        f"{int(record['n_steps'].sum()):,}",
        int(record["diverging"].sum()),
        f"{ess.min():,.0f}",
        f"{ess.min() / seconds:,.1f}",
        f"{np.median(ess) / seconds:,.1f}",
        f"{_each(az.rhat, draws).max():.3f}",
    )


def compare(name: str, sampler: str, size: int | None, seed: int, **options: Any) -> bool:
    """Prints both runs, and says whether they agree."""
    make, usual = MODELS[name]
    samples = []
    # Chains from one seed would start out the same, and the errors would not be independent.
    for offset, (label, context) in enumerate({OURS: ss.enable, PYMC: nullcontext}.items()):
        with context():
            model, _ = make(size=size or usual)
            trace, seconds = SAMPLERS[sampler](model, seed=seed + offset, **options)
        samples.append(_draws(trace, model))
        print(describe(f"{sampler}, {label}", trace, samples[-1], seconds), flush=True)
    largest, allowed = disagreement(*samples)
    print(f"  Means differ by up to {largest:.1f} standard errors; chance allows {allowed:.1f}.")
    return largest <= allowed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampling", description=__doc__)
    parser.add_argument("name", choices=list(MODELS), metavar="name", help="a whole model")
    parser.add_argument("--sampler", choices=list(SAMPLERS), help="by default, both")
    parser.add_argument("--size", type=int, help="rows, in place of the usual")
    for option, default in {"chains": 4, "tune": 1000, "draws": 1000, "seed": 1}.items():
        parser.add_argument(f"--{option}", type=int, default=default, help=f"by default {default}")
    options = vars(parser.parse_args())
    for option, least in {"size": 1, "chains": 2, "tune": 1, "draws": 4, "seed": 0}.items():
        if options[option] is not None and options[option] < least:
            parser.error(f"--{option} must be at least {least}, got {options[option]}")
    samplers = [chosen] if (chosen := options.pop("sampler")) else SAMPLERS
    threadpool_limits(1)
    print(HEADER)
    try:
        failed = [sampler for sampler in samplers if not compare(sampler=sampler, **options)]
    except MissingData as error:
        sys.exit(str(error))
    if failed:
        sys.exit(f"The posterior means disagree under {' and '.join(failed)}.")


if __name__ == "__main__":
    main()
