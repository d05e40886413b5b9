import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import pytensor
import pytest

from tests.helpers import TARGETS, mode_for

pytensor.config.on_opt_error = "raise"


@pytest.fixture(params=TARGETS)
def mode(request):
    """Every target. "cuda" needs a GPU; "cuda-on-host" runs the same source without one."""
    return mode_for(request.param)


@pytest.fixture(params=["cpu", "cuda-on-host", "cuda"])
def kernel_mode(request):
    """The targets that generate their own code."""
    return mode_for(request.param)
