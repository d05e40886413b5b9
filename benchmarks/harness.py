"""Describe a workload, and check and time its contenders."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor

import scalarscan as ss

type Call = Callable[[], Sequence[Any]]
#: Builds and compiles a contender, and returns the call to time. It must wait for a GPU to finish.
type Build = Callable[[], Call]

ROUND_SECONDS = 0.05
#: A contender sits out further rounds once it has had this long, and three of them.
PATIENCE_SECONDS = 1.0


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
    atol: float = 0
    #: The fewest bytes that a call must read and write. By default, our arguments and results.
    bytes_moved: int | None = None
    #: How many cores the process is pinned to. GPU workloads are not pinned.
    cores: int = 1


@dataclass
class Applied:
    """A call whose function the harness can also give other arguments."""

    function: Any
    values: Sequence[Any]
    #: Takes an argument from the host to where the function wants it.
    place: Callable[[Any], Any] = lambda value: value
    #: Waits for the results, and returns them.
    wait: Callable[[Any], Any] = lambda results: results

    def __call__(self) -> Sequence[Any]:
        return self.wait(self.function(*self.values))

    def on(self, values: Sequence[Any]) -> "Applied":
        return Applied(self.function, [self.place(x) for x in values], self.place, self.wait)


def compiled(
    inputs: Sequence[Any], outputs: Callable[[], Any], values: Sequence[Any], mode: Any
) -> Build:
    """A PyTensor contender. Building its graph counts as compiling."""
    return lambda: Applied(pytensor.function(list(inputs), list(outputs()), mode=mode), values)


def on_gpu(inputs: Sequence[Any], outputs: Callable[[], Any], values: Sequence[Any]) -> Build:
    """A contender under ``ss.mode("cuda")``, with its data already on the device."""

    def build() -> Call:
        import cupy

        def wait(results: Any) -> Any:
            cupy.cuda.runtime.deviceSynchronize()
            return results

        function = pytensor.function(list(inputs), list(outputs()), mode=ss.mode("cuda"))
        return Applied(function, (), cupy.asarray, wait).on(values)

    return build


def jitted(function: Callable[..., Any], *values: Any) -> Build:
    """A JAX contender, with its data already on JAX's device."""

    def build() -> Call:
        import jax

        jax.config.update("jax_enable_x64", True)
        return Applied(jax.jit(function), (), jax.device_put, jax.block_until_ready).on(values)

    return build


def to_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):
        return array.detach().cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def check(name: str, results: Sequence[Any], expected: Sequence[Any], workload: Workload) -> None:
    for got, want in zip(results[::-1], expected[::-1], strict=False):
        sample = to_numpy(got).ravel()[: np.size(want)]
        np.testing.assert_allclose(
            sample, np.ravel(want), workload.rtol, workload.atol, err_msg=f"{name} is wrong"
        )


def timed[T](action: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def median_seconds(calls: dict[str, Call], rounds: int = 7) -> dict[str, float]:
    """Time the calls in turn, so that a change in the machine's speed falls on all of them."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if len(samples[name]) >= 3 and sum(samples[name]) > PATIENCE_SECONDS:
                continue
            start, repeats = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < ROUND_SECONDS or not repeats:
                call()
                repeats += 1
            samples[name].append(elapsed / repeats)
    return {name: statistics.median(times) for name, times in samples.items()}
