"""What scalarscan computes in place of one of PyTensor's `Elemwise` nodes."""

from collections.abc import Callable
from functools import reduce

from scalarscan import special
from scalarscan._compat import Apply, UpstreamLoop, Variable, ps
from scalarscan.frontend.floats import TracedFunction
from scalarscan.integration import bessel
from scalarscan.integration.logarithms import as_log_aware
from scalarscan.integration.unscaled import as_unscaled
from scalarscan.integration.widening import as_float64
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import is_supported
from scalarscan.special import beta, gamma, normal, quantiles
from scalarscan.special.bessel import traced_kve, traced_log_kve
from scalarscan.special.hypergeometric import hyp2f1_or_polynomial

#: It takes float64 arguments, and returns None for those at which the Op should stay.
type Function = Callable[..., Variable | None]

#: Our function for each scalar Op. `integration/pymc.py` adds those that are PyMC's own.
FUNCTIONS: dict[type, Function] = {
    ps.GammaInc: special.gammainc,
    ps.GammaIncC: special.gammaincc,
    ps.GammaIncInv: special.gammaincinv,
    ps.GammaIncCInv: special.gammainccinv,
    ps.BetaInc: special.betainc,
    ps.BetaIncInv: special.betaincinv,
    ps.Hyp2F1: hyp2f1_or_polynomial,
    ps.Ive: bessel.real_ive,
    ps.I0: bessel.traced_i0,
    ps.I1: bessel.traced_i1,
    ps.Kve: special.kve,
    ps.Owens_t: special.owens_t,
}

#: For each of our functions, PyTensor's Op, and what is applied to that.
_ORIGINALS: dict[TracedFunction, tuple[ps.ScalarOp, ...]] = {
    gamma.traced_gammainc: (ps.gammainc,),
    gamma.traced_gammaincc: (ps.gammaincc,),
    gamma.traced_log_gammainc: (ps.gammainc, ps.log),
    gamma.traced_log_gammaincc: (ps.gammaincc, ps.log),
    beta.traced_betainc: (ps.betainc,),
    beta.traced_log_betainc: (ps.betainc, ps.log),
    beta.traced_log_betaincc: (ps.betainc, ps.neg, ps.log1p),
    quantiles.traced_gammaincinv: (ps.gammaincinv,),
    quantiles.traced_gammainccinv: (ps.gammainccinv,),
    quantiles.traced_betaincinv: (ps.betaincinv,),
    hyp2f1_or_polynomial: (ps.hyp2f1,),
    bessel.real_ive: (ps.ive,),
    bessel.log_real_ive: (ps.ive, ps.log),
    bessel.traced_i0: (ps.i0,),
    bessel.traced_log_i0: (ps.i0, ps.log),
    bessel.traced_i1: (ps.i1,),
    bessel.traced_log_i1: (ps.i1, ps.log),
    traced_kve: (ps.kve,),
    traced_log_kve: (ps.kve, ps.log),
    normal.traced_owens_t: (ps.owens_t,),
}


def original(node: Apply) -> list[Variable] | None:
    """PyTensor's own outputs for a `node` of one of our special functions."""
    for function, ops in _ORIGINALS.items():
        if function.computes(node.outputs[0]):
            return reduce(lambda values, op: elemwise(op, *values), ops, node.inputs)
    return None


def counterpart(node: Apply) -> list[Variable] | None:
    """Our outputs for `node`, with the same dtypes, or None where PyTensor's should stay."""
    op = node.op.scalar_op
    if type(op) in FUNCTIONS and _has_supported_dtypes(node):
        result = FUNCTIONS[type(op)](*map(as_float64, node.inputs))
        return None if result is None else [as_log_aware(result).astype(node.outputs[0].dtype)]
    if isinstance(op, ps.Mul):
        return as_unscaled(node)
    if isinstance(op, UpstreamLoop):
        op = node.op.make_scalar_node(*node.inputs).op
        if all(map(_has_supported_dtypes, (node, *nested_nodes(op.fgraph)))):
            return elemwise(ScalarLoop.from_upstream(op), *node.inputs)
    return None


def _has_supported_dtypes(node: Apply) -> bool:
    return all(is_supported(var.dtype) for var in (*node.inputs, *node.outputs))
