"""What only the lowering to `Scan` has to cope with."""

import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

import scalarscan as ss
from tests.helpers import close, run


@pytest.mark.parametrize("linker", ["CVM", "FAST_COMPILE"])
def test_a_limit_beyond_32_bits_on_the_c_and_python_linkers(linker):
    x = pt.dvector("x")
    y = ss.while_loop(lambda s: s < 8, lambda s: 2 * s, x, max_steps=2**62)
    close(run(y, {x: [3.0, 9.0]}, linker), [12, 9])


def test_a_scan_that_cannot_count_further_raises(monkeypatch):
    monkeypatch.setattr("scalarscan.targets.arrays.scan_loops.MAX_STEPS", 5)
    n = pt.lvector("n")
    count = ss.fori_loop(0, n, lambda i, s: s + i, 0)
    close(run(count, {n: [4, 2]}, ss.mode("scan")), [6, 1])
    with pytest.raises(RuntimeError, match="runs as a Scan must take under"):
        run(count, {n: [4, 7]}, ss.mode("scan"))


def test_look_ups_a_constant_divisor_and_a_scatter_with_pytensors_fusion():
    table, start = pt.dvector("table"), pt.lvector("start")
    y = ss.fori_loop(0, 2, lambda i, s: s + table[(start + i) % 3], 0.0)
    mode = Mode("py", "fast_run").excluding("cxx_only").including("scalarscan_entries")
    total, gradient = run([y, pt.grad(y.sum(), table)], {table: [1, 2, 4], start: [0, 2]}, mode)
    close(total, [3, 5])
    close(gradient, [2, 1, 1])
