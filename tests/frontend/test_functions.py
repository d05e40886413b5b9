import numpy as np
import pytensor
import pytensor.tensor as pt

import scalarscan as ss
from tests.helpers import close, derivatives, run


def test_cond_with_structured_results_and_broadcasting(mode):
    x, y = pt.dcol("x"), pt.drow("y")
    result = ss.cond(x > y, lambda: {"a": x - y, "b": 1}, lambda: {"b": y, "a": 0})
    xs, ys = np.array([[0.0], [2.0]]), np.array([[-1.0, 1.0, 3.0]])
    a, b = run([result["a"], result["b"]], {x: xs, y: ys}, mode)
    close(a, np.where(xs > ys, xs - ys, 0))
    close(b, np.where(xs > ys, 1, ys))


def test_cond_on_a_scalar_predicate_with_costly_arms(mode):
    flag, x = pt.scalar("flag", dtype="bool"), pt.dvector("x")
    y = ss.cond(flag, lambda: ss.fori_loop(0, 3, lambda i, s: s * s, x), lambda: -x)
    function = pytensor.function([flag, x], y, mode)
    close(function(True, [2.0, 1.0]), [256, 1])
    close(function(False, [2.0, 1.0]), [-2, -1])


def test_given_derivative_replaces_the_automatic_one(mode):
    x = pt.dvector("x")
    straight_through = ss.custom_derivative(pt.floor, lambda y, x: 1.0)
    doubled = ss.custom_derivative(lambda x: x, lambda y, x: 2.0)
    outputs = derivatives(straight_through(x) ** 2, x) + derivatives(doubled(x) * x, x)
    close(run(outputs, {x: [1.5, 3.25]}, mode), [[1, 9], [2, 6], [2.25, 10.5625], [4.5, 9.75]])


def test_given_and_automatic_derivatives_mix_to_second_order(mode):
    # The function hides x from autodiff, so only the given derivative can be right.
    a, x, c = pt.dvectors("a", "x", "c")
    hidden = pytensor.gradient.zero_grad
    f = ss.custom_derivative(lambda a, x: c * pt.exp(a * hidden(x)), None, lambda y, a, x: a * y)
    y = f(a, x)
    in_a, in_x, in_c = pt.grad(y.sum(), [a, x, c])
    second = [*pt.grad(in_a.sum(), [a, x]), *pt.grad(in_x.sum(), [a, x, c])]
    values = A, X, C = np.array([[0.5, -1.0], [2.0, 0.3], [3.0, 7.0]])
    E = np.exp(A * X)
    mixed = C * E * (1 + A * X)
    close(
        run([in_a, in_x, in_c, *second], dict(zip((a, x, c), values, strict=True)), mode),
        [C * X * E, C * A * E, E, C * X * X * E, mixed, mixed, C * A * A * E, A * E],
    )


def test_custom_derivative_inside_a_loop_and_with_several_results(mode):
    def by_series(x):
        def step(i, state):
            cos, sin, term = state
            odd = term * x / (2 * i + 1)
            return cos + term, sin + odd, -odd * x / (2 * i + 2)

        return ss.fori_loop(0, 15, step, (0.0, 0.0, 1.0))[:2]

    circle = ss.custom_derivative(by_series, lambda y, x: (-y[1], y[0]))
    x, xs = pt.dvector("x"), np.array([0.3, 1.1])
    y = ss.fori_loop(0, 2, lambda i, s: circle(s)[1], x)
    inner, slope = np.sin(xs), np.cos(xs)
    curvature = -np.sin(inner) * slope**2 - np.cos(inner) * inner
    expected = [np.sin(inner), np.cos(inner) * slope, curvature]
    close(run(derivatives(y, x, 2), {x: xs}, mode), expected)


def test_custom_derivative_takes_keywords():
    x = pt.dvector("x")
    f = ss.custom_derivative(lambda a, b: a - b, None, lambda y, a, b: 5.0)
    close(run(derivatives(f(b=x, a=1.0), x), {x: [3.0]}), [[-2], [5]])
