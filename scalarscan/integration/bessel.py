"""Our Bessel functions on the domains of PyTensor's, which are wider than those of `ss.special`.

A negative order adds a multiple of K to I (DLMF 10.27.2). At a negative argument I is real only for
an integer order, so there it has no derivative in the order.
"""

import math

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import cond, custom_derivative
from scalarscan.frontend.floats import TracedFunction
from scalarscan.ops import primitives
from scalarscan.ops.elemwise import elemwise
from scalarscan.special.bessel import (
    magnitude,
    traced_iv,
    traced_ive,
    traced_log_iv,
    traced_log_ive,
    traced_log_kv,
)
from scalarscan.special.common import times, undefined, without_derivatives_in


def _parity(n: Variable) -> Variable:
    return pt.switch(pt.eq(pt.floor(0.5 * n), 0.5 * n), 1.0, -1.0)


def _reflection(order: Variable, x: Variable) -> tuple[Variable, Variable]:
    """``ive(-order, x) - ive(order, x)`` as a weight, 0 at every integer, and an exponent."""
    whole = pt.floor(order + 0.5)
    weight = _parity(whole) * (2 / math.pi) * pt.sin(math.pi * (order - whole))
    return weight, traced_log_kv(order, x) - x


def _at_negative_x(value: Variable, v: Variable, x: Variable, is_real: Variable) -> Variable:
    return pt.switch(is_real, without_derivatives_in(value, v - pt.floor(v)), undefined(v, x))


def _log_of_signed(log_size: Variable, is_negative: Variable) -> Variable:
    """``log(p)`` from ``log(abs(p))``, whose slope it keeps where it is NaN.

    That slope serves every seed ``g / p``, which a quotient such as ``(p + 1) / p`` sends too.
    """
    return log_size + pt.switch(is_negative, np.nan, 0.0)


def _kink(x: Variable) -> Variable:
    """0, with the slope 1 at ``x = 0``.

    `pt.iv` multiplies `ive` by ``exp(abs(x))``, to which PyTensor gives the slope 0 there. The
    product has the right derivatives only if the scale of `ive` has that slope too.
    """
    return pt.switch(pt.eq(x, 0), x, 0)


@TracedFunction
def real_ive(v: Variable, x: Variable) -> Variable:
    order, size = magnitude(v), magnitude(x)
    direct = traced_ive(order, size)

    def reflected() -> Variable:
        weight, exponent = _reflection(order, size)
        return direct + times(weight, pt.exp(exponent))

    value = times(pt.exp(_kink(x)), cond(v < 0, reflected, lambda: direct))
    return pt.switch(x < 0, _at_negative_x(_parity(v) * value, v, x, pt.eq(v, pt.floor(v))), value)


@TracedFunction
def log_real_ive(v: Variable, x: Variable) -> Variable:
    order, size = magnitude(v), magnitude(x)
    direct = traced_log_ive(order, size)

    def reflected() -> Variable:
        weight, exponent = _reflection(order, size)
        both = direct + pt.log1p(times(weight, pt.exp(exponent - direct)))
        is_dominated = (exponent - direct > 80) & pt.neq(weight, 0)
        return pt.switch(is_dominated, pt.log(weight) + exponent, both)

    value = cond((v < 0) & (size < np.inf), reflected, lambda: direct) + _kink(x)
    value = pt.switch(x < 0, _at_negative_x(value, v, x, pt.eq(v, pt.floor(v))), value)
    return _log_of_signed(value, (x < 0) & (_parity(v) < 0))


def _unscaled(op: primitives.ScaledBessel, x: Variable) -> Variable:
    x = pt.clip(x, -720, 720)  # The function has overflowed by then, and the exponential before.
    root = pt.exp(0.5 * abs(x))
    return elemwise(op, x)[0] * root * root


@TracedFunction
def traced_i0(x: Variable) -> Variable:
    return custom_derivative(lambda x: _unscaled(primitives.i0e, x), lambda _, x: traced_i1(x))(x)


@TracedFunction
def traced_i1(x: Variable) -> Variable:
    def slope(_: Variable, x: Variable) -> Variable:
        return 0.5 * (traced_iv(0.0, magnitude(x)) + traced_iv(2.0, magnitude(x)))

    return custom_derivative(lambda x: _unscaled(primitives.i1e, x), slope)(x)


@TracedFunction
def traced_log_i0(x: Variable) -> Variable:
    return traced_log_iv(0.0, magnitude(x))


@TracedFunction
def traced_log_i1(x: Variable) -> Variable:
    return _log_of_signed(traced_log_iv(1.0, magnitude(x)), x < 0)
