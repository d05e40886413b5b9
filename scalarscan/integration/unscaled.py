"""Keep the logarithms of `pt.iv` and `pt.kv`, and their gradients, from overflowing.

PyTensor builds each as a scaled function times an exponential. The gradient of that product's
logarithm divides by the product, so while graphs are built it is one Op that knows better. A
rewrite makes it a product again, since PyTensor's algebra cancels the exponentials of a ratio.
"""

from collections.abc import Sequence
from functools import cache
from itertools import permutations

import pytensor.tensor as pt
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.elemwise import DimShuffle

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable, ps
from scalarscan.integration.bessel import log_real_ive, real_ive
from scalarscan.integration.logarithms import LogAware, split_seed
from scalarscan.integration.patterns import operands, uncast
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.elemwise import LoopElemwise, elemwise
from scalarscan.ops.graph import freeze
from scalarscan.ops.subgraph import Subgraph
from scalarscan.special.bessel import traced_kve, traced_log_kve

#: For each scaled function, its logarithm and the Op that gives the exponent of its scale.
_SCALED = {real_ive: (log_real_ive, ps.Abs), traced_kve: (traced_log_kve, ps.Neg)}


@cache
def _scalar_op(dtype: str) -> Subgraph:
    scaled, exponent = placeholder(dtype), placeholder(dtype)
    return Subgraph(freeze([scaled, exponent], [scaled * ps.exp(exponent)]), "unscaled")


class Unscaled(LoopElemwise):
    """``scaled * exp(exponent)``, which knows the seed of its logarithm."""

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        [scaled, exponent], [product], [grad] = inputs, outputs, grads
        seeds = {}
        for complement, seed in split_seed(grad, product, has_complement=False):
            y = pt.exp(exponent) * scaled if complement is None else pt.log(scaled) + exponent
            seeds[y] = seed.astype(y.dtype)
        # The order may be the exponent itself, and then that path is the caller's to follow.
        return pt.grad(None, [scaled, exponent], known_grads=seeds, consider_constant=[scaled])


def _unbroadcast(var: Variable) -> Variable:
    """`var` before the new leading axes and the casts to float64 that a call gives an argument."""
    while var.owner:
        op = var.owner.op
        is_expanded = isinstance(op, DimShuffle) and op.is_left_expand_dims
        is_cast = isinstance(getattr(op, "scalar_op", None), ps.Cast) and var.dtype == "float64"
        if not (is_expanded or is_cast):
            break
        [var] = var.owner.inputs
    return var


def _is_scale_of(scaled: Variable, exponent: Variable) -> bool:
    for function, (_, kind) in _SCALED.items():
        if function.computes(scaled):
            x = _unbroadcast(scaled.owner.inputs[1])
            sources = list(map(_unbroadcast, operands(exponent, kind)))
            if isinstance(x, Constant):  # A number becomes a new constant at each use.
                return any(isinstance(var, Constant) for var in (exponent, *sources))
            return x in sources
    return False


def as_unscaled(node: Apply) -> list[Variable] | None:
    """For the `Mul` that `pt.iv` or `pt.kv` builds, the `Unscaled` that takes its place."""
    scaled, dtype = uncast(node.inputs[0]), node.outputs[0].dtype
    if len(node.inputs) != 2 or not isinstance(scaled.owner and scaled.owner.op, LogAware):
        return None
    match operands(_unbroadcast(node.inputs[1]), ps.Exp):
        case [exponent] if _is_scale_of(scaled, exponent) and dtype in ("float32", "float64"):
            inputs = scaled.astype(dtype), exponent.astype(dtype)
            return Unscaled(_scalar_op(dtype)).make_node(*inputs).outputs[:]
    return None


def _is_unscaled(var: Variable) -> bool:
    op = getattr(var.owner and var.owner.op, "scalar_op", None)
    return isinstance(op, Subgraph) and op.name == "unscaled" and op == _scalar_op(var.dtype)


@node_rewriter([pt.log])
def local_log_bessel(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The logarithm of a scaled Bessel function, alone or times an exponential."""
    [argument], [output] = node.inputs, node.outputs
    forms = [[argument]]
    if _is_unscaled(argument):
        forms.append(argument.owner.inputs)
    elif len(factors := operands(argument, ps.Mul)) == 2:
        forms += [
            [a, *operands(b, ps.Exp)] for a, b in permutations(factors) if operands(b, ps.Exp)
        ]
    for scaled, *exponents in forms:
        for function, (logarithm, _) in _SCALED.items():
            if function.computes(uncast(scaled)):
                return [
                    sum(exponents, logarithm(*uncast(scaled).owner.inputs)).astype(output.dtype)
                ]
    return None


@node_rewriter([LoopElemwise])
def local_expand_unscaled(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    [product, *_] = node.outputs
    if not _is_unscaled(product):
        return None
    # A logarithm goes first, or a constant exponential would be folded to 0 or infinity.
    if any(client.op == pt.log for client, _ in fgraph.clients[product]):
        return None
    scaled, exponent = node.inputs
    call = uncast(scaled).owner
    if call and isinstance(call.op, LogAware):  # As such, `as_unscaled` would take it again.
        scaled = elemwise(call.op.scalar_op, *call.inputs)[0].astype(product.dtype)
    return [scaled * pt.exp(exponent)]
