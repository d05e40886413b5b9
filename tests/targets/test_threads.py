"""Threads change the time that a kernel takes, and nothing else."""

import math
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
import scipy.special
from pytensor.tensor.elemwise import Elemwise

import scalarscan as ss
from tests.helpers import close, kernels

pytestmark = pytest.mark.filterwarnings("ignore:Numba will use object mode")

x = pt.dvector("x")
X = np.random.default_rng(0).uniform(0.5, 2, 700_001)


def roots(threads):
    y = ss.converge(lambda s: (s + x / s) / 2, 1.0)
    return pytensor.function([x], [y, y.sum()], ss.mode("cpu", threads=threads))


class Witness(ps.UnaryScalarOp):
    """The identity in Python, which notes the threads that run it and refuses negative numbers."""

    threads = set()  # noqa: RUF012

    output_types_preference = staticmethod(lambda x: [x])  # PyTensor 3.3 has no default.

    def impl(self, value):
        self.threads.add(threading.get_ident())
        if value < 0:
            raise ArithmeticError(f"got {value}")
        return value


@pytest.fixture(scope="module")
def witnessed():
    witness = Elemwise(Witness())
    y = ss.fori_loop(0, 1, lambda i, s: witness(s), x)
    return pytensor.function([x], y, ss.mode("cpu", threads=3))


def test_results_and_sums_have_the_same_bits_for_any_number_of_threads():
    alone, *teams = map(roots, (1, 2, 7, 1000))
    for size in (0, 1, 2049, 50_000, 256 * 2048, X.size):
        y, total = alone(X[:size])
        close(y, np.sqrt(X[:size]))
        close(total, math.fsum(y))
        for function in teams:
            np.testing.assert_equal(function(X[:size]), [y, total])


def test_threads_share_the_rows_of_a_loop_along_an_axis_and_change_no_bit():
    a, b = pt.dmatrices("a", "b")
    outputs = [ss.special.softmax(a), ss.cumsum(pt.sin(a * b)).sum(), ss.cummax(b, axis=0)]
    values = np.random.default_rng(0).normal(size=(2, 300, 5000))
    one, three = (
        pytensor.function([a, b], outputs, ss.mode("cpu", threads=n))(*values) for n in (1, 3)
    )
    assert all(map(np.array_equal, one, three))
    close(three[0], scipy.special.softmax(values[0], 1), rtol=1e-12)


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_of_either_layout_reach_every_thread(axis):
    a, witness = pt.dmatrix("a"), Elemwise(Witness())
    y = ss.accumulate(lambda total, value: total + witness(value), 0, a, axis=axis)
    function = pytensor.function([a], y, ss.mode("cpu", threads=3))
    values = X[: 300 * 300].reshape(300, 300)
    Witness.threads.clear()
    close(function(values), values.cumsum(axis))
    assert len(Witness.threads) == 3


def test_only_much_work_is_shared(witnessed):
    for size, n_threads in ((3000, 1), (60_000, 3)):
        Witness.threads.clear()
        close(witnessed(X[:size]), X[:size])
        assert len(Witness.threads) == n_threads


def test_a_python_exception_is_that_of_the_first_failing_element(witnessed):
    values = X[:60_000].copy()
    values[[4000, 4100, 6200, 50_000]] = -1, -2, -3, -4
    for _ in range(5):
        with pytest.raises(ArithmeticError, match="got -1"):
            witnessed(values)
    close(witnessed(X[:30_000]), X[:30_000])


def test_a_failed_check_is_the_one_that_a_single_thread_meets():
    def early(s):
        return s

    def late(s):
        return s

    y = ss.while_loop(lambda s: s < 0, late, x, max_steps=1, on_max_steps="raise")
    y = ss.while_loop(lambda s: s > 2, early, y, max_steps=10_000, on_max_steps="raise")
    function = pytensor.function([x], y, ss.mode("cpu", threads=4))
    values = X.copy()
    values[300_000], values[310_000:] = 3, -1
    for _ in range(20):
        with pytest.raises(RuntimeError, match="early"):
            function(values)
    close(function(X), X)


def test_an_op_without_a_vector_form():
    y = ss.fori_loop(0, 2, lambda i, s: pt.j0(s), x)
    function = pytensor.function([x], y, ss.mode("cpu", threads=2))
    close(function(X), scipy.special.j0(scipy.special.j0(X)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_in_a_forked_process():
    function = roots(2)
    _, expected = function(X)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(function(X)[1]), daemon=True)
    child.start()
    assert results.get(timeout=60) == expected
    child.join()


def test_from_several_threads_without_the_gil():
    compiled = roots(3).vm.jit_fn
    free = numba.njit(lambda values: compiled(values), nogil=True)
    inputs = [X[start:] for start in range(16)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(free, inputs)), list(map(compiled, inputs)))


def test_from_a_warm_cache(tmp_path):
    script = """
import numpy as np, pytensor, pytensor.tensor as pt, scalarscan as ss
x = pt.dvector()
y = ss.fori_loop(0, 20, lambda i, s: s + s, x).sum()
f = pytensor.function([x], y, ss.mode("cpu", threads=2))
print(int(f(np.ones(10**6))), sum(f.vm.jit_fn.stats.cache_hits.values()))
"""
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    for hits in (0, 1):
        printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
        assert list(map(int, printed.split())) == [2**20 * 10**6, hits]


def test_explain_and_pickling():
    mode = pickle.loads(pickle.dumps(ss.mode("cpu", threads=5).excluding("scalarscan_hoist")))
    function = pytensor.function([x], ss.fori_loop(0, 3, lambda i, s: s + s, x), mode)
    restored = pickle.loads(pickle.dumps(function))
    assert re.search(r"up to 5 threads, one for every [\d,]+ elements", ss.explain(restored))
    close(restored(X), 8 * X)
    assert "thread" not in ss.explain(roots(1))


def test_inside_a_scan():
    def double(state):
        return ss.fori_loop(0, 1, lambda i, s: s + s, state)

    y = pytensor.scan(double, outputs_info=x, n_steps=3, return_updates=False)[-1]
    function = pytensor.function([x], y, ss.mode("cpu", threads=2))
    assert "up to 2 threads" in ss.explain(function)
    close(function(X), 8 * X)


def test_through_pymc():
    pm = pytest.importorskip("pymc")
    y = ss.fori_loop(0, 3, lambda i, s: s + s, x)
    [kernel] = kernels(pm.compile([x], y, mode=ss.mode("cpu", threads=2)))
    assert kernel.op.options.threads == 2


@pytest.mark.parametrize(
    ("target", "threads", "error", "message"),
    [
        ("cpu", 0, ValueError, "at least 1, got 0"),
        ("cpu", 2.0, TypeError, "must be an integer"),
        ("cpu", True, TypeError, "must be an integer"),
        ("cpu", None, TypeError, "must be an integer"),
        ("scan", 2, ValueError, "option of the 'cpu' target"),
    ],
)
def test_bad_thread_counts(target, threads, error, message):
    with pytest.raises(error, match=message):
        ss.mode(target, threads=threads)
