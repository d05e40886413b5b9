"""Reference tables, and special functions compiled with their derivatives."""

from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt


def table(name):
    """A structured array of 20-digit values from ball arithmetic, by tools/make_reference.py."""
    path = Path(__file__).parent / "data" / f"{name}.csv"
    return np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")


def keyed(inputs, outputs):
    """A function of numbers or arrays that returns the dict `outputs`, of vector `inputs`."""
    function = pytensor.function(list(inputs), list(outputs.values()))

    def call(*args):
        args = np.array(np.broadcast_arrays(*args), "float64")
        results = function(*args.reshape(len(args), -1))
        return {key: y.reshape(args.shape[1:])[()] for key, y in zip(outputs, results, strict=True)}

    return call


def with_derivatives(function, arguments, keys):
    """The value under the key "", and derivatives under `keys` such as "a" and "ax"."""
    inputs = {letter: pt.dvector(letter) for letter in arguments}
    outputs = {"": function(*inputs.values())}
    for key in keys:
        outputs[key] = pt.grad(outputs[key[:-1]].sum(), inputs[key[-1]])
    return keyed(inputs.values(), outputs)
