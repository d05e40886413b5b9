"""Whole graphs under `ss.mode("cuda")`: what stays on the device, and what travels."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special
import scipy.stats
from pytensor.raise_op import Assert

import scalarscan as ss
from tests import cupy_on_host
from tests.helpers import close

x, v, rows = pt.dmatrix("x"), pt.dvector("v"), pt.lvector("rows")
RNG = np.random.default_rng(0)
X, V, ROWS = RNG.normal(size=(5, 40)), RNG.normal(size=40), np.array([4, 0, -1, 2, 0])
GROUPS = RNG.integers(0, 5, 200)


def changed(array, index, value, ufunc=None):
    array = array.copy()
    ufunc.at(array, index, value) if ufunc else array.__setitem__(index, value)
    return array


#: Each gives tensors, and what they must equal.
ON_DEVICE = {
    "elementwise": lambda: [
        (0.5 * x * (1 + pt.erf(x)) * v, 0.5 * X * (1 + scipy.special.erf(X)) * V),
    ],
    "reductions": lambda: [
        (x.sum(0), X.sum(0)),
        (x.prod(1), X.prod(1)),
        (x.max(), X.max()),
        (x.min(-1, keepdims=True), X.min(-1, keepdims=True)),
        ((x > 2).any(0), (X > 2).any(0)),
        ((x > -2).all(1), (X > -2).all(1)),
        ((x > 0).sum(1), (X > 0).sum(1)),
        (x.argmax(1), X.argmax(1)),
        (x.cumsum(1), X.cumsum(1)),
    ],
    "scalars of sums": lambda: [
        ((x - x.mean()) / x.std(), (X - X.mean()) / X.std()),
        (pt.stack([pt.exp(v.max()), v.sum() * 2]), [np.exp(V.max()), V.sum() * 2]),
    ],
    "softmax": lambda: [(pt.special.softmax(x, axis=1), scipy.special.softmax(X, axis=1))],
    "slices": lambda: [
        (x[1:, ::-2], X[1:, ::-2]),
        (x[x.shape[0] // 2, 3] * v, X[2, 3] * V),
        (x[1].set(v), changed(X, 1, V)),
        (x[:, 2:4].inc(v[:2]), changed(X, np.s_[:, 2:4], V[:2], np.add)),
        (x[1, 2].inc(v[0]), changed(X, (1, 2), V[0], np.add)),
        (pt.diagonal(x, 1), X.diagonal(1)),
    ],
    "shapes": lambda: [
        (x.reshape(x.shape[::-1] * [2, 1] // [1, 2] * [0, 1] - [1, 0]), X.reshape(-1, 2)),
        (x.dimshuffle(1, "x", 0), X.T[:, None]),
        (pt.concatenate([x, v[None]]), np.vstack([X, V])),
        (pt.split(v, [10, 30], n_splits=2)[1], V[10:]),
        (pt.alloc(v, x.shape[0] + 1, v.shape[0]), np.tile(V, (6, 1))),
        (pt.arange(v.shape[0]) * v, np.arange(40) * V),
        (pt.eye(*x.shape) + x, np.eye(5, 40) + X),
        (pt.repeat(v, 2), V.repeat(2)),
    ],
    "products": lambda: [
        (x @ v, X @ V),
        (x @ x.T, X @ X.T),
        (v @ v, V @ V),
        (x[:, :, None] @ x[:, None, :3], X[:, :, None] @ X[:, None, :3]),
        (pt.stack([x, -x]) @ pt.stack([x.T, x.T]), np.stack([X @ X.T, -X @ X.T])),
        (pt.einsum("ij,kj->ki", x, x[:2]), np.einsum("ij,kj->ki", X, X[:2])),
    ],
    "gathers": lambda: [
        (x[rows], X[ROWS]),
        (x[rows, rows], X[ROWS, ROWS]),
        (x[1:, rows], X[1:, ROWS]),
        (x[GROUPS, 3], X[GROUPS, 3]),
        (x[x > 0], X[X > 0]),
    ],
    "scatters": lambda: [
        (x[rows].inc(v), changed(X, ROWS, V, np.add)),
        (x[rows].set(2 * x), changed(X, ROWS, 2 * X)),
        (x[rows].inc(x, ignore_duplicates=True), changed(X, ROWS, X[ROWS] + X)),
        (x[:, rows].inc(1), changed(X, np.s_[:, ROWS], 1, np.add)),
        (x[x > 0].set(0), np.minimum(X, 0)),
        (pt.grad((v[GROUPS] ** 2).sum(), v), 2 * V * np.bincount(GROUPS, minlength=40)),
    ],
}


def copies_in(call):
    """The stand-in's copies of more than a few numbers. CuPy itself keeps no such record."""
    cupy_on_host.copies.clear()
    call()
    return [copy for copy in cupy_on_host.copies if copy[1] > 2]


@pytest.mark.parametrize("name", ON_DEVICE)
def test_work_stays_on_the_device(cupy, name):
    outputs, expected = zip(*ON_DEVICE[name](), strict=True)
    function = pytensor.function([x, v, rows], outputs, ss.mode("cuda"), on_unused_input="ignore")
    assert "Transfer to the host" not in ss.explain(function)
    arrays = [cupy.asarray(array) for array in (X, V, ROWS)]
    for got, var, values in zip(function(*arrays), outputs, expected, strict=True):
        assert got.dtype == var.dtype
        close(got.get(), values, rtol=1e-12, atol=1e-14)
    assert copies_in(lambda: function(*arrays)) == []
    for array, values in zip(arrays, (X, V, ROWS), strict=True):
        close(array.get(), values, rtol=0)


@pytest.mark.parametrize("shape", [(8192, 3), (2, 600_001)])
def test_a_few_long_reductions(cupy, shape, rng):
    values, axis = 1 + rng.normal(size=shape) * 1e-3, int(np.argmax(shape))
    outputs = [x.sum(axis), x.prod(axis), x.max(axis), (x > 1.004).any(axis), (x > 1).sum(axis)]
    expected = [values.sum(axis), values.prod(axis), values.max(axis)]
    expected += [(values > 1.004).any(axis), (values > 1).sum(axis)]
    results = pytensor.function([x], outputs, ss.mode("cuda"))(values)
    for got, want in zip(results, expected, strict=True):
        assert got.dtype == want.dtype
        close(got, want, rtol=1e-11)


def test_the_extremes_of_no_rows_are_as_under_numba(cupy):
    outputs = [x.max(0), x.min(), x.max(1), rows.max(), pt.special.log_softmax(x, axis=0)]
    results = pytensor.function([x, rows], outputs, ss.mode("cuda"))(X[:0], ROWS[:0])
    for got, want in zip(results, [[-np.inf] * 40, np.inf, [], -(2**63), X[:0]], strict=True):
        close(got, want, rtol=0)


def test_the_gradient_of_a_product_with_zeros(cupy):
    function = pytensor.function([x], pt.grad(x.prod(1).sum(), x), ss.mode("cuda"))
    assert "Transfer to the host" not in ss.explain(function)
    close(function([[2, 3, 4], [2, 0, 4], [0, 0, 4]]), [[12, 8, 6], [0, 8, 0], [0, 0, 0]])


@pytest.mark.parametrize("index", [40, -41])
def test_an_index_out_of_bounds_raises(cupy, index):
    for y in (v[rows], v[rows].inc(1), v[np.array([0, 3, index])] + rows.sum()):
        function = pytensor.function([v, rows], y, ss.mode("cuda"))
        with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
            function(V, [1, index])


def test_a_scatter_of_long_runs_has_the_same_bits_in_every_call(cupy, rng):
    targets, terms = rng.geometric(0.5, 40_000) - 1, rng.normal(size=40_000)
    function = pytensor.function([rows, v], pt.zeros(50, v.dtype)[rows].inc(v), ss.mode("cuda"))
    first = function(targets, terms)
    close(first, np.bincount(targets, terms, 50), rtol=1e-11)
    close(function(targets, terms), first, rtol=0)
    close(function(targets[:0], terms[:0]), np.zeros(50))


def test_floats_are_added_to_integers_one_by_one(cupy):
    n, x = pt.lvector("n"), pt.dvector("x")
    function = pytensor.function([n, x], n[[0, 0, 1]].inc(x), mode=ss.mode("cuda"))
    assert function([10, 10], [-0.5] * 3).tolist() == [8, 9]


def test_a_shared_variable_that_was_on_the_device_pickles_as_pytensors(cupy):
    weights = pytensor.shared(np.ones(50))
    assert pytensor.function([], weights.sum(), mode=ss.mode("cuda"))() == 50
    stored = pickle.dumps(weights)
    assert b"scalarscan" not in stored
    close(pickle.loads(stored).get_value(), np.ones(50))


def test_a_check_reads_back_only_its_condition(cupy):
    checked = Assert("v must be positive")(pt.sqrt(v), (v > 0).all())
    function = pytensor.function([v], checked * 2, ss.mode("cuda"))
    assert ss.explain(function).count("Transfer") == 1
    assert "Transfer to the host: Scalar(bool" in ss.explain(function)
    with pytest.raises(AssertionError, match="v must be positive"):
        function(V)
    close(function(abs(V)), 2 * abs(V) ** 0.5)


def test_scalars_come_from_either_side(cupy):
    a, n = pt.fscalar("a"), pt.bscalar("n")
    function = pytensor.function([v, a, n], v * a + n, ss.mode("cuda"))
    close(function(V, -0.5, -3), V * -0.5 - 3)
    scalars = [cupy.asarray(np.array(-0.5, "float32")), cupy.asarray(np.array(-3, "int8"))]
    close(function(V, *scalars).get(), V * -0.5 - 3)


@pytest.mark.float64
def test_random_draws_and_scans_run_on_the_host(cupy, rng):
    rng = pytensor.shared(np.random.default_rng(1))
    next_rng, noise = pt.random.normal(size=v.shape, rng=rng, return_next_rng=True)
    trace = pytensor.scan(lambda a, s: s + a, v + noise, v[0] * 0, return_updates=False)
    function = pytensor.function([v], trace * 2, ss.mode("cuda"), updates={rng: next_rng})
    for draws in np.random.default_rng(1).normal(size=(2, 40)):
        close(function(V), 2 * np.cumsum(V + draws), rtol=1e-12)


class TestSharedVariables:
    @pytest.fixture
    def w(self):
        return pytensor.shared(np.ones(40))

    @pytest.fixture
    def read(self, cupy, w):
        function = pytensor.function([], (w * V).sum(), ss.mode("cuda"))
        close(function(), V.sum())
        return function

    def test_are_uploaded_once_as_constants_are(self, read):
        assert copies_in(read) == []

    def test_are_uploaded_again_when_set(self, read, w):
        w.set_value(V)
        close(read(), V @ V)
        assert copies_in(read) == []

    def test_edit_through_a_borrowed_value(self, read, w):
        w.get_value(borrow=True)[3] = 0
        close(read(), V.sum() - V[3])
        assert copies_in(read) == []

    @pytest.mark.parametrize("is_view", [False, True])
    def test_edit_through_an_array_that_is_kept(self, read, w, is_view):
        kept = np.zeros(40)
        w.set_value(kept[:] if is_view else kept, borrow=True)
        close(read(), 0.0)
        kept[3] = 1
        del kept
        close(read(), V[3])

    def test_update_in_place_by_another_mode(self, read, w):
        step = pytensor.function([], [], "NUMBA", updates={w: w[3].inc(1)})
        for n in (1, 2):
            step()
            close(read(), V.sum() + n * V[3])

    def test_update_is_not_uploaded_again(self, read, w):
        step = pytensor.function([], [], ss.mode("cuda"), updates={w: w * 2})
        assert "Transfer to the host: the update of" in ss.explain(step)
        assert ("to device", 40) not in copies_in(lambda: [step(), step(), read()])
        close(read(), 4 * V.sum())
        close(w.get_value(), np.full(40, 4.0))


@pytest.mark.float64
def test_a_hierarchical_censored_model_keeps_its_data_on_the_device(cupy):
    pm = pytest.importorskip("pymc")
    times = np.minimum(np.random.default_rng(0).gamma(2.5, size=GROUPS.size), 2)

    def logp(point):
        rate, shape = np.exp(point[:5])[GROUPS], point[5]
        rows = scipy.stats.gamma(shape, scale=1 / rate)
        terms = np.where(times < 2, rows.logpdf(times), rows.logsf(times))
        return terms.sum() + scipy.stats.norm.logpdf(point, [0] * 5 + [2]).sum()

    with ss.enable(), pm.Model() as model:
        rate = pt.exp(pm.Normal("effects", shape=5))[pm.Data("groups", GROUPS)]
        pm.Censored("y", pm.Gamma.dist(pm.Normal("shape", 2), rate), None, 2, observed=times)
        function = model.logp_dlogp_function(ravel_inputs=True, mode=ss.mode("cuda"))
    function.set_extra_values({})
    point = np.array([0.1, -0.2, 0.3, 0.0, 0.2, 2.5])
    value, gradient = function(point)
    close(value, logp(point))
    differences = [(logp(point + h) - logp(point - h)) / 2e-5 for h in 1e-5 * np.eye(6)]
    close(gradient, differences, rtol=1e-7)
    assert all(size <= point.size for _, size in copies_in(lambda: function(point)))
