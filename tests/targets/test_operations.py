"""The scalar Ops of the generated code agree with NumPy and SciPy, at special values too."""

import itertools
import operator

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special
from pytensor.tensor.elemwise import Elemwise

import scalarscan as ss
from scalarscan.ops.primitives import i0e, i1e
from tests.helpers import close, run

INF, NAN = np.inf, np.nan
FLOATS = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1,
    -1,
    1.5,
    -2.5,
    2,
    -2,
    3,
    -3,
    7.25,
    1e-40,
    1e30,
    -1e30,
    INF,
    -INF,
    NAN,
]


def in_kernel(functions, *inputs):
    """Each function of `inputs`, computed inside one kernel."""
    return ss.custom_derivative(lambda *args: tuple(f(*args) for f in functions))(*inputs)


def check(functions, arrays, mode, rtol=0):
    inputs = [pt.vector(dtype=array.dtype.name) for array in arrays]
    outputs = in_kernel([f for f, _ in functions.values()], *inputs)
    results = run(outputs, dict(zip(inputs, arrays, strict=True)), mode)
    for (name, (function, reference)), got in zip(functions.items(), results, strict=True):
        assert got.dtype == function(*inputs).dtype, name
        with np.errstate(all="ignore"):
            expected = np.asarray(reference(*arrays)).astype(got.dtype)
        if got.dtype.kind != "f":
            np.testing.assert_array_equal(got, expected, err_msg=name)
            continue
        tiny = np.finfo(got.dtype).smallest_subnormal
        np.testing.assert_allclose(got, expected, rtol=rtol, atol=tiny * (rtol > 0), err_msg=name)
        zeros = (expected == 0) & (name not in ("maximum", "minimum", "sign", "psi", "gammaln"))
        assert (np.signbit(got) == np.signbit(expected))[zeros].all(), name


def bessel(scaled, x):
    """SciPy's unscaled functions overflow too early, and are NaN at infinity."""
    half = np.exp(abs(x) / 2)
    return scaled(np.clip(x, -1e30, 1e30)) * half * half


def named(*names, module=np):
    return {name: (getattr(pt, name), getattr(module, name)) for name in names}


def operators(*functions):
    return {str(i): (f, f) for i, f in enumerate(functions)}


def pairs(values, dtype):
    return list(np.array(list(itertools.product(values, repeat=2)), dtype).T.copy())


COMPARISONS = operators(
    lambda a, b: a < b, lambda a, b: a <= b, lambda a, b: a > b, lambda a, b: a >= b
) | {"eq": (pt.eq, np.equal), "neq": (pt.neq, np.not_equal), **named("maximum", "minimum")}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_arithmetic(kernel_mode, dtype):
    exact = COMPARISONS | {
        "add": (pt.add, np.add),
        "sub": (pt.sub, np.subtract),
        "mul": (pt.mul, np.multiply),
        "div": (pt.true_div, np.divide),
        "floor_divide": (pt.int_div, np.floor_divide),
        "mod": (pt.mod, np.mod),
        "clip": (
            lambda a, b: pt.clip(a, -2, b),
            lambda a, b: np.where(a < -2, -2, np.where(a > b, b, a)),
        ),
    }
    check(exact, pairs(FLOATS, dtype), kernel_mode)
    unary = named("abs", "sign", "floor", "ceil", "trunc", "sqrt", "isnan", "isinf", "round") | {
        "away": (pt.round_half_away_from_zero, lambda x: np.trunc(x + np.copysign(0.5, x))),
        "bool": (lambda x: x.astype("bool"), lambda x: x != 0),
    }
    check(unary, [np.array(FLOATS, dtype)], kernel_mode)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8", "uint16", "uint64"])
def test_integer_arithmetic(kernel_mode, dtype):
    info = np.iinfo(dtype)
    values = [v for v in (info.min, info.max, -7, -2, -1, 0, 1, 2, 3, 11, 100) if v >= info.min]
    functions = COMPARISONS | {
        f"op{name}": pair
        for name, pair in operators(
            lambda a, b: a + b,
            lambda a, b: a - b,
            lambda a, b: a * b,
            lambda a, b: a // b,
            lambda a, b: a % b,
            lambda a, b: a // 4 + b % 8,
            lambda a, b: (a & b) ^ (~a | b),
            lambda a, b: abs(a) - (-b),
            lambda a, b: a ** (b % 5),
            lambda a, b: a.astype("float32"),
            lambda a, b: a.astype("int16") + b.astype("uint32"),
            lambda a, b: (a % 50).astype("float64").astype(dtype),
        ).items()
    }
    functions["sign"] = (lambda a, b: pt.sign(a), lambda a, b: np.sign(a))
    check(functions, pairs(values, dtype), kernel_mode)


def test_boolean_arithmetic(kernel_mode):
    functions = COMPARISONS | named("add") | {
        "logic": (lambda a, b: (a & ~b) ^ (a | b),) * 2,
        "as number": (lambda a, b: a * 2.5 + b.astype("int8"),) * 2,
        "switch": (lambda a, b: pt.switch(a, b, ~b), lambda a, b: np.where(a, b, ~b)),
    }  # fmt: skip
    check(functions, pairs([False, True], "bool"), kernel_mode)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_at_special_values(kernel_mode, dtype):
    info = np.finfo(dtype)
    edges = [info.max, info.tiny, info.smallest_subnormal, 88.5, -100, 709.7, 710, -744, -746, 26]
    functions = {
        **named("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "tan", "arctan", "arccosh"),
        **named("log2", "exp2", "sinh"),
        **named("erf", "erfc", "erfcx", "psi", module=scipy.special),
        "gammaln": (pt.gammaln, lambda x: scipy.special.gammaln(np.where(x == -INF, INF, x))),
        "i0": (pt.i0, lambda x: bessel(scipy.special.i0e, x)),
        "i0e": (Elemwise(i0e), scipy.special.i0e),
        # These two are odd functions, but SciPy's drop the sign of -0.
        "i1": (pt.i1, lambda x: np.copysign(bessel(scipy.special.i1e, x), x)),
        "i1e": (Elemwise(i1e), lambda x: np.copysign(scipy.special.i1e(x), x)),
        "sigmoid": (pt.sigmoid, lambda x: np.exp(-np.logaddexp(0, -x))),
        "softplus": (pt.softplus, lambda x: np.logaddexp(0, x)),
        "log1mexp": (
            pt.log1mexp,
            lambda x: np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
        ),
    }
    in_float64 = {
        name: (f, lambda x, reference=reference: reference(x.astype("float64")))
        for name, (f, reference) in functions.items()
    }
    check(
        in_float64, [np.array(FLOATS + edges[:2] + edges[3:], dtype)], kernel_mode, 200 * info.eps
    )
    check(
        named("log", "log1p", "expm1", "sin", "arctan"),
        [np.array(edges, dtype)],
        kernel_mode,
        4 * info.eps,
    )
    check(named("power", "arctan2"), pairs(FLOATS, dtype), kernel_mode, 4 * info.eps)


def test_polygamma_of_any_order(kernel_mode):
    n, x = pt.lvector("n"), pt.dvector("x")
    points = [1e-5, 0.3, 1, 2.5, 9.9, 31, 1e6, -0.3, -7.6, 0, -2, INF, NAN]
    orders, xs = (grid.ravel() for grid in np.meshgrid([0, 1, 2, 3, 12], points))
    outputs = in_kernel([pt.polygamma, lambda n, x: pt.tri_gamma(x)], n, x)
    general, trigamma = run(outputs, {n: orders, x: xs}, kernel_mode)
    close(general, scipy.special.polygamma(orders, xs), rtol=1e-12)
    close(trigamma, scipy.special.polygamma(1, xs), rtol=1e-13)


def test_bessel_functions_in_a_loop_on_every_target(mode):
    x, xs = pt.dvector("x"), np.array([-20, -0.5, 0, 7.9, 8.1])
    functions = {"i0": pt.i0, "i1": pt.i1, "i0e": Elemwise(i0e), "i1e": Elemwise(i1e)}
    results = ss.fori_loop(0, 1, lambda i, s: tuple(f(s[0]) for f in functions.values()), (x,) * 4)
    expected = [getattr(scipy.special, name)(xs) for name in functions]
    close(run(list(results), {x: xs}, mode), expected, rtol=1e-13)


def test_any_other_op_runs_lane_by_lane_on_the_cpu():
    a, x = pt.dscalar("a"), pt.fvector("x")
    y = ss.fori_loop(0, 2, lambda i, s: pt.owens_t(s, pt.j0(a)) + pt.erfinv(s / 4), x)
    function = pytensor.function([a, x], y)
    expected = xs = np.linspace(-1, 1, 45, dtype="float32")
    for _ in range(2):
        wide = expected.astype("float64")
        expected = scipy.special.owens_t(wide, scipy.special.j0(0.5)) + scipy.special.erfinv(
            wide / 4
        )
    close(function(0.5, xs), expected)
    assert "owens_t runs lane by lane" in ss.explain(function)


def test_a_clipped_integer_can_be_compared_with_its_bound(mode):
    n = pt.ivector("n")
    clipped = ss.fori_loop(0, 1, lambda i, s: pt.clip(s - 3, 0, 5), n)
    result = ss.cond(pt.eq(clipped, 5), lambda: 100 * n, lambda: clipped)
    value = np.arange(-2, 12, dtype="int32")
    assert run(result, {n: value}, mode).tolist() == [
        100 * each if each >= 8 else max(each - 3, 0) for each in value.tolist()
    ]


def test_a_uint64_is_compared_exactly_with_a_signed_integer(mode):
    u, n = pt.vector("u", dtype="uint64"), pt.lvector("n")
    pairs = [(2**62 + 1, 2**62), (2**62, 2**62 + 1), (2**64 - 1, -1), (0, -1), (7, 7)]
    us, ns = (
        np.array(each, var.dtype)
        for each, var in zip(zip(*pairs, strict=True), (u, n), strict=True)
    )
    relations = {pt.lt: operator.lt, pt.ge: operator.ge, pt.eq: operator.eq, pt.neq: operator.ne}

    def compared():
        return tuple(relation(*pair) for relation in relations for pair in ((u, n), (n, u)))

    expected = [[f(*pair[::way]) for pair in pairs] for f in relations.values() for way in (1, -1)]
    got = run(ss.cond(n < 2**63 - 1, compared, compared), {u: us, n: ns}, mode)
    np.testing.assert_array_equal(got, expected)
