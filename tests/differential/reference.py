"""What `ss` and `pt` mean for one element, in plain Python. Nothing here imports either.

A tensor along the axis of an axis loop is a list.
"""

import math
from functools import reduce
from operator import add
from types import SimpleNamespace

from tests.differential import numbers
from tests.differential.numbers import EPS, Answer, Number, Tape, Undefined, function, mp, promote


def _widened(init, dtypes):
    """`init` in the dtypes of the state, which the writer of the program knows."""
    tape = next(x.tape for x in init if isinstance(x, Number))
    members = (x if isinstance(x, Number) else Number(tape, "float64", x) for x in init)
    return tuple(x.astype(dtype) for x, dtype in zip(members, dtypes, strict=True))


def fori_loop(lower, upper, body, init):
    state = _widened(init, body.dtypes)
    for i in range(lower, upper):
        state = body(Number(state[0].tape, "int64", i), state)
    return state


def while_loop(cond, body, init, *, max_steps, on_max_steps):
    state = _widened(init, body.dtypes)
    for _ in range(max_steps):
        if not cond(state):
            return state
        state = body(state)
    if on_max_steps == "last" or not cond(state):
        return state
    assert on_max_steps == "nan", "The writer keeps a loop that raises from running out of steps."
    return tuple(x.like(mp.nan) if x.is_float else x for x in state)


def cond(pred, if_true, if_false):
    return if_true() if pred else if_false()


def root(f, x0, bracket=None):
    """By the secant method. The writer keeps the slope of `f` between 1/2 and 3/2."""
    mark = len(x0.tape.floats)
    x = mp.findroot(lambda x: f(x0.like(x)).value, x0.value)
    del x0.tape.floats[mark:]  # Their number would differ between nearby inputs.
    return x0.like(x, 2 * f(x0.like(x)).error + 8 * EPS[x0.dtype] * abs(float(x)))


def converge(step, init):
    if isinstance(init, tuple):  # The writer lets only the first member change.
        first, *rest = init
        return converge(lambda x: step((x, *rest))[0], first), *rest
    return root(lambda x: x - step(x), init)


def known(search, answer, parameter, *, offset=0, rtol=None, atol=0, must_find=True):
    """What `search` may return: `offset` plus `answer()` to the tolerances, or NaN for None."""
    dtype, found = parameter.dtype, answer()
    if found is None:
        return Answer(dtype, mp.nan, 0, 0, may_be_nan=True)
    value, rtol = offset + found.value, rtol or 4 * EPS[dtype]
    size = abs(float(value))
    # No search can tell apart the points between which only rounding changes the function.
    rounding = found.error + EPS[dtype] * (numbers.FUNCTION_ERROR_IN_EPS + size / 2)
    return Answer(dtype, value, rounding, (atol + rtol * size) / (1 - rtol), not must_find)


def custom_derivative(f, *partials):
    return f


def accumulate(step, init, xs, *, axis, reverse):
    state, states = _widened(init, step.dtypes), []
    for x in _in_order(zip(*xs, strict=True), reverse):
        state = step(state, x)
        states.append(state)
    return tuple(map(list, zip(*_in_order(states, reverse), strict=True)))


def fold(step, init, xs, *, axis, reverse):
    states = accumulate(step, init, xs, axis=axis, reverse=reverse)
    return tuple(member[0 if reverse else -1] for member in states)


def associative_scan(combine, xs, *, axis, reverse):
    first, *rest = _in_order(zip(*xs, strict=True), reverse)
    states = [first]
    for x in rest:
        states.append(combine(states[-1], x))
    return tuple(map(list, zip(*_in_order(states, reverse), strict=True)))


def associative_reduce(combine, identity, xs, *, axis):
    return tuple(member[-1] for member in associative_scan(combine, xs, axis=axis, reverse=False))


def linear_recurrence(a, b, init, *, axis, reverse):
    h, states = init, []
    for factor, term in _in_order(zip(a, b, strict=True), reverse):
        h = factor * h + term
        states.append(h)
    return _in_order(states, reverse)


def log_softmax(xs, *, axis):
    """Any shift gives the same, so a tie for the maximum leaves it smooth."""
    shift = xs[0].like(max(x.value for x in xs))
    log_total = pt.log(reduce(add, (pt.exp(x - shift) for x in xs)))
    return [x - shift - log_total for x in xs]


def softmax(xs, *, axis):
    return list(map(pt.exp, log_softmax(xs, axis=axis)))


def scan(step, *, sequences, outputs_info, non_sequences, n_steps, go_backwards, **options):
    rows = [_in_order(row, go_backwards) for row in tapped_sequences(sequences)]
    histories, taps = zip(*map(_history, outputs_info), strict=True)
    n_steps = n_steps or min(map(len, rows))
    for t in range(n_steps):
        past = [history[tap] for history, own in zip(histories, taps, strict=True) for tap in own]
        results = step(*(row[t] for row in rows), *past, *non_sequences)
        for history, result in zip(histories, results, strict=True):
            history.append(result)
    return [history[-n_steps:] for history in histories]


def tapped_sequences(sequences):
    """A row for each tap, over the steps at which all the taps of its sequence exist."""
    rows = []
    for each in sequences:
        row, taps = (each["input"], each["taps"]) if isinstance(each, dict) else (each, [0])
        rows += [row[tap - min(0, *taps) : tap - max(0, *taps) or None] for tap in taps]
    return rows


def _history(info):
    """The values of an output before the first step, and its taps."""
    if isinstance(info, dict):
        return info["initial"][: -min(info["taps"])], info["taps"]
    return ([], []) if info is None else ([info], [-1])


def _in_order(items, reverse):
    return list(items)[:: -1 if reverse else 1]


def along(f, *rows):
    """An elementwise function of tensors that have the axis."""
    return tuple(map(list, zip(*map(f, *rows), strict=True)))


class Table(list):
    def __getitem__(self, indices):
        return reduce(list.__getitem__, indices if isinstance(indices, tuple) else [indices], self)


def check(value, holds):
    assert holds, "The writer masks every check that would fail."
    return value


def _floor(x):
    x.check_apart(x.like(mp.nint(x.value)))
    return x.like(mp.floor(x.value))


def _full_like(x, value, dtype=None):
    if isinstance(value, Number):
        return value.astype(dtype or x.dtype)
    return Number(x.tape, dtype or x.dtype, value)


def _sigmoid(x):
    return 1 / (1 + mp.exp(-x))


ss = SimpleNamespace(
    special=SimpleNamespace(softmax=softmax, log_softmax=log_softmax),
    **{
        construct.__name__: construct
        for construct in (
            *(fori_loop, while_loop, cond, root, converge, custom_derivative),
            *(fold, accumulate, associative_scan, associative_reduce, linear_recurrence),
        )
    },
)

pt = SimpleNamespace(
    eq=numbers.eq,
    neq=numbers.neq,
    maximum=numbers.maximum,
    minimum=numbers.minimum,
    clip=lambda x, low, high: numbers.minimum(numbers.maximum(x, low), high),
    switch=lambda pred, a, b: promote(a, b)[0 if pred else 1],
    second=lambda like, x: x,
    full_like=_full_like,
    ones_like=lambda x, dtype=None: _full_like(x, 1, dtype),
    zeros_like=lambda x, dtype=None: _full_like(x, 0, dtype),
    broadcast_arrays=lambda *tensors: tensors,
    stack=list,
    floor=_floor,
    sin=function(mp.sin, lambda x, y: 1),
    cos=function(mp.cos, lambda x, y: 1),
    tanh=function(mp.tanh, lambda x, y: 1),
    arctan=function(mp.atan, lambda x, y: 1),
    erf=function(mp.erf, lambda x, y: 1.2),
    exp=function(mp.exp, lambda x, y: y),
    expm1=function(mp.expm1, lambda x, y: y + 1),
    sigmoid=function(_sigmoid, lambda x, y: 0.25),
    softplus=function(lambda x: mp.log1p(mp.exp(x)), lambda x, y: 1),
    sqrt=function(mp.sqrt, lambda x, y: 0.5 / y, above=0),
    log=function(mp.log, lambda x, y: 1 / x, above=0),
    log1p=function(mp.log1p, lambda x, y: 1 / (1 + x), above=-1),
    gammaln=function(mp.loggamma, lambda x, y: 1 / x + abs(math.log(x)), above=0),
)

NAMESPACE = {"ss": ss, "pt": pt, "scan": scan, "along": along, "known": known}
NAMESPACE |= {"table": Table, "check": check}


def evaluate(program, dtypes, element):
    """The results of `program` for one element and its tape, or None if they are undefined."""
    tape = Tape()
    args = [
        [Number(tape, dtype, x) for x in value]
        if isinstance(value, tuple)
        else Number(tape, dtype, value)
        for dtype, value in zip(dtypes, element, strict=True)
    ]
    try:
        return program(*args), tape
    except Undefined:
        return None
