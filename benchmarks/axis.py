"""Linear recurrences, softmax and logsumexp, in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import scipy.special

import scalarscan as ss
from benchmarks.harness import Applied, Build, Call, Workload, compiled, jitted, on_gpu

type Shape = tuple[int, int]

#: With more, one call of `pytensor.scan` takes many seconds.
MAX_SCAN_STEPS = 10**6


def in_torch(function: Callable[..., Any], *values: np.ndarray, compiles: bool = True) -> Build:
    def build() -> Call:
        import torch

        def wait(result: Any) -> list[Any]:
            torch.cuda.synchronize()
            return [result]

        call = torch.compile(function, dynamic=False) if compiles else function
        return Applied(call, (), lambda x: torch.from_numpy(x).cuda(), wait).on(values)

    return build


def compose(earlier: Any, later: Any) -> tuple[Any, Any]:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@numba.njit
def recurrence_by_hand(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    h = np.empty_like(b)
    for row in range(len(a)):
        state = b.dtype.type(0)
        for t in range(a.shape[1]):
            h[row, t] = state = a[row, t] * state + b[row, t]
    return h


def recurrence(shape: Shape, axis: int = 1, *, gpu: bool = False) -> Workload:
    rng = np.random.default_rng(0)
    values = [x.astype("float32") for x in (rng.uniform(0.5, 1, shape), rng.normal(size=shape))]
    inputs = a, b = pt.fmatrices("a", "b")

    def ours() -> list[Any]:
        return [ss.linear_recurrence(a, b, axis=axis)]

    def scan() -> list[Any]:
        slices = [pt.moveaxis(x, axis, 0) for x in inputs]
        start = pt.zeros_like(slices[0][0])
        trace = pytensor.scan(lambda a, b, h: a * h + b, slices, start, return_updates=False)
        return [pt.moveaxis(trace, 0, axis)]

    def jax_scan(a: Any, b: Any) -> list[Any]:
        import jax

        return [jax.lax.associative_scan(compose, (a, b), axis=axis)[1]]

    def torch_scan(a: Any, b: Any) -> Any:
        from torch._higher_order_ops.associative_scan import associative_scan

        return associative_scan(compose, (a, b), axis)[1]

    def by_hand(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        return [recurrence_by_hand(a, b) if axis else recurrence_by_hand(a.T, b.T).T]

    expected = by_hand(*(x.astype("float64") for x in values))
    if gpu:
        contenders = {
            "scalarscan": on_gpu(inputs, ours, values),
            "torch.compile": in_torch(torch_scan, *values),
        }
    else:
        # The floor reads and writes the same bytes. Only its time counts, so it returns nothing.
        contenders = {
            "scalarscan": compiled(inputs, ours, values, ss.mode("cpu")),
            "np.add, as the floor": lambda: lambda: [np.add(*values)][:0],
            "hand-written Numba": lambda: partial(by_hand, *values),
        }
        if shape[axis] <= MAX_SCAN_STEPS:
            contenders["pytensor.scan, NUMBA"] = compiled(inputs, scan, values, "NUMBA")
    contenders["JAX"] = jitted(jax_scan, *values)
    title = f"recurrence {shape}{' along axis 0' * (axis == 0)}"
    return Workload(title, values[0].size, contenders, expected, rtol=1e-5, atol=1e-5)


def normalizer(name: str, shape: Shape, *, gpu: bool = False) -> Workload:
    value = np.random.default_rng(0).standard_normal(shape, "float32")
    x = pt.fmatrix("x")

    def graph(namespace: Any) -> Callable[[], list[Any]]:
        return lambda: [getattr(namespace, name)(x, axis=-1)]

    def in_jax(x: Any) -> list[Any]:
        import jax

        return [getattr(jax.nn, name)(x, axis=-1)]

    def torch_function(x: Any) -> Any:
        return getattr(x, name)(-1)

    if gpu:
        contenders = {
            "scalarscan": on_gpu([x], graph(ss.special), [value]),
            "torch.compile": in_torch(torch_function, value),
            "PyTorch": in_torch(torch_function, value, compiles=False),
        }
    else:
        contenders = {"scalarscan": compiled([x], graph(ss.special), [value], ss.mode("cpu"))}
        for mode in ("NUMBA", "CVM"):
            contenders[f"PyTensor {mode}"] = compiled([x], graph(pt.special), [value], mode)
    contenders["JAX"] = jitted(in_jax, value)
    expected = [getattr(scipy.special, name)(value[:8].astype("float64"), axis=-1)]
    return Workload(f"{name} {shape}", value.size, contenders, expected, rtol=2e-5)


def _recurrences(*, gpu: bool) -> dict[str, Callable[[], Workload]]:
    return {
        "recurrence": partial(recurrence, (1024, 10240), gpu=gpu),
        "recurrence-small": partial(recurrence, (16, 20480), gpu=gpu),
        "recurrence-long": partial(recurrence, (1, 2**26), gpu=gpu),
        "recurrence-axis0": partial(recurrence, (10240, 1024), 0, gpu=gpu),
    }


NORMALIZERS = ("softmax", "logsumexp")
WORKLOADS = _recurrences(gpu=False) | {
    name: partial(normalizer, name, (1024, 10240)) for name in NORMALIZERS
}
GPU_WORKLOADS = _recurrences(gpu=True) | {
    name + suffix: partial(normalizer, name, shape, gpu=True)
    for name in NORMALIZERS
    for suffix, shape in {"": (4096, 32768), "-long": (64, 2**20), "-short": (262144, 128)}.items()
}
