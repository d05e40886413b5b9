"""A workload with no loop, which the GPU should run at the speed of its memory."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.special

from benchmarks.harness import Workload, jitted, normals, on_gpu, sample


def gated(x: Any, y: Any, erf: Callable[[Any], Any]) -> list[Any]:
    return [0.5 * x * (1 + erf(x * np.float32(math.sqrt(0.5)))) * y]


def gelu_on_gpu(size: int = 2**26) -> Workload:
    values = [normals(seed, (size,)) for seed in (0, 1)]
    inputs = pt.fvectors("x", "y")

    def in_jax(x: Any, y: Any) -> list[Any]:
        import jax

        return gated(x, y, jax.lax.erf)

    contenders = {
        "scalarscan": on_gpu(inputs, lambda: gated(*inputs, pt.erf), values),
        "JAX": jitted(in_jax, *values),
    }
    expected = gated(*(sample(x, 10_000).astype("float64") for x in values), scipy.special.erf)
    return Workload("gelu(x) * y, float32", size, contenders, expected, rtol=1e-5, atol=1e-5)


GPU_WORKLOADS = {"gelu": gelu_on_gpu}
