"""A tensor that is first made in a callable, and used outside it too, is an input of the loop."""

import gc
from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import close, run

a, x = pt.dscalar("a"), pt.dvector("x")
VALUES = {a: 0.0, x: [1.0, 2.0]}

#: Each gives 3 * r * x, from a function that returns r.
CONSTRUCTS = {
    "fori_loop": lambda r: ss.fori_loop(0, 3, lambda i, s: s + r() * x, 0),
    "while_loop": lambda r: ss.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + r() * x), (0, 0)
    )[1],
    "converge": lambda r: ss.converge(lambda s: s / 2 + 1.5 * r() * x, x),
    "root": lambda r: ss.root(lambda s: s - 3 * r() * x, x),
    "cond": lambda r: ss.cond(x > 0, lambda: 3 * r() * x, lambda: 0),
    "custom_derivative": lambda r: ss.custom_derivative(lambda x: 3 * r() * x)(x),
    "fold": lambda r: ss.fold(lambda s, e: s + r() * x * e, 0, np.ones(3)),
    "nested": lambda r: ss.fori_loop(
        0, 3, lambda i, s: ss.cond(s >= 0, lambda: s + r() * x, lambda: s), 0
    ),
}


def test_a_cached_tensor_keeps_its_whole_gradient():
    gradients = []
    for construct in CONSTRUCTS.values():
        r = cache(lambda: pt.exp(a))
        gradients.append(pt.grad(construct(r).sum() + r(), [r(), a]))
    close(run([var for pair in gradients for var in pair], VALUES), [10] * 2 * len(CONSTRUCTS))


@pytest.mark.parametrize(
    "make",
    [lambda: pt.sqrt(a + 1), lambda: (a + 1)[None], lambda: pt.logaddexp(a, a) - np.log(2) + 1],
)
def test_so_does_one_that_the_body_stores_and_givens_reach_it(make):
    stored = []

    def body(i, s):
        stored.append(make())
        gc.collect()  # The graph so far grows old.
        return s + stored[-1] * x

    total, r = ss.fori_loop(0, 3, body, x).sum(), stored[-1]
    close(run(pt.grad(total + r.sum(), r).sum(), VALUES, ss.mode("scan")), 10)
    replaced = pytensor.function(
        [x], total, ss.mode("scan"), givens={r: np.full(r.type.shape, 2.0)}
    )
    close(replaced(VALUES[x]), 21)


def test_givens_reach_a_cached_integer():
    n = pt.lscalar("n")
    count = cache(lambda: n + 1)
    total = ss.fori_loop(0, 3, lambda i, s: s + count() * x, 0)
    replaced = pytensor.function([x], total, ss.mode("scan"), givens={count(): np.int64(5)})
    close(replaced(VALUES[x]), [15, 30])


def test_one_that_nothing_else_holds_stays_lazy_however_old_it_is():
    def arm():
        root = pt.sqrt(x)
        pt.exp(root)  # This is garbage that refers to it.
        gc.collect(0)
        gc.collect(1)
        return root

    y = ss.cond(x > 0, arm, lambda: 0)
    close(run(pt.grad(y.sum(), x), {x: [4.0, -1.0]}, ss.mode("scan")), [0.25, 0])
