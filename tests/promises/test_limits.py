"""Past a limit a loop is refused at once. Below it, compiling takes work in step with its size."""

import cProfile

import mpmath
import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import close, derivatives, run

X = np.array([0.3, 0.7])


def delay_line(x, size):
    """``x**size``, passed from each member to the next."""

    def shift(i, state):
        return x, *(member * x for member in state[:-1])

    return ss.fori_loop(0, size, shift, (0,) * size)[-1]


def nest(x, depth, y=None):
    """``x**(depth + 1)``. Each level's state widens, and gains a tangent, in its first step."""
    y = x if y is None else y
    if not depth:
        return y
    return ss.fori_loop(0, 1, lambda i, s: nest(x, depth - 1, y * x + s), 0)


def chain(step):
    def build(x, size):
        def body(i, s):
            for n in range(size):
                s = step(s, x, 1 + n / 1024)
            return s

        return ss.fori_loop(0, 2, body, x)

    return build


def test_the_largest_state():
    x = pt.dvector("x")
    close(run(derivatives(delay_line(x, 256), x), {x: X}), [X**256, 256 * X**255])


def test_the_deepest_nesting():
    x = pt.dvector("x")
    close(run(derivatives(nest(x, 32), x), {x: X}), [X**33, 33 * X**32])


def test_the_highest_derivative():
    x = pt.dvector("x")
    y = ss.fori_loop(0, 2, lambda i, s: pt.sin(s), x)
    expected = list(mpmath.diffs(lambda x: mpmath.sin(mpmath.sin(x)), 0.3, 8))
    close(np.ravel(run(derivatives(y, x, 8), {x: [0.3]})), np.array(expected, float), rtol=1e-11)


def test_a_larger_state_is_refused_before_the_body_is_called():
    with pytest.raises(ValueError, match=r"`init` of fori_loop has 257 members.*at most 256"):
        ss.fori_loop(0, 1, lambda i, s: pytest.fail("traced"), (0.0,) * 257)
    state = [ps.float64() for _ in range(257)]
    with pytest.raises(ValueError, match="`init` of ScalarLoop has 257 members"):
        ss.ScalarLoop(state, state)
    with pytest.raises(ValueError, match="arguments of `combine` of associative_scan has 258"):
        ss.associative_scan(lambda a, b: pytest.fail("traced"), (pt.dvector("x"),) * 129)


def test_deeper_nesting_is_refused_and_so_is_recursion():
    def factorial(n):
        return ss.cond(n > 0, lambda: n * factorial(n - 1), lambda: 1)

    with pytest.raises(ValueError, match="fori_loop is nested more than 32"):
        nest(pt.dvector("x"), 33)
    with pytest.raises(ValueError, match="write it as a while_loop"):
        factorial(pt.lvector("n"))


def test_a_higher_derivative_is_refused():
    x = pt.dvector("x")
    with pytest.raises(ValueError, match="order 9 of fori_loop, and the highest is 8"):
        derivatives(ss.fori_loop(0, 2, lambda i, s: pt.sin(s), x), x, 9)


def test_a_higher_derivative_along_an_axis_is_refused():
    x = pt.dvector("x")
    *_, highest = derivatives(ss.fold(lambda s, v: s * v, 1.0, x), x, 8)
    with pytest.raises(ValueError, match="order 9 of fold, and the highest is 8"):
        pt.grad(highest.sum(), x)


def calls_to_compile(build, size):
    """The Python calls that it takes to generate a value and its gradient. They time nothing."""
    x = pt.dvector("x")
    with cProfile.Profile() as profile:
        pytensor.function([x], derivatives(build(x, size), x))
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    ("build", "size", "power"),
    [
        pytest.param(chain(lambda s, x, c: s * c + x), 100, 1, id="arithmetic"),
        pytest.param(chain(lambda s, x, c: pt.sin(s * c)), 25, 1, id="sines"),
        pytest.param(
            chain(lambda s, x, c: ss.cond(s > c, lambda: s / x, lambda: s + c)),
            50,
            1,
            id="branches",
        ),
        pytest.param(delay_line, 16, 1, id="members"),
        # Each level holds all those inside it, so a pass over each level is quadratic.
        pytest.param(nest, 4, 2, id="depth"),
    ],
)
def test_the_work_of_compiling_grows_in_step_with_the_body(build, size, power, uncached):
    calls_to_compile(build, 1)  # Imports, and what is derived once in a process.
    assert calls_to_compile(build, 4 * size) < 1.25 * 4**power * calls_to_compile(build, size)
