import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special

import scalarscan as ss
from scalarscan.kernel.access import Write
from scalarscan.pipeline import rewrites
from tests.axis import reference
from tests.helpers import close, kernels, loops, mode_for

RNG = np.random.default_rng(0)
X, Y = pt.dmatrices("x", "y")
VALUES = RNG.normal(size=(2, 5, 300))


def compile_(outputs, mode):
    return pytensor.function([X, Y], outputs, mode=mode, on_unused_input="ignore")


def test_producers_consumers_and_sums_fuse(kernel_mode):
    h = ss.linear_recurrence(pt.sigmoid(X), X * Y)
    function = compile_([pt.tanh(h) * Y, (h**2).sum()], kernel_mode)
    [node] = kernels(function)
    assert set(node.inputs) == set(function.maker.fgraph.inputs)
    assert set(node.op.kernel.access.writes) == {Write.DENSE, Write.TOTAL}

    x, y = VALUES
    [h] = reference.accumulate(
        lambda h, e: [e[0] * h[0] + e[1]], [0.0], scipy.special.expit(x), x * y
    )
    for pair in zip(function(x, y), [np.tanh(h) * y, (h**2).sum()], strict=True):
        close(*pair, rtol=1e-10)


def test_work_on_the_final_state_is_a_second_pass(kernel_mode):
    mean, variance = ss.mean_var(X + Y)
    function = compile_([(X - mean[:, None]) / pt.sqrt(variance)[:, None], 2 * mean], kernel_mode)
    [node] = kernels(function)
    assert set(node.op.kernel.access.writes) == {Write.SECOND_PASS, Write.ROW}

    x, y = VALUES
    mean, deviation = (x + y).mean(1), (x + y).std(1)
    for pair in zip(function(x, y), [((x.T - mean) / deviation).T, 2 * mean], strict=True):
        close(*pair, rtol=1e-10)


def test_unused_state_is_dropped_and_saved_only_for_a_gradient():
    def step(state, x):
        return state[0] + x, pt.sin(state[1]) * x

    total, product = ss.fold(step, (0, 1), X)
    [node] = kernels(compile_(total, None))
    assert len(node.op.kernel.body.state) == 1 and node.op.kernel.access.writes == (Write.ROW,)

    linear = compile_(pt.grad((total**2).sum(), X), None)
    assert kernels(linear)[0].op.kernel.access.writes == (Write.ROW,)
    close(linear(*VALUES), 2 * VALUES[0].sum(1, keepdims=True) + 0 * VALUES[0], rtol=1e-11)

    forward, backward = kernels(compile_([product, pt.grad(product.sum(), X)], None))
    assert sorted(write.name for write in forward.op.kernel.access.writes) == ["DENSE", "ROW"]
    assert backward.op.kernel.access.reverse and len(backward.op.kernel.body.state) == 1


def test_a_loop_in_a_step_runs_once_for_its_value_and_derivatives():
    total = ss.fold(lambda s, x: ss.fori_loop(0, 3, lambda i, y: pt.sin(y) * x, s), 1, X)
    assert len(loops(compile_(pt.grad(total.sum(), X), None))) == 2


def test_a_switch_in_a_step_is_lazy():
    def step(total, x):
        never_ends = ss.while_loop(lambda y: y < 0, lambda y: y - 1, x, on_max_steps="raise")
        return total + pt.switch(x > 0, never_ends, 0)

    close(compile_(ss.fold(step, 0, X), None)(*VALUES), VALUES[0].clip(0).sum(1), rtol=1e-12)


@pytest.mark.parametrize(
    "name",
    ["last_state", "axis_prune", "axis_merge", "axis_lazy_switch", "axis_fuse", "axis_products"],
)
def test_each_rewrite_can_be_excluded(name):
    assert f"scalarscan_{name}" in rewrites  # A mode excludes an unknown name without complaint.
    last = ss.cumsum(pt.exp(X))[:, -1]
    function = compile_(
        [last, pt.grad(last.sum(), X)], mode_for("cpu").excluding(f"scalarscan_{name}")
    )
    for pair in zip(function(*VALUES), [np.exp(VALUES[0]).sum(1), np.exp(VALUES[0])], strict=True):
        close(*pair)


def test_a_rows_result_may_meet_an_array_of_another_length(kernel_mode):
    n = X.shape[0]
    outputs = [
        Y - ss.mean_var(X)[0][:, None],
        ss.special.logsumexp(pt.zeros((n,), "float64")) + Y[0],
    ]
    x, y = VALUES[0], VALUES[1, :, :7]
    centred, shifted = compile_(outputs, kernel_mode)(x, y)
    close(centred, y - x.mean(1, keepdims=True), rtol=1e-11)
    close(shifted, np.log(5) + y[0])
