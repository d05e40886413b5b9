"""Typed scalars for the reference: exact, with a bound on what a target's rounding may change."""

import math
import operator
from dataclasses import dataclass, field

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.prec = 256

EPS = {dtype: float(np.finfo(dtype).eps) for dtype in ("float32", "float64")}
#: Beyond these, a comparison with a tolerance would show little.
MAX_SIZE, MAX_ERROR_IN_EPS = 1e4, 4000
#: The error allowed in one call of a library function.
FUNCTION_ERROR_IN_EPS = 8
#: Targets may flush what is smaller to zero.
UNDERFLOW = 1e-35


class Undefined(Exception):
    """Correct targets could disagree about this element."""


@dataclass
class Tape:
    """What one evaluation met on its way."""

    floats: list = field(default_factory=list)
    #: The machine epsilon of the narrowest float.
    eps: float = EPS["float64"]
    #: False after a tie, where the result has a value but perhaps no derivative.
    is_smooth: bool = True


class Number:
    """A bool, an integer that wraps around, or a real number that stands for a float."""

    #: The error that the program itself allows, besides rounding.
    tolerance = 0.0
    #: Whether a target may give up on it.
    may_be_nan = False

    def __init__(self, tape, dtype, value, error=0.0):
        self.tape, self.dtype, self.error = tape, dtype, error
        if dtype == "bool":
            self.value = bool(value)
        elif dtype in EPS:
            self.value = mp.mpf(value)
            tape.floats.append(self.value)
            tape.eps = max(tape.eps, EPS[dtype])
            size = abs(float(self.value))
            if size > MAX_SIZE or error > MAX_ERROR_IN_EPS * tape.eps * max(size, 1):
                raise Undefined("ill-conditioned")
        else:
            bits = 8 * np.dtype(dtype).itemsize
            lowest = 0 if dtype.startswith("u") else -(2 ** (bits - 1))
            self.value = (int(value) - lowest) % 2**bits + lowest

    @property
    def is_float(self):
        return self.dtype in EPS

    def __float__(self):
        if math.isnan(value := float(self.value)):
            raise Undefined("arithmetic on NaN, which PyTensor's rewrites do not preserve")
        return value

    def __bool__(self):
        return bool(self.value)

    def __index__(self):
        return self.value

    def like(self, value, error=0.0):
        return Number(self.tape, self.dtype, value, error)

    def rounded(self, value, error):
        """A result of this dtype, from operands that pass on `error`."""
        return self.like(value, error + EPS[self.dtype] * abs(float(value)) + UNDERFLOW)

    def astype(self, dtype):
        if dtype == self.dtype:
            return self
        if dtype in EPS:
            is_exact = not self.error and float(np.dtype(dtype).type(float(self))) == self.value
            result = Number(self.tape, dtype, self.value, self.error)
            return result if is_exact else result.rounded(self.value, self.error)
        if self.is_float:
            self.check_apart(self.like(mp.nint(self.value)))
            if not np.iinfo(dtype).min <= float(self) <= np.iinfo(dtype).max:
                raise Undefined("a float that the integer type cannot hold")
        return Number(self.tape, dtype, int(self.value))

    def is_near(self, other):
        """Whether two floats may be equal on some target. If so, the result is not smooth."""
        near = abs(float(self) - float(other)) <= 4 * (self.error + other.error)
        self.tape.is_smooth &= not near
        return near

    def check_apart(self, other):
        if self.is_float and self.is_near(other) and (self.error or other.error):
            raise Undefined("rounding decides a comparison")

    def __neg__(self):
        return self.like(-self.value, self.error)

    def __abs__(self):
        return maximum(self, -self) if self.is_float else self.like(abs(self.value))

    def __invert__(self):
        return self.like(not self.value if self.dtype == "bool" else ~self.value)

    def __pow__(self, exponent):
        if exponent < 2:
            return self if exponent else self.like(1)
        return self * self ** (exponent - 1)


class Answer(Number):
    """The result of a search, of any size, or NaN if there is none. Nothing is computed from it."""

    def __init__(self, dtype, value, error, tolerance, may_be_nan):
        self.dtype, self.value, self.error = dtype, value, error
        self.tolerance, self.may_be_nan = tolerance, may_be_nan


def promote(*operands):
    """The operands in one dtype, by NumPy's rule, in which a Python number adapts."""
    typed = [x for x in operands if isinstance(x, Number)]
    dtypes = {x.dtype for x in typed}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes).name
    return [
        (x if isinstance(x, Number) else Number(typed[0].tape, np.dtype(type(x)).name, x)).astype(
            dtype
        )
        for x in operands
    ]


def _arithmetic(compute, passed_on=None):
    def apply(a, b):
        a, b = promote(a, b)
        if not a.is_float:
            return a.like(compute(a.value, b.value))
        error = passed_on(abs(float(a)), abs(float(b)), a.error, b.error)
        return a.rounded(compute(a.value, b.value), error)

    return apply


def _comparison(compare):
    def apply(a, b):
        a, b = promote(a, b)
        a.check_apart(b)
        return Number(a.tape, "bool", compare(a.value, b.value))

    return apply


def _extremum(pick):
    def apply(a, b):
        a, b = promote(a, b)
        chosen = pick(a, b, key=lambda x: x.value)
        return (
            a.like(chosen.value, max(a.error, b.error)) if a.is_float and a.is_near(b) else chosen
        )

    return apply


def _quotient_error(a, b, a_error, b_error):
    if b < 1 / MAX_SIZE:
        raise Undefined("near a pole")
    return (a_error + a / b * b_error) / b


def function(compute, slope, above=-math.inf):
    """A library function on ``x > above``; `slope` bounds its derivative, given x and the value."""

    def apply(x):
        if float(x) < above + 1 / MAX_SIZE:
            raise Undefined("outside the domain")
        value = compute(x.value)
        size = abs(float(value))
        own = FUNCTION_ERROR_IN_EPS * EPS[x.dtype] * max(size, 1)
        return x.like(value, slope(float(x), size) * x.error + own)

    return apply


eq, neq = _comparison(operator.eq), _comparison(operator.ne)
maximum, minimum = _extremum(max), _extremum(min)

for _name, _apply in {
    "add": _arithmetic(operator.add, lambda a, b, da, db: da + db),
    "sub": _arithmetic(operator.sub, lambda a, b, da, db: da + db),
    "mul": _arithmetic(operator.mul, lambda a, b, da, db: da * b + a * db),
    "truediv": _arithmetic(operator.truediv, _quotient_error),
    "floordiv": _arithmetic(lambda a, b: a // b if b else 0),
    "mod": _arithmetic(lambda a, b: a % b if b else 0),
    "and": _arithmetic(operator.and_),
    "or": _arithmetic(operator.or_),
    "xor": _arithmetic(operator.xor),
}.items():
    setattr(Number, f"__{_name}__", _apply)
    setattr(Number, f"__r{_name}__", lambda b, a, apply=_apply: apply(a, b))
for _name in ("lt", "le", "gt", "ge"):
    setattr(Number, f"__{_name}__", _comparison(getattr(operator, _name)))
