"""What needs a real GPU: other libraries' arrays, streams and the memory pool."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from tests.helpers import close, mode_for

x = pt.dvector("x")
#: Clock cycles that keep a stream busy for far longer than a call takes to return.
DELAY = 200_000_000


@pytest.fixture
def cuda():
    return mode_for("cuda")


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy")


@pytest.fixture
def torch(cuda):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    return torch


def test_a_torch_tensor_that_requires_grad_comes_in_without_a_copy(cuda, torch):
    tensor = torch.arange(10.0, dtype=torch.float64, device="cuda", requires_grad=True)
    view = pytensor.Out(x[1:], borrow=True)
    function = pytensor.function([pytensor.In(x, borrow=True)], [view, x * 2], cuda)
    same, doubled = function(tensor[::2])
    assert same.data.ptr == tensor[2:].data_ptr()
    close(doubled.get(), np.arange(0.0, 20, 4))
    with pytest.raises(TypeError, match="number of dimensions"):
        function(tensor[None])


def test_work_waits_for_the_stream_that_fills_a_torch_tensor(cuda, cupy, torch):
    function = pytensor.function([x], x * 2, cuda)
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        tensor = torch.zeros(1000, dtype=torch.float64, device="cuda")
        function(tensor.add_(1)).get()
        torch.cuda._sleep(DELAY)
        close(function(tensor.add_(1)).get(), np.full(1000, 4.0))


def test_torch_waits_for_the_work_that_reads_its_tensor(cuda, cupy, torch):
    function = pytensor.function([x], x * 2, cuda)
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True) as ours:
        tensor = torch.zeros(1000, dtype=torch.float64, device="cuda")
        function(tensor.add_(1)).get()
        with torch.cuda.stream(torch.cuda.ExternalStream(ours.ptr)):
            torch.cuda._sleep(DELAY)
        result = function(tensor)
        tensor.add_(1)
        close(result.get(), np.full(1000, 2.0))


def test_a_jax_array_gives_cupy_out(cuda, cupy):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX on the GPU: set JAX_PLATFORMS=cuda")
    result = pytensor.function([x], x * 2, cuda)(jax.numpy.arange(5, dtype="float32"))
    assert isinstance(result, cupy.ndarray)
    close(result.get(), np.arange(0.0, 10, 2))


def test_running_out_of_memory_leaves_the_function_usable(cuda, cupy):
    function = pytensor.function([x], (x[:, None] * x).max(0), cuda)
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=2**24)
    with cupy.cuda.using_allocator(pool.malloc):
        with pytest.raises(MemoryError):
            function(np.ones(4000))
        close(function(np.arange(1000.0)), 999 * np.arange(1000.0))
        assert pool.used_bytes() == 0
