"""``python -m scalarscan``: the gradient of `gammaincc`, measured beside PyTensor's own."""

import csv
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from importlib.util import find_spec
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

import scalarscan as ss

SIZE = 100_000


@dataclass
class Result:
    compile_seconds: float
    seconds: float
    #: The largest relative errors of the value and of the gradient.
    errors: list[float]
    function: Any


def reference_rows() -> dict[str, np.ndarray]:
    """Five rows from each of nine regions, computed to 20 digits in ball arithmetic."""
    rows = list(csv.DictReader(resources.files(__name__).joinpath("gamma.csv").read_text().split()))
    return {name: np.array([float(row[name]) for row in rows]) for name in ("k", "x", "Q", "dQ_dk")}


def measure(gammaincc: Callable[..., Any], mode: Any) -> Result:
    rows = reference_rows()
    start = time.perf_counter()
    k, x = pt.dvectors("k", "x")
    q = gammaincc(k, x)
    function = pytensor.function([k, x], [q, pt.grad(q.sum(), k)], mode=mode)
    function(np.ones(1), np.ones(1))
    compile_seconds = time.perf_counter() - start

    errors = []
    for got, name in zip(function(rows["k"], rows["x"]), ("Q", "dQ_dk"), strict=True):
        # Rows whose result underflows float64 are judged against the smallest normal size.
        errors.append(float(np.max(abs(got - rows[name]) / np.maximum(abs(rows[name]), 1e-290))))

    rng = np.random.default_rng(0)
    shapes = np.exp(rng.uniform(np.log(0.1), np.log(100), SIZE))
    points = rng.gamma(shapes)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        np.asarray(function(shapes, points)[1])
        times.append(time.perf_counter() - start)
    return Result(compile_seconds, statistics.median(times[1:]), errors, function)


def main() -> None:
    print(f"scalarscan {ss.__version__}: Q = gammaincc(k, x) and dQ/dk, in float64")
    rows = len(reference_rows()["k"])
    print(f"Errors are the worst relative ones on {rows} reference rows; nan if any row is NaN.")
    print(f"Times are for {SIZE:,} elements, k from 0.1 to 100, NumPy arrays in and out.\n")
    print(f"{'':24}{'error of Q':>11}{'of dQ/dk':>10}{'ns/element':>12}{'speed':>8}{'compile':>9}")

    def report(name: str, result: Result) -> None:
        value, gradient = (f"{error:.0e}" for error in result.errors)
        print(
            f"{name:24}{value:>11}{gradient:>10}{result.seconds / SIZE * 1e9:12.1f}"
            f"{baseline.seconds / result.seconds:7.2f}x{result.compile_seconds:8.1f}s",
            flush=True,
        )

    with warnings.catch_warnings(action="ignore"):
        baseline = measure(pt.gammaincc, "NUMBA")
    report("PyTensor (Numba)", baseline)
    report("scalarscan cpu", on_cpu := measure(ss.special.gammaincc, ss.mode("cpu")))
    report("scalarscan scan", measure(ss.special.gammaincc, ss.mode("scan")))
    if find_spec("jax"):
        report("scalarscan JAX", measure(ss.special.gammaincc, "JAX"))
    else:
        print("scalarscan JAX          not available: JAX is not installed")
    try:
        cuda = ss.mode("cuda")
    except (ImportError, RuntimeError) as missing:
        print(f"scalarscan cuda         not available: {str(missing).split('. ')[0]}")
    else:
        report("scalarscan cuda", measure(ss.special.gammaincc, cuda))
    print(f"\nWhat ran on the CPU, from ss.explain:\n{ss.explain(on_cpu.function)}")
