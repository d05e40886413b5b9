"""Our Ops work with PyTensor's graph tools."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.debug.debugmode import DebugMode
from pytensor.graph.replace import clone_replace, graph_replace, vectorize_graph

import scalarscan as ss
from tests.helpers import close, derivatives, kernels, run


def sqrt(k):
    return ss.while_loop(lambda s: abs(s * s - k) > 1e-15 * k, lambda s: (s + k / s) / 2, 2.0)


def everything(k):
    """The square root, through each kind of Op."""
    limit = lambda: ss.converge(lambda s: (s + k / s) / 2, 1.0)  # noqa: E731
    return ss.cond(k > 2, limit, lambda: ss.root(lambda x: x * x - k, sqrt(k) + 1))


K = np.array([1, 7, 1e6])
EXPECTED = [K**0.5, 0.5 * K**-0.5]


def test_vectorize_graph(mode):
    k, batch = pt.dscalar("k"), pt.dvector("batch")
    outputs = vectorize_graph(derivatives(sqrt(k), k), {k: batch})
    close(run(outputs, {batch: K}, mode), EXPECTED)


def test_shape_is_inferred_without_running_the_loop():
    a, b = pt.dcol("a"), pt.vector("b", dtype="float64", shape=(3,))
    y = everything(a + b)
    assert y.type.shape == (None, 3)
    function = pytensor.function([a, b], y.shape, on_unused_input="ignore")
    assert not kernels(function)
    assert function(np.ones((5, 1)), np.ones(3)).tolist() == [5, 3]


def test_dprint_shows_the_bodies_before_and_after_compiling():
    k = pt.dvector("k")
    outputs = derivatives(everything(k), k)
    before = pytensor.dprint(outputs, file="str")
    after = pytensor.dprint(pytensor.function([k], outputs), file="str")
    assert all(
        word in before for word in ("Branch", "if_true", "converge", "while_loop", "true_div")
    )
    assert all(word in after for word in ("CpuKernel", "converge", "true_div"))


def test_cloning():
    k, other = pt.dvectors("k", "other")
    outputs = derivatives(everything(k), k)
    for replace in (clone_replace, graph_replace):
        close(run(replace(outputs, {k: other}), {other: K}), EXPECTED)
    k, *outputs = copy.deepcopy([k, *outputs])
    close(run(outputs, {k: K}), EXPECTED)


def test_compiled_functions_can_be_copied_and_pickled(mode):
    k = pt.dvector("k")
    function = pytensor.function([k], derivatives(everything(k), k), mode)
    close(function.copy()(K), EXPECTED)
    if "HostKernel" not in pytensor.dprint(function, file="str"):  # Its test mode has a closure.
        close(pickle.loads(pickle.dumps(function))(K), EXPECTED)


def test_graphs_and_functions_unpickle_in_a_new_process():
    k = pt.dvector("k")
    y = everything(k)
    script = """
import pickle, sys, pytensor
k, y, function = pickle.load(sys.stdin.buffer)
print(float(function([49.0])[0]), float(pytensor.grad(y.sum(), k).eval({k: [4.0]})[0]))
"""
    data = pickle.dumps((k, y, pytensor.function([k], y)))
    done = subprocess.run(
        [sys.executable, "-c", script], input=data, capture_output=True, check=True
    )
    assert done.stdout.split() == [b"7.0", b"0.25"]


def test_inside_scan_and_op_from_graph(mode):
    k = pt.vector("k", dtype="float64", shape=(3,))
    trace = pytensor.scan(sqrt, outputs_info=k, n_steps=2, return_updates=False)
    wrapped = OpFromGraph([k], [sqrt(k)])(k)
    outputs = derivatives(trace[-1], k) + derivatives(wrapped, k)
    close(run(outputs, {k: K}, mode), [K**0.25, 0.25 * K**-0.75, *EXPECTED])


def test_import_is_light():
    script = "import sys, scalarscan; print(sorted({'pymc', 'jax', 'cupy'} & set(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout.strip() == b"[]"


def test_a_tensor_from_another_process_is_an_input_whatever_its_name():
    r = pt.exp(pt.dscalar("u"))
    for number in (0, int(r.auto_name[5:]) + 12, 2**70):  # As unpickling would leave it.
        r.auto_name = f"auto_{number}"
        cost = ss.fori_loop(0, 3, lambda i, s: s + r, 0.0) + r
        assert run(pt.grad(cost, r), {r: 1.0}, "FAST_COMPILE") == 4


def test_debug_mode():
    k = pt.dvector("k")
    close(
        run(ss.fori_loop(0, 2, lambda i, s: s * k, k), {k: K}, DebugMode(check_c_code=False)), K**3
    )
