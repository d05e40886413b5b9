from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.axis import reference
from tests.helpers import close, mode_for, run


def around(*sizes):
    return sorted({size + offset for size in sizes for offset in (-1, 0, 1)})


def composing(mode, **options):
    a, b = pt.matrix("a", dtype="uint32"), pt.matrix("b", dtype="uint32")
    outputs = [*ss.associative_scan(reference.compose, (a, b), **options)]
    if not options.get("reverse"):
        outputs += ss.associative_reduce(reference.compose, (1, 0), (a, b), **options)
    return pytensor.function([a, b], outputs, mode=mode)


@cache
def composed(rows, length):
    """Random affine maps, and their scans."""
    rng = np.random.default_rng([rows, length])
    a, b = rng.integers(0, 2**32, (2, rows, length), "uint32") | np.uint32([[[1]], [[0]]])
    return a, b, reference.composed_rows(a, b)


def check_composition(function, rows, length, axis=-1, reverse=False):
    a, b, scans = composed(rows, length)
    finals = scans[..., -1] if length else np.uint32([[1] * rows, [0] * rows])

    def laid_out(x):
        return np.moveaxis(x[:, :: -1 if reverse else 1], 1, axis).copy()

    expected = [*map(laid_out, scans), *([] if reverse else finals)]
    for got, want in zip(function(laid_out(a), laid_out(b)), expected, strict=True):
        np.testing.assert_array_equal(got, want, f"{rows} rows of {length}", strict=True)


POWERS = [2**n for n in range(16)]
#: Every lane, warp, tile and block size is a power of two. The slow targets take a few.
LENGTHS = {
    "cpu": around(*POWERS, 3 * 2048),
    "cuda": around(*POWERS, 2**17, 2**18),
    "cuda-on-host": [0, 1, 33, 511, 512, 513, 16385],
    "jax": [0, 1, 2, 7, 9, 33, 567],
    "scan": [0, 1, 2, 33],
}


@pytest.mark.parametrize("target", LENGTHS)
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"axis": 0}], ids=str)
def test_a_combine_that_does_not_commute_is_exact_at_every_length(target, options):
    function = composing(mode_for(target), **options)
    for length in LENGTHS[target]:
        check_composition(function, 2, length, **options)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"axis": 0, "reverse": True}], ids=str)
def test_it_is_exact_for_every_number_of_rows(target, options):
    function = composing(mode_for(target), **options)
    for rows in around(1, 4, 16, 32, 128, 1024, 2048):
        for length in (3, 130):
            check_composition(function, rows, length, **options)
    check_composition(function, 33, 9000, **options)


@pytest.mark.parametrize(("rows", "length", "axis"), [(1, 140_000, -1), (33, 4200, 0), (70, 5, -1)])
def test_gpu_blocks_may_share_a_row_and_warps_hold_many(rows, length, axis):
    check_composition(composing(mode_for("cuda-on-host"), axis=axis), rows, length, axis)


def test_a_combine_with_a_loop_and_a_closure(mode, rng):
    x, modulus = pt.lmatrix("x"), pt.lvector("modulus")

    def gcd(a, b):
        def euclid(pair):
            return pair[1], pair[0] % pair[1]

        return ss.while_loop(lambda pair: pair[1] > 0, euclid, (a, b))[0]

    values = {x: 6 * rng.integers(1, 4, (2, 40)) ** 3, modulus: np.array([5, 11])}
    outputs = [
        ss.associative_scan(gcd, x),
        ss.associative_reduce(lambda a, b: a * b % modulus, 1, x),
    ]
    divisors, products = run(outputs, values, mode)
    assert (divisors == np.gcd.accumulate(values[x], 1)).all()
    assert products.tolist() == (values[x].astype(object).prod(1) % values[modulus]).tolist()


def test_boolean_members_make_a_segmented_sum(mode, rng):
    starts, x = pt.vector("starts", dtype="bool"), pt.lvector("x")

    def segmented(a, b):
        return a[0] | b[0], pt.switch(b[0], b[1], a[1] + b[1])

    values = {starts: rng.random(100) < 0.1, x: rng.integers(9, size=100)}
    expected = reference.accumulate(
        lambda s, e: (s[0] | e[0], e[1] + s[1] * ~e[0]), (False, 0), *values.values()
    )
    np.testing.assert_array_equal(
        run(ss.associative_scan(segmented, (starts, x)), values, mode), expected
    )


def test_linear_recurrence(mode, rng):
    a, b, init = pt.fvector("a"), pt.fmatrix("b"), pt.fvector("init")
    values = {a: rng.uniform(-1, 1, 150), b: rng.normal(size=(3, 150)), init: rng.normal(size=3)}
    values = {var: value.astype("float32") for var, value in values.items()}
    outputs = [ss.linear_recurrence(a, b, init), ss.linear_recurrence(0.5, b, reverse=True)]
    assert [var.dtype for var in outputs] == ["float32"] * 2

    def step(h, x):
        return [x[0] * h[0] + x[1]]

    expected = reference.accumulate(step, [values[init].astype(float)], values[a], values[b])
    expected += reference.accumulate(step, [0.0], 0.5, values[b], reverse=True)
    close(run(outputs, values, mode), expected, rtol=1e-5, atol=1e-6)


def test_infinities_and_nans_propagate_as_in_the_sequential_loop(mode):
    a, b = pt.fmatrix("a"), pt.fmatrix("b")
    gains, terms = np.full((3, 700), 1e-9, "float32"), np.ones((3, 700), "float32")
    terms[:, 5] = np.inf  # It must outlive products of gains that underflow,
    gains[0, 300] *= -1  # and change its sign,
    gains[1, 400] = 0  # and become NaN at a true zero.
    terms[2, 500] = np.nan
    with np.errstate(invalid="ignore"):
        [expected] = reference.accumulate(lambda h, x: [x[0] * h[0] + x[1]], [0.0], gains, terms)
        close(run(ss.linear_recurrence(a, b), {a: gains, b: terms}, mode), expected, rtol=1e-6)
    assert np.isneginf(expected[0, -1]) and np.isnan(expected[1:, -1]).all()


@pytest.mark.parametrize("shape", [(1, 3_000_000), (300_000, 40), (2000, 3000)])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_gpu_gives_the_same_bits_in_every_run(shape, axis, rng):
    x = pt.fmatrix("x")

    def combine(a, b):
        return a + b + 1e-4 * a * b

    outputs = [
        ss.associative_scan(combine, x, axis=axis),
        ss.associative_reduce(combine, 0, x, axis=axis),
    ]
    function = pytensor.function([x], outputs, mode=mode_for("cuda"))
    value = rng.normal(size=shape).astype("float32")
    first = function(value)
    close(first[0], np.expm1(np.log1p(1e-4 * value.astype(float)).cumsum(axis)) * 1e4, 0, 0.05)
    for _ in range(20):
        assert all(map(np.array_equal, function(value), first))


def test_more_than_two_to_the_31_elements_on_the_gpu():
    mode, size = mode_for("cuda"), 2**31 + 12_345
    import cupy

    x = pt.vector("x", dtype="uint8")
    ones = cupy.ones(size, "uint8")
    outputs = [ss.associative_scan(pt.add, x), ss.associative_reduce(pt.add, np.int64(0), x)]
    counts, total = pytensor.function([x], outputs, mode=mode)(ones)
    assert int(total) == size
    whole = counts[: size // 256 * 256].reshape(-1, 256)
    assert (
        bool((whole == cupy.arange(1, 257).astype("uint8")).all()) and int(counts[-1]) == size % 256
    )

    rows = pt.matrix("rows", dtype="uint8")
    sums = pytensor.function([rows], ss.associative_reduce(pt.add, 0, rows), mode=mode)
    assert bool((sums(cupy.broadcast_to(ones[:, None], (size, 2))) == 2).all())


def test_a_state_that_decays_has_no_floor(mode):
    a, zeros = pt.fvector("a"), np.zeros(300, "float32")
    got = run(ss.linear_recurrence(a, zeros, np.float32(1e30)), {a: zeros + np.float32(0.1)}, mode)
    exact = 1e30 * 0.1 ** np.arange(1, 301)
    close(got[:37], exact[:37], rtol=1e-5)
    assert (got <= 1.001 * exact + 1e-45).all()
