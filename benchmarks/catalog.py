"""The workloads by name.

A module of this package declares its own in the dicts `WORKLOADS` and `GPU_WORKLOADS`, from a name
to a function that makes a `Workload`. If that has a parameter `size`, `--size` sets it.
"""

import pkgutil
from collections.abc import Callable
from functools import partial
from importlib import import_module

import benchmarks
from benchmarks import loops
from benchmarks.harness import Workload

WORKLOADS = {
    "rk4": loops.rk4,
    "rk4-gradient": partial(loops.rk4, gradient=True),
    "lambert": loops.lambert,
    "skewed": loops.skewed,
}


def workloads(*, gpu: bool) -> dict[str, Callable[..., Workload]]:
    found = {}
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if not module.name.startswith("_"):
            declared = vars(import_module(f"benchmarks.{module.name}"))
            found |= declared.get("GPU_WORKLOADS" if gpu else "WORKLOADS", {})
    return found
