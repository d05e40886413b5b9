"""Loops over arrays in whole graphs under ``ss.mode("cuda")``."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from benchmarks import filters
from scalarscan.arrays import unroll
from scalarscan.targets.cuda import routine
from tests.arrays.test_loops import MATRIX, VECTOR, operands, slopes
from tests.arrays.test_operations import check, in_a_loop
from tests.helpers import close, kernels

pytestmark = pytest.mark.float64


@pytest.mark.parametrize("group", ["indices"])
def test_ops_on_whole_arrays(group, cupy, rng, monkeypatch):
    """Every Op is read as the same few statements, which one group has all of."""
    monkeypatch.setattr(unroll, "MAX_OTHER_ENTRIES", 0)
    function = pytensor.function(*in_a_loop(group, 5), mode=ss.mode("cuda"))
    assert "runs on the host" not in ss.explain(function)
    check(group, function, 5, rng)


def test_a_batch_and_its_gradient_have_a_thread_for_each_member(cupy, rng, monkeypatch):
    def last(ys):
        return ss.fold(lambda x, y: pt.tanh(a @ x) + y, ys[0], ys, axis=0, elementwise=False)

    def exact(a):
        x = rows[:, 0]
        for y in rows.swapaxes(0, 1):
            x = np.tanh(x @ a.T) + y
        return x

    a, ys = pt.matrix(), pt.tensor3()
    x = pt.vectorize(last, "(t,n)->(n)")(ys)
    function = pytensor.function([a, ys], [x, pt.grad((x**2).sum(), a)], mode=ss.mode("cuda"))
    report = ss.explain(function)
    assert report.count("a thread for each member") == 2
    assert "to the host" not in report
    for shape, room in [((300, 4, 2), 2**32), ((300, 1, 2), 2**12), ((0, 3, 2), 0)]:
        monkeypatch.setattr(routine, "MAX_SCRATCH_BYTES", room)
        rows = rng.normal(size=shape[::-1]).T
        value, gradient = function(MATRIX, rows)
        close(value, exact(MATRIX), 1e-12, 1e-14)
        close(gradient, slopes(lambda a: (exact(a) ** 2).sum(), MATRIX), 1e-11)


def test_explain_says_why_a_loop_runs_on_the_host(cupy):
    a, v = operands(None)
    x = ss.while_loop(lambda x: x @ x > 0.5, lambda x: a @ x, v, elementwise=False)
    function = pytensor.function([a, v], x, ss.mode("cuda"))
    assert "in one thread" in ss.explain(function)
    close(function(MATRIX, VECTOR / 10), VECTOR / 10)
    report = ss.explain(pytensor.function([a, v], pt.grad(x[0], a), ss.mode("cuda")))
    assert "it runs on the host, as it has an array whose size depends on values" in report


def test_small_filters_and_their_gradient_stay_on_the_device(cupy):
    workload = filters.small_filters(size=3000)
    name, ours = next(iter(workload.contenders.items()))
    workload.check(name, ours.bind(function := ours.build())())
    assert "to the host" not in ss.explain(function)
    assert len(kernels(function)) <= 4
