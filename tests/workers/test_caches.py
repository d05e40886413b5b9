"""Processes share a disk cache without a crash, and never get a stale kernel from it."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import scalarscan as ss

pytestmark = pytest.mark.workers

SCRIPT = """
import sys, pytensor, pytensor.tensor as pt, scalarscan as ss
x = pt.dvector()
y = ss.fori_loop(0, int(sys.argv[1]), lambda i, s: pt.maximum(2 * s, 1), x)
print("ready", flush=True)
sys.stdin.read()
print(*(result[-1] for result in pytensor.function([x], [y, ss.cumsum(x)])([5.0, 3.0])))
"""


def start(cache, steps, prefix=(), package=Path(ss.__file__).parent, flags=""):
    environment = {"PYTENSOR_FLAGS": f"base_compiledir={cache},{flags}"}
    process = subprocess.Popen(
        [*prefix, sys.executable, "-c", SCRIPT, str(steps)],
        cwd=package.parent,
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert process.stdout.readline() == "ready\n"
    return process


def finish(*processes):
    """Let `processes` compile, all at once, and return the results of each."""
    for process in processes:
        process.stdin.close()
    results = [[float(word) for word in process.stdout.read().split()] for process in processes]
    assert [process.wait() for process in processes] == [0] * len(processes)
    return results


def test_processes_fill_one_cold_cache_at_once(tmp_path):
    assert finish(*(start(tmp_path, steps) for steps in (2, 2, 3))) == [[12, 8], [12, 8], [24, 8]]
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "scalarscan").iterdir()}
    assert sorted(path.suffix for path in written) == [".cpu"] * 3 + [".o"] * 3
    assert finish(start(tmp_path, 2), start(tmp_path, 3)) == [[12, 8], [24, 8]]
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_a_cache_from_another_version_serves_no_stale_kernel(tmp_path):
    other = shutil.copytree(Path(ss.__file__).parent, tmp_path / "other" / "scalarscan")
    with (other / "targets" / "maths" / "arithmetic.py").open("a") as file:
        file.write("maximum = minimum\n")
    assert finish(start(tmp_path, 2, package=other)) == [[1, 8]]
    assert finish(start(tmp_path, 2)) == [[12, 8]]
    assert finish(start(tmp_path, 2, package=other)) == [[1, 8]]


MISMATCH = """
import sys, pytensor, pytensor.tensor as pt, pytest, scalarscan as ss
x, y = pt.dvectors("x", "y")
total = ss.fori_loop(0, 2, lambda i, s: s * y, x)
function = pytensor.function([x, y], pt.sort(total)[int(sys.argv[1])])
with pytest.raises(ValueError, match=r"`x` has shape \\(2,\\); `y` has shape \\(3,\\)"):
    function([1.0, 2], [1.0, 2, 3])
"""


def test_a_cached_function_names_the_shapes_that_do_not_match(tmp_path):
    # The second graph is new but its kernel is cached, and then both graphs are.
    for index in "0101":
        environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
        subprocess.run([sys.executable, "-c", MISMATCH, index], env=environment, check=True)


def make_read_only(folder):
    """Do so, and return the prefix of a command that has to respect it."""
    for path in (folder, *folder.rglob("*")):
        path.chmod(path.stat().st_mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    assert subprocess.run([*prefix, "touch", folder / "probe"], capture_output=True).returncode
    return prefix


def test_a_read_only_cache_of_kernels_only_costs_time(tmp_path):
    assert finish(start(tmp_path, 2)) == [[12, 8]]
    prefix = make_read_only(tmp_path / "scalarscan")
    assert finish(start(tmp_path, 2, prefix), start(tmp_path, 3, prefix)) == [[12, 8], [24, 8]]


def test_a_read_only_compiledir_serves_what_it_holds(tmp_path):
    assert finish(start(tmp_path, 2)) == [[12, 8]]
    prefix = make_read_only(tmp_path)
    assert finish(start(tmp_path, 2, prefix)) == [[12, 8]]
    # To compile anything new, PyTensor must be told not to store it.
    assert finish(start(tmp_path, 3, prefix, flags="numba__cache=False")) == [[24, 8]]


def test_kernels_are_as_readable_as_any_new_file(tmp_path):
    finish(start(tmp_path, 2))
    (ordinary := tmp_path / "ordinary").touch()
    modes = {path.stat().st_mode for path in (tmp_path / "scalarscan").iterdir()}
    assert modes == {ordinary.stat().st_mode}
