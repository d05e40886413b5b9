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
from benchmarks.harness import (
    Contender,
    Maker,
    Workload,
    compiled,
    in_both_modes,
    jitted,
    listed,
    normals,
    on_gpu,
    sample,
)

type Shape = tuple[int, int]

#: With more, one call of `pytensor.scan` takes many seconds.
MAX_SCAN_STEPS = 10**6
#: A recurrence is checked on this many elements.
CHECKED = 2**20


def in_torch(function: Callable[..., Any], *values: np.ndarray, compiles: bool = True) -> Contender:
    def build() -> Callable[..., Any]:
        import torch

        return torch.compile(function, dynamic=False) if compiles else function

    def place(value: np.ndarray) -> Any:
        import torch

        return torch.from_numpy(value).cuda()

    def wait(result: Any) -> list[Any]:
        import torch

        torch.cuda.synchronize()
        return list(result) if isinstance(result, tuple) else [result]

    return Contender(build, values, place, wait, is_swept=not compiles)


def resized(shape: Shape, axis: int, size: int | None) -> Shape:
    """With about `size` elements: more or fewer rows of the same length, or else a single row."""
    if size is None:
        return shape
    length = shape[axis] if shape[1 - axis] > 1 and size >= shape[axis] else size
    rows = round(size / length)
    return (rows, length) if axis else (length, rows)


def compose(earlier: Any, later: Any) -> tuple[Any, Any]:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@numba.njit
def along_rows(a: np.ndarray, b: np.ndarray, zero: np.floating) -> np.ndarray:
    """The recurrence by hand, with a state of the dtype of `zero`."""
    h = np.empty_like(b)
    for row in range(len(a)):
        state = zero
        for t in range(a.shape[1]):
            h[row, t] = state = a[row, t] * state + b[row, t]
    return h


@numba.njit
def along_columns(a: np.ndarray, b: np.ndarray, zero: np.floating) -> np.ndarray:
    h, state = np.empty_like(b), np.full(b.shape[1], zero)
    for t in range(len(a)):
        for column in range(a.shape[1]):
            h[t, column] = state[column] = a[t, column] * state[column] + b[t, column]
    return h


def _recurrence_data(shape: Shape) -> list[np.ndarray]:
    a = np.random.default_rng(0).random(shape, "float32")
    a += 1
    a /= 2
    return [a, normals(1, shape)]


def recurrence(shape: Shape, axis: int = 1, *, gpu: bool, size: int | None = None) -> Workload:
    shape = resized(shape, axis, size)
    values = _recurrence_data(shape)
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

    by_hand = along_rows if axis else along_columns
    expected = [sample(by_hand(*values, np.float64(0)).ravel(), CHECKED)]
    if gpu:
        contenders = {
            "scalarscan": on_gpu(inputs, ours, values),
            "torch.compile": in_torch(torch_scan, *values),
        }
    else:
        contenders = {
            "scalarscan": compiled(inputs, ours, values, ss.mode("cpu")),
            "np.add, as the floor": Contender(lambda: np.add, values, wait=listed, expected=[]),
            "hand-written Numba": Contender(lambda: by_hand, [*values, np.float32(0)], wait=listed),
        }
        if shape[axis] <= MAX_SCAN_STEPS:
            contenders |= in_both_modes("pytensor.scan", inputs, scan, values)
    contenders["JAX"] = jitted(jax_scan, *values)
    title = f"recurrence {shape}{' along axis 0' * (axis == 0)}"
    return Workload(title, values[0].size, contenders, expected, rtol=1e-5, atol=1e-5)


def normalizer(name: str, shape: Shape, *, gpu: bool, size: int | None = None) -> Workload:
    shape = resized(shape, 1, size)
    value = normals(0, shape)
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
        contenders |= in_both_modes("PyTensor", [x], graph(pt.special), [value])
    contenders["JAX"] = jitted(in_jax, value)
    expected = [getattr(scipy.special, name)(sample(value, 8).astype("float64"), axis=-1)]
    return Workload(f"{name} {shape}", value.size, contenders, expected, rtol=2e-5)


def _pulled_back(
    functions: dict[str, Callable[..., Any]], values: list[np.ndarray]
) -> dict[str, Contender]:
    """Each library's function on the GPU, and its gradients. The last value is the cotangent."""
    *inputs, seed = pt.fmatrices(len(values))

    def ours() -> list[Any]:
        y = functions["scalarscan"](*inputs)
        return [y, *pt.grad(None, inputs, known_grads={y: seed})]

    def in_jax(*arrays: Any) -> list[Any]:
        import jax

        y, pullback = jax.vjp(functions["JAX"], *arrays[:-1])
        return [y, *pullback(arrays[-1])]

    def traced_by_torch(*arrays: Any) -> tuple[Any, ...]:
        import torch

        y, pullback = torch.func.vjp(functions["PyTorch"], *arrays[:-1])
        return y, *pullback(arrays[-1])

    def by_autograd(*arrays: Any) -> tuple[Any, ...]:
        import torch

        leaves = [x.detach().requires_grad_() for x in arrays[:-1]]
        y = functions["PyTorch"](*leaves)
        return y, *torch.autograd.grad(y, leaves, arrays[-1])

    contenders = {"scalarscan": on_gpu([*inputs, seed], ours, values)}
    if "PyTorch" in functions:
        contenders["torch.compile"] = in_torch(traced_by_torch, *values)
        contenders["PyTorch"] = in_torch(by_autograd, *values, compiles=False)
    return contenders | {"JAX": jitted(in_jax, *values)}


def softmax_with_gradient(shape: Shape, size: int | None = None) -> Workload:
    import jax

    shape = resized(shape, 1, size)
    values = [normals(seed, shape) for seed in (0, 1)]
    functions = {
        "scalarscan": ss.special.softmax,
        "JAX": jax.nn.softmax,
        "PyTorch": lambda x: x.softmax(-1),
    }
    x, seed = (sample(each, 8).astype("float64") for each in values)
    y = scipy.special.softmax(x, axis=-1)
    expected = [y, y * (seed - (y * seed).sum(-1, keepdims=True))]
    contenders, title = _pulled_back(functions, values), f"softmax and gradient {shape}"
    return Workload(title, values[0].size, contenders, expected, 2e-5, atol=1e-5 / shape[1])


def recurrence_with_gradient(shape: Shape, size: int | None = None) -> Workload:
    import jax

    shape = resized(shape, 1, size)
    values = a, b, seed = [*_recurrence_data(shape), normals(2, shape)]
    functions = {
        "scalarscan": ss.linear_recurrence,
        "JAX": lambda a, b: jax.lax.associative_scan(compose, (a, b), axis=1)[1],
    }
    h = along_rows(a, b, np.float64(0))
    of_b = along_rows(np.roll(a, -1, 1)[:, ::-1], seed[:, ::-1], np.float64(0))[:, ::-1]
    of_a = of_b * np.pad(h[:, :-1], [(0, 0), (1, 0)])
    expected = [sample(x.ravel(), CHECKED) for x in (h, of_a, of_b)]
    title = f"recurrence and gradient {shape}"
    return Workload(title, a.size, _pulled_back(functions, values), expected, rtol=1e-4, atol=1e-4)


def _recurrences(*, gpu: bool) -> dict[str, Maker]:
    return {
        "recurrence": partial(recurrence, (1024, 10240), gpu=gpu),
        "recurrence-small": partial(recurrence, (16, 20480), gpu=gpu),
        "recurrence-long": partial(recurrence, (1, 2**26), gpu=gpu),
        "recurrence-axis0": partial(recurrence, (10240, 1024), 0, gpu=gpu),
    }


NORMALIZERS = ("softmax", "logsumexp")
WORKLOADS = _recurrences(gpu=False) | {
    name: partial(normalizer, name, (1024, 10240), gpu=False) for name in NORMALIZERS
}
GPU_WORKLOADS = _recurrences(gpu=True) | {
    "recurrence-gradient": partial(recurrence_with_gradient, (1024, 10240)),
    "recurrence-gradient-long": partial(recurrence_with_gradient, (1, 2**26)),
}
for suffix, shape in {"": (4096, 32768), "-long": (64, 2**20), "-short": (262144, 128)}.items():
    GPU_WORKLOADS |= {
        name + suffix: partial(normalizer, name, shape, gpu=True) for name in NORMALIZERS
    }
    GPU_WORKLOADS[f"softmax-gradient{suffix}"] = partial(softmax_with_gradient, shape)
