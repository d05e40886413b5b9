"""Steps that are easy to get wrong, against NumPy and against PyTensor without `enable`."""

import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import disconnected_grad, grad_clip, zero_grad
from pytensor.graph.replace import vectorize_graph
from pytensor.raise_op import Assert

import scalarscan as ss
from tests.helpers import close, compiled, run, scans_left

pytestmark = pytest.mark.float64
MATRIX = np.array([[0.5, 0.1, 0.2], [-0.3, 0.4, 0.1], [0.2, 0.2, 0.7]])
VECTOR = np.array([1.0, -2.0, 0.5])
PYTHON = ss.mode("scan").excluding("BlasOpt")
#: The static length of the arrays, which decides whether they are unrolled.
lengths = pytest.mark.parametrize("n", [3, None])


def fori_loop(*arguments):
    return ss.fori_loop(*arguments, elementwise=False)


def check_scan(step, n, matrix=MATRIX, vector=VECTOR, *, is_taken_over=True):
    a, v = pt.matrix(shape=(n, n)), pt.vector(shape=(n,))

    def outputs():
        y = pt.logsumexp(pytensor.scan(step, pt.arange(3), v, a, return_updates=False)[-1])
        return [y, *pt.grad(y, [a, v])]

    with np.errstate(all="ignore"):
        expected = compiled([a, v], outputs(), PYTHON)(matrix, vector)
    if not all(np.isfinite(each).all() for each in expected):
        pytest.skip("this release of PyTensor gives NaN itself")
    with ss.enable():
        ours = outputs()
        assert bool(scans_left(ours)) != is_taken_over
        mode = None if is_taken_over else PYTHON
        for got, want in zip(compiled([a, v], ours, mode)(matrix, vector), expected, strict=True):
            close(got, want, 1e-10, 1e-14)


@lengths
def test_a_scan_keeps_the_gradients_that_its_step_stops(n):
    check_scan(lambda i, x, a: a @ disconnected_grad(x) + zero_grad(a @ x) * x, n)


def test_a_scan_that_clips_a_gradient_is_left_alone():
    check_scan(lambda i, x, a: a @ grad_clip(x, -0.01, 0.01), 3, is_taken_over=False)


def test_a_gradient_through_tensors_whose_shapes_change_from_step_to_step():
    check_scan(lambda i, x, a: x + pt.exp(x[: i + 1]) @ a[: i + 1], 3)


@lengths
def test_a_chain_with_states_that_it_cannot_reach_has_a_gradient(n):
    moves = np.where(np.tri(3, k=-1), -np.inf, MATRIX)
    start = np.array([-np.inf, 0, -np.inf])
    check_scan(lambda i, x, a: pt.logsumexp(x[:, None] + a, axis=0), n, moves, start)


def test_the_shape_of_a_trace_that_only_the_steps_know():
    v, batch = pt.vector(), pt.matrix()

    def step(x):
        return x[::-1], x[: x.argmax() * 0 + (x @ x > 0) + 1]

    with ss.enable():
        parts = pytensor.scan(step, None, [v, None], n_steps=2, return_updates=False)[1]
        got = run(vectorize_graph(parts, {v: batch}), {batch: MATRIX})
    close(got, np.stack([MATRIX[:, :2], MATRIX[:, :0:-1]], axis=1))


def test_values_and_indices_are_broadcast_at_run_time_as_in_pytensor():
    a, w, i, j = pt.matrix(), pt.vector(), pt.lvector(), pt.lvector()
    result = fori_loop(0, 1, lambda _, x: x[1:].inc(w)[i, j].inc(w) + x[i, j].sum(), a)
    function = compiled([a, w, i, j], result)
    for values, rows, columns in [([1.0], [0], [1, 2, 1]), (VECTOR, [0, 1, 1], [2])]:
        expected = MATRIX + MATRIX[rows, columns].sum()
        expected[1:] += values
        np.add.at(expected, (rows, columns), values)
        close(function(MATRIX, values, rows, columns), expected)
    for values, rows in [([1.0, 2], [0]), ([1.0], [0, 1])]:
        with pytest.raises(ValueError, match="do not match"):
            function(MATRIX, values, rows, [0, 1, 2])


def test_a_single_step_is_not_broadcast():
    rows = pt.matrix(shape=(None, 3))
    total = ss.fold(
        lambda s, x: s + x[0] * x[1], VECTOR, (pt.ones(1), rows), axis=0, elementwise=False
    )
    with pytest.raises(ValueError, match="need as many steps"):
        run(total, {rows: MATRIX})


def test_a_check_of_no_entries_raises():
    v = pt.vector()
    x = fori_loop(0, 1, lambda i, x: x + Assert("is negative")(x[:i], x[1] > 0).sum(), v)
    with pytest.raises(AssertionError, match="is negative"):
        run(x, {v: VECTOR})


@lengths
def test_an_index_into_equal_entries_is_checked(n):
    v, indices = pt.vector(shape=(n,)), pt.lvector()
    x = ss.fold(lambda x, i: x + pt.ones_like(x)[i], v, indices, elementwise=False)
    with pytest.raises(IndexError, match="out of bounds"):
        run(x, {v: VECTOR, indices: [3]})


def test_a_size_that_overflows_raises():
    def body(i, x):
        return x + (pt.arange(n)[:, None] * pt.arange(n) * x[0]).cumsum(0)[i, i]

    v, n = pt.vector(), pt.lscalar()
    function = compiled([v, n], fori_loop(0, 1, body, v))
    for length in (2**32, 2**62):
        with pytest.raises(ValueError, match="larger than any memory"):
            function(VECTOR, length)


def test_a_slice_with_a_huge_step():
    v = pt.vector()
    x = fori_loop(0, 1, lambda i, x: x * x[1 :: sys.maxsize].sum() + x[:: -sys.maxsize].sum(), v)
    close(run(x, {v: VECTOR}), VECTOR * VECTOR[1] + VECTOR[2])


@pytest.mark.filterwarnings("ignore:.*rng")
def test_an_arm_cannot_draw():
    v = pt.vector()
    with pytest.raises(TypeError, match="`if_true` of cond draws random numbers"):
        ss.cond(v[0] > 0, lambda: pt.random.normal(v), lambda: v, elementwise=False)
