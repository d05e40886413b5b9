import pytensor
import pytest


@pytest.fixture(autouse=True)
def _no_c_compiler():
    """PyTensor would use one for inner graphs, which takes longer than the rest of a test."""
    with pytensor.config.change_flags(cxx=""):
        yield
