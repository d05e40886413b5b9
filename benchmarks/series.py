"""Time series written with `pytensor.scan`, with and without `ss.enable()`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt

import scalarscan as ss
from benchmarks.harness import Contender, Workload, compiled, in_both_modes


def adstock_logp(u: Any, y: Any, alpha: Any, beta: Any) -> Any:
    start = pt.zeros((), "float64")
    h = pytensor.scan(lambda u, h, alpha: alpha * h + u, u, start, alpha, return_updates=False)
    return -0.5 * ((y - beta * h) ** 2).sum()


@numba.njit
def adstock_by_hand(u: np.ndarray, y: np.ndarray, alpha: float, beta: float) -> tuple:
    h = dh = logp = d_alpha = d_beta = 0.0
    for t in range(len(u)):
        dh = alpha * dh + h
        h = alpha * h + u[t]
        residual = y[t] - beta * h
        logp -= 0.5 * residual**2
        d_alpha += residual * beta * dh
        d_beta += residual * h
    return logp, d_alpha, d_beta


def garch_logp(y: Any, omega: Any, alpha: Any, beta: Any) -> Any:
    def step(y: Any, variance: Any, omega: Any, alpha: Any, beta: Any) -> Any:
        return omega + alpha * y**2 + beta * variance

    start = pt.ones((), "float64")
    variance = pytensor.scan(step, y[:-1], start, [omega, alpha, beta], return_updates=False)
    return -0.5 * (pt.log(variance) + y[1:] ** 2 / variance).sum()


@numba.njit
def garch_by_hand(y: np.ndarray, omega: float, alpha: float, beta: float) -> tuple:
    v, v_omega, v_alpha, v_beta = 1.0, 0.0, 0.0, 0.0
    logp = d_omega = d_alpha = d_beta = 0.0
    for t in range(1, len(y)):
        square = y[t - 1] ** 2
        v_omega, v_alpha, v_beta = 1 + beta * v_omega, square + beta * v_alpha, v + beta * v_beta
        v = omega + alpha * square + beta * v
        ratio = y[t] ** 2 / v
        logp -= 0.5 * (np.log(v) + ratio)
        slope = 0.5 * (ratio - 1) / v
        d_omega += slope * v_omega
        d_alpha += slope * v_alpha
        d_beta += slope * v_beta
    return logp, d_omega, d_alpha, d_beta


def _series(name: str, logp: Callable[..., Any], by_hand: Any, values: list[Any]) -> Workload:
    inputs = [pt.tensor(dtype="float64", shape=(None,) * np.ndim(value)) for value in values]

    def outputs(context: Callable[[], Any]) -> list[Any]:
        with context():
            total = logp(*inputs)
        return [total, *pt.grad(total, [var for var in inputs if var.ndim == 0])]

    contenders = {
        "with ss.enable()": compiled(inputs, partial(outputs, ss.enable), values, "NUMBA"),
        **in_both_modes("PyTensor", inputs, partial(outputs, nullcontext), values),
        "hand-written Numba": Contender(lambda: by_hand, values),
    }
    return Workload(name, len(values[0]), contenders, by_hand(*values))


def adstock(size: int = 1_000_000) -> Workload:
    u, y = np.random.default_rng(0).exponential(size=(2, size))
    return _series("adstock", adstock_logp, adstock_by_hand, [u, y, 0.7, 0.4])


def garch(size: int = 1_000_000) -> Workload:
    y = np.random.default_rng(0).normal(size=size)
    return _series("GARCH(1,1)", garch_logp, garch_by_hand, [y, 0.1, 0.15, 0.8])


WORKLOADS = {"series-adstock": adstock, "series-garch": garch}
