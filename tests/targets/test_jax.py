"""JAX differentiates the compiled graph itself, as NumPyro, BlackJAX and nutpie have it do."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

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
