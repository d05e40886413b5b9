import os
from contextlib import nullcontext

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import pytensor
import pytest

from tests.helpers import TARGETS, mode_for

pytensor.config.on_opt_error = "raise"

KERNEL_TARGETS = ["cpu", "cuda-on-host", "cuda"]


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        choices=[*TARGETS, "debug"],
        help="run the tests that take any target on this one alone; debug is PyTensor's DebugMode",
    )


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("target")
    if "mode" in metafunc.fixturenames:
        metafunc.parametrize("mode", [chosen] if chosen else TARGETS, indirect=True)
    if "kernel_mode" in metafunc.fixturenames:
        targets = [target for target in KERNEL_TARGETS if chosen in (None, target)]
        metafunc.parametrize("kernel_mode", targets, indirect=True)


@pytest.fixture(autouse=True)
def _float64_where_assumed(request):
    is_assumed = request.node.get_closest_marker("float64")
    with pytensor.config.change_flags(floatX="float64") if is_assumed else nullcontext():
        yield


@pytest.fixture
def mode(request):
    """Every target. "cuda" needs a GPU; "cuda-on-host" runs the same source without one."""
    return mode_for(request.param)


@pytest.fixture
def kernel_mode(request):
    """The targets that generate their own code."""
    return mode_for(request.param)
