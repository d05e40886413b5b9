"""What only the CUDA target does. The rest of the suite runs on it through the `mode` fixture."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import close, derivatives, mode_for

k = pt.dvector("k")
K = np.array([1.0, 7.0, 1e6])


def sqrt(k):
    return ss.converge(lambda s: (s + k / s) / 2, 1.0)


@pytest.fixture
def cuda(cupy):
    return ss.mode("cuda")


@pytest.mark.parametrize("target", ["cuda-on-host", "cuda"])
def test_an_op_that_cuda_lacks_is_named_when_compiling(target):
    y = ss.fori_loop(0, 2, lambda i, s: pt.owens_t(s, k), k)
    with pytest.raises(
        NotImplementedError, match=r"no implementation of owens_t.*outside the loop"
    ):
        pytensor.function([k], y, mode_for(target))


def test_numpy_in_gives_numpy_out(cuda):
    results = pytensor.function([k], derivatives(sqrt(k), k), cuda)(K)
    assert [type(y) for y in results] == [np.ndarray] * 2
    close(results, [K**0.5, 0.5 * K**-0.5])


def test_device_arrays_in_give_cupy_out_with_no_host_copy(cuda, cupy):
    y = sqrt(k)
    outputs = [*derivatives(y, k), y[:, None] * k, y.sum(), pt.exp(-k)]
    function = pytensor.function([k], outputs, cuda)
    assert "Transfers: none" in ss.explain(function)
    results = function(cupy.asarray(K[::-1].copy())[::-1])
    expected = [K**0.5, 0.5 * K**-0.5, np.outer(K**0.5, K), np.sum(K**0.5), np.exp(-K)]
    for got, values in zip(results, expected, strict=True):
        assert isinstance(got, cupy.ndarray)
        close(got.get(), values)


def test_other_ops_run_on_the_host_and_explain_says_so(cuda, cupy):
    function = pytensor.function([k], sqrt(pt.sort(-sqrt(k)) ** 2).cumsum(), cuda)
    close(function(cupy.asarray(K)).get(), np.cumsum(K[::-1] ** 0.5))
    down, up = ss.explain(function).splitlines()[-2:]
    assert re.match("Transfer to the host: .* from CudaKernel, for Sort", down)
    assert re.match("Transfer to the device: .* from Sort.*, for CudaKernel", up)


def test_device_arrays_are_checked_as_host_arrays_are(cuda, cupy):
    x = pt.fvector("x")
    function = pytensor.function([x], sqrt(x), cuda)
    with pytest.raises(TypeError, match="Expected float32"):
        function(cupy.ones(3))
    with pytest.raises(TypeError, match="number of dimensions"):
        function(cupy.ones((3, 3), "float32"))


def test_shared_variables_are_updated_on_the_host(cuda, cupy):
    state = pytensor.shared(K.copy())
    pytensor.function([k], [], updates={state: sqrt(state * k)}, mode=cuda)(cupy.asarray(4 * K))
    assert type(state.get_value()) is np.ndarray
    close(state.get_value(), 2 * K)


def test_more_elements_than_threads_and_the_same_sum_in_every_run():
    cuda, cupy = mode_for("cuda"), pytest.importorskip("cupy")
    values = cupy.arange(1.0, 5_000_001)
    y = sqrt(k * k)
    function = pytensor.function([k], [y, y.sum()], cuda)
    elements, total = function(values)
    close(elements.get(), values.get())
    close(total.get(), 5_000_000 * 5_000_001 / 2)
    assert all(function(values)[1] == total for _ in range(5))


def test_functions_of_cudas_own_library():
    cuda = mode_for("cuda")
    special = pytest.importorskip("scipy.special")
    names, xs = ["erfinv", "erfcinv", "j0", "j1"], np.linspace(0.1, 0.9, 9)
    outputs = ss.custom_derivative(lambda x: tuple(getattr(pt, name)(x) for name in names))(k)
    close(pytensor.function([k], outputs, cuda)(xs), [getattr(special, name)(xs) for name in names])


def test_elements_are_sorted_by_costly_branches_and_keep_their_places(cuda):
    y = ss.cond(k > 0, lambda: ss.cond(k > 5, lambda: sqrt(k), lambda: -sqrt(k)), lambda: k)
    function = pytensor.function([k], [y, y.sum()], cuda)
    assert "sorted by branch" in ss.explain(function)
    values = np.random.default_rng(0).uniform(-5, 10, 300_001)
    expected = np.where(values > 0, np.where(values > 5, 1, -1) * abs(values) ** 0.5, values)
    elements, total = function(values)
    close(elements, expected)
    close(total, expected.sum(), rtol=1e-11)
    assert function(values)[1] == total
    close(function(values[7:200])[0], elements[7:200], rtol=0)


def test_a_predicate_that_needs_a_loop_is_not_sorted_by(cuda):
    function = pytensor.function([k], ss.cond(sqrt(k) > 2, lambda: sqrt(k + 1), lambda: k), cuda)
    assert "sorted" not in ss.explain(function)
    close(function(K), np.where(K > 4, (K + 1) ** 0.5, K))


def test_calls_from_another_thread_and_after_pickling(cuda):
    function = pytensor.function([k], sqrt(k), cuda)
    close(function(K), K**0.5)
    with ThreadPoolExecutor(1) as pool:
        close(pool.submit(function, K).result(), K**0.5)
    close(pickle.loads(pickle.dumps(function))(K), K**0.5)
