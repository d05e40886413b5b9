import re
from functools import partial
from itertools import pairwise

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.debug.debugmode import DebugMode
from pytensor.conditional.op import ifelse
from pytensor.scan.utils import until

import scalarscan as ss
from tests.helpers import close, kernels, loops, run, scans_left, taken_over


def scan(*args, **options):
    with ss.enable():
        return pytensor.scan(*args, **options, return_updates=False)


def for_mode(output, mode):
    """`DebugMode` has no kernels, and so would raise PyTensor's errors in place of ours."""
    return taken_over([output])[0] if isinstance(mode, DebugMode) else output


def complex_step(function, point):
    """The value and gradient of a function that is analytic in its parameters."""
    moved = [function(point + 1e-30j * direction) for direction in np.eye(len(point))]
    return moved[0].real, np.imag(moved) * 1e30


def test_several_taps_sequences_and_outputs(mode, rng):
    def step(u_previous, u, y3, y1, level, p, exp=pt.exp):
        y = p[0] * y1 - p[1] * y3 + u * exp(-(level**2)) + u_previous
        return y, 0.5 * level + p[2], y * level

    def exact(p):
        ys, level, total = list(history * p[2]), p[0], 0
        for previous, current in pairwise(series):
            y, level, product = step(previous, current, ys[-3], ys[-1], level, p, np.exp)
            ys.append(y)
            total += np.sin(y) + product
        return total

    series, history, point = rng.normal(size=30), rng.normal(size=3), np.array([0.6, 0.2, 0.3])
    u, p = pt.vector("u", shape=(30,), dtype="float64"), pt.dvector("p")
    outputs_info = [{"initial": history * p[2], "taps": [-3, -1]}, p[0], None]
    y, _, product = scan(step, {"input": u, "taps": [-1, 0]}, outputs_info, p)
    total = (pt.sin(y) + product).sum()
    outputs = [total, pt.grad(total, p)]
    assert not scans_left(outputs)
    for pair in zip(
        run(outputs, {u: series, p: point}, mode), complex_step(exact, point), strict=True
    ):
        close(*pair, rtol=1e-11)


def test_vector_states_broadcasting_and_going_backwards(mode, rng):
    x, u = (pt.tensor(shape=shape, dtype="float64") for shape in [(6, None), (6,)])
    decay = pytensor.shared(np.array([0.1, 0.5, 0.9]))
    h = scan(
        lambda x, u, h: pt.logaddexp(decay * h, x * u),
        [x, u],
        pt.zeros(3, "float64"),
        go_backwards=True,
    )
    assert not scans_left([h])
    values = {x: rng.normal(size=(6, 3)), u: rng.normal(size=6)}
    expected = [np.zeros(3)]
    for row, weight in zip(values[x][::-1], values[u][::-1], strict=True):
        expected.append(np.logaddexp(decay.get_value() * expected[-1], row * weight))
    close(run(h, values, mode), expected[1:])


def test_the_last_step_alone_keeps_no_trace():
    y0, r, n = pt.dvector("y0"), pt.dvector("r"), pt.lscalar("n")
    trace = scan(lambda y, r: r * y * (1 - y), outputs_info=y0, non_sequences=r, n_steps=n)
    function = pytensor.function([y0, r, n], trace[-1])
    assert len(loops(function)) == 1
    close(function([0.1, 0.2], [2.0, 2.5], 10**6), [0.5, 0.6])

    totals = scan(lambda x, total: total + x, r, pt.zeros((), "float64"))
    function = pytensor.function([r], totals[-1])
    assert "full-size outputs: 0" in ss.explain(function)
    assert function([1.0, 2.0, 4.0]) == 7


def test_a_step_with_no_state_is_elementwise():
    x = pt.dvector("x")
    function = pytensor.function([x], scan(lambda x: pt.log(1 + x), x))
    assert "along axis" not in ss.explain(function) and len(kernels(function)) == 1
    close(function([1e-20, 1.0]), [1e-20, np.log(2)])


def test_n_steps_is_checked(mode):
    x, n = pt.dvector("x"), pt.lscalar("n")
    totals = scan(lambda x, total: total + x, x, pt.zeros((), "float64"), n_steps=n)
    if mode.linker.__class__.__name__ == "JAXLinker":
        pytest.skip("JAX needs a constant number of steps")
    function = pytensor.function([x, n], for_mode(totals, mode), mode=mode)
    assert function([1.0, 2.0, 4.0], 2).tolist() == [1, 3]
    assert function([1.0, 2.0, 4.0], 0).shape == (0,)
    with pytest.raises(ValueError, match="lengths that do not match"):
        function([1.0, 2.0, 4.0], 4)


@pytest.mark.parametrize("is_hidden", [False, True], ids=["static", "found by a rewrite"])
def test_a_sequence_of_one_element_is_not_repeated(is_hidden):
    x, zero = pt.tensor("x", shape=(1,), dtype="float64"), pt.zeros((), "float64")
    sequence = scan(pt.add, x, zero) if is_hidden else x
    once, twice = (scan(pt.add, sequence, zero, n_steps=n) for n in (1, 2))
    assert pytensor.function([x], once, ss.mode("scan"))([3.0]).tolist() == [3]
    with pytest.raises(ValueError, match=r"has (one|a single) element"):
        pytensor.function([x], twice, ss.mode("scan"))([3.0])


V, W = pt.dvectors("v", "w")


@pytest.mark.parametrize(
    ("step", "options", "reason", "expected"),
    [
        (lambda v: v / v.sum(), {"outputs_info": V}, "only the default mode", [0.25, 0.75]),
        (lambda v: 2 * pt.sort(v), {"outputs_info": V}, "`SortOp`.*before or after", [8, 24]),
        (lambda v: v + v[v > 9].sum(), {"outputs_info": V}, "selects entries by a mask", [1, 3]),
        (lambda v: 2 * v, {"outputs_info": V, "truncate_gradient": 2}, "truncated", [8, 24]),
        (lambda v: ifelse(W[0] > 0, 2 * v, v), {"outputs_info": V}, "use pt.switch", [8, 24]),
        (lambda v: v * 1j, {"outputs_info": V + 0j}, "complex128", [-1j, -3j]),
    ],
)
def test_any_other_scan_is_left_alone_and_explained(step, options, reason, expected):
    outputs = scan(step, n_steps=3, **options)
    first = outputs[0] if isinstance(outputs, list) else outputs
    function = pytensor.function([V, W], first[-1], ss.mode("scan"), on_unused_input="ignore")
    close(function([1.0, 3.0], [1.0, 1.0, 1.0]), expected)
    assert re.search(reason, ss.explain(function))


def test_unnamed_scans_keep_their_own_reasons_in_a_copy_too():
    shares = scan(lambda v: v / v.sum(), outputs_info=V, n_steps=3)
    powers = scan(lambda v: v * v, outputs_info=shares[-1], n_steps=2, truncate_gradient=2)
    outputs = [powers[-1], pt.grad(powers[-1, 0], V)]
    function = pytensor.function([V], outputs, ss.mode("scan"))
    for each in (function, function.copy()):
        close(each([1.0, 1.0]), [[1 / 16, 1 / 16], [1 / 8, -1 / 8]])
        reasons = dict(re.findall(r"Scan: (.*), run by PyTensor\n  slow: (.*)", ss.explain(each)))
        first, second = reasons["scan_fn#1"], reasons["scan_fn#2"]
        assert "default mode" in first and "truncated" not in first
        assert "truncated" in second and "default mode" not in second
        assert reasons["grad_of_scan_fn"] == f"{second}; or {first}"


def test_a_scan_inside_another_has_its_own_reason():
    def step(v):
        return scan(lambda w: 2 * w, outputs_info=v, n_steps=2, truncate_gradient=1)[-1]

    trace = scan(lambda v: (pt.sort(step(v)), until(v[0] > 1)), outputs_info=V, n_steps=3)
    function = pytensor.function([V], trace, ss.mode("scan")).copy()
    close(function([1.0]), [[4], [16]])
    found = re.findall("no kernel does|is truncated", ss.explain(function))
    assert found == ["no kernel does", "is truncated"]


def test_a_random_step_is_left_alone():
    generator = pytensor.shared(np.random.default_rng(0))

    def step(y, generator):
        following, draw = pt.random.normal(y, rng=generator, return_next_rng=True)
        return draw, following

    walk, _ = scan(step, outputs_info=[pt.zeros((), pytensor.config.floatX), generator], n_steps=4)
    function = pytensor.function([], walk, ss.mode("scan"))
    assert "random generator" in ss.explain(function)
    close(function(), np.random.default_rng(0).normal(size=4).cumsum(), rtol=1e-6)


def test_without_enable_scan_is_pytensors():
    scan(lambda v: 2 * v, outputs_info=V, n_steps=3)
    trace = pytensor.scan(lambda v: 2 * v, outputs_info=V, n_steps=3, return_updates=False)
    assert "did not build it under ss.enable()" in ss.explain(
        pytensor.function([V], trace, ss.mode("scan"))
    )


@pytest.mark.float64
def test_pymc_garch(rng):
    pm = pytest.importorskip("pymc")
    y, point = rng.normal(size=50), np.array([0.2, 0.1, 0.7])

    def exact(p):
        variances = [1.5**2]
        for value in y[:-1]:
            variances.append(p[0] + p[1] * value**2 + p[2] * variances[-1])
        return -0.5 * np.sum(np.log(2 * np.pi * np.array(variances)) + y**2 / variances)

    p = pt.dvector("p")
    with ss.enable():
        logp = pm.logp(pm.GARCH11.dist(p[0], p[1], p[2], 1.5, shape=50), y).sum()
        function = pytensor.function([p], [logp, pt.grad(logp, p)])
    assert "Scan" not in ss.explain(function)
    for pair in zip(function(point), complex_step(exact, point), strict=True):
        close(*pair, rtol=1e-11)


@pytest.mark.parametrize(
    ("step", "a", "u", "expected"),
    [
        (lambda u, h, a: a * h + a * u, 2, [1, 1], [2, 6]),
        (lambda u, h, a: pt.logaddexp(h, a) * u, 0, [1, 1], np.log([2, 3])),
        (lambda u, h, a: h + pt.log(pt.exp(a) + pt.exp(u)), 900, [0, 0], [900, 1800]),
        (lambda u, h, a: h + pt.log(1 + a + u), 1e-20, [1e-20, 0], [2e-20, 3e-20]),
        (lambda u, h, a: h + pt.log(pt.exp(u)) + a, 0, [1, 800], [1, 801]),
        (lambda u, h, a: pt.zeros_like(h) + u / u * a, 3, [0, 1], [3, 3]),
    ],
)
def test_a_step_is_simplified_and_stabilised_as_pytensor_does_it(step, a, u, expected):
    trace = scan(step, V, pt.zeros((), "float64"), W[0])
    assert not scans_left([trace])
    close(run(trace, {V: np.float64(u), W: np.float64([a])}), expected)


def test_derivatives_that_scan_has():
    a, n, zero = pt.dscalar("a"), pt.lscalar("n"), pt.zeros((), "float64")
    powers = scan(lambda u, h: n * h + u, V, zero)
    tangent = pytensor.gradient.pushforward(powers, V, W, use_op_pushforward=True)
    # `jv` has no derivative in its order, but `a` does not reach that.
    bessel, _ = scan(lambda u, h, order: (h * a + pt.jv(order, u), order + 1), V, [a, zero])
    outputs = [pt.grad(powers.sum(), n), tangent, pt.grad(bessel[0], a)]
    slope, tangent, square = run(outputs, {V: [1.0, 2, 3], W: [1.0, 0, 0], n: 2, a: 1.5})
    assert (slope, tangent.tolist(), square) == (1 + 4 + 2, [1, 2, 4], 3)


def test_a_loop_of_no_steps_has_no_last():
    last = scan(lambda u, h: h + u, V, pt.zeros((), "float64"))[-1]
    with pytest.raises(IndexError, match="no last step"):
        run(last, {V: np.zeros(0)})


def test_an_operand_that_gives_only_its_shape_is_not_lost(mode):
    # `scan` slices its sequences. JAX needs their lengths for several, or for a gradient in one.
    pair = pt.specify_shape(V, 2)
    outputs = [
        scan(lambda x: x * pt.ones_like(W), pair),
        scan(lambda x: x * pt.ones_like(W), V),
        scan(lambda x, w: pt.switch(np.True_, x, w), V, non_sequences=W),
        scan(lambda x, row: pt.second(row, x), [pair, pt.outer(pair, W)]),
        scan(lambda x: pt.logaddexp(x, -np.inf * pt.ones_like(W)), V),
    ]
    assert not scans_left(outputs)
    *results, slope = run([*outputs, pt.grad(outputs[0].sum(), V)], {V: [1, 2], W: [5, 6, 7]}, mode)
    close(results, [[[1] * 3, [2] * 3]] * 5)
    close(slope, [3, 3])


def test_the_gradient_counts_such_an_operand_in_a_sequence_of_any_length():
    total = scan(lambda x: x * pt.ones_like(W), V).sum()
    close(run(pt.grad(total, V), {V: [1, 2], W: [5, 6, 7]}), [3, 3])


def test_the_gradient_in_an_integer_state_is_pytensors():
    start = pt.lvector("start")

    def gradients(build):
        info = [{"initial": start, "taps": [-2, -1]}, None]
        counts, scaled = build(lambda x, a, b: (a + b, a * x), V, info)
        return [pt.grad(counts.sum(), start), *pt.grad(scaled.sum(), [start, V])]

    values = {start: [1, 2], V: [0.5, 1.5, 2.5]}
    upstream = gradients(partial(pytensor.scan, return_updates=False))
    for pair in zip(
        run(gradients(scan), values), run(upstream, values, "FAST_COMPILE"), strict=True
    ):
        close(*pair)


def test_too_few_initial_values_are_an_error(mode):
    def sums(start):
        trace = scan(pt.add, outputs_info={"initial": start, "taps": [-3, -1]}, n_steps=4)
        return for_mode(trace, mode)

    function = pytensor.function([V], sums(V), mode)
    close(function([1.0, 2, 3]), [4, 6, 9, 13])
    with pytest.raises(ValueError, match="tap of -3, so its initial value needs 3 entries"):
        function([1.0, 2])


@pytest.mark.parametrize("start", [pt.zeros(2), pt.constant([0.0]), pt.tensor(shape=(2, None))])
@pytest.mark.parametrize("options", [{}, {"truncate_gradient": 2}], ids=["taken", "left alone"])
def test_initial_values_that_are_known_to_be_too_few_are_refused_at_once(start, options):
    with pytest.raises(ValueError, match="tap of -3, so its initial value needs 3 entries"):
        scan(pt.add, outputs_info={"initial": start, "taps": [-3, -1]}, n_steps=4, **options)
