"""Workloads on the special functions."""

from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
import pytensor.tensor as pt
import scipy.special

import scalarscan as ss
from benchmarks.harness import Build, Workload, compiled, jitted

#: Answers are checked against mpmath on this many elements.
CHECKED = 200


def gamma_data(size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    k = np.exp(rng.uniform(np.log(0.1), np.log(100), size))
    return k, rng.gamma(k)


def gamma_expected(k: np.ndarray, x: np.ndarray, order: int = 1) -> list[np.ndarray]:
    def derivative(k: float, x: float, n: int) -> float:
        with mpmath.workdps(30):
            return float(mpmath.diff(lambda s: mpmath.gammainc(s, x, regularized=True), k, n))

    pairs = list(zip(k[:CHECKED], x[:CHECKED], strict=True))
    return [np.array([derivative(*pair, n) for pair in pairs]) for n in range(order + 1)]


def with_gradient(function: Callable[..., Any], values: Any, mode: Any, order: int = 1) -> Build:
    k, x = pt.dvectors("k", "x")

    def outputs() -> list[Any]:
        results = [function(k, x)]
        for _ in range(order):
            results.append(pt.grad(results[-1].sum(), k))
        return results

    return compiled([k, x], outputs, values, mode)


def jax_gradient(k: Any, x: Any) -> list[Any]:
    import jax

    return [-jax.lax.igamma_grad_a(k, x)]


def gamma() -> Workload:
    values = gamma_data(size := 200_000)
    contenders = {
        "scalarscan": with_gradient(ss.special.gammaincc, values, ss.mode("cpu")),
        "PyTensor NUMBA": with_gradient(pt.gammaincc, values, "NUMBA"),
        "PyTensor CVM": with_gradient(pt.gammaincc, values, "CVM"),
        "JAX, gradient alone": jitted(jax_gradient, *values),
    }
    return Workload("gamma", size, contenders, gamma_expected(*values), rtol=1e-6)


def gamma_second_order() -> Workload:
    values = gamma_data(size := 200_000)
    contenders = {"scalarscan": with_gradient(ss.special.gammaincc, values, ss.mode("cpu"), 2)}
    return Workload("gamma with d2/dk2", size, contenders, gamma_expected(*values, 2))


def gamma_on_gpu() -> Workload:
    import cupy

    values = gamma_data(size := 10_000_000)

    def ours() -> Callable[[], Any]:
        resident = [cupy.asarray(array) for array in values]
        call = with_gradient(ss.special.gammaincc, resident, ss.mode("cuda"))()
        return lambda: (call(), cupy.cuda.Device().synchronize())[0]

    contenders = {"scalarscan": ours, "JAX, gradient alone": jitted(jax_gradient, *values)}
    return Workload("gamma on the GPU", size, contenders, gamma_expected(*values), rtol=1e-6)


def lazy_switch() -> Workload:
    values = gamma_data(size := 200_000)
    k, x, mask = pt.dvector("k"), pt.dvector("x"), pt.vector("mask", dtype="bool")
    draws = np.random.default_rng(1).random(size)

    def masked(share: float) -> Build:
        chosen = draws < share
        build = compiled(
            [mask, k, x],
            lambda: [pt.switch(mask, ss.special.gammaincc(k, x), 0)],
            [chosen, *values],
            ss.mode("cpu"),
        )

        def checked() -> Callable[[], Any]:
            call = build()
            expected = np.where(chosen, scipy.special.gammaincc(*values), 0)
            np.testing.assert_allclose(call()[0], expected, rtol=1e-10)
            return call

        return checked

    return Workload("switch", size, {"5% true": masked(0.05), "all true": masked(1)})
