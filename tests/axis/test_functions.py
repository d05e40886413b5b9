import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special

import scalarscan as ss
from tests.helpers import close, run

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("axis", [0, -1])
def test_against_numpy_and_scipy(mode, axis, rng):
    x, value = pt.dmatrix("x"), rng.normal(size=(7, 150))
    pairs = [
        (ss.cumsum, np.cumsum),
        (ss.cumprod, np.cumprod),
        (ss.cummax, np.maximum.accumulate),
        (ss.logcumsumexp, np.logaddexp.accumulate),
        (ss.special.softmax, scipy.special.softmax),
        (ss.special.log_softmax, scipy.special.log_softmax),
        (ss.special.logsumexp, scipy.special.logsumexp),
        (lambda x, axis: ss.mean_var(x, axis=axis)[0], np.mean),
        (lambda x, axis: ss.mean_var(x, axis=axis, ddof=1)[1], lambda x, axis: x.var(axis, ddof=1)),
    ]
    results = run([ours(x, axis=axis) for ours, _ in pairs], {x: value}, mode)
    for got, (_, theirs) in zip(results, pairs, strict=True):
        close(got, theirs(value, axis=axis), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float32"])
def test_dtypes(dtype):
    x, value = pt.vector("x", dtype=dtype), np.array([100, 0, 101, 99]).astype(dtype)
    outputs = [ss.cumsum(x), ss.cumprod(x[::-1]), ss.cummax(x)]
    expected = [value.cumsum(), value[::-1].cumprod(), np.maximum.accumulate(value)]
    for got, want in zip(run(outputs, {x: value}), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    floats = [*ss.mean_var(x), ss.special.softmax(x), ss.logcumsumexp(x)]
    assert {var.dtype for var in floats} == {
        "float32" if dtype == "float32" else pytensor.config.floatX
    }


def test_logcumsumexp_does_not_overflow(mode):
    x = pt.dvector("x")
    close(run(ss.logcumsumexp(x), {x: [1000.0, 1001.0]}, mode), [1000, 1001.31326168752], 1e-14)


def test_infinite_and_missing_values(mode):
    x = pt.dmatrix("x")
    value = np.tile([[-INF, 1, 2], [-INF] * 3, [INF, 0, INF], [0, NAN, 1], [0, -40, -INF]], 50)
    value[-1, 3:] = -INF
    outputs = [ss.special.logsumexp(x), ss.logcumsumexp(x), ss.cummax(x), ss.mean_var(x)[0]]
    with np.errstate(all="ignore"):
        *results, softmax = run([*outputs, ss.special.softmax(x)], {x: value}, mode)
        expected = [
            scipy.special.logsumexp(value, 1),
            np.logaddexp.accumulate(value, 1),
            np.maximum.accumulate(value, 1),
            value.mean(1),
        ]
        close(softmax[[0, 1, 3, 4]], scipy.special.softmax(value, 1)[[0, 1, 3, 4]])
    for got, want in zip(results, expected, strict=True):
        close(got, want)
    assert 0 < results[0][-1] < 1e-17


def test_empty_rows(mode):
    x = pt.dmatrix("x")
    outputs = [ss.special.logsumexp(x), *ss.mean_var(x), ss.special.softmax(x), ss.cummax(x)]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        total, mean, variance, *empty = run(outputs, {x: np.zeros((2, 0))}, mode)
    close([total, mean, variance], [[-INF] * 2, [NAN] * 2, [NAN] * 2])
    assert [array.shape for array in empty] == [(2, 0)] * 2
    assert run(outputs[0], {x: np.zeros((0, 200_000))}, mode).shape == (0,)


def test_the_online_fold_agrees_with_the_parallel_reduction(mode, rng):
    def online(state, x):
        top = pt.maximum(state[0], x)
        return top, state[1] * pt.exp(state[0] - top) + pt.exp(x - top)

    x = pt.dmatrix("x")
    top, denominator = ss.fold(online, (-INF, 0), x)
    outputs = [top + pt.log(denominator), ss.special.logsumexp(x)]
    value = 30 * rng.normal(size=(2, 700))
    close(run(outputs, {x: value}, mode), [scipy.special.logsumexp(value, 1)] * 2, rtol=1e-14)


@pytest.mark.parametrize(
    ("shape", "axis"), [((4_000_000, 1), 0), ((1_000_000, 5), 0), ((3, 2_000_000), 1)]
)
@pytest.mark.float64
def test_float32_moments_of_millions_of_values_far_from_zero(fast_mode, shape, axis, rng):
    x, value = pt.fmatrix("x"), rng.normal(1e4, 1, shape).astype("float32")
    mean, variance = run(ss.mean_var(x, axis=axis), {x: value}, fast_mode)
    close(mean, value.mean(axis, "float64"), rtol=1e-7)
    close(variance, value.var(axis, "float64"), rtol=1e-6)


@pytest.mark.parametrize("shape", [(3, 300_001), (5000, 130), (40, 32_768)])
def test_float32_softmax_of_long_and_short_rows(fast_mode, shape, rng):
    x, value = pt.fmatrix("x"), rng.normal(size=shape).astype("float32")
    function = pytensor.function([x], ss.special.softmax(x), mode=fast_mode)
    for array in (value, value.T):
        close(function(array), scipy.special.softmax(array.astype(float), 1), rtol=2e-5)
