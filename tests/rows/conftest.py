import pytensor
import pytest

from tests.helpers import whole_graphs_on


@pytest.fixture(autouse=True)
def _no_c_compiler():
    """PyTensor would use one for inner graphs, which takes longer than the rest of a test."""
    with pytensor.config.change_flags(cxx=""):
        yield


@pytest.fixture(params=["cpu", "cuda-on-host", "cuda"])
def target(request):
    """The name of each target that has kernels over rows. `mode_of` gives its mode."""
    with whole_graphs_on(request.param):
        yield request.param
