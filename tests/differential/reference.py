"""What `ss` and `pt` mean for one element, in plain Python. Nothing here imports either.

A tensor along the axis of an axis loop is a list.
"""

import math
from types import SimpleNamespace

from tests.differential import numbers
from tests.differential.numbers import EPS, Number, Tape, Undefined, function, mp, promote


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
    return root(lambda x: x - step(x), init)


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


def _in_order(items, reverse):
    return list(items)[:: -1 if reverse else 1]


def along(f, *rows):
    """An elementwise function of tensors that have the axis."""
    return tuple(map(list, zip(*map(f, *rows), strict=True)))


def _floor(x):
    x.check_apart(x.like(mp.nint(x.value)))
    return x.like(mp.floor(x.value))


def _sigmoid(x):
    return 1 / (1 + mp.exp(-x))


ss = SimpleNamespace(
    **{
        construct.__name__: construct
        for construct in (
            *(fori_loop, while_loop, cond, root, converge, custom_derivative),
            *(fold, accumulate, associative_scan, associative_reduce, linear_recurrence),
        )
    }
)

pt = SimpleNamespace(
    eq=numbers.eq,
    neq=numbers.neq,
    maximum=numbers.maximum,
    minimum=numbers.minimum,
    clip=lambda x, low, high: numbers.minimum(numbers.maximum(x, low), high),
    switch=lambda pred, a, b: promote(a, b)[0 if pred else 1],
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
