import re

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss

x = pt.dvector("x")
y = pt.switch(x > 0, ss.fori_loop(0, 3, lambda i, s: pt.tan(s), pt.exp(x)), 0).sum()


def test_cpu_kernel():
    text = ss.explain(pytensor.function([x], [y, pt.grad(y, x)]))
    assert re.match(r"Kernel 1: cpu, \d+( and \d+)* lanes\n", text)
    assert re.search(r"fused: .*Exp.*fori_loop\{value, d2\}.*Sum", text)
    assert "full-size outputs: 1; sums: 1" in text
    assert "loop: fori_loop, carrying 2 values" in text
    assert "1 from pt.switch" in text
    assert "slow: tan runs lane by lane" in text
    assert "Kernel 2" not in text


def test_how_the_steps_along_an_axis_run():
    a, b = pt.dmatrices("a", "b")
    outputs = [ss.cumsum(a), ss.fold(pt.maximum, 0, b, axis=0, reverse=True)]
    text = ss.explain(pytensor.function([a, b], outputs))
    assert "along axis 1: reassociated, carrying 1 value; outputs for each row: 0" in text
    assert "along axis 0 in reverse: in order, carrying 1 value; outputs for each row: 1" in text


def test_scan_is_a_slow_path():
    assert re.match(
        r"Scan: .*fori_loop.*\n  slow", ss.explain(pytensor.function([x], y, "FAST_COMPILE"))
    )


def test_function_without_loops():
    assert "no scalarscan loops" in ss.explain(pytensor.function([x], x + 1, "FAST_COMPILE"))


def test_look_ups_scatters_and_merged_rows():
    group, table = np.arange(600) % 7, pt.tensor("table", shape=(7,))
    with ss.enable():
        total = pt.softplus(table[group] * (np.arange(600) % 2)).sum()
        text = ss.explain(pytensor.function([table], [total, pt.grad(total, table)], "NUMBA"))
    assert "look-ups by index: 1; scatters, which sum for each index: 1" in text
    assert "equal rows of the data are merged, which leaves 14" in text


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match=r"a PyMC model or what pytensor\.function returns"):
        ss.explain(function=y)
