"""What several Python threads may do with compiled functions."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import close, mode_for

THREADS, CALLS = 4, 60
x, a = pt.dvector("x"), pt.dscalar("a")


@pytest.fixture(autouse=True)
def _switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def at_once(call):
    """``call(thread, number)`` again and again in each thread. No two calls have one number."""
    start = threading.Barrier(THREADS)

    def work(thread):
        start.wait()
        return [call(thread, thread * CALLS + i) for i in range(CALLS)]

    with ThreadPoolExecutor(THREADS) as pool:
        return [result for results in pool.map(work, range(THREADS)) for result in results]


def values_for(number):
    return np.arange(5.0 + number % 7)[::-1] + number


def power(x, a):
    return ss.fori_loop(0, 3, lambda i, s: s * x, a)


@pytest.mark.parametrize("target", ["cpu", "scan", "jax"])
def test_each_thread_calls_a_function_of_its_own(target):
    outputs = [power(x, a), ss.fold(lambda s, e: s + e, a, x)]
    functions = [pytensor.function([x, a], outputs, mode_for(target)) for _ in range(THREADS)]

    def call(thread, number):
        values = np.arange(5.0) + number
        cubes, total = functions[thread](values, number)
        close(cubes, number * values**3)
        close(total, number + values.sum())

    at_once(call)


@pytest.mark.parametrize("target", ["cpu", "jax"])
def test_each_thread_calls_a_copy(target):
    function = pytensor.function([x, a], power(x, a), mode_for(target))
    copies = [function.copy() for _ in range(THREADS)]
    at_once(lambda thread, n: close(copies[thread](np.full(5, 2.0), n), np.full(5, 8.0 * n)))


@pytest.mark.parametrize("trust_input", [False, True])
def test_threads_share_one_gpu_function(cupy, trust_input):
    weights, groups = pytensor.shared(np.array([2.0, 3.0])), np.array([0, 1, 0])
    cubes = power(x, a)
    outputs = [cubes, cubes.sum(), pt.sort(x) * weights.max(), weights[groups].inc(x[:3])]
    function = pytensor.function([x, a], outputs, ss.mode("cuda"), trust_input=trust_input)

    def call(thread, number):
        values, is_on_device = values_for(number), thread % 2 == 1
        results = function(
            cupy.asarray(values) if is_on_device else values, a=np.array(1.0 * number)
        )
        assert all(isinstance(y, cupy.ndarray) == is_on_device for y in results)
        expected = [number * values**3, number * (values**3).sum(), 3 * values[::-1]]
        expected.append([2 + values[0] + values[2], 3 + values[1]])
        for got, want in zip(results, expected, strict=True):
            close(got.get() if is_on_device else got, want)

    at_once(call)


def test_threads_share_one_gpu_function_on_streams_of_their_own():
    cuda, cupy = mode_for("cuda"), pytest.importorskip("cupy")
    outputs = [ss.cumsum(x * a), ss.special.logsumexp(x * 0 + a), power(x, a).sum()]
    function = pytensor.function([x, a], outputs, cuda)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(THREADS)]

    def call(thread, number):
        size = 300_000 + number
        with streams[thread]:
            sums, total, cubes = function(cupy.full(size, 2.0), number)
            close(sums.get(), 2.0 * number * np.arange(1, size + 1))
            close(total.get(), number + np.log(size))
            close(cubes.get(), 8.0 * number * size)

    at_once(call)


def test_an_error_of_a_gpu_function_stays_in_its_thread(cupy):
    halved = ss.while_loop(lambda s: s > 1, lambda s: s / 2, x, max_steps=3, on_max_steps="raise")
    function = pytensor.function([x, a], halved * a, ss.mode("cuda"))

    def call(thread, number):
        if thread == 0:
            with pytest.raises(RuntimeError, match="max_steps"):
                function([100.0], number)
        elif thread == 1:
            with pytest.raises(TypeError, match="Missing input: a"):
                function([100.0])
        else:
            close(function([3.0], number), [0.75 * number])

    at_once(call)


def test_calls_of_a_gpu_function_with_updates_take_turns(cupy):
    counts = pytensor.shared(np.zeros(40))
    function = pytensor.function([], counts.max(), ss.mode("cuda"), updates={counts: counts + 1})
    assert sorted(at_once(lambda thread, number: function())) == list(range(THREADS * CALLS))
    close(counts.get_value(), np.full(40, THREADS * CALLS))


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda function: pickle.loads(pickle.dumps(function))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_threads_share_a_duplicate_of_a_gpu_function(cupy, duplicate):
    function = duplicate(pytensor.function([x, a], power(x, a), ss.mode("cuda")))
    at_once(lambda thread, n: close(function(values_for(n), n), n * values_for(n) ** 3))
