"""What `ss` and `pt` mean for shapes alone. Nothing here imports either.

Every result of a construct has the broadcast shape of all that it is given and of all that its
callables return, whether or not its value depends on them.
"""

from types import SimpleNamespace

import numpy as np

from tests.differential import reference


class Shaped:
    """A tensor of which only the shape is known. Every operation on it broadcasts."""

    def __init__(self, shape=()):
        self.shape, self.ndim = tuple(shape), len(shape)

    def __getitem__(self, index):
        return Shaped(np.broadcast_to(0, self.shape)[index].shape)

    def with_axis(self, axis, length):
        at = axis % (self.ndim + 1)
        return Shaped((*self.shape[:at], length, *self.shape[at:]))


class Table(list):
    def __getitem__(self, indices):
        return broadcast(indices)


def _shapes(values):
    for value in values:
        if isinstance(value, tuple | list):
            yield from _shapes(value)
        elif isinstance(value, Shaped):
            yield value.shape


def broadcast(*values, **options):
    return Shaped(np.broadcast_shapes(*_shapes([*values, *options.values()])))


Shaped.astype = broadcast
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor"):
    setattr(Shaped, f"__{_name}__", broadcast)
    setattr(Shaped, f"__r{_name}__", broadcast)
for _name in ("pow", "neg", "abs", "invert", "lt", "le", "gt", "ge"):
    setattr(Shaped, f"__{_name}__", broadcast)


def _like(state, *operands):
    """The structure of `state`, with every member broadcast against the rest and `operands`."""
    whole = broadcast(state, *operands)
    return (whole,) * len(state) if isinstance(state, tuple) else whole


def fori_loop(lower, upper, body, init):
    return _like(init, lower, upper, body(Shaped(), _like(init)))


def while_loop(cond, body, init, *, max_steps, on_max_steps):
    return _like(init, max_steps, cond(_like(init)), body(_like(init)))


def cond(pred, if_true, if_false):
    return _like(if_true(), if_false(), pred)


def converge(step, init, **options):
    return _like(init, step(_like(init)), *options.values())


def custom_derivative(f, *partials):
    def function(*args):
        value = f(*args)
        return broadcast(value, args, [partial(value, *args) for partial in partials if partial])

    return function


def _slice(xs, axis):
    """One slice of the broadcast `xs`, and how many there are."""
    shape = list(broadcast(xs).shape)
    length = shape.pop(axis)
    return (Shaped(shape),) * len(xs), length


def fold(step, init, xs, *, axis, reverse=False):
    x, _ = _slice(xs, axis)
    return _like(init, x, step(_like(init), x))


def accumulate(step, init, xs, *, axis, reverse):
    _, length = _slice(xs, axis)
    return tuple(last.with_axis(axis, length) for last in fold(step, init, xs, axis=axis))


def associative_scan(combine, xs, *, axis, reverse):
    return accumulate(combine, _slice(xs, axis)[0], xs, axis=axis, reverse=reverse)


def linear_recurrence(a, b, init, **options):
    return accumulate(broadcast, (init,), (a, b), **options)[0]


def _taps(info):
    return [info["initial"][0]] * len(info["taps"]) if isinstance(info, dict) else [info]


def scan(step, *, sequences, outputs_info, non_sequences, n_steps, **options):
    """Each output has the shape that the step gives it, whatever the others have."""
    rows = reference.tapped_sequences(sequences)
    states = [info for info in outputs_info if info is not None]
    taps = [x for info in states for x in _taps(info)]
    results = step(*(row[0] for row in rows), *taps, *non_sequences)
    return [each.with_axis(0, n_steps or min(row.shape[0] for row in rows)) for each in results]


NAMESPACE = {
    "ss": SimpleNamespace(
        fori_loop=fori_loop,
        while_loop=while_loop,
        cond=cond,
        converge=converge,
        root=converge,
        custom_derivative=custom_derivative,
        fold=fold,
        accumulate=accumulate,
        associative_scan=associative_scan,
        associative_reduce=fold,
        linear_recurrence=linear_recurrence,
        special=SimpleNamespace(softmax=lambda x, axis: x, log_softmax=lambda x, axis: x),
    ),
    "pt": SimpleNamespace(
        **dict.fromkeys([*vars(reference.pt), "sign", "tan"], broadcast)
        | {
            "broadcast_arrays": lambda *tensors: _like(tensors),
            "stack": lambda tensors: broadcast(tensors).with_axis(0, len(tensors)),
        }
    ),
    "scan": scan,
    "table": Table,
    "check": broadcast,
}
