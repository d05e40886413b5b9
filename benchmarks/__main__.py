"""Run workloads beside their peers, on one core, with an empty compile cache."""

import argparse
import atexit
import os
import platform
import shutil
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path


def workloads() -> dict:
    from benchmarks import loops, models, special

    return {
        "gamma": special.gamma,
        "gamma2": special.gamma_second_order,
        "switch": special.lazy_switch,
        "rk4": loops.rk4,
        "rk4-gradient": partial(loops.rk4, gradient=True),
        "lambert": loops.lambert,
        "beta": special.beta,
        "hyp2f1": special.hyp2f1,
        "censored-gamma": partial(models.model, models.censored_gamma),
        "censored-t": partial(models.model, models.censored_student_t),
        "censored-beta": partial(models.model, models.censored_beta),
        "truncated-counts": partial(models.model, models.truncated_negative_binomial),
        "gamma-gpu": special.gamma_on_gpu,
    }


def hardware() -> str:
    from scalarscan.targets.cpu.machine import host

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    packages = ", ".join(f"{name} {version(name)}" for name in ("pytensor", "numba", "jax"))
    processor = names[0] if names else platform.processor()
    return f"{processor} ({host().cpu}, {host().register_bits}-bit vectors); {packages}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads; by default all that need no GPU")
    parser.add_argument("--warm", action="store_true", help="keep PyTensor's compile cache")
    parser.add_argument("--ours", action="store_true", help="leave out the peers")
    options = parser.parse_args()
    if not any(name.endswith("gpu") for name in options.names):
        os.environ["JAX_PLATFORMS"] = "cpu"
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    if not options.warm:
        cache = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, cache)  # First, so that it runs after PyTensor's handlers.
        flags = os.environ.get("PYTENSOR_FLAGS", "")
        os.environ["PYTENSOR_FLAGS"] = f"{flags},base_compiledir={cache}".lstrip(",")
    from benchmarks.harness import measure, report, warm_up

    known = workloads()
    if unknown := set(options.names) - set(known):
        parser.error(f"no workload named {', '.join(unknown)}; choose from {', '.join(known)}")
    print(hardware())
    warm_up()
    for name in options.names or [name for name in known if not name.endswith("gpu")]:
        workload = known[name]()
        if options.ours:
            workload.contenders = dict([next(iter(workload.contenders.items()))])
        print(report(workload, measure(workload)), flush=True)


if __name__ == "__main__":
    main()
