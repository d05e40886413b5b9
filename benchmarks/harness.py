"""Describe a workload, and check and time its contenders."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor

import scalarscan as ss

type Call = Callable[[], Sequence[Any]]

ROUND_SECONDS = 0.05
#: A contender sits out further rounds once it has had this long, and three of them.
PATIENCE_SECONDS = 1.0


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Contender:
    #: Builds and compiles a function from the arguments to a sequence of results.
    build: Callable[[], Callable[..., Any]]
    values: Sequence[Any]
    #: Takes an argument from the host to where the function wants it.
    place: Callable[[Any], Any] = _unchanged
    #: Waits for the results, and returns them.
    wait: Callable[[Any], Sequence[Any]] = _unchanged
    #: In place of the workload's, for a contender that computes something else.
    expected: Sequence[Any] | None = None
    #: False if each new shape would take it many seconds to compile.
    is_swept: bool = True

    def bind(self, function: Callable[..., Any]) -> "Applied":
        """The call to time, of what `build` gave for this size or another."""
        return Applied(function, list(map(self.place, self.values)), self.wait)


@dataclass(frozen=True)
class Applied:
    function: Any
    values: Sequence[Any]
    wait: Callable[[Any], Sequence[Any]]

    def __call__(self) -> Sequence[Any]:
        return self.wait(self.function(*self.values))


@dataclass
class Workload:
    name: str
    size: int
    #: The first is ours.
    contenders: dict[str, Contender]
    #: A `sample` of each result. A peer may return only the last results.
    expected: Sequence[Any]
    rtol: float = 1e-9
    atol: float = 0
    #: The fewest bytes that a call must read and write. By default, our arguments and results.
    bytes_moved: int | None = None
    #: How many cores the process is pinned to. GPU workloads are not pinned.
    cores: int = 1
    #: Whether the data is part of what is compiled, as in a PyMC model.
    compiles_its_data: bool = False
    #: The sweep of such a workload ends here, as its answer takes too long to check beyond.
    largest_size: int = 10**7

    def check(self, name: str, results: Sequence[Any]) -> None:
        own = self.contenders[name].expected
        expected = self.expected if own is None else own
        fewest = len(expected) if name == next(iter(self.contenders)) else 1
        assert len(results) >= fewest, f"{name} leaves out results"
        for got, want in zip(results[::-1], map(np.atleast_1d, expected[::-1]), strict=False):
            np.testing.assert_allclose(
                sample(to_numpy(got).reshape(-1, *want.shape[1:]), len(want)),
                want,
                self.rtol,
                self.atol,
                equal_nan=False,
                err_msg=f"{name} is wrong at {self.size:,} elements",
            )


def sample(array: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of its rows, evenly spread from the first to the last."""
    return array[np.linspace(0, len(array) - 1, min(count, len(array))).astype(int)]


def normals(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """In float32. They repeat past the largest usual size, as drawing billions takes minutes."""
    count = min(math.prod(shape), 2**27 + 1)
    return np.resize(np.random.default_rng(seed).standard_normal(count, "float32"), shape)


#: Makes a workload of its usual size, or of about as many elements as the keyword `size` says.
type Maker = Callable[..., Workload]


def compiled(
    inputs: Sequence[Any], outputs: Callable[[], Any], values: Sequence[Any], mode: Any
) -> Contender:
    """A PyTensor contender. Building its graph counts as compiling."""
    return Contender(lambda: pytensor.function(list(inputs), list(outputs()), mode=mode), values)


def in_both_modes(
    name: str, inputs: Sequence[Any], outputs: Callable[[], Any], values: Sequence[Any]
) -> dict[str, Contender]:
    return {f"{name}, {mode}": compiled(inputs, outputs, values, mode) for mode in ("NUMBA", "CVM")}


def on_gpu(inputs: Sequence[Any], outputs: Callable[[], Any], values: Sequence[Any]) -> Contender:
    """A contender under ``ss.mode("cuda")``, with its data already on the device."""
    import cupy

    def wait(results: Any) -> Any:
        cupy.cuda.runtime.deviceSynchronize()
        return results

    contender = compiled(inputs, outputs, values, ss.mode("cuda"))
    return replace(contender, place=cupy.asarray, wait=wait)


def jitted(function: Callable[..., Any], *values: Any) -> Contender:
    """A JAX contender, with its data already on JAX's device."""
    import jax

    jax.config.update("jax_enable_x64", True)
    return Contender(lambda: jax.jit(function), values, jax.device_put, jax.block_until_ready)


def listed(result: Any) -> list[Any]:
    """The `wait` of a function that has one result, and returns when that is ready."""
    return [result]


def to_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):
        return array.detach().cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def timed[T](action: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def median_seconds(
    calls: dict[str, Call], rounds: int = 15, round_seconds: float = ROUND_SECONDS
) -> dict[str, float]:
    """Time the calls in turn, so that a change in the machine's speed falls on all of them."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if len(samples[name]) < 3 or sum(samples[name]) <= PATIENCE_SECONDS:
                samples[name].append(_one_round(call, round_seconds))
    return {name: statistics.median(times) for name, times in samples.items()}


def kernel_seconds(call: Call, seconds: float) -> float:
    """How long the GPU's kernels and copies take in a call of about so many `seconds`.

    PyTorch's profiler sees those of every library in the process.
    """
    from torch.profiler import DeviceType, ProfilerActivity, profile

    repeats = min(math.ceil(ROUND_SECONDS / seconds), 20)
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for _ in range(repeats):
            call()
    events = (each for each in recorded.events() if each.device_type == DeviceType.CUDA)
    return sum(each.device_time for each in events) / repeats / 1e6


def _one_round(call: Call, seconds: float) -> float:
    # The first call pays for the contender before it: cold caches, or memory that was given back.
    if (first := timed(call)[1]) > PATIENCE_SECONDS:
        return first
    start, repeats = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not repeats:
        call()
        repeats += 1
    return elapsed / repeats
