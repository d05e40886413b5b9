import mpmath
import numpy as np
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from benchmarks.maths import worst_errors
from scalarscan._compat import ps
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.graph import freeze
from scalarscan.targets.maths import VECTOR
from scalarscan.targets.maths.instructions import FastFma, ShiftRight
from scalarscan.targets.maths.legalize import legalize
from tests.helpers import close, each, run

#: On the CPU, in units in the last place against mpmath. Other functions, and CUDA, are allowed 6.
BOUNDS = dict.fromkeys(["exp", "log", "log1p", "pow", "sin", "cos", "expm1", "arctan"], 2.5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_error_against_mpmath(kernel_mode, dtype):
    strict = kernel_mode is ss.mode("cpu")
    errors = worst_errors(dtype, kernel_mode, 600)
    over = {
        name: e for name, e in errors.items() if not e <= (BOUNDS.get(name, 6) if strict else 6)
    }
    assert not over


def test_gamma_functions_of_negative_arguments(kernel_mode):
    x, xs = pt.dvector("x"), -np.random.default_rng(0).uniform(0, 40, 200)
    results = run(
        ss.custom_derivative(lambda x: (pt.gammaln(x), pt.psi(x)))(x), {x: xs}, kernel_mode
    )
    exact = [lambda x: float(mpmath.loggamma(x).real), lambda x: float(mpmath.digamma(x))]
    close(results, [each(f, xs) for f in exact], rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_and_log_at_every_magnitude(kernel_mode, dtype):
    info, x = np.finfo(dtype), pt.vector(dtype=dtype)
    exponents = np.linspace(info.minexp - info.nmant, info.maxexp - 0.001, 20_000)
    sizes = np.exp2(exponents).astype(dtype)
    functions = ss.custom_derivative(lambda x: (pt.exp(x), pt.exp(-x), pt.log(x)))(x)
    results = run(functions, {x: sizes}, kernel_mode)
    wide = sizes.astype("float64")
    with np.errstate(over="ignore"):
        expected = np.array([np.exp(wide), np.exp(-wide), np.log(wide)]).astype(dtype)
    close(results, expected, rtol=4 * info.eps, atol=2 * info.smallest_subnormal)
    assert not np.signbit(results[:2]).any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_where_their_terms_cancel(dtype):
    x, xs = pt.vector(dtype=dtype), np.linspace(0.45, 2.2, 3000, dtype=dtype)
    results = run(ss.custom_derivative(lambda x: (pt.log(x), pt.log1p(x / 2)))(x), {x: xs})
    with mpmath.workdps(30):
        for got, exact in zip(results, (mpmath.log, lambda x: mpmath.log1p(x / 2)), strict=True):
            errors = [abs(exact(x) - y) for x, y in zip(xs.tolist(), got.tolist(), strict=True)]
            assert (np.array(errors, float) <= 0.9 * np.spacing(abs(got))).all()


def test_gamma_functions_near_their_zeros_and_where_their_formulas_change(kernel_mode):
    offsets = np.outer([-1, 1], np.geomspace(1e-16, 0.4, 60)).ravel()
    x, xs = pt.dvector("x"), np.add.outer([1, 1.4616321449683623, 2, 3], offsets).ravel()
    functions = ss.custom_derivative(lambda x: (pt.gammaln(x), pt.psi(x)))(x)
    with mpmath.workdps(50):
        expected = [each(lambda x, f=f: float(f(x)), xs) for f in (mpmath.loggamma, mpmath.digamma)]
    close(run(functions, {x: xs}, kernel_mode), expected, rtol=1e-15, atol=0)


def test_functions_of_one_argument_share_their_work():
    x = placeholder("float64")

    def count(kind, *outputs):
        graph = legalize(freeze([x], outputs), VECTOR)
        return sum(isinstance(node.op, kind) for node in graph.toposort())

    logistic = [f(y) for f in (ps.sigmoid, ps.softplus) for y in (x, -x)]
    assert count(FastFma, *logistic) == count(FastFma, ps.softplus(x))
    assert count(ps.TrueDiv, *logistic) == 2  # One is in the logarithm.
    # A logarithm takes its argument apart with one shift.
    assert count(ShiftRight, ps.gammaln(x), ps.psi(x)) == count(ShiftRight, ps.log(x)) == 1
