"""The constructs with ``elementwise=False``, unrolled and whole, against NumPy loops."""

import sys
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import hessian
from pytensor.graph.replace import vectorize_graph
from scipy import linalg, stats

import scalarscan as ss
from tests.helpers import close, compiled, kernels, mode_for, peak_bytes, run

pytestmark = pytest.mark.float64
MATRIX = np.array([[0.5, -0.3], [0.2, 0.9]])
VECTOR = np.array([1.0, -2.0])


@pytest.fixture(params=["unrolled", "any shape"])
def n(request):
    """The static length of the arrays, which decides how the loop is compiled."""
    return 2 if request.param == "unrolled" else None


def operands(n):
    return pt.matrix("a", shape=(n, n)), pt.vector("v", shape=(n,))


def slopes(function, x):
    """The gradient of a real function that NumPy can evaluate at complex numbers."""
    steps = 1e-30j * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([function(x + step).imag * 1e30 for step in steps], x.shape)


def test_fori_loop(n, mode):
    def body(i, x, a, xp):
        return xp.tanh(a @ x) + x[i % 2] / i

    def exact(a, x):
        for i in range(2, 7):
            x = body(i, x, a, np)
        return x

    a, v = operands(n)
    x = ss.fori_loop(2, 7, lambda i, x: body(i, x, a, pt), v, elementwise=False)
    got = run([x, *pt.grad(x @ x, [a, v])], {a: MATRIX, v: VECTOR}, mode)
    close(got[0], exact(MATRIX, VECTOR))
    close(got[1], slopes(lambda a: (exact(a, VECTOR) ** 2).sum(), MATRIX), 1e-12)
    close(got[2], slopes(lambda v: (exact(MATRIX, v) ** 2).sum(), VECTOR), 1e-12)


def test_while_loop(n, mode):
    def exact(a, x):
        while (x @ x).real > 0.5:
            x = a @ x
        return x

    a, v = operands(n)
    x = ss.while_loop(lambda x: x @ x > 0.5, lambda x: a @ x, v, max_steps=20, elementwise=False)
    function = compiled([a, v], [x, pt.grad(x.sum(), a)], mode)
    for start in (VECTOR, VECTOR / 10):
        value, gradient = function(MATRIX, start)
        close(value, exact(MATRIX, start))
        close(gradient, slopes(lambda a, x=start: exact(a, x + 0j).sum(), MATRIX), 1e-12)
    assert all(np.isnan(result).all() for result in function(np.eye(2), VECTOR))


def test_the_states_for_a_gradient_grow_with_the_steps_that_are_taken():
    a, v = operands(None)
    _, x = ss.while_loop(
        lambda state: state[0] < 1000,
        lambda state: (state[0] + 1, a @ state[1]),
        (0, v),
        max_steps=sys.maxsize,
        elementwise=False,
    )
    turn = linalg.expm([[0, 0.1], [-0.1, 0]])
    expected = slopes(lambda a: (np.linalg.matrix_power(a, 1000) @ VECTOR)[0], turn)
    close(run(pt.grad(x[0], a), {a: turn, v: VECTOR}), expected, 1e-10)


class State(NamedTuple):
    x: object
    before: object
    total: object


@pytest.mark.parametrize("reverse", [False, True])
def test_fold_and_accumulate(n, mode, reverse, rng):
    def step(state, x, a):
        row, scale = x
        return State(a @ state.before * scale + row, state.x, state.total + state.x @ row)

    def exact(a, rows):
        states = [State(VECTOR, 0 * VECTOR, 0)]
        for x in list(zip(rows.T, scales, strict=True))[:: -1 if reverse else 1]:
            states.append(step(states[-1], x, a))
        return states[-1], np.stack([each.x for each in states[1:]][:: -1 if reverse else 1], -1)

    def cost(final, states):
        return final.total + (states**2).sum()

    (a, v), xs = operands(n), (pt.matrix(shape=(n, None)), pt.vector())
    rows, scales = rng.normal(size=(2, 5)), rng.normal(size=5)
    arguments = lambda state, x: step(state, x, a), State(v, pt.zeros_like(v), 0), xs
    final = ss.fold(*arguments, reverse=reverse, elementwise=False)
    states = ss.accumulate(*arguments, reverse=reverse, elementwise=False).x
    outputs = [final.x, states, *pt.grad(cost(final, states), [a, xs[0]])]
    function = compiled([a, v, *xs], outputs, mode)

    got = function(MATRIX, VECTOR, rows, scales)
    close(got[0], exact(MATRIX, rows)[0].x)
    close(got[1], exact(MATRIX, rows)[1])
    close(got[2], slopes(lambda a: cost(*exact(a, rows)), MATRIX), 1e-12)
    close(got[3], slopes(lambda rows: cost(*exact(MATRIX, rows)), rows), 1e-12)
    empty = function(MATRIX, VECTOR, rows[:, :0], scales[:0])
    for result, expected in zip(empty, [VECTOR, rows[:, :0], 0 * MATRIX, rows[:, :0]], strict=True):
        close(result, expected)


@pytest.mark.parametrize("construct", ["fori_loop", "fold"])
def test_hessian(n, construct):
    """With ``x = a**3 @ v``, the cost ``x @ x`` is a quadratic form in `v`."""
    a, v = operands(n)
    if construct == "fold":
        x = ss.fold(lambda x, _: a @ x, v, np.zeros(3), elementwise=False)
    else:
        x = ss.fori_loop(0, 3, lambda _, x: a @ x, v, elementwise=False)
    cube = np.linalg.matrix_power(MATRIX, 3)
    mixed = pt.grad(pt.grad(x @ x, v)[0], a)
    got = run([hessian(x @ x, v), mixed], {a: MATRIX, v: VECTOR})
    close(got[0], 2 * cube.T @ cube, 1e-12)
    power = np.linalg.matrix_power
    close(got[1], slopes(lambda a: 2 * (power(a, 3).T @ power(a, 3) @ VECTOR)[0], MATRIX), 1e-12)


def test_cond_leaves_the_other_arm_alone(n, mode):
    (a, v), i = operands(n), pt.lscalar()
    y = ss.cond(i < 2, lambda: pt.sqrt(a[i] + v), lambda: a @ v, elementwise=False)
    function = compiled([a, v, i], [y, pt.grad(y.sum(), v)], mode)
    value, gradient = function(MATRIX, VECTOR, 5)
    close(value, MATRIX @ VECTOR)
    close(gradient, MATRIX.sum(0))
    value, gradient = function(MATRIX, VECTOR**2, 1)
    close(value, np.sqrt(MATRIX[1] + VECTOR**2))
    close(gradient, 0.5 / value)


def test_each_member_of_a_batch_takes_its_own_steps(n, mode, rng):
    def power(a, v, count):
        return ss.fori_loop(0, count, lambda _, x: a @ x, v, elementwise=False)

    a, v, count = pt.matrix(shape=(n, n)), pt.tensor3(shape=(None, 1, n)), pt.lvector()
    x = pt.vectorize(power, "(n,n),(n),()->(n)")(a, v, count)
    vectors, counts = rng.normal(size=(2, 1, 2)), np.array([3, 0, 1])
    powers = np.array([np.linalg.matrix_power(MATRIX, k) for k in counts])
    close(
        run(x, {a: MATRIX, v: vectors, count: counts}, mode), (powers @ vectors[..., None])[..., 0]
    )


def test_a_batch_of_small_loops_is_one_kernel(rng):
    def last(a, ys):
        return ss.fold(lambda x, y: a @ x + y, pt.zeros(2), ys, axis=0, elementwise=False)

    a, ys = pt.tensor3(shape=(None, 2, 2)), pt.tensor3(shape=(None, None, 2))
    function = pytensor.function([a, ys], pt.vectorize(last, "(n,n),(t,n)->(n)")(a, ys))
    matrices, rows = rng.normal(size=(50, 2, 2)), rng.normal(size=(50, 2, 2))
    close(function(matrices, rows), (matrices @ rows[:, 0, :, None])[..., 0] + rows[:, 1], 1e-12)
    assert len(kernels(function)) == 1


def test_loops_nest(n, rng):
    """The step holds an elementwise loop, a loop along an axis and another loop over arrays."""
    (a, v), ys = operands(n), pt.matrix(shape=(None, n))

    def step(x, y):
        squared = ss.fori_loop(0, 2, lambda _, total: total * y, 1.0)
        twice = ss.fori_loop(0, 2, lambda _, z: a @ z, x, elementwise=False)
        return twice + ss.accumulate(lambda total, z: total / 2 + z * z, 0.0, x * squared)

    def exact(a):
        x = VECTOR
        for y in rows:
            z = (x * y**2) ** 2
            x = a @ a @ x + np.array([z[0], z[0] / 2 + z[1]])
        return x

    rows, x = rng.uniform(size=(3, 2)), ss.fold(step, v, ys, axis=0, elementwise=False)
    value, gradient = run([x, pt.grad(x.sum(), a)], {a: MATRIX, v: VECTOR, ys: rows})
    close(value, exact(MATRIX))
    close(gradient, slopes(lambda a: exact(a).sum(), MATRIX), 1e-12)


def with_look_ups(a, x, indices):
    """Its elementwise loops look up a closed-over matrix, and the state."""

    def step(x, row):
        stepped = ss.fori_loop(0, 2, lambda i, z: z * a[i, row] + x[row], 1.0)
        return ss.accumulate(lambda z, j: z * x[j] + a.T[j, 0], 0.5, row) + stepped

    return ss.fold(step, x, indices, axis=0, elementwise=False)


def test_elementwise_loops_in_a_step_look_up_tables(mode):
    def exact(a, x):
        for row in rows:
            first = 0.5 * x[row[0]] + a[0, row[0]]
            stepped = (a[0, row] + x[row]) * a[1, row] + x[row]
            x = np.array([first, first * x[row[1]] + a[0, row[1]]]) + stepped
        return x.sum()

    def gradient(a):
        return slopes(lambda a: exact(a, VECTOR), a)

    (a, v), rows = operands(2), np.array([[1, 0], [-1, -1], [0, 1]])
    total = with_look_ups(a, v, rows).sum()
    in_a, in_v = pt.grad(total, [a, v])
    got = run([total, in_a, in_v, pt.grad((in_a * MATRIX).sum(), a)], {a: MATRIX, v: VECTOR}, mode)
    close(got[0], exact(MATRIX, VECTOR))
    close(got[1], gradient(MATRIX), 1e-12)
    close(got[2], slopes(lambda v: exact(MATRIX, v), VECTOR), 1e-12)
    close(got[3], (gradient(MATRIX * (1 + 1e-5)) - gradient(MATRIX * (1 - 1e-5))) / 2e-5, 1e-7)


def test_a_look_up_of_an_elementwise_loop_in_a_step_is_checked(mode):
    (a, v), indices = operands(None), pt.lmatrix()
    function = compiled([a, v, indices], with_look_ups(a, v, indices), mode)
    close(function(np.eye(2), VECTOR, [[0, 1]]), [2.5, -7])
    for index in (2, -3, 2**62):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            function(MATRIX, VECTOR, [[0, 1], [0, index]])


def test_a_value_keeps_only_its_state(n):
    (a, v), count = operands(n), pt.lscalar()
    x = ss.fori_loop(0, count, lambda _, x: a @ x + 1, v, elementwise=False)
    peak, value = peak_bytes(compiled([a, v, count], x), MATRIX, VECTOR, 1_000_000)
    close(value, np.linalg.solve(np.eye(2) - MATRIX, np.ones(2)))
    assert peak < 20_000


def test_an_index_out_of_range_raises(n, kernel_mode):
    (a, v), indices = operands(n), pt.lvector()
    x = ss.fold(lambda x, i: x[i].inc(a[i] @ x), v, indices, elementwise=False)
    function = compiled([a, v, indices], x, kernel_mode)
    close(function(MATRIX, VECTOR, [-1]), [1, -2 + MATRIX[1] @ VECTOR])
    for index in (2, -3, 2**62):
        with pytest.raises(IndexError, match="out of bounds"):
            function(MATRIX, VECTOR, [0, index])


def test_a_step_checks_a_parameter_that_all_steps_share(n):
    pm = pytest.importorskip("pymc")
    v, sigma, ys = operands(n)[1], pt.scalar(), np.arange(3.0)

    def step(total, y):
        return total + pm.logp(pm.Normal.dist(v, sigma), y).sum()

    function = pm.compile([v, sigma], ss.fold(step, 0.0, ys, elementwise=False))
    close(function(VECTOR, 2), stats.norm.logpdf(ys[:, None], VECTOR, 2).sum())
    assert function(VECTOR, -2) == -np.inf


def test_a_factor_or_solve_that_fails_is_nan(n):
    a, v = operands(n)

    def step(i, state):
        b = a * (i + 1)
        return pt.linalg.cholesky(b), pt.linalg.solve(b, v), pt.linalg.solve(b, v, assume_a="pos")

    function = compiled([a, v], ss.fori_loop(0, 1, step, (a, v, v), elementwise=False))
    assert all(np.isnan(result).all() for result in function(np.ones((2, 2)), VECTOR))
    factor, general, positive = function(np.diag([1.0, -1]), VECTOR)
    assert np.isnan(factor).all() and np.isnan(positive).all()
    close(general, [1, 2])


def test_a_singular_matrix_has_the_slopes_of_its_determinant():
    a, _ = operands(2)
    det = ss.fori_loop(0, 1, lambda i, _: pt.linalg.det(a + i), 0.0, elementwise=False)
    value, gradient = run([det, pt.grad(det, a)], {a: np.array([[0.0, 2], [0, 3]])})
    assert value == 0
    close(gradient, [[3, 0], [-2, 0]], atol=1e-15)


def test_shapes_that_turn_out_not_to_match_raise():
    (a, v), ys = operands(None), pt.vector()
    x = ss.fold(lambda x, y: a @ x + y[0] * y[1], v, (ys, v), elementwise=False)
    function = compiled([a, v, ys], x)
    for matrix, steps in [(np.ones((3, 2)), 2), (np.ones((2, 3)), 2), (MATRIX, 3)]:
        with pytest.raises(ValueError, match=r"shapes of two arrays .* do not match"):
            function(matrix, VECTOR, np.ones(steps))


def test_a_python_number_takes_the_dtype_of_the_rows():
    ys = pt.matrix(dtype="float32")
    total, count = ss.fold(lambda s, y: (s[0] + y @ y, s[1] + 1), (0.0, 0), ys, elementwise=False)
    assert (total.dtype, count.dtype) == ("float32", "int64")


def test_a_constant_from_outside_can_be_differentiated_in(n):
    a, v = pt.constant(np.eye(2)), operands(n)[1]
    x = ss.fori_loop(0, 1, lambda _, x: a @ x, v, elementwise=False)
    close(run(pt.grad(x[0], a), {v: VECTOR}), [VECTOR, [0, 0]])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda v: (0, 3, lambda i, x: x[1:], v),
            ValueError,
            r"shape of state from \(2,\) to \(1,\)",
        ),
        (lambda v: (0, 3, lambda i, x: v @ x, 0.0), TypeError, "`@`. With elementwise=False a mem"),
        (lambda v: (0, 3, lambda i, x: x + v, 0.0), ValueError, "give `init` the shape"),
        (
            lambda v: (0, 3, lambda i, x: pt.sort(x), v),
            TypeError,
            "`body` of fori_loop applies `Sort",
        ),
        (lambda v: (0, 3, lambda i, x: pt.random.normal(x), v), TypeError, "draws random numbers"),
        (lambda v: (0, 3, lambda i, x: x * x[x > 0].sum(), v), TypeError, "by a mask"),
        (lambda v: (0, pt.lvector(), lambda i, x: x, v), TypeError, "`upper` .* pt.vectorize"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*rng")
def test_bad_steps_are_refused_when_they_are_built(build, error, message):
    with pytest.raises(error, match=message):
        ss.fori_loop(*build(operands(2)[1]), elementwise=False)


@pytest.mark.parametrize("n", [11, None])
def test_products_with_a_fixed_matrix_of_few_or_many_zeros(n, rng):
    (a, _), start = operands(n), pt.matrix(shape=(n, n))
    cov = ss.fori_loop(0, 2, lambda _, cov: a @ cov @ a.T, start, elementwise=False)
    function = compiled([a, start], [cov, *pt.grad(cov[0, 1], [a, start])])
    dense, first = rng.normal(size=(2, 11, 11))
    for matrix in (dense, np.eye(11, k=1) + np.eye(11) * dense, 0 * dense):
        value, by_matrix, by_start = function(matrix, first)
        square = matrix @ matrix
        close(value, square @ first @ square.T, 1e-10)
        close(by_matrix, slopes(lambda a: (a @ a @ first @ a.T @ a.T)[0, 1], matrix), 1e-10)
        close(by_start, np.outer(square[0], square[1]), 1e-10)


def test_the_cache_tells_apart_steps_that_differ_only_in_a_detail():
    a, _ = operands(None)
    weights = np.array([[1.0, 2], [3, 4]])
    steps = [
        lambda x: x - x.T,
        lambda x: x.T - x,
        lambda x: x * weights,
        lambda x: x * weights.T,
    ]
    for step in steps:
        y = ss.fori_loop(0, 1, lambda _, x, step=step: step(x), a, elementwise=False)
        close(run(y, {a: MATRIX}), step(MATRIX))


@pytest.mark.parametrize("kind", ["while_loop", "fori_loop"])
def test_a_gradient_inside_a_batch_whose_members_take_different_numbers_of_steps(kind):
    def slope_and_entry(x, n):
        def step(state):
            return state[0] + 1, state[1] * state[1][::-1]

        if kind == "while_loop":
            i, y = ss.while_loop(lambda s: s[0] < n, step, (0, x), elementwise=False)
        else:
            i, y = ss.fori_loop(0, n, lambda _, s: step(s), (0, x), elementwise=False)
        return pt.grad(y[0], x), x[i]

    x, n, xs, ns = pt.dvector(), pt.lscalar(), pt.dmatrix(), pt.lvector()
    outputs = vectorize_graph(slope_and_entry(x, n), {x: xs, n: ns})
    slopes, entries = compiled([xs, ns], outputs)([[2.0, 5, 7, 3]] * 3, [2, 0, 3])
    # After n > 0 steps the first entry is (x[0] * x[3]) ** 2 ** (n - 1).
    close(slopes, [[36, 0, 0, 24], [1, 0, 0, 0], [2592, 0, 0, 1728]])
    close(entries, [7, 2, 3])


@pytest.mark.parametrize("kind", ["while_loop", "fori_loop"])
def test_uneven_batches_of_derivatives_may_be_nested_differentiated_or_empty(kind):
    x, n, a = pt.dvector(), pt.lscalar(), pt.dscalar()

    def step(state):
        return state[0] + 1, a * state[1][::-1]

    if kind == "while_loop":
        _, y = ss.while_loop(lambda s: s[0] < n, step, (0, x), elementwise=False)
    else:
        _, y = ss.fori_loop(0, n, lambda _, s: step(s), (0, x), elementwise=False)
    slope, row, table = pt.grad(y.sum(), a), pt.lvector(), pt.lmatrix()
    slopes, curvatures = vectorize_graph([slope, pt.grad(slope, a)], {n: row})
    outputs = [vectorize_graph(slopes, {row: table}), curvatures, pt.grad(slopes.sum(), a)]
    function = compiled([x, a, row, table], outputs, mode_for("interpreter"))
    counts = np.array([[2, 0, 3], [1, 4, 1]])
    # The sum is 7 * a ** n.
    for given in (counts, counts[:, :0]):
        nested, second, total = function([2.0, 5], 2.0, given[0], given)
        close(nested, 7 * given * 2.0 ** (given - 1))
        close(second, expected := 7 * given[0] * (given[0] - 1) * 2.0 ** (given[0] - 2))
        close(total, expected.sum())
