"""Pickle graphs and compiled functions, with their values, as a user of one release would.

Run it in a checkout of that release, and keep the file beside this one:

    PYTENSOR_FLAGS=traceback__limit=0 python -m tests.released.store format_1.pickle.xz

The flag keeps the paths of the checkout out of the file.
"""

import lzma
import pickle
import sys

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt

import scalarscan as ss
from tests import cupy_on_host

VALUE = np.array([0.5, 2.0, 7.0])


def over_elements(x):
    halved = ss.while_loop(lambda s: s > 1, lambda s: s / 2, x, on_max_steps="raise")
    limit = ss.converge(lambda s: (s + x / s) / 2, 1.0)
    lazy = pt.switch(x > 1, ss.fori_loop(0, 3, lambda i, s: s * x + i, x), 0)
    root = ss.cond(x > 1, lambda: ss.root(lambda r: r**3 - x, 1.0), lambda: x)
    s, c = ps.float64(), ps.float64()
    own = pt.elemwise.Elemwise(ss.ScalarLoop([s], [s * c], [c]))(2, x, x)
    return halved + limit + lazy + root + own


def along_an_axis(x):
    states = ss.accumulate(lambda h, e: pt.tanh(h + e), 0, x)
    return ss.special.softmax(states) * ss.linear_recurrence(x, x) + ss.mean_var(x)[1]


def taken_over(x):
    with ss.enable():
        level = pytensor.scan(lambda u, h: h / 2 + u, x, pt.zeros(()), return_updates=False)
        return pt.log(pt.gammaincc(x, level))


def stored_example(build, targets):
    x = pt.dvector("x")
    y = build(x)
    outputs = [y, pt.grad(y.sum(), x)]
    functions = {}
    for name, mode in targets.items():
        function = pytensor.function([x], outputs, mode)
        functions[name] = pickle.dumps(function)
    values = pytensor.function([x], outputs)(VALUE)
    return {"graph": pickle.dumps((x, outputs)), "functions": functions, "values": values}


def main(path):
    with cupy_on_host.installed():
        every = {
            "cpu": ss.mode("cpu"),
            "threads": ss.mode("cpu", threads=2),
            "scan": ss.mode("scan"),
            "jax": "JAX",
            "cuda": ss.mode("cuda"),
        }
        examples = {
            "over elements": stored_example(over_elements, every),
            "along an axis": stored_example(along_an_axis, every),
            "taken over": stored_example(taken_over, {"cpu": every["cpu"]}),
        }
    stored = {"pytensor": pytensor.__version__, "argument": VALUE, "examples": examples}
    with lzma.open(path, "wb") as file:
        pickle.dump(stored, file)


if __name__ == "__main__":
    main(sys.argv[1])
