"""What `enable` would slow down compiles to the graph that it has without."""

from contextlib import nullcontext

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special
from pytensor.compile.mode import get_mode
from pytensor.graph.fg import FunctionGraph

import scalarscan as ss
from benchmarks import never_worse
from tests.helpers import close, kernels, mode_for

pytestmark = pytest.mark.float64

A = pt.dscalar("a")


def rewritten(name, size, mode, context):
    """The text of a model's graph as `mode` would compile it."""
    pm = pytest.importorskip("pymc")
    describe, _ = never_worse.MODELS[name]
    with context():
        model, _ = describe(size=size)
        outputs = [pm.pytensorf.rewrite_pregrad(model.logp())]
        outputs += pt.grad(outputs[0], model.value_vars)
        # Only a function's graph has an `update_mapping`, and gets kernels for work with no loop.
        fgraph = FunctionGraph(model.value_vars, outputs, update_mapping={})
        mode.including("local_check_parameter_to_ninf_switch").optimizer.rewrite(fgraph)
    return pytensor.dprint(fgraph, file="str")


@pytest.mark.parametrize(
    ("name", "size", "target"),
    [
        ("regression-counts", 30, "cpu"),
        ("wide", 2000, "cpu"),
        ("regression-counts", 2000, "jax"),
        ("hmm-3", 500, "jax"),
        ("seasonal-12", 30, "jax"),
        ("generative", 30, "jax"),
    ],
)
def test_a_model_that_would_not_gain_has_pymcs_own_graph(name, size, target):
    mode = mode_for(target).excluding("inplace")
    assert rewritten(name, size, mode, ss.enable) == rewritten(name, size, mode, nullcontext)


@pytest.mark.parametrize("target", ["cpu"])
def test_a_regression_with_enough_rows_gains_a_kernel(target):
    mode = mode_for(target).excluding("inplace")
    assert "CpuKernel" in rewritten("regression-counts", 2000, mode, ss.enable)


def seasons(depth, n_steps=200):
    """Each step scales the value `depth` steps before it, and all start at 1."""
    with ss.enable():
        start = {"initial": pt.ones(depth), "taps": [-depth]}
        return pytensor.scan(lambda s: A * s, None, start, n_steps=n_steps, return_updates=False)


def test_a_long_tap_is_a_ring_buffer():
    last = seasons(168)[-1]
    function = pytensor.function([A], [last, pt.grad(last, A)])
    close(function(3.0), [9, 6])
    assert "carrying (168,), (); each step stores (), ()" in ss.explain(function)


@pytest.mark.parametrize("target", ["jax"])
def test_jax_gets_a_kernel_only_where_pytensors_scan_would_fail(target):
    u, mode = pt.dvector("u"), mode_for(target)
    for n_steps, expected in ((4, "as fast as ours"), (u.shape[0], "Kernel 1: JAX")):
        total = seasons(2, n_steps).sum()
        function = pytensor.function([A, u], pt.grad(total, A), mode, on_unused_input="ignore")
        assert expected in ss.explain(function)
        close(function(3.0, np.ones(4)), 2 + 4 * 3)


@pytest.mark.skipif(not pytensor.config.cxx, reason="needs a C compiler")
def test_a_c_linker_calls_the_kernel_of_a_special_function():
    k, x = pt.dvectors("k", "x")
    with ss.enable():
        total = pt.gammaincc(k, x).sum()
        function = pytensor.function([k, x], [total, pt.grad(total, k)], get_mode("CVM"))
    assert kernels(function) and "Scan" not in ss.explain(function)
    value, slope = function([2.5], [1.75])
    close([value, *slope], [scipy.special.gammaincc(2.5, 1.75), 0.268941112825706], rtol=1e-10)
    with pytest.raises(ValueError, match=r"`k` has shape \(1,\); `x` has shape \(2,\)"):
        function([2.5], [1.0, 2.0])
