import pickle

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.tensor.elemwise import Elemwise

import scalarscan as ss
from tests.helpers import close, each, kernels, run


def doubling(until=True):
    s, limit = ps.float64("s"), ps.float64("limit")
    return ss.ScalarLoop([s], [2 * s + 1], [limit], until=s > limit if until else None)


def doubling_in_python(n_steps, s, limit):
    done = True
    for _ in range(n_steps):
        s, done = 2 * s + 1, s > limit
        if done:
            break
    return s, done


STEPS, START = np.array([0, 1, 3, 4, 50, -2]), np.array([1.0, 1, 1, 1, 0.5, 7])


def test_while_loop_tests_after_the_body(mode):
    n, s = pt.lvector("n"), pt.dvector("s")
    final, done = run(Elemwise(doubling())(n, s, 10.0), {n: STEPS, s: START}, mode)
    expected = each(doubling_in_python, STEPS, START, 10.0)
    close(final, expected[0])
    assert done.tolist() == expected[1].tolist() == [True, False, False, True, True, True]


def test_for_loop_and_its_gradient(mode):
    n, s = pt.lvector("n"), pt.dvector("s")
    y = Elemwise(doubling(until=False))(n, s, 10.0)
    value, slope = run([y, pt.grad(y.sum(), s)], {n: STEPS, s: START}, mode)
    close(value, each(doubling_in_python, STEPS, START, np.inf)[0])
    close(slope, 2.0 ** np.maximum(STEPS, 0))


def test_python_implementation_defines_the_meaning():
    for n, s in zip(STEPS, START, strict=True):
        assert doubling().impl(n, s, 10.0) == doubling_in_python(n, s, 10.0)


def test_for_and_while_with_one_inner_graph_stay_apart(mode):
    s, flag = ps.float64("s"), ps.bool("flag")
    for_op = ss.ScalarLoop([s, flag], [s + 1, s > 2])
    while_op = ss.ScalarLoop([s], [s + 1], [flag], until=s > 2)
    assert for_op.fgraph == while_op.fgraph
    assert for_op != while_op

    x = pt.dvector("x")
    outputs = [Elemwise(op)(10, x, np.False_)[0] for op in (for_op, while_op)]
    assert [y.tolist() for y in run(outputs, {x: [0.0]}, mode)] == [[10], [4]]


def test_members_may_swap_and_pass_through(mode):
    a, b, c = ps.int64("a"), ps.int64("b"), ps.int64("c")
    x = pt.lvector("x")
    results = run(Elemwise(ss.ScalarLoop([a, b, c], [b, a + b, c]))(10, x, 1, 7), {x: [0]}, mode)
    assert [y.tolist() for y in results] == [[55], [89], [7]]


def test_equal_loops_are_equal_and_survive_pickling():
    assert doubling() == doubling() == pickle.loads(pickle.dumps(doubling()))
    assert hash(doubling()) == hash(doubling())


def test_narrower_inputs_are_widened():
    x = pt.fvector("x")
    y = Elemwise(doubling(until=False))(np.int8(2), x, 0.0)
    assert run(y, {x: np.float32([1])}).tolist() == [7]


def test_constant_inputs_are_not_folded_in_python():
    y = Elemwise(doubling(until=False))(3, np.arange(4.0), 0.0)
    function = pytensor.function([], y)
    assert len(kernels(function)) == 1
    close(function(), 8 * np.arange(4.0) + 7)


s, t, n = ps.float32("s"), ps.float64("t"), ps.int32("n")


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ss.ScalarLoop([s], [s, s]), ValueError, "one update for each"),
        (lambda: ss.ScalarLoop([s], [s + t], [t]), TypeError, "float32 but its update is float64"),
        (lambda: ss.ScalarLoop([t], [t], until=t + 1), TypeError, "must be boolean"),
        (lambda: ss.ScalarLoop([t], [t + n]), ValueError, "uses n. Add it"),
        (lambda: ss.ScalarLoop([t], [t], [t]), ValueError, "listed twice"),
        (lambda: ss.ScalarLoop([pt.dscalar()], [t]), TypeError, "pytensor.scalar variables"),
        (lambda: ss.ScalarLoop([z := ps.complex128()], [z * z]), TypeError, "real and imaginary"),
        (lambda: Elemwise(ss.ScalarLoop([s], [s]))(2, pt.dvector()), TypeError, "does not fit"),
        (lambda: Elemwise(ss.ScalarLoop([s], [s]))(2.5, pt.fvector()), TypeError, "Input 0"),
    ],
)
def test_bad_input_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()
