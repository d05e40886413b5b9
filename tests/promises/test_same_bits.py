"""An element's result does not depend on its neighbours, its position or what else is asked."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import derivatives, mode_for, run

RNG = np.random.default_rng(0)
k, x = pt.dvectors("k", "x")
K = np.exp(RNG.uniform(-4, 6, 5000))
X = RNG.gamma(K) * np.exp(RNG.normal(0, 0.3, K.size))


def wandering():
    def step(s):
        return ss.cond(
            s > 2, lambda: pt.log(s) * 0.7 + pt.sin(k * 1e8), lambda: s * s * 0.3 + x / k
        )

    final, _ = ss.while_loop(lambda s: s[1] < k % 9, lambda s: (step(s[0]), s[1] + 1), (x, 0))
    return ss.converge(lambda s: (s + (1 + final**2) / s) * 0.5, 1.0)


PROGRAMS = {"gammaincc": lambda: ss.special.gammaincc(k, x), "loops": wandering}


def bits(arrays):
    return np.array(arrays).view("uint64")


@pytest.mark.parametrize("name", PROGRAMS)
def test_whatever_the_neighbours_position_and_length(kernel_mode, name, rng):
    function = pytensor.function([k, x], derivatives(PROGRAMS[name](), k), kernel_mode)
    whole = bits(function(K, X))
    subsets = [rng.permutation(K.size)[:n] for n in (1, 2, 15, 16, 17, 127, 2047, 2048, 2049, 5000)]
    for chosen in [*subsets, np.argsort(K), np.full(300, 7)]:
        np.testing.assert_array_equal(bits(function(K[chosen], X[chosen])), whole[:, chosen])


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("axis", [0, 1])
def test_equal_rows_of_an_array_have_equal_results(target, axis, rng):
    rows = pt.dmatrix("rows")
    outputs = ss.cumsum(rows, axis=axis), ss.special.logsumexp(rows, axis=axis)
    function = pytensor.function([rows], outputs, mode_for(target))
    for n_rows, length in [(33, 200), (2049, 200), (33, 1001)]:
        value = np.tile(rng.normal(size=length), (n_rows, 1))
        sums, logs = function(value if axis else value.T.copy())
        assert not np.ptp(bits(sums), axis=1 - axis).any()
        assert not np.ptp(bits(logs))


@pytest.mark.parametrize("name", PROGRAMS)
def test_asking_for_a_gradient_does_not_change_the_value(kernel_mode, name):
    y = PROGRAMS[name]()
    alone = run(y, {k: K, x: X}, kernel_mode)
    with_gradient, *_ = run([y, *pt.grad(y.sum(), [k, x])], {k: K, x: X}, kernel_mode)
    np.testing.assert_array_equal(bits(with_gradient), bits(alone))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_keeps_its_bits_in_the_kernel_of_its_gradient(axis, rng):
    rows, seeds = pt.fmatrices("rows", "seeds")
    y = ss.special.softmax(rows, axis=axis)
    alone = pytensor.function([rows], y, ss.mode("cpu"))
    both = pytensor.function([rows, seeds], [y, pt.grad((y * seeds).sum(), rows)], ss.mode("cpu"))
    for shape in [(3, 9000), (700, 5), (70, 130)]:
        values = rng.normal(size=(2, *shape)).astype("float32")
        np.testing.assert_array_equal(both(*values)[0], alone(values[0]))


@pytest.mark.parametrize("target", ["cpu", "scan"])
def test_a_compensated_sum_is_not_reassociated(target):
    def add(i, state):
        total, lost = state
        term = x - lost
        following = total + term
        return following, (following - total) - term

    total, _ = ss.fori_loop(0, 1000, add, (1.0, 0.0))
    assert run(total, {x: [1e-17]}, ss.mode(target)) == 1 + 1e-14
