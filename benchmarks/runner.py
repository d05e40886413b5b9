"""Measure a workload in processes of its own, so that it finds nothing compiled or traced."""

import multiprocessing
import os
import platform
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

import scalarscan as ss
from benchmarks.floors import floor
from benchmarks.harness import (
    Applied,
    Contender,
    Maker,
    Workload,
    kernel_seconds,
    median_seconds,
    timed,
)
from benchmarks.memory import peak_device_bytes, peak_host_bytes
from benchmarks.sweep import Sweep
from scalarscan.targets.cpu.simd.machine import host

PACKAGES = (
    *("pytensor", "pymc", "pymc-extras", "numpy", "numba", "llvmlite"),
    *("jax", "torch", "cupy-cuda13x", "stanli"),
)


@dataclass(frozen=True)
class Settings:
    gpu: bool
    with_peers: bool
    with_sweep: bool
    #: The compile cache, which belongs to this run alone.
    cache: Path


def warm_up() -> None:
    """Start the compilers, so that no contender pays for that."""
    x = pt.dvector()
    for mode in ("NUMBA", "CVM"):
        pytensor.function([x], x.cumsum() + 1, mode=mode)(np.ones(2))


def run(make: Maker, settings: Settings) -> dict:
    """All that is reported of one workload. The caller must not have started CUDA or JAX."""
    with _restored(settings.cache):
        record = _in_child(_measure, make, settings)
        ours = next(iter(record["contenders"].values()))
        first_call = _in_child(_compile_ours, make, settings.gpu)
        ours["warm_compile_seconds"] = max(first_call - ours["seconds"], 0)
    return record


def _in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function(*arguments)))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        raise ChildProcessError("The process that measured it failed, as shown above.") from None
    finally:
        child.join()


@contextmanager
def _restored(root: Path) -> Iterator[None]:
    """Remove afterwards whatever is added under `root`."""
    before = set(root.rglob("*"))
    try:
        yield
    finally:
        for path in sorted(set(root.rglob("*")) - before):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _progress(text: str) -> None:
    print(f"  ... {text}", file=sys.stderr, flush=True)


def _prepare(make: Maker, gpu: bool) -> Workload:
    workload = make()
    if not gpu and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-workload.cores :])
    if gpu:
        import cupy

        cupy.zeros(1).get()  # Creating the context is no part of compiling.
    return workload


def _first_call(contender: Contender) -> tuple[Applied, Sequence[Any], float]:
    """The call, its results, and the seconds to get those, but for placing the arguments."""
    contender.place(np.zeros(1))  # Which imports the contender's library, and starts it.
    function, building = timed(contender.build)
    call = contender.bind(function)
    results, calling = timed(call)
    return call, results, building + calling


def _compile_ours(make: Maker, gpu: bool) -> float:
    _progress("compiling ours again, from a warm cache")
    return _first_call(next(iter(_prepare(make, gpu).contenders.values())))[-1]


def _measure(make: Maker, settings: Settings) -> dict:
    gpu = settings.gpu
    workload = _prepare(make, gpu)
    calls, first_seconds = {}, {}
    for name, contender in list(workload.contenders.items())[: None if settings.with_peers else 1]:
        _progress(f"compiling and checking {name}")
        calls[name], results, first_seconds[name] = _first_call(contender)
        workload.check(name, results)

    _progress("timing")
    seconds, ours = median_seconds(calls), next(iter(calls.values()))
    peak_bytes = peak_device_bytes if gpu else peak_host_bytes
    record = heading(workload, gpu) | {
        "contenders": {
            contender: {
                "seconds": seconds[contender],
                "cold_compile_seconds": max(first_seconds[contender] - seconds[contender], 0),
                "peak_bytes": peak_bytes(call),
            }
            for contender, call in calls.items()
        },
        "floor": floor(workload, ours, gpu=gpu),
    }
    if settings.with_sweep:
        try:
            Sweep(make, workload, calls, record, peak_bytes).run(_progress)
        except Exception as error:  # Keep what has been measured; the command will fail.
            traceback.print_exc()
            record["sweep_error"] = repr(error)
    if gpu:  # This comes last, since the profiler slows the launches that follow it.
        for name, call in calls.items():
            record["contenders"][name]["kernel_seconds"] = kernel_seconds(call, seconds[name])
    return record


def heading(workload: Workload, gpu: bool) -> dict[str, Any]:
    """What was measured, when, and where."""
    return {
        "title": workload.name,
        "size": workload.size,
        "date": date.today().isoformat(),
        "machine": machine(gpu),
    }


def machine(gpu: bool) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    found = {
        "cpu": f"{names[0] if names else platform.processor()} ({host().cpu})",
        "vector_bits": host().register_bits,
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
    }
    if gpu:
        import cupy

        found["gpu"] = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        found["cuda_driver"] = cupy.cuda.runtime.driverGetVersion()
    versions = {"python": platform.python_version(), "scalarscan": ss.__version__}
    for package in PACKAGES:
        if installed := next(iter(distributions(name=package)), None):
            versions[package] = installed.version
    return found | {"versions": versions}
