"""Bodies follow one rule for dtypes under every PyTensor, and other graphs keep their own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.elemwise import Elemwise

import scalarscan as ss
from tests.helpers import close, run

pytestmark = pytest.mark.float64


def dtypes_of_numbers():
    """PyTensor 3.3 by itself gives another answer than 3.4 for each of these."""
    return [var.dtype for var in (pt.constant(2), pt.log(2), pt.fscalar() * 0.1)]


def test_numbers_in_a_body_are_weak_and_keep_their_precision():
    seen = []

    def body(i, s):
        seen.append(dtypes_of_numbers())
        return s + pt.log(2) + pt.sqrt(3) + pt.constant(100) * 100

    x = pt.dvector("x")
    close(run(ss.fori_loop(0, 1, body, x), {x: np.zeros(1)}), [np.log(2) + np.sqrt(3) + 1e4])
    assert seen[0] == ["int64", "float64", "float32"]


@pytest.mark.parametrize(
    "function",
    [pt.logaddexp, pt.special.xlogy, pt.special.xlog1py, pt.special.betaln, pt.maximum, pt.arctan2],
)
def test_pytensors_functions_keep_float32(function):
    x = pt.fvector("x")
    assert ss.fori_loop(0, 2, lambda i, s: function(s, x) + function(s, 2), x).dtype == "float32"


def test_a_body_that_raises_leaves_pytensor_as_it_was():
    before = dtypes_of_numbers(), pytensor.config.cast_policy, vars(Elemwise)["make_node"]
    with pytest.raises(ZeroDivisionError):
        ss.fori_loop(0, 3, lambda i, s: 1 / 0, pt.dvector())
    assert (dtypes_of_numbers(), pytensor.config.cast_policy, vars(Elemwise)["make_node"]) == before


def test_overlapping_traces_change_nothing_for_another_thread():
    """The trace that begins first also ends first, so that they do not nest."""
    before = dtypes_of_numbers(), vars(Elemwise)["make_node"]

    def trace(entered, resume):
        seen = []

        def body(i, s):
            entered.set()
            resume.wait()
            seen.append(dtypes_of_numbers())
            return s

        ss.fori_loop(0, 3, body, pt.dvector())
        return seen[0]

    with ThreadPoolExecutor(2) as pool:
        traces = []
        for _ in range(2):
            entered, resume = threading.Event(), threading.Event()
            traces.append((pool.submit(trace, entered, resume), resume))
            entered.wait(60)
        meanwhile = dtypes_of_numbers()
        inside = []
        for future, resume in traces:
            resume.set()
            inside.append(future.exception() or future.result())

    assert inside == [["int64", "float64", "float32"]] * 2
    assert meanwhile == before[0]
    assert (dtypes_of_numbers(), vars(Elemwise)["make_node"]) == before
