"""Workloads on loops that a user might write."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import scipy.special
from pytensor.scalar.loop import ScalarLoop as UpstreamLoop
from pytensor.tensor.elemwise import Elemwise

import scalarscan as ss
from benchmarks.harness import (
    Contender,
    Workload,
    compiled,
    in_both_modes,
    jitted,
    listed,
    sample,
)

RK4_STEPS, RK4_DT = 100, 0.05
LAMBERT_TOLERANCE = 1e-12
MANDELBROT_STEPS, MANDELBROT_SIDE = 1000, 512
#: Answers are checked on this many elements.
CHECKED = 65_536


def by_hand(function: Callable[..., Any], *values: np.ndarray) -> Contender:
    return Contender(lambda: numba.vectorize(function), values, wait=listed)


def rk4_step(y: Any, r: Any) -> Any:
    def slope(y: Any) -> Any:
        return r * y * (1 - y)

    k1 = slope(y)
    k2 = slope(y + RK4_DT / 2 * k1)
    k3 = slope(y + RK4_DT / 2 * k2)
    k4 = slope(y + RK4_DT * k3)
    return y + RK4_DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def rk4(size: int = 65_536, *, gradient: bool = False) -> Workload:
    rng = np.random.default_rng(0)
    values = rng.uniform(0.01, 0.5, size), rng.uniform(0.5, 2, size)
    inputs = y0, r = pt.dvectors("y0", "r")

    def results(y: Any) -> list[Any]:
        return [y, pt.grad(y.sum(), r)] if gradient else [y]

    def ours() -> list[Any]:
        return results(ss.fori_loop(0, RK4_STEPS, lambda i, y: rk4_step(y, r), y0))

    def scan() -> list[Any]:
        trace = pytensor.scan(
            rk4_step, outputs_info=y0, non_sequences=r, n_steps=RK4_STEPS, return_updates=False
        )
        return results(trace[-1])

    def upstream() -> list[Any]:
        y, rate = ps.float64("y"), ps.float64("r")
        return [Elemwise(UpstreamLoop([y], [rk4_step(y, rate)], [rate]))(RK4_STEPS, y0, r)]

    def in_jax(y0: Any, r: Any) -> Any:
        import jax

        def solve(r: Any) -> Any:
            return jax.lax.fori_loop(0, RK4_STEPS, lambda i, y: rk4_step(y, r), y0)

        return jax.jvp(solve, (r,), (jax.numpy.ones_like(r),)) if gradient else [solve(r)]

    contenders = {
        "scalarscan": compiled(inputs, ours, values, ss.mode("cpu")),
        **({} if gradient else in_both_modes("upstream ScalarLoop", inputs, upstream, values)),
        **in_both_modes("pytensor.scan", inputs, scan, values),
        "JAX": jitted(in_jax, *values),
    }
    y, rate = (sample(value, CHECKED) for value in values)
    rate = rate + 1e-30j  # The complex step gives the derivative to rounding.
    for _ in range(RK4_STEPS):
        y = rk4_step(y, rate)
    expected = [y.real, y.imag * 1e30][: 1 + gradient]
    return Workload("rk4 with d/dr" if gradient else "rk4", size, contenders, expected)


def lambert_step(w: Any, z: Any, exp: Callable[[Any], Any]) -> Any:
    e = exp(w)
    return (w * e - z) / (e * (w + 1))


def lambert(size: int = 65_536) -> Workload:
    values = [np.exp(np.random.default_rng(0).uniform(-3, 8, size))]
    z = pt.dvector("z")

    def ours() -> list[Any]:
        def newton(state: tuple[Any, Any]) -> tuple[Any, Any]:
            step = lambert_step(state[0], z, pt.exp)
            return state[0] - step, step

        start = pt.log1p(z), np.inf
        return [ss.while_loop(lambda s: abs(s[1]) >= LAMBERT_TOLERANCE, newton, start)[0]]

    def upstream() -> list[Any]:
        w, target = ps.float64("w"), ps.float64("z")
        step = lambert_step(w, target, ps.exp)
        op = UpstreamLoop([w], [w - step], [target], until=abs(step) < LAMBERT_TOLERANCE)
        return [Elemwise(op)(10_000, pt.log1p(z), z)[0]]

    def in_jax(z: Any) -> list[Any]:
        import jax
        import jax.numpy as jnp

        def newton(state: tuple[Any, Any]) -> tuple[Any, Any]:
            step = lambert_step(state[0], z, jnp.exp)
            return state[0] - step, jnp.any(abs(step) >= LAMBERT_TOLERANCE)

        return [jax.lax.while_loop(lambda s: s[1], newton, (jnp.log1p(z), True))[0]]

    def one_element(z: float) -> float:
        w, step = np.log1p(z), np.inf
        while abs(step) >= LAMBERT_TOLERANCE:
            e = np.exp(w)
            step = (w * e - z) / (e * (w + 1))
            w -= step
        return w

    contenders = {
        "scalarscan": compiled([z], ours, values, ss.mode("cpu")),
        **in_both_modes("upstream ScalarLoop", [z], upstream, values),
        "JAX": jitted(in_jax, *values),
        "hand-written Numba": by_hand(one_element, *values),
    }
    expected = scipy.special.lambertw(sample(values[0], CHECKED)).real
    return Workload("lambert", size, contenders, [expected])


def mandelbrot_step(x: Any, y: Any, real: Any, imaginary: Any) -> tuple[Any, Any]:
    return x * x - y * y + real, 2 * x * y + imaginary


def is_bounded(x: Any, y: Any) -> Any:
    return x * x + y * y <= 4


def escape_count(real: float, imaginary: float) -> int:
    x, y, count = 0.0, 0.0, 0
    while count < MANDELBROT_STEPS and x * x + y * y <= 4:
        x, y, count = x * x - y * y + real, 2 * x * y + imaginary, count + 1
    return count


def skewed(size: int = MANDELBROT_SIDE**2) -> Workload:
    """Escape counts on a square grid in shuffled order, cut short or repeated to `size`."""
    grid = np.meshgrid(np.linspace(-2, 1, MANDELBROT_SIDE), np.linspace(-1.5, 1.5, MANDELBROT_SIDE))
    order = np.resize(np.random.default_rng(0).permutation(grid[0].size), size)
    values = [axis.ravel()[order] for axis in grid]
    inputs = pt.dvectors("real", "imaginary")

    def ours() -> list[Any]:
        *_, count = ss.while_loop(
            lambda s: is_bounded(s[0], s[1]),
            lambda s: (*mandelbrot_step(s[0], s[1], *inputs), s[2] + 1),
            (0.0, 0.0, 0),
            max_steps=MANDELBROT_STEPS,
            on_max_steps="last",
        )
        return [count]

    def upstream() -> list[Any]:
        x, y, real, imaginary = (ps.float64() for _ in range(4))
        count, z = ps.int64(), mandelbrot_step(x, y, real, imaginary)
        op = UpstreamLoop([x, y, count], [*z, count + 1], [real, imaginary], until=~is_bounded(*z))
        start = np.float64(0), np.float64(0), np.int64(0)
        return [Elemwise(op)(MANDELBROT_STEPS, *start, *inputs)[2]]

    def in_jax(real: Any, imaginary: Any) -> list[Any]:
        import jax
        import jax.numpy as jnp

        def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
            i, x, y, count, live = state
            x, y = mandelbrot_step(x, y, real, imaginary)
            return i + 1, x, y, count + live, live & is_bounded(x, y)

        zero = jnp.zeros_like(real)
        start = 0, zero, zero, zero.astype(int), zero == 0
        return [
            jax.lax.while_loop(lambda s: (s[0] < MANDELBROT_STEPS) & s[4].any(), step, start)[3]
        ]

    contenders = {
        "scalarscan": compiled(inputs, ours, values, ss.mode("cpu")),
        **in_both_modes("upstream ScalarLoop", inputs, upstream, values),
        "JAX": jitted(in_jax, *values),
        "hand-written Numba": by_hand(escape_count, *values),
    }
    # A few orbits are chaotic, so their counts depend on rounding. A nudge shows which.
    points = list(zip(*(sample(axis, 2000).tolist() for axis in values), strict=True))
    counts = np.array([[escape_count(x + h, y) for x, y in points] for h in (0, 1e-13, -1e-13)])
    return Workload("skewed", size, contenders, [np.ma.masked_where(np.ptp(counts, 0), counts[0])])


WORKLOADS = {
    "rk4": rk4,
    "rk4-gradient": partial(rk4, gradient=True),
    "lambert": lambert,
    "skewed": skewed,
}
