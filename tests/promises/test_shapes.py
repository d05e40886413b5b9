"""Any broadcast pattern and memory layout works, and mismatched shapes raise."""

from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.dirty_memory import between_guard_pages
from tests.helpers import close, each, run


def halvings(x, y):
    return ss.while_loop(lambda s: s > y, lambda s: s / 2, x)


def halvings_in_python(x, y):
    while x > y:
        x /= 2
    return x


@pytest.fixture
def draw(rng):
    return lambda *shape: rng.uniform(0.1, 50, shape)


def test_memory_layouts(mode, draw):
    x, y = pt.dtensor3s("x", "y")
    function = pytensor.function([x, y], halvings(x, y), mode)
    big = draw(14, 40, 33)
    layouts = [
        draw(7, 20, 33),
        np.asfortranarray(draw(7, 20, 33)),
        big[::2, ::-2],
        big[3:10, 5:25],
        draw(20, 33, 7).transpose(2, 0, 1),
        np.broadcast_to(draw(1, 20, 1), (7, 20, 33)),
    ]
    for a, b in zip(layouts, layouts[1:] + layouts[:1], strict=True):
        close(function(a, b), each(halvings_in_python, a, b))


@pytest.mark.parametrize(
    "shapes",
    [
        ((), ()),
        ((), (5,)),
        ((1,), (1, 1)),
        ((70, 1), (1, 61)),
        ((3, 1, 900), (2, 1)),
        ((2500, 1), ()),
    ],
    ids=str,
)
def test_broadcast_patterns(mode, shapes, draw):
    x, y = (
        pt.tensor(dtype="float64", shape=[1 if n == 1 else None for n in shape]) for shape in shapes
    )
    a, b = (draw(*shape) for shape in shapes)
    result = halvings(x, y)
    values, total = run([result, result.sum()], {x: a, y: b}, mode)
    close(values, each(halvings_in_python, a, b))
    close(total, values.sum())


def test_empty_arrays(mode):
    x, y = pt.dmatrix("x"), pt.dscalar("y")
    result = halvings(x, y)
    function = pytensor.function([x, y], [result, result.sum(), pt.grad(result.sum(), x)], mode)
    for shape in [(0, 3), (3, 0), (0, 0)]:
        values, total, slope = function(np.empty(shape), 1.0)
        assert (values.shape, total, slope.shape) == (shape, 0, shape)


def test_an_input_that_no_result_reads_still_gives_its_shape(mode):
    x, y = pt.dcol("x"), pt.drow("y")
    first, _ = ss.fori_loop(0, 2, lambda i, s: (s[0] * 2, s[1] + 1), (x, y))
    close(run(first, {x: [[1.0], [2.0]], y: np.zeros((1, 3))}, mode), [[4.0] * 3, [8.0] * 3])


def test_an_operand_that_gives_only_its_shape_is_not_lost(mode):
    w, ones = pt.dvector("w"), np.ones(2)
    cases = [
        (ss.fori_loop(0, 2, lambda i, s: s + pt.ones_like(w), 0), [2] * 3),
        (ss.converge(lambda s: pt.full_like(w, 2), 0), [2] * 3),
        (ss.cond(np.True_, lambda: 2, lambda: w), [2] * 3),
        (ss.root(lambda r: r - 2 * pt.ones_like(w), 1.0), [2] * 3),
        (ss.root(lambda r: r - pt.constant(2.0)[None, None], 1.0), [[2]]),
        (ss.fold(lambda h, e: h + e * pt.ones_like(w), 0, ones), [2] * 3),
        (ss.fold(lambda h, e: h + e * w.sum()[None], 0, ones), [6]),
        (ss.accumulate(lambda h, e: h + pt.switch(np.True_, e, w), 0, ones), [[1, 2]] * 3),
        (ss.associative_scan(lambda a, b: pt.second(w, a + b), ones), [[1, 2]] * 3),
        (ss.associative_reduce(lambda a, b: a + b * w**0, 0, ones), [2] * 3),
        (ss.fold(lambda h, e: ss.root(lambda r: pt.second(w, r - h - e), h), 0, ones), [2] * 3),
    ]
    outputs, expected = zip(*cases, strict=True)
    for pair in zip(run(outputs, {w: np.ones(3)}, mode), expected, strict=True):
        close(*pair)


def test_the_gradient_counts_an_axis_that_only_a_shape_gives(mode):
    x, w = pt.dvectors("x", "w")
    total = ss.fold(lambda h, e: h + e * pt.ones_like(w), 0, x).sum()
    close(run(pt.grad(total, x), {x: np.ones(2), w: np.ones(3)}, mode), [3, 3])


def test_an_error_gives_the_shapes_that_the_user_passed():
    rate, times = pt.dvector("rate"), pt.dmatrix("times")
    y = ss.fold(lambda h, t: h * rate + t, 0, times.T, axis=1)
    function = pytensor.function([rate, times], pt.grad(y.sum(), rate))
    with pytest.raises(
        ValueError, match=r"`times.*` has shape \(., .\); `rate` has shape \(3,\)\."
    ):
        function(np.ones(3), np.ones((5, 4)))


@cache
def halvings_of_vectors(mode):
    x, y = pt.dvectors("x", "y")
    return pytensor.function([x, y], halvings(x, y), mode)


@pytest.mark.parametrize("lengths", [(3, 4), (4, 3), (1, 5000), (5000, 1), (0, 2)], ids=str)
def test_mismatched_shapes_raise_with_the_names_of_the_arguments(mode, lengths, draw):
    function = halvings_of_vectors(mode)
    with pytest.raises(ValueError, match=r"lengths that do not match: `.`.*; `.`") as raised:
        function(*map(draw, lengths))
    if "Scan" not in ss.explain(function):
        for name, length in zip("xy", lengths, strict=True):
            assert f"`{name}` has shape ({length},)" in str(raised.value)
    close(function([8.0], [1.0]), [1])


def test_inputs_are_not_overwritten_or_aliased(mode, draw):
    x, values = pt.dvector("x"), draw(9)
    original = values.copy()
    untouched, doubled = run(
        ss.fori_loop(0, 3, lambda i, s: (s[0], 2 * s[1]), (x, x)), {x: values}, mode
    )
    close([values, untouched, doubled], [original, original, 8 * original])
    assert not np.shares_memory(untouched, values)


@pytest.mark.parametrize("axis", [0, 1])
def test_vector_loads_stay_within_their_arrays(axis):
    x = pt.matrix("x", dtype="int32")
    outputs = ss.cumsum(x, axis=axis), ss.fori_loop(0, 2, lambda i, s: s + x, x)
    function = pytensor.function([x], outputs)
    for shape in [(205, 10), (217, 10), (2049, 1), (2176, 1), (70, 33), (3, 977), (3, 2049)]:
        numbers = np.arange(np.prod(shape), dtype="int32").reshape(shape)
        for copy in between_guard_pages(numbers.T if axis else numbers):
            for value in (copy, copy[::-1], copy[:, ::-1], copy.T):
                sums, tripled = function(value)
                close(sums, value.cumsum(axis), rtol=0)
                close(tripled, 3 * value, rtol=0)
