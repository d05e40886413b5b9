"""Unchanged scans with steps over arrays, against closed forms and PyTensor without `enable`."""

from itertools import product

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph
from pytensor.scan import until
from scipy import stats

import scalarscan as ss
from tests.helpers import close, compiled, mode_for, peak_bytes, scans_left, taken_over

pytestmark = pytest.mark.float64


def scan(*args, **kwargs):
    return pytensor.scan(*args, **kwargs, return_updates=False)


def filter_step(y, mean, cov, move, noise):
    """The first two states are seen, with noise."""
    factor = pt.linalg.cholesky(cov[:2, :2] + noise * pt.eye(2))
    error, gain = y - mean[:2], pt.linalg.cho_solve((factor, True), cov[:2]).T
    white = pt.linalg.solve_triangular(factor, error, lower=True)
    logp = -white @ white / 2 - pt.log(pt.diag(factor)).sum() - np.log(2 * np.pi)
    cov = move @ (cov - gain @ cov[:2]) @ move.T + pt.eye(move.shape[0])
    return move @ (mean + gain @ error), cov, logp


def joint_gaussian(ys, move, noise):
    n, steps = len(move), range(len(ys))
    power = np.linalg.matrix_power
    mixing = np.block(
        [[power(move, t - s)[:2] if s <= t else np.zeros((2, n)) for s in steps] for t in steps]
    )
    cov = mixing @ mixing.T + noise * np.eye(ys.size)
    return stats.multivariate_normal(cov=cov).logpdf(ys.ravel())


def forward_step(emitted, alpha, moves):
    return pt.logsumexp(alpha[:, None] + moves, axis=0) + emitted


def sum_over_paths(emitted, moves):
    paths = np.array(list(product(range(len(moves)), repeat=len(emitted))))
    steps = np.arange(len(emitted))
    return np.log(
        np.exp(emitted[steps, paths].sum(1) + moves[paths[:, :-1], paths[:, 1:]].sum(1)).sum()
    )


def central_difference(function, direction, h=1e-5):
    return (function(h * direction) - function(-h * direction)) / (2 * h)


@pytest.mark.parametrize("n", [2, 9])
def test_a_filter_gives_the_joint_gaussian(n, mode, rng):
    ys, move, noise = pt.matrix(shape=(None, 2)), pt.matrix(shape=(n, n)), pt.scalar()

    def step(state, y):
        mean, cov, logp = filter_step(y, *state[:2], move, noise)
        return mean, cov, state[2] + logp

    *_, logp = ss.fold(step, (pt.zeros(n), pt.eye(n), 0.0), ys, axis=0, elementwise=False)
    function = compiled([ys, move, noise], [logp, pt.grad(logp, move)], mode)
    y, a, direction = rng.normal(size=(4, 2)), *rng.normal(size=(2, n, n)) / n
    value, gradient = function(y, a, 0.3)
    close(value, joint_gaussian(y, a, 0.3), 1e-12)
    expected = central_difference(lambda shift: joint_gaussian(y, a + shift, 0.3), direction)
    close((gradient * direction).sum(), expected, 1e-7)


@pytest.mark.parametrize("n", [3, 7])
def test_the_forward_algorithm_sums_over_all_paths(n, mode, rng):
    emitted, moves = pt.matrix(shape=(None, n)), pt.matrix(shape=(n, n))
    alpha = ss.fold(
        lambda alpha, row: forward_step(row, alpha, moves),
        emitted[0],
        emitted[1:],
        axis=0,
        elementwise=False,
    )
    logp = pt.logsumexp(alpha)
    function = compiled([emitted, moves], [logp, pt.grad(logp, moves)], mode)
    rows, a, direction = rng.normal(size=(4, n)), *rng.normal(size=(2, n, n))
    value, gradient = function(rows, a)
    close(value, sum_over_paths(rows, a))
    expected = central_difference(lambda shift: sum_over_paths(rows, a + shift), direction)
    close((gradient * direction).sum(), expected, 1e-7)


def kalman(x, a):
    a = pt.specify_shape(a, (3, 3))  # A product of matrices of unknown size is left to BLAS.
    start = [x[0], a @ a.T + pt.eye(a.shape[0]), None]
    return scan(filter_step, x[:, :2], start, [a / 4, pt.exp(x[0, 0])])[2]


def forward(x, a):
    return scan(forward_step, x[1:], x[0], a)[-1]


def learning(x, a):
    def step(arm, reward, q):
        return q[arm].inc(pt.sigmoid(a[0, 0]) * (reward - q[arm]))

    return scan(step, [x.argmax(1), x[:, 0]], a[0])


def long_tap(x, a):
    start = {"initial": pt.tile(a[0], 40)[:40], "taps": [-40, -7, -1]}
    return scan(lambda x, *y: x + y[0] / 2 + y[1] * y[2] / 9, x.ravel(), start)


def taps_of_vectors(x, a):
    start = {"initial": x[:3], "taps": [-3, -1]}
    return scan(lambda old, new: pt.tanh(a @ old) - new, None, start, n_steps=5)


def stops(x, a):
    def step(row, y):
        return pt.tanh(a @ y) + row, until(row[0] > x[:, 0].mean())

    return scan(step, x, a[0])


def unrelated_outputs(x, a):
    return pt.concatenate(
        scan(lambda u, v: (pt.sin(u), v * 2), None, [x[:, 0], a[0]], n_steps=3), 1
    )


def missing_rows(x, a):
    def step(row, y):
        return pt.switch(pt.isnan(row[0]), y, a @ y * row)

    return scan(step, pt.constant(np.array([[1.0], [np.nan], [2]])), x[0])


@pytest.mark.parametrize("n", [3, None])
@pytest.mark.parametrize(
    "build",
    [kalman, forward, learning, long_tap, taps_of_vectors, stops, unrelated_outputs, missing_rows],
)
def test_a_scan_keeps_its_value_and_gradient(build, n, rng):
    x, a = pt.matrix(shape=(None, n)), pt.matrix(shape=(n, n))

    def outputs():
        y = build(x, a)
        return [y, *pt.grad(pt.sin(y).sum(), [x, a])]

    values = rng.normal(size=(16, 3)), rng.normal(size=(3, 3))
    python = ss.mode("scan").excluding("BlasOpt")
    expected = compiled([x, a], outputs(), python)(*values)
    with ss.enable():
        ours = outputs()
        assert not scans_left(ours)
        for got, want in zip(compiled([x, a], ours)(*values), expected, strict=True):
            close(got, want, 1e-10, 1e-12)


def test_a_batch_of_gradients_whose_step_reads_a_shape_that_is_partly_static(rng):
    first, older = pt.matrix(shape=(9, None)), pt.tensor3(shape=(3, 9, None))
    batch, n = pt.tensor3(shape=(None, 9, None)), pt.lscalar()

    def step(old, new, other):
        return pt.tril(old) * other, other

    with ss.enable():
        start = [{"initial": older, "taps": [-3, -1]}, first]
        ys, _ = pytensor.scan(step, None, start, n_steps=n, return_updates=False)
        slopes = pytensor.graph.vectorize_graph(pt.grad(ys.sum(), older), {first: batch})
        values = rng.normal(size=(2, 9, 4))
        got = compiled([batch, older, n], slopes)(values, np.ones((3, 9, 4)), 3)
    close(got, np.stack([np.tril(values)] * 3, axis=1))


def test_a_hessian_and_a_batch(rng):
    x, a, batch = (
        pt.matrix(shape=(None, 7)),
        pt.matrix(shape=(7, 7)),
        pt.tensor3(shape=(None, None, 7)),
    )
    with ss.enable():
        logp = pt.logsumexp(forward(x, a))
        direction = rng.normal(size=(7, 7))
        curvature = (pt.grad((pt.grad(logp, a) * direction).sum(), a) * direction).sum()
        outputs = pytensor.graph.vectorize_graph([logp, curvature], {x: batch})
        assert not scans_left(outputs)
        function = compiled([batch, a], outputs)
    rows, moves, h = rng.normal(size=(2, 3, 7)), rng.normal(size=(7, 7)), 1e-3
    low, middle, high = np.array(
        [[sum_over_paths(each, moves + shift * direction) for each in rows] for shift in (-h, 0, h)]
    )
    close(function(rows, moves)[0], middle)
    close(function(rows, moves)[1], (low - 2 * middle + high) / h**2, 1e-5)


@pytest.mark.parametrize(
    ("step", "shape", "mode", "reason"),
    [
        (lambda y, a: pt.sort(a @ y), (3, 3), None, "its step applies `SortOp`"),
        (lambda y, a: a @ y, (300, 300), None, "order 300, for which BLAS is faster"),
        (lambda y, a: a @ y, (None, None), None, "give them a static shape"),
        (lambda y, a: a * y.sum(), (None, None), "scan", "only the default mode has kernels"),
    ],
)
def test_explain_says_why_a_scan_is_left_alone(step, shape, mode, reason):
    a = pt.matrix(shape=shape)
    with ss.enable():
        function = pytensor.function([a], scan(step, None, a, a, 4), mode and ss.mode(mode))
    assert reason in ss.explain(function)


def test_a_gradient_in_integers_is_left_to_pytensor():
    counts, start = pt.lvector(shape=(2,)), pt.vector(shape=(2,))
    with ss.enable():
        total = scan(lambda y, counts: y[::-1] * counts, None, start, counts, 1)[-1].sum()
        gradient = compiled([counts, start], pt.grad(total, counts))
    close(gradient([1, 2], [3, 5]), [5, 3])


@pytest.mark.parametrize("n", [2, None])
def test_the_last_state_needs_no_trace(n):
    a, v, count = pt.matrix(shape=(n, n)), pt.vector(shape=(n,)), pt.lscalar()
    with ss.enable():
        function = compiled([a, v, count], scan(lambda y, a: a @ y + 1, None, v, a, count)[-1])
    matrix = np.array([[0.5, -0.3], [0.2, 0.9]])
    peak, value = peak_bytes(function, matrix, np.zeros(2), 1_000_000)
    close(value, np.linalg.solve(np.eye(2) - matrix, np.ones(2)))
    assert peak < 1_100_000  # A byte for each step, which is never touched, gives their number.
    with pytest.raises(IndexError):
        function(matrix, np.zeros(2), 0)


def test_a_function_before_a_scan_joins_its_routines_as_far_as_it_can(rng):
    """The filter starts from its stationary covariance, for which PyTensor has an `OpFromGraph`."""
    ys, move = pt.matrix(shape=(6, 2)), pt.matrix(shape=(9, 9))

    def logp():
        first = pt.linalg.solve_discrete_lyapunov(move, pt.eye(9))
        start = [pt.linalg.solve(pt.eye(9) - move, pt.ones(9)), first, None]
        total = scan(filter_step, ys, start, [move, 0.5])[2].sum()
        return [total, pytensor.grad(total, move)]

    values = rng.normal(size=(6, 2)), rng.normal(size=(9, 9)) / 6
    expected = compiled([ys, move], logp(), Mode("py", None))(*values)
    with ss.enable():
        function = pytensor.function([ys, move], taken_over(logp()), mode_for("interpreter"))
    for got, want in zip(function(*values), expected, strict=True):
        close(got, want, 1e-9)
    ops = {type(getattr(x.op, "core_op", x.op)).__name__ for x in function.maker.fgraph.apply_nodes}
    assert ops == {"CpuRoutine", "Schur", "TRSYL"}


N_SUBJECTS = 12
EACH = np.arange(N_SUBJECTS)


def learn(q, arm, reward, rate, xp):
    """Each subject's values drift to its first, and it updates that of the arm which it chose."""
    drifted, change = 0.9 * q + 0.1 * q[:, :1], rate * (reward - q[EACH, arm])
    if xp is pt:
        return drifted[EACH, arm].inc(change)
    drifted[EACH, arm] += change
    return drifted


#: Steps that index each subject's own row, and whether their subjects stay apart.
BATCHES_BY_HAND = {
    "apart": (learn, True),
    "a mean of all": (lambda q, *rest: learn(q, *rest) - q.mean(0), False),
    "a neighbour": (lambda q, *rest: learn(q, *rest) + q[::-1] / 30, False),
    "the first's": (lambda q, arm, reward, *rest: learn(q, arm, reward[0], *rest), False),
}


@pytest.mark.parametrize("case", BATCHES_BY_HAND)
def test_a_batch_that_is_written_by_hand_gets_lanes_if_its_members_stay_apart(case, rng):
    step, are_apart = BATCHES_BY_HAND[case]
    arms, rewards = (
        pt.matrix(dtype="int64", shape=(30, N_SUBJECTS)),
        pt.matrix(shape=(30, N_SUBJECTS)),
    )
    start, rate = pt.matrix(shape=(N_SUBJECTS, 3)), pt.vector(shape=(N_SUBJECTS,))
    with ss.enable():
        q = scan(lambda arm, reward, q: step(q, arm, reward, rate, pt), [arms, rewards], start)
        cost = pt.logsumexp(q[:-1], axis=-1).sum()
        function = pytensor.function([arms, rewards, start, rate], [cost, pt.grad(cost, rate)])
    assert ("along axis 0" in ss.explain(function)) == are_apart

    data = rng.integers(-3, 3, arms.type.shape), rng.normal(size=rewards.type.shape)
    first, (rates, direction) = rng.normal(size=start.type.shape), rng.random((2, N_SUBJECTS))

    def exact(shift):
        q, total = first, 0
        for arm, reward in zip(data[0][:-1], data[1], strict=False):
            q = step(q, arm, reward, rates + shift, np)
            total += np.log(np.exp(q).sum(1)).sum()
        return total

    value, gradient = function(*data, first, rates)
    close(value, exact(0), 1e-12)
    close(gradient @ direction, central_difference(exact, direction), 1e-7)
    with pytest.raises(IndexError):
        function(data[0] + 1, data[1], first, rates)


@pytest.mark.skipif(
    pytensor.__version__.startswith("3.3."), reason="its logsumexp of -inf has a NaN gradient"
)
@pytest.mark.parametrize("n", [3, None], ids=["static", "unknown"])
def test_states_that_cannot_be_reached_put_no_nan_in_the_forward_algorithms_gradient(n, rng):
    emitted, moves = pt.matrix(shape=(None, n)), pt.matrix(shape=(n, n))
    with ss.enable():
        total = pt.logsumexp(scan(forward_step, emitted[1:], emitted[0], moves)[-1])
    function = compiled([emitted, moves], pt.grad(total, moves))
    # The chain starts in the first state, and moves on by one at most.
    x, a, direction = rng.normal(size=(4, 3)), *rng.normal(size=(2, 3, 3))
    x[0, 1:], a[np.eye(3) + np.eye(3, k=1) == 0] = -np.inf, -np.inf
    expected = central_difference(lambda shift: sum_over_paths(x, a + shift), direction)
    close((function(x, a) * direction).sum(), expected, 1e-7)


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_a_batch_of_gradients_whose_slices_differ_in_length_is_left_to_pytensor():
    """No array could hold the slices that its members save."""
    x, k, xs, ks = pt.vector(), pt.lscalar(), pt.matrix(), pt.lvector()
    with ss.enable():
        last = scan(lambda x, k: x * pt.tanh(x[k:]).sum(), None, x, k, 2)[-1].sum()

        def explained(batches):
            each = vectorize_graph(pt.grad(last, x), batches)
            return ss.explain(pytensor.function([xs, batches.get(k, k)], each, ss.mode("cpu")))

        assert "may slice off different lengths" in explained({x: xs, k: ks})
        assert "run by PyTensor" not in explained({x: xs})
