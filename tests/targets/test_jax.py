"""JAX differentiates the compiled graph itself, as NumPyro, BlackJAX and nutpie have it do."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special

import scalarscan as ss
from tests.helpers import close

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.float64


def as_jax(inputs, output):
    function = pytensor.function(inputs, output, mode="JAX").vm.jit_fn
    return lambda *args: function(*args)[0]


def test_grad_hessian_and_vmap_through_a_while_loop():
    k, c = pt.dvector("k"), pt.dscalar("c")
    y, steps = ss.converge(lambda s: ((s[0] + c * k / s[0]) / 2, s[1] + 1), (1.0, 0))
    cost = as_jax([k, c], (y + (steps > 0)).sum())
    ks = np.array([1.0, 7.0, 1e4])
    in_k, in_c = jax.grad(cost, (0, 1))(ks, 4.0)
    close(in_k, ks**-0.5)
    close(in_c, np.sum(ks**0.5) / 4)
    close(jax.hessian(cost)(ks, 4.0), np.diag(-0.5 * ks**-1.5), rtol=1e-12)
    close(
        jax.vmap(jax.grad(cost, 1), (None, 0))(ks, np.array([1.0, 4.0])),
        np.sum(ks**0.5) / np.array([2, 4]),
    )


def test_given_and_implicit_derivatives_are_kept():
    k = pt.dvector("k")
    y = ss.root(lambda x: x * x - k, 2.0) + ss.custom_derivative(pt.floor, lambda y, x: 10.0)(k)
    close(jax.grad(as_jax([k], y.sum()))(np.array([4.0])), [10.25])


def test_an_untaken_arm_leaves_no_nan():
    x = pt.dvector("x")
    loop = ss.fori_loop(0, 2, lambda i, s: pt.sqrt(s), x)
    y = pt.switch(x > 0, loop, 0) + ss.cond(x > 0, lambda: pt.sqrt(x), lambda: x)
    close(jax.grad(as_jax([x], y.sum()))(np.array([-1.0, 16.0])), [1, 1 / 32 + 1 / 8])


def test_grad_of_a_graph_that_holds_pytensors_gradient():
    k = pt.dscalar("k")
    slope = as_jax([k], pt.grad(ss.special.gammaincc(k, 1.75), k))
    close(jax.value_and_grad(slope)(2.5), [0.268941112825706, -0.102814511154674], rtol=1e-10)


def test_grad_in_a_seed_that_is_zero():
    x, w = pt.dvectors("x", "w")
    slope = pt.grad((w * ss.fori_loop(0, 2, lambda i, s: s * x, 1.0)).sum(), x)
    close(jax.grad(as_jax([w, x], slope.sum()))(np.array([0.0, 1.0]), np.full(2, 3.0)), [6, 6])


def halvings(x, on_max_steps="raise", max_steps=5):
    """`x` halved until it is below 1, and the number of steps. From 32 on, five are too few."""
    return ss.while_loop(
        lambda s: s[0] >= 1,
        lambda s: (s[0] / 2, s[1] + 1),
        (x, 0),
        max_steps=max_steps,
        on_max_steps=on_max_steps,
    )


def countdown(x):
    """The same for a state with no float, which raises by default."""
    n = x.astype("int64")
    return ss.while_loop(lambda s: s[0] > 0, lambda s: (s[0] // 2, s[1] + 1), (n, 0), max_steps=5)


def in_a_batched_loop(function):
    def repeated(x):
        def step(s):
            return s[0] + 1, function(x)

        return jax.lax.while_loop(lambda s: s[0] < x[0], step, (0, 0.0))[1]

    return lambda x: jax.vmap(repeated)(np.stack([np.ones(1), x]))[1]


#: Each is 3 / 4 at 12, with the slope 1 / 16, and runs out of steps at 100.
MAY_RAISE = {
    "plain": lambda x: halvings(x)[0],
    "integers": lambda x: x / 2.0 ** countdown(x)[1],
    "nested": lambda x: ss.fori_loop(0, 2, lambda i, s: halvings(s)[0], x),
    "beside an untaken arm": lambda x: ss.cond(
        x > 0, lambda: halvings(x)[0], lambda: halvings(x + 99)[0]
    ),
    "along an axis": lambda x: ss.fold(lambda s, e: s + halvings(e)[0], 0.0, x),
}


@pytest.mark.parametrize("name", MAY_RAISE)
def test_running_out_of_steps_raises_under_every_transformation(name):
    x = pt.dvector("x")
    function = as_jax([x], MAY_RAISE[name](x).sum())
    for transformed, expected in [
        (function, 3 / 4),
        (jax.jit(jax.grad(function)), [1 / 16]),
        (lambda x: jax.vmap(function)(np.stack([np.ones(1), x])), [1 / 2, 3 / 4]),
        (in_a_batched_loop(function), 3 / 4),
    ]:
        with pytest.raises(RuntimeError, match=r"while_loop of .* max_steps"):
            np.asarray(transformed(np.array([100.0])))
        close(transformed(np.array([12.0])), expected)


def test_floats_are_nan_even_if_jax_drops_the_callback(monkeypatch):
    monkeypatch.setattr(jax.debug, "callback", lambda function: None)
    x, values = pt.dvector("x"), np.array([12.0, 100.0])
    function = as_jax([x], halvings(x)[0])
    close(function(values), [3 / 4, np.nan])
    close(jax.jvp(function, [values], [np.ones(2)])[1], [1 / 16, np.nan])


def test_only_a_loop_that_cannot_raise_is_exported():
    x, values = pt.dvector("x"), np.array([12.0, 100.0])

    def exported(on_max_steps):
        return jax.export.export(jax.jit(as_jax([x], halvings(x, on_max_steps)[0])))(values)

    close(exported("nan").call(values), [3 / 4, np.nan])
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        exported("raise")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:overflow encountered in cast")
@pytest.mark.parametrize("name", ["gammaincc", "betainc", "ive"])
def test_special_functions_do_not_overflow_without_float64(name):
    shapes = np.repeat(np.float32([0.3, 1.1, 7, 150, 15000]), 3)
    points = shapes * np.tile(np.float32([0.2, 0.98, 3]), 5)
    arguments = {
        "gammaincc": [shapes, points],
        "betainc": [shapes[:12], shapes[11::-1], points[:12] / shapes[:12] / 4],
        "ive": [shapes[:9], points[:9]],
    }[name]
    inputs = [pt.fvector() for _ in arguments]
    function = pytensor.function(inputs, getattr(ss.special, name)(*inputs), mode="JAX")
    with jax.enable_x64(False):
        found = function(*arguments)
    close(found, getattr(scipy.special, name)(*np.float64(arguments)), 1e-4, 1e-6)
