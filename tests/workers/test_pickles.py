"""Graphs and functions work in a process that has built nothing, with a cold cache."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special

import scalarscan as ss
from tests.helpers import close

pytestmark = pytest.mark.workers

SCRIPT = """
import pickle, sys, pytensor
x, y, functions, value = pickle.load(sys.stdin.buffer)
functions.append(pytensor.function([x], pytensor.grad(y.sum(), x)))
pickle.dump([function(value) for function in functions], sys.stdout.buffer)
"""


def test_special_functions_axis_loops_and_long_bodies_unpickle(tmp_path):
    def long_body(i, s):  # Longer than Python's recursion limit.
        for _ in range(600):
            s = s + 3 - 2
        return s

    x, value = pt.dvector("x"), np.array([0.5, 2.0, 7.0])
    y = ss.cumsum(ss.special.gammainc(3, x) + ss.fori_loop(0, 1, long_body, x))
    modes = [ss.mode("cpu"), ss.mode("cpu", threads=2)]
    functions = [pytensor.function([x], y, mode) for mode in modes]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        input=pickle.dumps((x, y, functions, value)),
        env=os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"},
        stdout=subprocess.PIPE,
        check=True,
    )
    *values, gradient = pickle.loads(done.stdout)
    close(values, [np.cumsum(scipy.special.gammainc(3, value) + value + 600)] * len(modes))
    close(gradient, (value**2 * np.exp(-value) / 2 + 1) * [3, 2, 1])
