import pytest

from tests.helpers import TARGETS, mode_for


def axis_mode(target):
    mode = mode_for(target)
    if target == "cuda-on-host":
        from tests.axis.on_host import with_axis_kernels

        return with_axis_kernels(mode)
    return mode.including("scalarscan_axis_fuse") if target == "cuda" else mode


@pytest.fixture(params=TARGETS)
def mode(request):
    return axis_mode(request.param)


@pytest.fixture(params=["cpu", "cuda-on-host", "cuda"])
def kernel_mode(request):
    return axis_mode(request.param)


@pytest.fixture(params=["cpu", "jax", "cuda"])
def fast_mode(request):
    """The targets that can run millions of steps in a test."""
    return axis_mode(request.param)
