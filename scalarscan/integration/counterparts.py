"""What scalarscan computes in place of one of PyTensor's `Elemwise` nodes."""

from collections.abc import Callable
from functools import partial

from pytensor.tensor.elemwise import DimShuffle, Elemwise

from scalarscan import special
from scalarscan._compat import Apply, Constant, UpstreamLoop, Variable, ps
from scalarscan.frontend.trace import TracedFunction
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import is_supported
from scalarscan.ops.tensors import elemwise
from scalarscan.special import beta, gamma, quantiles
from scalarscan.special.common import in_float64
from scalarscan.special.hypergeometric import hyp2f1_or_polynomial

type Function = Callable[..., Variable]

_FUNCTIONS: dict[type, Function] = {
    ps.GammaInc: special.gammainc,
    ps.GammaIncC: special.gammaincc,
    ps.GammaIncInv: special.gammaincinv,
    ps.GammaIncCInv: special.gammainccinv,
    ps.BetaInc: special.betainc,
    ps.BetaIncInv: special.betaincinv,
    ps.Hyp2F1: partial(in_float64, hyp2f1_or_polynomial),
}

#: For each probability, its logarithm and the logarithm of its complement.
_LOGARITHMS: dict[TracedFunction, tuple[Function, Function]] = {
    gamma._gammainc: (special.log_gammainc, special.log_gammaincc),
    gamma._gammaincc: (special.log_gammaincc, special.log_gammainc),
    beta._betainc: (special.log_betainc, special.log_betaincc),
    beta._betaincc: (special.log_betaincc, special.log_betainc),
}
#: For each logarithm, that of the complement.
_COMPLEMENTS: dict[TracedFunction, Function] = {
    gamma._log_gammainc: special.log_gammaincc,
    gamma._log_gammaincc: special.log_gammainc,
    beta._log_betainc: special.log_betaincc,
    beta._log_betaincc: special.log_betainc,
}
#: For each of our functions, PyTensor's Op, and what is applied to that.
_ORIGINALS: dict[TracedFunction, tuple[ps.ScalarOp, ...]] = {
    gamma._gammainc: (ps.gammainc,),
    gamma._gammaincc: (ps.gammaincc,),
    gamma._log_gammainc: (ps.gammainc, ps.log),
    gamma._log_gammaincc: (ps.gammaincc, ps.log),
    beta._betainc: (ps.betainc,),
    beta._log_betainc: (ps.betainc, ps.log),
    beta._log_betaincc: (ps.betainc, ps.neg, ps.log1p),
    quantiles._gammaincinv: (ps.gammaincinv,),
    quantiles._gammainccinv: (ps.gammainccinv,),
    quantiles._betaincinv: (ps.betaincinv,),
    hyp2f1_or_polynomial: (ps.hyp2f1,),
}


def original(node: Apply) -> list[Variable] | None:
    """PyTensor's own outputs for a `node` of one of our special functions."""
    if not (found := _call_of(node.outputs[0], _ORIGINALS)):
        return None
    ops, values = found
    for op in ops:
        values = elemwise(op, *values)
    return values


def counterpart(node: Apply) -> list[Variable] | None:
    """Our outputs for `node`, with the same dtypes, or None where PyTensor's should stay."""
    op = node.op.scalar_op
    find = _FINDERS.get(UpstreamLoop if isinstance(op, UpstreamLoop) else type(op))
    if find is None or not all(is_supported(var.dtype) for var in (*node.inputs, *node.outputs)):
        return None
    outputs = find(node)
    if outputs is None:
        return None
    return [new.astype(old.dtype) for new, old in zip(outputs, node.outputs, strict=True)]


def _function(node: Apply) -> list[Variable]:
    return [_FUNCTIONS[type(node.op.scalar_op)](*node.inputs)]


def _loop(node: Apply) -> list[Variable] | None:
    op = node.op.make_scalar_node(*node.inputs).op
    variables = (
        var for inner in nested_nodes(op.fgraph) for var in (*inner.inputs, *inner.outputs)
    )
    if not all(is_supported(var.dtype) for var in variables):
        return None
    return elemwise(ScalarLoop.from_upstream(op), *node.inputs)


def _operands(var: Variable, kind: type) -> list[Variable]:
    """The inputs of the `Elemwise` of this `kind` that computes `var`, if one does."""
    node = var.owner
    matches = node and isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, kind)
    return node.inputs if matches else []


def _call_of[T](var: Variable, table: dict[TracedFunction, T]) -> tuple[T, list[Variable]] | None:
    """The entry of the function in `table` that computes `var`, and its arguments."""
    if var.dtype == "float32" and (wide := _operands(var, ps.Cast)):
        [var] = wide
    for function, entry in table.items():
        if function.computes(var):
            return entry, var.owner.inputs
    return None


def _logarithm_of(probability: Variable, *, complement: bool) -> list[Variable] | None:
    found = _call_of(probability, _LOGARITHMS)
    return found and [found[0][complement](*found[1])]


def _log(node: Apply) -> list[Variable] | None:
    match _operands(node.inputs[0], ps.Sub):
        case [one, probability] if _is_one(one):
            return _logarithm_of(probability, complement=True)
    return _logarithm_of(node.inputs[0], complement=False)


def _is_one(var: Variable) -> bool:
    if var.owner and isinstance(var.owner.op, DimShuffle):
        [var] = var.owner.inputs
    return isinstance(var, Constant) and var.data.size == 1 and var.data.item() == 1


def _log1p(node: Apply) -> list[Variable] | None:
    negated = _operands(node.inputs[0], ps.Neg)
    return _logarithm_of(negated[0], complement=True) if negated else None


def _log1mexp(node: Apply) -> list[Variable] | None:
    found = _call_of(node.inputs[0], _COMPLEMENTS)
    return found and [found[0](*found[1])]


_FINDERS: dict[type, Callable[[Apply], list[Variable] | None]] = {
    **dict.fromkeys(_FUNCTIONS, _function),
    UpstreamLoop: _loop,
    ps.Log: _log,
    ps.Log1p: _log1p,
    ps.Log1mexp: _log1mexp,
}
