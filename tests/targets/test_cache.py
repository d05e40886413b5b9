"""CPU kernels are kept on disk, and a stale or damaged one is never used."""

import os
import subprocess
import sys

import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import run

NO_PASSES = "from scalarscan.kernel import compile; compile.optimize = None"
SCRIPT = """
import sys, pytensor, pytensor.tensor as pt, scalarscan as ss
x = pt.dvector()
factor = float(sys.argv[1])
f = pytensor.function([x], ss.fori_loop(0, 3, lambda i, s: s * factor + pt.j0(s - s), x))
print(f([1.0])[0], sum(f.vm.jit_fn.stats.cache_hits.values()))
assert "loop: fori_loop, carrying 1 value" in ss.explain(f)
"""


def test_disk_cache(tmp_path):
    def process(factor, without_passes=False):
        environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
        command = [sys.executable, "-c", NO_PASSES * without_passes + SCRIPT, str(factor)]
        value, hits = subprocess.check_output(command, env=environment).split()
        return float(value), int(hits)

    assert process(2) == (15, 0)
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "scalarscan").iterdir()}
    assert sorted(path.suffix for path in written) == [".cpu", ".o"]
    assert process(2, without_passes=True) == (15, 1)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert process(3) == (40, 0)
    for path in written:
        path.write_bytes(path.read_bytes()[:-100])
    assert process(2) == (15, 1)


def test_loops_that_differ_only_in_their_error_message_do_not_share_it():
    def first(s):
        return s

    def second(s):
        return s

    x = pt.dvector("x")
    for body in (first, second):
        y = ss.while_loop(lambda s: s > 0, body, x, max_steps=2, on_max_steps="raise")
        with pytest.raises(RuntimeError, match=body.__name__):
            run(y, {x: [1.0]})
