"""On the CPU the members of a batch of whole loops share vectors and threads."""

import re
import threading

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.elemwise import Elemwise

import scalarscan as ss
from tests.arrays.test_loops import slopes
from tests.helpers import close, peak_bytes
from tests.targets.test_threads import Witness

pytestmark = pytest.mark.float64


def step(x, symbol, shared, own, xp):
    """Each member has a matrix, indices and pivots of its own."""
    return xp.linalg.solve(own, xp.tanh(shared @ x)) + shared[:, symbol]


def exact(shared, owns, symbols):
    def last(own, row):
        x = np.ones(len(shared))
        for symbol in row:
            x = step(x, symbol, shared, own, np)
        return x

    return np.reshape(list(map(last, owns, symbols)), owns.shape[:2])


@pytest.fixture(scope="module")
def functions():
    """The last states and their gradient, on one thread and on three."""
    shared, owns, symbols = pt.dmatrix(), pt.dtensor3(), pt.lmatrix()

    def last(own, row):
        start = pt.ones(shared.shape[0], "float64")
        return ss.fold(lambda x, i: step(x, i, shared, own, pt), start, row, elementwise=False)

    x = pt.vectorize(last, "(n,n),(t)->(n)")(owns, symbols)
    inputs, outputs = [shared, owns, symbols], [x, *pt.grad((x**2).sum(), [shared, owns])]
    return [pytensor.function(inputs, outputs, ss.mode("cpu", threads=n)) for n in (1, 3)]


def operands(rng, n_members, n, n_steps):
    owns = rng.normal(size=(n_members, n, n)) / n + 2 * rng.permutation(np.eye(n))
    owns[::3] = owns[::3, ::-1]
    return rng.normal(size=(n, n)) / n, owns, rng.integers(-n, n, (n_members, n_steps))


@pytest.mark.parametrize(("n_members", "n"), [(0, 2), (1, 7), (8, 1), (19, 3), (9, 9), (9, 21)])
def test_members_in_groups_and_left_over(functions, n_members, n, rng):
    shared, owns, symbols = values = operands(rng, n_members, n, 3)
    x, in_shared, in_owns = functions[0](*values)
    close(x, exact(*values), 1e-11, 1e-13)
    moves = rng.normal(size=shared.shape), rng.normal(size=owns.shape)
    expected = slopes(
        lambda h: (exact(shared + h[0] * moves[0], owns + h[1] * moves[1], symbols) ** 2).sum(),
        np.zeros(2),
    )
    close(np.array([(in_shared * moves[0]).sum(), (in_owns * moves[1]).sum()]), expected, 1e-10)
    assert "or across a batch" in ss.explain(functions[0])


@pytest.mark.parametrize(("n_members", "n", "n_steps"), [(3, 2, 1), (805, 4, 50), (131, 40, 4)])
def test_threads_change_no_bit(functions, n_members, n, n_steps, rng):
    """The last of these adds up its gradient in three waves."""
    shared, owns, symbols = values = operands(rng, n_members, n, n_steps)
    alone, team = (function(*values) for function in functions)
    np.testing.assert_equal(team, alone)
    terms = (functions[0](shared, owns[[i]], symbols[[i]])[1] for i in range(n_members))
    close(team[1], sum(terms), 1e-9, 1e-11)
    assert "up to 3 threads" in ss.explain(functions[1])


def test_a_bad_index_of_any_member_raises(functions, rng):
    shared, owns, symbols = operands(rng, 805, 4, 50)
    for function in functions:
        for member in (0, 403, 804):
            bad = symbols.copy()
            bad[member, 20] = 4
            with pytest.raises(IndexError, match="out of bounds"):
                function(shared, owns, bad)


def test_the_terms_of_a_sum_are_not_all_kept(functions, rng):
    """Python's tracing takes the GIL whenever a thread allocates."""
    values = operands(rng, 600, 40, 1)
    assert peak_bytes(functions[1], *values)[0] < 1.5 * values[1].nbytes


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_threads_take_members_with_their_own_numbers_of_steps():
    def halved(x):
        halve = lambda x: Elemwise(Witness())(x) / 2  # noqa: E731
        return ss.while_loop(lambda x: abs(x).sum() > 1, halve, x, elementwise=False)

    xs, values = pt.dmatrix(), np.outer(np.arange(1.0, 400), [1, 1])
    function = pytensor.function(
        [xs], pt.vectorize(halved, "(n)->(n)")(xs), ss.mode("cpu", threads=3)
    )
    Witness.threads.clear()
    close(function(values), values / 2 ** np.ceil(np.log2(2 * values)))
    assert Witness.threads - {threading.get_ident()}
    values[[200, 390], 0] = -7, -9
    with pytest.raises(ArithmeticError, match=re.escape("got -7.0")):
        function(values)


def test_threads_store_traces_whose_shape_only_the_steps_know(rng):
    def step(x):
        return x[::-1], x[: (x @ x > 0) + 1]

    v, batch, values = pt.dvector(), pt.dmatrix(), rng.normal(size=(500, 3))
    with ss.enable():
        parts = pytensor.scan(step, None, [v, None], n_steps=400, return_updates=False)[1]
        each = vectorize_graph(parts, {v: batch})
        function = pytensor.function([batch], each, ss.mode("cpu", threads=3))
    close(function(values), np.stack([values[:, :2], values[:, :0:-1]] * 200, axis=1))
    assert "up to 3 threads" in ss.explain(function)
    values[400] = 0
    with pytest.raises(ValueError, match="do not match"):
        function(values)


@pytest.mark.parametrize("mode", ["NUMBA", "FAST_COMPILE"])
def test_an_empty_inner_batch_has_gradients_of_the_right_shapes(mode):
    def last(x, ys):
        return ss.fold(lambda x, y: pt.tanh(x + y), x, ys, elementwise=False).sum()

    xs, ys = pt.tensor(dtype="float64", shape=(None, 1, None)), pt.dmatrix()
    cost = pt.vectorize(last, "(n),(t)->()")(xs, ys).sum()
    function = pytensor.function([xs, ys], pt.grad(cost, [xs, ys]), mode)
    in_xs, in_ys = function(np.ones((2, 1, 3)), np.ones((0, 4)))
    close(in_xs, np.zeros((2, 1, 3)))
    assert in_ys.shape == (0, 4)


def test_a_group_may_store_a_state_with_no_entries():
    def states(x, ys):
        return ss.accumulate(lambda x, y: x + y, x, ys, axis=0, elementwise=False)

    xs, ys = pt.tensor(dtype="float64", shape=(None, 0, None)), pt.dmatrix()
    each = pt.vectorize(states, "(m,n),(t)->(t,m,n)")(xs, ys)
    function = pytensor.function([xs, ys], each, ss.mode("cpu"))
    assert function(np.ones((9, 0, 3)), np.ones((9, 2))).shape == (9, 2, 0, 3)
