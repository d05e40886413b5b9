import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import close, run

x32, x64, n8, n32 = pt.fvector("x32"), pt.dvector("x64"), pt.bvector("n8"), pt.ivector("n32")


@pytest.mark.parametrize(
    ("body", "init", "dtype"),
    [
        (lambda i, s: s + 1 / (i + 1), x32, "float32"),
        (lambda i, s: (s + 1 / (i + 1)) * 0.1, x32, "float32"),
        (lambda i, s: s + pt.exp(-0.5 * i) + pt.sqrt(2), x32, "float32"),
        (lambda i, s: s**i, x32, "float32"),
        (lambda i, s: s * pt.switch(s > 0, 1, -0.5), x32, "float32"),
        (lambda i, s: s + (s > i) * 0.5, x32, "float32"),
        (lambda i, s: s + pt.ones_like(s / (i + 1)), x32, "float32"),
        (lambda i, s: s + x32, 0, "float32"),
        (lambda i, s: s + x32 * i, 0.0, "float32"),
        (lambda i, s: 1.0, x32, "float32"),
        (lambda i, s: s + x64, x32, "float64"),
        (lambda i, s: x32, x64, "float64"),
        (lambda i, s: s + x32, np.float64(0), "float64"),
        (lambda i, s: s * np.float64(2), x32, "float64"),
        (lambda i, s: s + i.astype("float64"), x32, "float64"),
        (lambda i, s: s + i, 0, "int64"),
        (lambda i, s: s + i / 2, 0, pytensor.config.floatX),
        (lambda i, s: s + 1, n8, "int8"),
        (lambda i, s: s + i, n32, "int64"),
        (lambda i, s: s * 3 + i, np.uint64(1), "uint64"),
        (lambda i, s: s + 2**i, 0, "int64"),
        (lambda i, s: s / 2, n32, pytensor.config.floatX),
        (lambda i, s: s ^ (x32 > i), False, "bool"),
        (lambda i, s: s + 1, False, "int64"),
        (lambda i, s: ss.fori_loop(0, 2, lambda j, t: t + i / (j + 1), s), x32, "float32"),
        (lambda i, s: ss.fori_loop(0, 2, lambda j, t: t * t, s / (i + 1)), x32, "float32"),
        (lambda i, s: s * ss.cond(s > 0, lambda: 0.5, lambda: i), x32, "float32"),
        (lambda i, s: ss.special.gammainc(i + 1, s), x32, "float32"),
    ],
)
def test_dtype_of_the_state(body, init, dtype):
    assert ss.fori_loop(0, 3, body, init).dtype == dtype


def test_widening_passes_from_member_to_member():
    final = ss.fori_loop(0, 3, lambda i, s: (s[1], s[2], s[2] + x64), (x32, 0, n8))
    assert [var.dtype for var in final] == ["float64"] * 3


def test_float32_state_with_an_int32_bound(mode):
    y = ss.fori_loop(np.int32(0), n32, lambda i, s: s + 1 / (i + 1), x32)
    expected = np.float32(0.25)
    for i in range(9):
        expected += np.float32(1 / (i + 1))
    got = run(y, {x32: [0.25], n32: [9]}, mode)
    assert got.dtype == "float32"
    assert got == expected


def test_a_literal_keeps_its_digits_when_the_state_widens():
    y = ss.fori_loop(0, 1, lambda i, s: s * 0.1 + x64, x32)
    assert run(y, {x32: [1], x64: [0]}) == 0.1


def test_weak_values_follow_floatx_only_if_they_meet_no_float():
    with pytensor.config.change_flags(floatX="float32"):
        alone, met = (ss.fori_loop(0, 3, lambda i, s: s + 1 / (i + 3), s) for s in (0.0, x64))
        assert alone.dtype == "float32"
        close(run(met, {x64: [0.0]}), [1 / 3 + 1 / 4 + 1 / 5], rtol=1e-15)


def test_weak_integers_that_meet_a_float_are_computed_as_floats(mode):
    body = lambda i, s: (s[0] + 2**-i, s[1] + 1 / 2**i)  # noqa: E731
    close(run(ss.fori_loop(0, 70, body, (x64, x64)), {x64: [0.0]}, mode), [[2], [2]])


@pytest.mark.float64
@pytest.mark.parametrize(
    ("lower", "upper", "ours", "python"),
    [
        (0, 5, lambda i: pt.switch(i > 0, 2**-i, 1), lambda i: 2**-i),
        (0, 5, lambda i: ss.cond(i > 0, lambda: 2**-i, lambda: 1), lambda i: 2**-i),
        (0, 5, lambda i: abs((-2) ** -i), lambda i: 2**-i),
        (0, 5, lambda i: (2**-i).astype("float64"), lambda i: 2**-i),
        (0, 70, lambda i: pt.minimum(2**i, 1000), lambda i: min(2**i, 1000)),
        (2**60, 2**60 + 5, lambda i: 3 * (i - 2**60), lambda i: 3 * (i - 2**60)),
    ],
)
def test_arithmetic_on_the_counter_that_meets_a_float_is_pythons(lower, upper, ours, python):
    x = pt.dvector("x")
    total = ss.fori_loop(lower, upper, lambda i, s: s + x * ours(i), 0.0)
    close(run(total, {x: [1.0]}, ss.mode("scan")), [sum(map(python, range(lower, upper)))])


def test_a_member_that_widens_does_not_widen_another_through_a_cast():
    def body(i, state):
        wide, narrow, inner = state
        narrowed = wide.astype("float32")
        return wide * x64, narrow + narrowed, ss.fori_loop(0, 2, lambda j, s: s + narrow, inner)

    results = ss.fori_loop(0, 3, body, (x32, x32, x32))
    assert [var.dtype for var in results] == ["float64", "float32", "float32"]
