"""What the special functions share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pytensor.tensor as pt

from scalarscan._compat import Variable
from scalarscan.frontend import custom_derivative
from scalarscan.frontend.floats import float_dtype
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.primitives import Polynomial
from scalarscan.special import coefficients

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


def in_float64(function: Callable[..., Variable], *args: Any) -> Variable:
    """`function` of float64 arguments, rounded to the dtype that `args` call for."""
    dtype = float_dtype(*args)
    return function(*args).astype(dtype)


def polynomial(terms: Sequence[float], x: Variable) -> Variable:
    """``terms[0] + terms[1] * x + ...``"""
    return elemwise(Polynomial(terms), x)[0]


def stirling_error(k: Variable) -> Variable:
    """``log(gamma(k + 1)) - log(sqrt(2 pi k) (k / e)**k)``, for k from `LARGE_K` on."""
    inverse = pt.reciprocal(k)
    return inverse * polynomial(coefficients.STIRLING, inverse * inverse)


def undefined(*args: Variable) -> Variable:
    """NaN, with NaN for its derivatives of every order in `args`."""
    return pt.reciprocal(math.nan * pt.add(*args))


def without_derivatives(x: Variable) -> Variable:
    """`x`, with NaN for its derivatives of every order in the variables that move it."""
    return custom_derivative(lambda x: x, lambda result, _: math.nan * result)(x)
