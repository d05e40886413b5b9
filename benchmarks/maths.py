"""The error of the inline maths against mpmath: ``python -m benchmarks.maths [target]``."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mpmath as mp
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor.elemwise import Elemwise

import scalarscan as ss
from scalarscan.ops.primitives import i0e, i1e


@dataclass
class Function:
    symbolic: Callable[..., Any]
    exact: Callable[..., Any]
    #: For each argument, the range of its magnitude, and whether it may be negative.
    ranges: tuple[tuple[float, float, bool], ...]


def unary(name: str, exact: Callable[..., Any], low: float, high: float, signed: bool) -> Function:
    return Function(getattr(pt, name), exact, ((low, high, signed),))


def polygamma(n: int) -> Function:
    return Function(lambda x: pt.polygamma(n, x), lambda x: mp.psi(n, x), ((1e-5, 1e5, False),))


def scaled_bessel(op: Any, order: int) -> Function:
    return Function(
        Elemwise(op), lambda x: mp.besseli(order, x) * mp.exp(-abs(x)), ((1e-5, 1e10, True),)
    )


FUNCTIONS = {
    "exp": unary("exp", mp.exp, 1e-10, 745, True),
    "expm1": unary("expm1", mp.expm1, 1e-10, 709, True),
    "log": unary("log", mp.log, 1e-30, 1e30, False),
    "log1p": unary("log1p", mp.log1p, 1e-20, 1e20, True),
    "pow": Function(pt.pow, mp.power, ((1e-3, 1e3, False), (1e-2, 300, True))),
    "sin": unary("sin", mp.sin, 1e-5, 1e12, True),
    "cos": unary("cos", mp.cos, 1e-5, 1e12, True),
    "arctan": unary("arctan", mp.atan, 1e-10, 1e10, True),
    "tanh": unary("tanh", mp.tanh, 1e-10, 30, True),
    "erf": unary("erf", mp.erf, 1e-10, 7, True),
    "erfc": unary("erfc", mp.erfc, 1e-5, 27, True),
    "erfcx": unary("erfcx", lambda x: mp.erfc(x) * mp.exp(x * x), 1e-5, 1e8, True),
    "sigmoid": unary("sigmoid", mp.sigmoid, 1e-5, 700, True),
    "softplus": unary("softplus", lambda x: mp.log1p(mp.exp(x)), 1e-5, 700, True),
    "log1mexp": Function(
        lambda x: pt.log1mexp(-x),
        lambda x: mp.log1p(-mp.exp(-x)) if x > 1 else mp.log(-mp.expm1(-x)),
        ((1e-20, 745, False),),
    ),
    "gammaln": unary("gammaln", mp.loggamma, 1e-10, 1e10, False),
    "psi": unary("psi", mp.digamma, 1e-10, 1e10, False),
    "i0": unary("i0", partial(mp.besseli, 0), 1e-5, 715, True),
    "i1": unary("i1", partial(mp.besseli, 1), 1e-5, 715, True),
    "i0e": scaled_bessel(i0e, 0),
    "i1e": scaled_bessel(i1e, 1),
    "polygamma(1)": polygamma(1),
    "polygamma(4)": polygamma(4),
}


def worst_errors(dtype: str, mode: Any, size: int) -> dict[str, float]:
    """For each function, the largest error in units in the last place.

    Half of the points are log-uniform over its range, and half uniform over the part below 12.
    """
    rng, errors = np.random.default_rng(0), {}
    inputs, values, outputs = [], [], []
    for function in FUNCTIONS.values():
        args = [pt.vector(dtype=dtype) for _ in function.ranges]
        outputs.append(ss.custom_derivative(function.symbolic)(*args))
        inputs += args
        for low, high, signed in function.ranges:
            wide = np.exp(rng.uniform(np.log(low), np.log(high), size // 2))
            sizes = np.concatenate([wide, rng.uniform(low, min(high, 12), size // 2)])
            values.append((sizes * rng.choice([1, -1 if signed else 1], size)).astype(dtype))
    results = pytensor.function(inputs, outputs, mode)(*values)

    points = iter(values)
    for (name, function), got in zip(FUNCTIONS.items(), results, strict=True):
        args = [next(points).tolist() for _ in function.ranges]
        with mp.workdps(50):
            exact = [function.exact(*map(mp.mpf, point)) for point in zip(*args, strict=True)]
            errors[name] = float(np.max([*map(_ulps, got, exact)]))
    return errors


def _ulps(got: np.floating, exact: Any) -> float:
    if mp.im(exact):
        return 0.0 if np.isnan(got) else np.inf
    if abs(exact) > float(np.finfo(got.dtype).max):
        return 0.0 if got == np.inf * int(mp.sign(exact)) else np.inf
    return float(abs(float(got) - exact) / float(np.spacing(abs(got.dtype.type(exact)))))


if __name__ == "__main__":
    mode = ss.mode(sys.argv[1] if len(sys.argv) > 1 else "cpu")
    wide, narrow = (worst_errors(dtype, mode, 10_000) for dtype in ("float64", "float32"))
    print("| Function | float64 | float32 |\n|---|---|---|")
    for name in FUNCTIONS:
        print(f"| `{name}` | {wide[name]:.1f} | {narrow[name]:.1f} |")
