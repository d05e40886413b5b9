"""Loops over whole arrays under JAX, which must know every shape while it traces."""

import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.arrays.test_loops import MATRIX, VECTOR, operands, slopes
from tests.helpers import close, run

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.float64
power = np.linalg.matrix_power


def in_jax(inputs, output):
    function = pytensor.function(inputs, output, mode="JAX").vm.jit_fn
    return lambda *arrays: function(*arrays)[0]


def cubed(construct, a, v, max_steps=9):
    """``a @ a @ a @ v``, if `v` has two entries."""
    options = {"elementwise": False}
    if construct == "fold":
        return ss.fold(lambda x, _: a @ x, v, np.zeros(3), **options)
    if construct == "fori_loop":
        return ss.fori_loop(0, v.shape[0] + 1, lambda _, x: a @ x, v, **options)
    if construct == "cond":
        return ss.cond(v[0] > 0, lambda: a @ a @ a @ v, lambda: pt.sqrt(-v), **options)
    return ss.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, a @ s[1]), (0, v), max_steps=max_steps, **options
    )[1]


@pytest.mark.parametrize("construct", ["fold", "fori_loop", "cond", "while_loop"])
def test_first_and_second_derivatives_by_either_library(construct):
    a, v = operands(None)
    cost = (cubed(construct, a, v) ** 2).sum()
    gradient = slopes(lambda a: ((power(a, 3) @ VECTOR) ** 2).sum(), MATRIX)
    close(jax.grad(in_jax([a, v], cost))(MATRIX, VECTOR), gradient, 1e-12)

    curvature = 2 * power(MATRIX, 3).T @ power(MATRIX, 3)
    close(jax.jacrev(in_jax([a, v], pt.grad(cost, v)), 1)(MATRIX, VECTOR), curvature, 1e-12)
    close(run(pt.grad(pt.grad(cost, v)[0], v), {a: MATRIX, v: VECTOR}, "JAX"), curvature[0], 1e-12)


def test_a_batch_and_its_gradient_take_all_members_at_once(rng):
    a, vs = pt.matrix(), pt.matrix()
    xs = pt.vectorize(lambda v: cubed("while_loop", a, v), "(n)->(n)")(vs)
    function, vectors = in_jax([a, vs], pt.grad((xs**2).sum(), a)), rng.normal(size=(17, 2))
    expected = slopes(lambda a: ((vectors @ power(a, 3).T) ** 2).sum(), MATRIX)
    close(function(MATRIX, vectors), expected, 1e-12)
    assert "scan" not in str(jax.make_jaxpr(function)(MATRIX, vectors))


def test_a_gradient_needs_a_limit_on_the_steps():
    a, v = operands(None)
    x = cubed("while_loop", a, v, sys.maxsize)
    close(run(x, {a: MATRIX, v: VECTOR}, "JAX"), power(MATRIX, 3) @ VECTOR)
    with pytest.raises(NotImplementedError, match="constant `max_steps`"):
        run(pt.grad(x[0], a), {a: MATRIX, v: VECTOR}, "JAX")


def test_shapes_that_do_not_match_raise():
    (a, v), ys = operands(None), pt.vector()
    x = ss.fold(lambda x, y: a @ x + y[0] * y[1], v, (ys, v), elementwise=False)
    for matrix, steps in [(np.ones((3, 2)), 2), (MATRIX, 3)]:
        with pytest.raises(ValueError, match=r"shapes of two arrays .* do not match"):
            run(x, {a: matrix, v: VECTOR, ys: np.ones(steps)}, "JAX")


@pytest.mark.parametrize("around", ["scan", "fold", "batch"])
def test_the_gradient_of_a_cond_whose_test_is_computed_outside_the_loop_around_it(around):
    (a, v), ys = operands(None), pt.vector(shape=(3,))

    def step(y, x):
        return ss.cond(y > 0, lambda: a @ pt.tanh(x), lambda: 2 * x, elementwise=False)

    def exact(x):
        if around == "batch":
            return (2 * MATRIX @ np.tanh(x) + 2 * x).sum()
        for y in (1, 1, 1) if around == "fold" else (1, -1, 1):
            x = MATRIX @ np.tanh(x) if y > 0 else 2 * x
        return x.sum()

    if around == "scan":
        x = pytensor.scan(step, ys, v, return_updates=False)[-1]
    elif around == "fold":
        x = ss.fori_loop(0, 3, lambda _, x: step(ys[0], x), v, elementwise=False)
    else:
        x = pt.vectorize(lambda y: step(y, v), "()->(n)")(ys)
    found = run(pt.grad(x.sum(), v), {a: MATRIX, v: VECTOR, ys: np.array([1.0, -1, 1])}, "JAX")
    close(found, slopes(exact, VECTOR), 1e-12)
