import gc
import os
from functools import cache

from scalarscan.kernel.compile import PASSES
from scalarscan.ops.verify import verify

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import numpy as np
import pytensor
import pytest

from tests.helpers import TARGETS, forget_kernels, mode_for, whole_graphs_on

pytensor.config.on_opt_error = "raise"

# The compilers keep millions of objects alive, and each full collection would walk them all. So
# collections are rare during a test, and skip whatever has outlived an earlier one.
gc.set_threshold(100_000, 50, 100)


def verifying(name, run):
    """The pass `run`, which checks the graph that it is given and the one that it makes."""

    def checked(kernel):
        verify(kernel.graph)
        kernel = run(kernel)
        verify(kernel.graph, expanded=name == "expand")
        return kernel

    return checked


PASSES.update({name: verifying(name, run) for name, run in PASSES.items()})

SELECTABLE = [*TARGETS, "debug"]
TARGET_PARAMETERS = ("mode", "kernel_mode", "fast_mode", "cupy", "target")
#: DebugMode subtracts infinities when it compares values.
DEBUG_MODE_FILTER = pytest.mark.filterwarnings(
    "ignore:invalid value encountered in subtract:RuntimeWarning:pytensor.tensor.type"
)


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        choices=SELECTABLE,
        help="run the tests that take any target on this one alone; debug is PyTensor's DebugMode",
    )


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("target")
    unwanted = [target for target in SELECTABLE if target != chosen] if chosen else ["debug"]

    def runs_on(item, targets):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return any(parameters.get(name) in targets for name in TARGET_PARAMETERS)

    items[:] = [item for item in items if not runs_on(item, unwanted)]
    for item in items:
        if runs_on(item, ["debug"]):
            item.add_marker(DEBUG_MODE_FILTER)


def pytest_runtest_logstart():
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _float64_where_assumed(request):
    if pytensor.config.floatX == "float64" or not request.node.get_closest_marker("float64"):
        yield
        return
    import jax

    with pytensor.config.change_flags(floatX="float64"), jax.enable_x64():
        yield


@pytest.fixture
def uncached():
    """Compile every kernel afresh, and keep none, as a test must that alters the compiler."""
    forget_kernels()
    with pytensor.config.change_flags(numba__cache=False):
        yield
    forget_kernels()


@pytest.fixture
def rng():
    """Seeded for each test, so that one that fails in a whole run also fails alone."""
    return np.random.default_rng(0)


#: A target keeps one mode, so that a test can use it as the key of a compiled function.
shared_mode = cache(mode_for)


@pytest.fixture(params=SELECTABLE)
def mode(request):
    """Every target. "cuda" needs a GPU; "cuda-on-host" runs the same source without one."""
    return shared_mode(request.param)


@pytest.fixture(params=["cpu", "cuda-on-host", "cuda"])
def kernel_mode(request):
    """The targets that generate their own code."""
    return shared_mode(request.param)


@pytest.fixture(params=["cpu", "jax", "cuda"])
def fast_mode(request):
    """The targets that can run millions of steps in a test."""
    return shared_mode(request.param)


@pytest.fixture(params=["cuda-on-host", "cuda"])
def cupy(request):
    """The stand-in, and CuPy itself where there is a GPU. `ss.mode("cuda")` runs on it."""
    with whole_graphs_on(request.param):
        yield pytest.importorskip("cupy")
