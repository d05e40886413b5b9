"""Many small Kalman filters with their gradient, on the GPU."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

import scalarscan as ss
from benchmarks.harness import Workload, jitted, on_gpu, sample

N_STEPS = 100
#: The filters whose results are checked.
CHECKED = 16


def step(state: Any, y: Any, move: Any, noise: Any, xp: Any) -> Any:
    """There are two states, of which the first is seen with noise."""
    mean, cov, logp = state
    error, variance = y - mean[0], cov[0, 0] + noise
    gain = cov[:, 0] / variance
    cov = move @ (cov - xp.outer(gain, cov[0])) @ move.T + xp.eye(2)
    logp = logp - (xp.log(2 * np.pi * variance) + error * error / variance) / 2
    return move @ (mean + gain * error), cov, logp


def in_numpy(ys: np.ndarray, move: np.ndarray, noise: float) -> list[Any]:
    """One filter's likelihood and its gradient, by complex steps."""

    def logp(move: Any, noise: Any) -> Any:
        state = np.zeros(2), np.eye(2), 0.0
        for y in ys:
            state = step(state, y, move, noise, np)
        return state[2]

    in_move = [logp(move + 1e-30j * shift, noise).imag for shift in np.eye(4).reshape(4, 2, 2)]
    in_noise = logp(move, noise + 1e-30j).imag
    return [logp(move, noise), np.reshape(in_move, (2, 2)) * 1e30, in_noise * 1e30]


def small_filters(size: int = 100_000 * N_STEPS) -> Workload:
    """Each filter has its own data and parameters. `size` counts the steps of all of them."""
    rng, n = np.random.default_rng(0), max(size // N_STEPS, 1)
    values = [
        rng.normal(size=(n, N_STEPS)),
        rng.uniform(-0.5, 0.5, (n, 2, 2)),
        rng.uniform(0.5, 2, n),
    ]
    inputs = [pt.dmatrix("ys"), pt.tensor3("move", dtype="float64", shape=(None, 2, 2))]
    inputs.append(pt.dvector("noise"))

    def one_filter(ys: Any, move: Any, noise: Any) -> Any:
        start = np.zeros(2), np.eye(2), 0.0
        return ss.fold(lambda s, y: step(s, y, move, noise, pt), start, ys, elementwise=False)[2]

    def ours() -> list[Any]:
        logp = pt.vectorize(one_filter, "(t),(n,n),()->()")(*inputs)
        return [logp, *pt.grad(logp.sum(), inputs[1:])]

    def in_jax(*arrays: Any) -> list[Any]:
        import jax
        import jax.numpy as jnp

        def logp(ys: Any, move: Any, noise: Any) -> Any:
            start = jnp.zeros(2), jnp.eye(2), 0.0
            return jax.lax.scan(lambda s, y: (step(s, y, move, noise, jnp), None), start, ys)[0][2]

        value, gradient = jax.vmap(jax.value_and_grad(logp, (1, 2)))(*arrays)
        return [value, *gradient]

    contenders = {"scalarscan": on_gpu(inputs, ours, values), "JAX": jitted(in_jax, *values)}
    checked = map(in_numpy, *(sample(x, CHECKED) for x in values))
    expected = list(map(np.array, zip(*checked, strict=True)))
    return Workload(f"{n:,} small Kalman filters", n * N_STEPS, contenders, expected, atol=1e-9)


GPU_WORKLOADS = {"filters": small_filters}
