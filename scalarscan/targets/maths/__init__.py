"""Scalar Ops defined in machine instructions, once for all compiled targets.

`PORTABLE` calls the C library where it can, and defines the other Ops. `VECTOR` also replaces the
common library functions, which cannot run on many lanes at once. `SCALING` is for processors that
also have the instructions `Scale`, `Exponent`, `Mantissa` and `Lookup`.
"""

from collections.abc import Callable

from scalarscan._compat import Variable, ps
from scalarscan.ops.primitives import I0e, I1e, is_float
from scalarscan.targets.maths import (
    arithmetic,
    bessel,
    error_function,
    exponential,
    gamma,
    scaling,
    trigonometric,
)
from scalarscan.targets.maths.instructions import library

#: A function that writes an Op in simpler Ops, or returns None if the Op is an instruction.
type Definition = Callable[..., Variable | None]
type Definitions = dict[type, Definition]

IN_C_LIBRARY = {
    ps.Exp: "exp", ps.Exp2: "exp2", ps.Expm1: "expm1", ps.Log: "log", ps.Log2: "log2",
    ps.Log10: "log10", ps.Log1p: "log1p", ps.Sin: "sin", ps.Cos: "cos", ps.Tan: "tan",
    ps.ArcSin: "asin", ps.ArcCos: "acos", ps.ArcTan: "atan", ps.ArcTan2: "atan2", ps.Sinh: "sinh",
    ps.Cosh: "cosh", ps.Tanh: "tanh", ps.ArcSinh: "asinh", ps.ArcCosh: "acosh",
    ps.ArcTanh: "atanh", ps.Erf: "erf", ps.Erfc: "erfc", ps.Gamma: "tgamma",
}  # fmt: skip


def _library_power(x: Variable, y: Variable) -> Variable:
    return library("pow")(x, y) if is_float(x.dtype) else arithmetic.integer_power(x, y)


PORTABLE: Definitions = {
    **{op: library(name) for op, name in IN_C_LIBRARY.items()},
    ps.Pow: _library_power,
    ps.Maximum: arithmetic.maximum,
    ps.Minimum: arithmetic.minimum,
    ps.Clip: arithmetic.clip,
    ps.Abs: arithmetic.absolute,
    ps.Sign: arithmetic.sign,
    ps.IsNan: arithmetic.isnan,
    ps.IsInf: arithmetic.isinf,
    ps.RoundHalfAwayFromZero: arithmetic.round_half_away,
    ps.IntDiv: arithmetic.floor_divide,
    ps.Mod: arithmetic.modulo,
    ps.Sigmoid: exponential.sigmoid,
    ps.Softplus: exponential.softplus,
    ps.Log1mexp: exponential.log1mexp,
    ps.Erfcx: error_function.erfcx,
    ps.GammaLn: gamma.gammaln,
    ps.Psi: gamma.psi,
    ps.TriGamma: gamma.trigamma,
    ps.PolyGamma: gamma.polygamma,
    ps.I0: bessel.i0,
    ps.I1: bessel.i1,
    I0e: bessel.i0e,
    I1e: bessel.i1e,
}

VECTOR: Definitions = {
    **PORTABLE,
    ps.Exp: exponential.exp,
    ps.Expm1: exponential.expm1,
    ps.Log: exponential.log,
    ps.Log1p: exponential.log1p,
    ps.Pow: exponential.power,
    ps.Tanh: exponential.tanh,
    ps.Sin: trigonometric.sin,
    ps.Cos: trigonometric.cos,
    ps.ArcTan: trigonometric.arctan,
    ps.Erf: error_function.erf,
    ps.Erfc: error_function.erfc,
}

SCALING: Definitions = {**VECTOR, ps.Exp: scaling.exp, ps.Log: scaling.log, ps.Log1p: scaling.log1p}
