import pickle
from collections import namedtuple
from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special
from pytensor.graph import vectorize_graph

import scalarscan as ss
from tests.axis import reference
from tests.helpers import close, peak_bytes, run


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, True), (-1, False), (2, True)])
def test_any_axis_and_direction(mode, axis, reverse, rng):
    x, u = pt.dtensor3("x"), pt.dvector("u")

    def step(state, element, tanh=pt.tanh):
        (h, count), (x, u) = state, element
        return tanh(h + x) * u, count + (h > 0)

    options = {"axis": axis, "reverse": reverse}
    states = ss.accumulate(step, (0.5, 0), (x, u), **options)
    final = ss.fold(step, (0.5, 0), (x, u), **options)
    function = pytensor.function([x, u], [*states, *final], mode=mode)
    for shape in [(3, 37, 5), (2, 1, 41)]:
        values = rng.normal(size=shape[::-1]).T, rng.normal(size=2 * shape[-1])[::-2]
        expected = reference.accumulate(
            lambda s, x: step(s, x, np.tanh), (0.5, 0), *values, **options
        )
        expected += [np.take(array, 0 if reverse else -1, axis) for array in expected]
        for got, want in zip(function(*values), expected, strict=True):
            close(got, want, rtol=1e-11, atol=1e-15)


@pytest.mark.parametrize("axis", [0, 1, 3])
def test_rows_on_several_axes_in_any_layout(axis, rng):
    """The CPU merges axes that all inputs step evenly through, and prefers a dense one."""
    x, y = pt.ltensor4("x"), pt.ltensor4("y")

    def step(state, element):
        return 3 * state + element[0] - 2 * element[1]

    states, final = (
        pytensor.function([x, y], loop(step, 0, (x, y), axis=axis))
        for loop in (ss.accumulate, ss.fold)
    )
    for shape in [(17, 3, 18, 5), (4, 19, 1, 16), (2, 1, 3, 1), (16, 2, 0, 3)]:
        dense, other = rng.integers(-9, 9, (2, *shape))
        padded = np.pad(dense, [(0, 0), (0, 0), (0, 1), (0, 0)])[:, :, :-1]
        repeated = np.broadcast_to(other[:1, :, :1], shape)
        for first in (dense, np.asfortranarray(dense), padded, np.flip(dense)):
            for second in (other, repeated):
                state, expected = 0, []
                for pair in zip(*(np.moveaxis(v, axis, 0) for v in (first, second)), strict=True):
                    expected.append(state := step(state, pair))
                np.testing.assert_array_equal(states(first, second), np.stack(expected, axis))
                np.testing.assert_array_equal(final(first, second), state)


@pytest.mark.parametrize("reverse", [False, True])
def test_rows_of_any_width_of_element_are_transposed_whole(reverse, rng):
    """The CPU moves squares of 8 rows by 8 steps, and the last one overlaps on either side."""
    xs = [pt.matrix(dtype=dtype) for dtype in ("bool", "int16", "float32", "int64")]

    def step(state, x):
        return state[0] ^ x[0], state[1] ^ x[1], x[2] - state[2], 3 * state[3] + x[3]

    init = tuple(np.zeros((), x.dtype) for x in xs)
    function = pytensor.function(xs, ss.accumulate(step, init, tuple(xs), reverse=reverse))
    for rows, length in [(7, 9), (8, 8), (9, 7), (13, 29), (32, 64), (43, 135), (300, 11)]:
        wide = [rng.integers(0, 3, (rows, length + 1)).astype(x.dtype) for x in xs]
        for view in (np.s_[:, 1:], np.s_[::-1, :0:-1]):
            values = [array[view] for array in wide]
            expected = reference.accumulate(step, init, *values, reverse=reverse)
            for got, want in zip(function(*values), expected, strict=True):
                np.testing.assert_array_equal(got, want)


def test_structures_and_closures(mode, rng):
    Filter = namedtuple("Filter", "level variance")
    y, noise, start = pt.dmatrix("y"), pt.dvector("noise"), pt.dvector("start")
    drift = pytensor.shared(np.float64(0.1))

    def kalman(state, x, noise=noise, drift=drift, where=pt.switch):
        gain = where(x["seen"], (state.variance + drift) / (state.variance + drift + noise), 0)
        return Filter(
            state.level + gain * (x["y"] - state.level), (1 - gain) * (state.variance + drift)
        )

    result = ss.fold(kalman, Filter(start, 1.0), {"y": y, "seen": y > -1})
    assert isinstance(result, Filter)
    values = {y: rng.normal(size=(5, 20)), noise: rng.uniform(1, 2, 5), start: rng.normal(size=5)}
    state = Filter(values[start], 1.0)
    for column in values[y].T:
        state = kalman(state, {"y": column, "seen": column > -1}, values[noise], 0.1, np.where)
    close(run(list(result), values, mode), list(state), rtol=1e-12)


@pytest.mark.parametrize(("axis", "shape"), [(-1, (3, 4)), (0, (4, 3))])
def test_a_state_may_have_more_dimensions_than_a_slice(mode, axis, shape):
    x, decay = pt.dvector("x"), pt.dvector("decay")
    values = {x: np.arange(4.0), decay: np.array([0.0, 0.5, 1.0])}
    got = run(ss.accumulate(lambda h, x: decay * h + x, 0, x, axis=axis), values, mode)
    expected = np.array([[0, 1, 2, 3], [0, 1, 2.5, 4.25], [0, 1, 3, 6]])
    assert got.shape == shape
    close(got, expected.T if axis == 0 else expected)


def test_bodies_hold_loops_and_special_functions(mode, rng):
    x = pt.dmatrix("x")

    def step(total, x):
        root = ss.converge(lambda s: (s + (total + x) / s) / 2, 1.0)
        return root + ss.special.gammaincc(2.5, x)

    def exact(state, x):
        return [np.sqrt(state[0] + x[0]) + scipy.special.gammaincc(2.5, x[0])]

    value = rng.uniform(0.5, 5, (6, 4))
    [expected] = reference.accumulate(exact, (0.0,), value)
    close(run(ss.accumulate(step, 0, x), {x: value}, mode), expected, rtol=1e-12)


def test_empty_rows_and_no_rows(mode):
    x, start = pt.dmatrix("x"), pt.dscalar("start")
    final = ss.fold(lambda s, x: s * x, start, x)
    outputs = [final, ss.accumulate(lambda s, x: s * x, start, x), pt.grad(final.sum(), start)]
    function = pytensor.function([x, start], outputs, mode=mode)
    for shape in [(3, 0), (0, 3)]:
        final, states, slope = function(np.zeros(shape), 2.0)
        close(final, np.full(shape[0], 2.0))
        assert states.shape == shape and slope == shape[0]


def test_steps_are_not_reassociated(kernel_mode):
    def kahan(state, x):
        total, lost = state
        term = x - lost
        return total + term, ((total + term) - total) - term

    x = pt.fvector("x")
    total, _ = ss.fold(kahan, (0, 0), x)
    value = np.array([2.0**24] + [1.0] * 1000, "float32")
    assert total.dtype == "float32"
    assert run(total, {x: value}, kernel_mode) == 2**24 + 1000


def test_a_failed_check_in_a_step_raises(kernel_mode):
    x = pt.lmatrix("x")

    def step(total, x):
        return total + ss.while_loop(lambda n: n > 0, lambda n: n - 1, x, max_steps=5)

    function = pytensor.function([x], ss.fold(step, 0, x), mode=kernel_mode)
    assert function(np.full((5, 3), 5)).tolist() == [0] * 5
    with pytest.raises(RuntimeError, match="did not finish within max_steps"):
        function(np.full((5, 3), 6))


def test_fold_keeps_only_the_state():
    x, rate = pt.dvector("x"), pt.dvector("rate")
    function = pytensor.function([x, rate], ss.fold(lambda s, x: s + pt.exp(rate * x), 0, x))
    values = np.linspace(0, 1, 5000), np.linspace(0, 1, 1000)
    peak, result = peak_bytes(function, *values)
    close(result, np.exp(np.outer(*values)).sum(0), rtol=1e-12)
    assert peak < 5000 * 1000 * 8 / 50


def test_it_is_an_ordinary_op():
    x, k = pt.dvector("x"), pt.dscalar("k")
    states = ss.accumulate(lambda h, x: k * h + x, 0, x, axis=0)
    shape = pytensor.function([x, k], states.shape, on_unused_input="ignore")
    assert shape(np.ones(7), 1) == [7] and "no scalarscan loops" in ss.explain(shape)
    assert "accumulate{axis=0}" in pytensor.dprint(states, file="str")

    x, k, states = pickle.loads(pickle.dumps((x, k, states)))
    ks = pt.dvector("ks")
    batched = vectorize_graph(states, {k: ks})
    close(run(batched, {x: np.ones(3), ks: np.array([0.0, 2.0])}), [[1, 1, 1], [1, 3, 7]])


def test_with_no_lowering_python_runs_it(rng):
    x = pt.dmatrix("x")
    value = rng.normal(size=(2, 5))
    mode = ss.mode("scan").excluding("scalarscan_scan").including("scalarscan_axis_fuse")
    outputs = [ss.special.softmax(x, axis=0), ss.cumsum(x).sum(), ss.cummax(x[:, ::-1])]
    softmax, total, top = run(outputs, {x: value}, mode)
    close(softmax, scipy.special.softmax(value, 0))
    close(total, value.cumsum(1).sum())
    close(top, np.maximum.accumulate(value[:, ::-1], 1))


def add(state, x):
    return state + x


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: ss.fold(add, 0, x, axis=2), ValueError, "is 2, but .* 2 dimensions.* -2 to 1"),
        (lambda x: ss.cummax(x, axis=-3), ValueError, "`axis` of cummax is -3"),
        (lambda x: ss.special.softmax(x, axis=None), TypeError, "one Python integer, got None"),
        (lambda x: ss.cumsum(x, axis=(0, 1)), TypeError, "reshape them into one"),
        (lambda x: ss.cumsum(x[0, 0]), ValueError, "has 0 dimensions"),
        (lambda x: ss.fold(add, x, 0), ValueError, "`xs` comes after any `init`"),
        (lambda x: ss.fold(add, 0, [x, x]), TypeError, "^`xs` of fold is a list of tensors"),
        (lambda x: ss.fold(lambda s, a, b: s, 0, (x, x)), TypeError, "so is an element of `xs`"),
        (lambda x: ss.fold(lambda s, x: np.maximum(s, x), 0, x), TypeError, "pt.max.*np.maximum"),
        (lambda x: ss.fold(add, 0, ()), TypeError, "has no values"),
        (lambda x: ss.fold(add, 0, x, reverse=x > 0), TypeError, "True or False"),
        (lambda x: ss.fold(lambda s: s, 0, x), TypeError, "called with 2 arguments"),
        (lambda x: ss.fold(lambda s, x: (s, x), 0, x), TypeError, "changes the structure"),
        (lambda x: ss.fold(lambda s, x: s + x.sum(), 0, x), TypeError, "not an elementwise"),
        (lambda x: ss.associative_scan(lambda a, b: a[0], (x, x)), TypeError, "`combine` of"),
        (lambda x: ss.associative_reduce(add, (0, 0), x), TypeError, "identity should be a single"),
        (lambda x: ss.linear_recurrence(np.ones(3), np.ones(4)), ValueError, r"\(3,\); .* \(4,\)"),
        (lambda x: ss.linear_recurrence(x, 1j * x), TypeError, "`b` of .* complex"),
    ],
)
def test_bad_input_is_refused_while_building(build, error, message):
    with pytest.raises(error, match=message):
        build(pt.dmatrix("x"))


@cache
def recurrence(mode):
    a, b, init = pt.dmatrix("a"), pt.dmatrix("b"), pt.dvector("init")
    return pytensor.function([a, b, init], ss.linear_recurrence(a, b, init), mode=mode)


@pytest.mark.parametrize("shapes", [[(2, 3), (2, 4), 2], [(2, 3), (2, 1), 2], [(2, 3), (2, 3), 5]])
def test_lengths_that_do_not_match_raise(mode, shapes):
    function = recurrence(mode)
    with pytest.raises(ValueError, match="lengths that do not match"):
        function(*map(np.ones, shapes))


def test_the_length_of_a_filled_array_counts_too():
    x, n = pt.dvector("x"), pt.lscalar("n")
    with pytest.raises(ValueError, match="lengths that do not match"):
        run(ss.linear_recurrence(pt.full((n,), 0.5), x), {n: 2, x: np.ones(6)})
