"""One rule teaches every body a tensor Op, and the rules keep shapes."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

import scalarscan as ss
from scalarscan.frontend.reader import read_node
from tests.helpers import close, run

x, a = pt.dvector("x"), pt.dscalar("a")
VALUES = {x: [1.0, 2.0], a: 0.5}


class Double(Op):
    """An Op with no implementation, so that only its rule can compute it."""

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        raise NotImplementedError


@read_node.register
def _read_double(op: Double, node, reader):
    return reader.read([2 * node.inputs[0]])


def scan(step):
    with ss.enable():
        return pytensor.scan(step, outputs_info=x, n_steps=3, return_updates=False)[-1]


def test_one_rule_serves_loops_scans_and_the_functions_that_they_call():
    double = Double()
    wrapped = OpFromGraph([a], [double(a) + 1])
    outputs = [
        ss.fori_loop(0, 3, lambda i, s: double(s), x),
        scan(double),
        ss.fori_loop(0, 3, lambda i, s: wrapped(s), x),
    ]
    close(run(outputs, VALUES), [[8, 16], [8, 16], [15, 23]])


def test_a_new_axis_on_a_deep_expression_needs_no_recursion():
    def arm():
        total = x
        for _ in range(600):
            total = total + a
        return total[:, None]

    y = ss.cond(x > 1, arm, lambda: 0)
    close(run(y, VALUES), [[0, 301], [0, 302]])


def test_a_new_axis_on_closed_over_values():
    grid = pt.dmatrix("grid")
    with ss.enable():
        scanned = pytensor.scan(
            lambda s, x, a: s + pt.exp(a * x)[:, None],
            outputs_info=grid,
            non_sequences=[x, a],
            n_steps=3,
            return_updates=False,
        )[-1]
    looped = ss.fori_loop(0, 3, lambda i, s: s + pt.exp(a * x)[:, None], grid)
    expected = 3 * np.exp([[0.5] * 3, [1.0] * 3])
    outputs = [scanned, looped, pt.grad(looped.sum(), a)]
    *values, slope = run(outputs, {**VALUES, grid: np.zeros((2, 3))}, ss.mode("scan"))
    close(values, [expected] * 2)
    close(slope, 9 * (np.exp(0.5) + 2 * np.exp(1.0)))


@pytest.mark.parametrize(
    "use", [abs, pt.real, lambda z: abs(z)[:, None], lambda z: pt.eq(z.real, 1j)]
)
def test_a_complex_operand_is_refused_even_if_the_result_is_real(use):
    with pytest.raises(TypeError, match="`body` of fori_loop is complex"):
        ss.fori_loop(0, 3, lambda i, s: s + use(pt.zvector("z")), x)


@pytest.mark.parametrize(("name", "count"), [("log_gammaincc", 2), ("betainc", 3), ("hyp2f1", 4)])
def test_a_shape_error_names_the_special_function(name, count):
    with pytest.raises(ValueError, match=rf"argument 1 of {name} has shape \(2,\); argument 2"):
        getattr(ss.special, name)(np.ones(2), *[np.ones(3)] * (count - 1))
