"""Check, time and report the contenders of a workload."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor

#: Builds and compiles a contender, and returns the call to time.
type Build = Callable[[], Callable[[], Sequence[Any]]]


@dataclass
class Workload:
    name: str
    size: int
    #: The first is ours.
    contenders: dict[str, Build]
    #: The first elements of each result, of which a contender may return only the last ones.
    #: With None the contenders need only agree with each other.
    expected: Sequence[Any] | None
    rtol: float = 1e-9


@dataclass
class Timing:
    contender: str
    compile_seconds: float
    seconds: float


def compiled(
    inputs: Sequence[Any], outputs: Callable[[], Any], values: Sequence[Any], mode: Any
) -> Build:
    """A PyTensor contender. Building its graph counts as compiling."""

    def build() -> Callable[[], Sequence[Any]]:
        function = pytensor.function(list(inputs), list(outputs()), mode=mode)
        return lambda: function(*values)

    return build


def jitted(function: Callable[..., Any], *values: Any) -> Build:
    """A JAX contender, with its data already on JAX's device."""

    def build() -> Callable[[], Sequence[Any]]:
        import jax

        jax.config.update("jax_enable_x64", True)
        call, arrays = jax.jit(function), jax.device_put(values)
        return lambda: jax.block_until_ready(call(*arrays))

    return build


def to_numpy(array: Any) -> np.ndarray:
    return array.get() if hasattr(array, "get") else np.asarray(array)


def measure(workload: Workload, rounds: int = 7) -> list[Timing]:
    """Check each contender's answers, then time them in turn and take the medians."""
    calls, compile_seconds, expected = {}, {}, workload.expected
    for name, build in workload.contenders.items():
        start = time.perf_counter()
        calls[name] = build()
        results = calls[name]()
        compile_seconds[name] = time.perf_counter() - start
        expected = [np.array(result) for result in results] if expected is None else expected
        for got, want in zip(results[::-1], expected[::-1], strict=False):
            sample = to_numpy(got).ravel()[: np.size(want)]
            np.testing.assert_allclose(sample, want, rtol=workload.rtol, err_msg=name)

    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start, repeats = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < 0.05:
                call()
                repeats += 1
            samples[name].append(elapsed / repeats)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    return [
        Timing(name, max(compile_seconds[name] - medians[name], 0), medians[name]) for name in calls
    ]


def report(workload: Workload, timings: Sequence[Timing]) -> str:
    lines = [f"{workload.name}, {workload.size:,} elements"]
    lines += [
        f"  {timing.contender:34} {timing.seconds / workload.size * 1e9:10.2f} ns/element"
        f" {timing.seconds / timings[0].seconds:8.2f} x ours"
        f"   compiled in {timing.compile_seconds:5.1f} s"
        for timing in timings
    ]
    return "\n".join(lines)


def warm_up() -> None:
    """Start the compilers, so that the first contender does not pay for that."""
    x = pytensor.tensor.dvector()
    for mode in ("NUMBA", "CVM"):
        pytensor.function([x], x.cumsum() + 1, mode=mode)(np.ones(2))
