"""Reductions keep their digits on any axis, in float32, far from zero and at a dominant element."""

from functools import cache

import mpmath
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special

import scalarscan as ss
from tests.helpers import close, compiled, run

LAYOUTS = pytest.mark.parametrize(
    ("axis", "order"), [(0, "C"), (0, "F"), (1, "C"), (1, "F")], ids=str
)


def laid_out(columns, axis, order):
    """`columns`, whose rows run along axis 0, with them along `axis` and in that memory order."""
    return np.array(np.moveaxis(columns, 0, axis), order=order)


@cache
def logsumexp(mode, axis):
    x = pt.fmatrix("x")
    return compiled([x], ss.special.logsumexp(x, axis=axis), mode)


@LAYOUTS
def test_float32_logsumexp_of_a_million_equal_terms(fast_mode, axis, order):
    value = np.full((1_000_000, 16), -2.25, "float32")
    value[0] = 0
    got = logsumexp(fast_mode, axis)(laid_out(value, axis, order))
    close(got, [11.5655190456641] * 16, rtol=1e-6)


@pytest.mark.parametrize("rows", [1, 3, 17])
@pytest.mark.parametrize("axis", [0, 1])
def test_other_float32_reductions_and_scans_of_equal_terms(fast_mode, axis, rows):
    x, value = pt.fmatrix("x"), laid_out(np.full((300_001, rows), 0.1, "float32"), axis, "C")
    exact = value.astype("float64")
    pairs = [
        (ss.associative_reduce(pt.add, 0, x, axis=axis), exact.sum(axis)),
        (ss.special.softmax(x, axis=axis), scipy.special.softmax(exact, axis)),
        (ss.special.log_softmax(x, axis=axis), scipy.special.log_softmax(exact, axis)),
        (ss.cumsum(x, axis=axis), exact.cumsum(axis)),
        (ss.logcumsumexp(x, axis=axis), np.logaddexp.accumulate(exact, axis)),
    ]
    results = run([ours for ours, _ in pairs], {x: value}, fast_mode)
    for got, (_, expected) in zip(results, pairs, strict=True):
        close(got, expected, rtol=5e-6)


def test_a_float32_reduction_at_the_edges_of_its_tree(mode, rng):
    """Products of 2 x 2 triangular matrices do not commute, and these are exact."""

    def product(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    a, b = pt.fmatrices("a", "b")
    function = pytensor.function(
        [a, b], ss.associative_reduce(product, (1, 0), (a, b), axis=0)[1], mode
    )
    for length in (1, 2, 63, 64, 65, 129, 4096, 4097, 8257):
        signs, terms = rng.choice([-1, 1], (length, 3)), rng.integers(-9, 9, (length, 3))
        expected = np.zeros(3)
        for sign, term in zip(signs, terms, strict=True):
            expected = expected * sign + term
        close(function(signs.astype("float32"), terms.astype("float32")), expected, rtol=0)


@cache
def moments(mode, axis):
    x = pt.dmatrix("x")
    mean, variance = ss.mean_var(x, axis=axis)
    return compiled([x], [mean, variance, pt.grad(variance.sum(), x)], mode)


@LAYOUTS
@pytest.mark.parametrize("offset", [1.7e9, -1e12])
def test_the_variance_far_from_zero(mode, offset, axis, order):
    steps = np.tile(np.arange(600)[:, None] % 5 / 1024, 3)
    mean, variance, slope = moments(mode, axis)(laid_out(offset + steps, axis, order))
    close(mean, [offset + 2 / 1024] * 3, rtol=1e-16)
    close(variance, [1.9073486328125e-6] * 3, rtol=1e-10)
    close(slope, laid_out(2 * (steps - 2 / 1024) / 600, axis, order), rtol=1e-8, atol=1e-15)


@cache
def slopes_of_an_element(mode, name):
    x, top = pt.dvector("x"), pt.lscalar("top")
    y = getattr(ss.special, name)(x)
    slope = pt.grad(y[top] if y.ndim else y, x)
    return compiled([x, top], [slope, pt.grad(slope[top], x)], mode)


@pytest.mark.parametrize("top", [0, 1, 2])
@pytest.mark.parametrize("name", ["log_softmax", "softmax", "logsumexp"])
def test_derivatives_at_a_dominant_element(mode, name, top):
    value = np.roll([0.0, -45, -50], top)
    got = slopes_of_an_element(mode, name)(value, top)

    def exact(*x):
        total = mpmath.log(sum(map(mpmath.exp, x)))
        own = x[top] - total
        return {"log_softmax": own, "softmax": mpmath.exp(own), "logsumexp": total}[name]

    with mpmath.workdps(80):
        units = np.eye(3, dtype=int)
        orders = [units, units + units[top]]
        expected = [[float(mpmath.diff(exact, value, tuple(n))) for n in each] for each in orders]
    close(got, expected, rtol=1e-10)
    if name == "log_softmax":
        close(got[0][top], 2.88180607902903e-20, rtol=1e-10)
