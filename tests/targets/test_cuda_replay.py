"""A call that is replayed as one CUDA graph gives what an ordinary one does."""

import os
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import Assert

import scalarscan as ss
from scalarscan.link.cuda import replay
from scalarscan.targets.cuda import requirements
from tests.helpers import close
from tests.targets.test_cuda_graphs import ON_DEVICE, ROWS, V, X
from tests.targets.test_cuda_graphs import rows as rows_of_x
from tests.targets.test_cuda_graphs import v as vector
from tests.targets.test_cuda_graphs import x as matrix

v, a, n, index = pt.dvector("v"), pt.dscalar("a"), pt.lscalar("n"), pt.lvector("index")


@pytest.fixture(autouse=True)
def _second_call_is_replayed(monkeypatch):
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 1)


def function_of(inputs, outputs, **options):
    return pytensor.function(inputs, outputs, ss.mode("cuda"), on_unused_input="ignore", **options)


def is_replayed(function):
    return "Replay: as one CUDA graph" in ss.explain(function)


@pytest.mark.parametrize("name", ON_DEVICE)
def test_every_kind_of_work_follows_new_values(cupy, name):
    outputs, expected = zip(*ON_DEVICE[name](), strict=True)
    function = function_of([matrix, vector, rows_of_x], outputs)
    for _ in range(2):
        function(X[::-1] + 1, V[::-1] - 1, ROWS)
    assert "Replay: to be tried" not in ss.explain(function)
    for got, want in zip(function(X, V, ROWS), expected, strict=True):
        close(got, want, 1e-12, 1e-13)


def test_scalars_shapes_and_lengths_are_never_stale(cupy, rng):
    function = function_of([v, a, n], [(v * pt.exp(a))[:n], v.sum() / v.shape[0], v.shape, a + 1])
    kept = []
    for size, stop in [(50, 3), (50, 7), (9, 7), (0, 0), (50, 3)]:
        for _ in range(3):
            x, scale = rng.normal(size=size), rng.normal()
            with np.errstate(invalid="ignore"):
                expected = [x[:stop] * np.exp(scale), x.sum() / size, [size], scale + 1]
            kept.append((function(x, scale, stop), expected))
        assert is_replayed(function)
    for results, expected in kept:  # No later call has overwritten them.
        for got, want in zip(results, expected, strict=True):
            close(got, want, 1e-12)


def test_a_replay_has_the_bits_of_an_ordinary_call_in_any_layout(cupy, rng):
    """The layout decides how threads share out a row, and so how its sums are rounded."""
    x = pt.fmatrix("x")
    function, values = function_of([x], ss.linear_recurrence(x, x)), rng.random((17, 70), "float32")
    for laid_out in (np.asfortranarray(values), values, values[::-1]):
        first, *later = (function(laid_out) for _ in range(3))
        close(first[:, 1], laid_out[:, 1] * (1 + laid_out[:, 0]), 1e-6)
        np.testing.assert_array_equal(later, [first, first])
        assert is_replayed(function)


def test_shared_variables_are_never_stale(cupy):
    w, scale = pytensor.shared(np.arange(40.0)), pytensor.shared(np.float64(2))
    function = function_of([a], (w * a * scale).sum() + w.shape[0])

    def check(total, length):
        for x in (1.0, 2.0, 3.0):
            close(function(x), total * x + length)

    check(1560, 40)
    scale.set_value(1.0)
    check(780, 40)
    w.set_value(np.ones(40))
    check(40, 40)
    w.set_value(np.ones(70))
    check(70, 70)
    w.get_value(borrow=True)[0] = 2
    check(71, 70)
    assert is_replayed(function)
    held = w.get_value(borrow=True)
    for total in (72, 73):
        held[0] += 1
        check(total, 70)


def test_random_draws_are_new_in_every_call(cupy):
    generator = pytensor.shared(np.random.default_rng(1))
    following, noise = pt.random.normal(size=50, rng=generator, return_next_rng=True)
    function = function_of([v], v + noise, updates={generator: following})
    for draws in np.random.default_rng(1).normal(size=(4, 50)):
        close(function(np.ones(50)), 1 + draws)
    assert is_replayed(function)


@pytest.mark.parametrize(
    ("output", "bad", "error"),
    [
        (lambda: v[index] * 2, [0, 9], IndexError),
        (lambda: ss.fori_loop(0, 2, lambda i, s: s + v[index + i * 0], 0.0), [0, 9], IndexError),
        (lambda: Assert("It is negative.")(v[:2] * 2, (index >= 0).all()), [0, -1], AssertionError),
    ],
    ids=["gather", "look-up", "check"],
)
def test_errors_still_raise(cupy, output, bad, error):
    function, x = function_of([v, index], output()), np.array([1.0, 2.0, 3.0])
    for _ in range(2):
        close(function(x, [0, 1]), [2, 4])
    with pytest.raises(error):
        function(x, bad)
    close(function(2 * x, [0, 1]), [4, 8])
    assert is_replayed(function)


def test_products_with_a_vector_are_replayed_and_check_their_lengths(cupy, rng):
    values = rng.integers(-5, 5, (70, 20))
    data = pytensor.shared(values)
    function = function_of([v], [data @ v, pt.grad(((data @ v) ** 2).sum(), v)])
    for x in rng.normal(size=(3, 20)):
        for got, want in zip(function(x), [values @ x, 2 * values.T @ values @ x], strict=True):
            close(got, want, 1e-12, 1e-12)
    assert is_replayed(function)
    assert "Dot" not in {type(node.op).__name__ for node in function.maker.fgraph.apply_nodes}
    for length in (1, 19):
        with pytest.raises(ValueError, match=r"(?i)shape"):
            function(np.ones(length))
    data.set_value(values[:, :0])
    close(function([])[0], np.zeros(70))


def test_a_scatter_notices_other_indices(cupy):
    function = function_of([v, index], pt.zeros(4)[index].inc(v))
    for at in [[0, 1, 3]] * 3 + [[3, 0, 0], [0, 3, 3]]:
        close(function([1.0, 2.0, 4.0], at), np.bincount(at, [1, 2, 4], 4))
    assert "Replay: none, as its indices or conditions change" in ss.explain(function)


@pytest.mark.parametrize(
    ("output", "expected", "reason"),
    [
        (lambda: pt.sort(-v) * 2, lambda x: np.sort(-x) * 2, "SortOp.* runs on the host"),
        (lambda: v[v > 0] * 2, lambda x: x[x > 0] * 2, "CUDA cannot record|runs on the host"),
        (lambda: pt.repeat(v[None], 4000, 0), lambda x: np.tile(x, (4000, 1)), "take over 1,048"),
    ],
    ids=["host", "mask", "large"],
)
def test_explain_says_why_a_call_is_not_replayed(cupy, rng, output, expected, reason):
    function = function_of([v], output())
    for x in rng.normal(size=(4, 40)):
        close(function(x), expected(x))
    assert re.search(f"Replay: none, as .*({reason})", ss.explain(function))


def test_the_option_survives_a_pickle(cupy):
    function = pytensor.function([v], v * 2, ss.mode("cuda", replay=False))
    for each in (function, pickle.loads(pickle.dumps(function))):
        for _ in range(3):
            close(each(V), 2 * V)
        assert "replay=False" in ss.explain(each)


def test_threads_share_a_function(cupy):
    w = pytensor.shared(V)
    function = function_of([v], (w * v).sum())
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda k: function(np.full(40, k * 1.0)), range(200)))
    close(results, V.sum() * np.arange(200), 1e-12)
    assert is_replayed(function)


def test_a_function_with_updates_is_recorded_beside_another(cupy):
    """One takes the host's lock before it records, and the other while it does."""
    count, results = pytensor.shared(0), []
    counting = function_of([v], (v * 2)[1:], updates={count: count + 1})
    halving = function_of([v], (v * 2)[: v.shape[0] // 2])

    def call(function):
        results.extend(function(np.ones(2 + i // 2))[0] for i in range(200))

    threads = [threading.Thread(target=call, args=[f], daemon=True) for f in (counting, halving)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    assert results == [2] * 400 and count.get_value() == 200
    assert is_replayed(counting) and is_replayed(halving)


def test_a_recording_keeps_no_view_of_an_argument(cupy):
    checked = pytensor.Out(Assert()(a, (v > 0).all()), borrow=True)
    function, scalar = function_of([v, pytensor.In(a, borrow=True)], checked), np.array(1.0)
    for _ in range(2):
        function(np.ones(3), scalar)
    scalar[...] = 5
    assert function(np.ones(3), 1.0) == 1
    assert is_replayed(function)


def test_a_forked_process_is_refused(cupy, monkeypatch):
    function = function_of([v], v * 2)
    monkeypatch.setattr(requirements, "_started_in", {os.getpid() + 1})
    with pytest.raises(RuntimeError, match=r"forked after CUDA had started.*nutpie"):
        function(V)


def test_masks_that_stay_on_the_device_are_replayed(cupy, rng):
    cube, every_other = pt.dtensor3("cube"), np.arange(6).reshape(2, 3) % 2 == 0
    chosen = pytensor.shared(np.zeros(4, bool))
    function = function_of([cube], [cube[every_other, 1:], cube[1, :, chosen], cube[..., chosen]])
    for mask in np.array([[1, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0]], bool):
        chosen.set_value(mask)
        for x in rng.normal(size=(4, 2, 3, 4)):
            expected = x[every_other, 1:], x[1, :, mask], x[..., mask]
            for got, want in zip(function(x), expected, strict=True):
                np.testing.assert_array_equal(got, want, strict=True)
        assert is_replayed(function)
    with pytest.raises(IndexError):
        function(np.ones((2, 3, 5)))
