"""The meaning of the loops along an axis, in plain Python."""

import mpmath
import numpy as np


def accumulate(step, init, *xs, axis=-1, reverse=False):
    """The states after each step, stacked on `axis`; `init` and the state are tuples."""
    xs = [np.moveaxis(x, axis, 0) for x in np.broadcast_arrays(*xs)]
    shape = np.broadcast_shapes(xs[0].shape[1:], *map(np.shape, init))
    states = [np.empty((len(xs[0]), *shape), np.asarray(value).dtype) for value in init]
    state = init
    for t in range(len(xs[0]))[:: -1 if reverse else 1]:
        state = step(state, [x[t] for x in xs])
        for array, value in zip(states, state, strict=True):
            array[t] = value
    return [np.moveaxis(array, 0, axis) for array in states]


def compose(earlier, later):
    """Affine maps, one after the other. It is associative, and does not commute."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def composed_rows(a, b):
    """The scan of `compose` along the last axis, in Python's integers modulo 2**32."""
    results = np.empty((2, *a.shape), "uint32")
    for row in np.ndindex(a.shape[:-1]):
        state, states = (1, 0), []
        for pair in zip(a[row].tolist(), b[row].tolist(), strict=True):
            states.append(state := tuple(x % 2**32 for x in compose(state, pair)))
        results[(slice(None), *row)] = np.array(states, "uint32").reshape(-1, 2).T
    return results


def exact_derivatives(function, point, direction):
    """The gradient of a scalar function of a list, and its Hessian times `direction`, by mpmath."""

    def moved(i):
        def along(s, t):
            pairs = enumerate(zip(point, direction, strict=True))
            return function([x + t * v + s * (j == i) for j, (x, v) in pairs])

        return along

    with mpmath.workdps(40):
        return [
            np.array([float(mpmath.diff(moved(i), (0, 0), order)) for i in range(len(point))])
            for order in ((1, 0), (1, 1))
        ]
