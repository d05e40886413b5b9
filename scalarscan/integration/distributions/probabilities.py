"""Recover the log-odds that a user gave from the probability that PyMC made of them.

PyMC turns `logit_p`, and a negative binomial's `mu` and `alpha`, into ``p = sigmoid(w)``. That
rounds to 1 from w = 37, and then ``log(1 - p)`` is -inf.
"""

from collections.abc import Callable

import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.replace import graph_replace
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from scalarscan._compat import Constant, Variable, ancestors, ps, toposort
from scalarscan.integration.distributions.formulas import from_shares
from scalarscan.integration.patterns import (
    before_broadcasting,
    complemented,
    inside,
    operands,
    uncast,
)
from scalarscan.integration.widening import as_float64

#: These Ops only pick, move or repeat the entries of their first input. A `Deterministic` is not
#: among them, since `pm.do` may yet replace it.
SELECTIONS = (AdvancedSubtensor, Alloc, DimShuffle, Reshape, SpecifyShape, Subtensor)


def _is_random_variable(x: Variable) -> bool:
    """Whether a model is yet to put a value in the place of `x`, so that it must stay in use."""
    model = pm.Model.get_context(error_if_none=False)
    return model is not None and any(var in model.rvs_to_values for var in (x, uncast(x)))


def _source(x: Variable) -> Variable | None:
    """The tensor of which `x` is a selection, if it is one."""
    if found := operands(x, ps.Identity) or operands(x, ps.Second):
        return found[-1]
    node = uncast(x).owner
    return node.inputs[0] if node and isinstance(node.op, SELECTIONS) else None


def _selected(find: Callable[[Variable], Variable | None], x: Variable) -> Variable | None:
    """What `find` gives for the source of `x`, with the same entries selected."""
    if _is_random_variable(x) or (source := _source(x)) is None:
        return None
    if (found := find(source)) is None:
        return None
    node = uncast(x).owner
    return node.op(*(found if var is source else var for var in node.inputs))


def log_odds(p: Variable | None) -> Variable | None:
    """The w of which `p` is the sigmoid, if the graph shows one."""
    if p is None or _is_random_variable(p) or (node := uncast(p).owner) is None:
        return None
    if found := operands(p, ps.Sigmoid):
        return _widened(found[0])
    if (opposite := log_odds(complemented(p))) is not None:
        return -opposite
    if not isinstance(node.op, Join | MakeVector):
        return _selected(log_odds, p)
    parts = [log_odds(var) for var in node.inputs]
    if any(part is None for part in parts):
        return None
    return (node.op if isinstance(node.op, Join) else MakeVector("float64"))(*parts)


def _widened(w: Variable) -> Variable:
    """`w` in float64. PyTensor 3.3 takes the logarithm of a constant such as 2 in float32."""
    logs = [operands(term, ps.Log) for term in operands(w, ps.Sub)]
    if logs and all(logs) and any(isinstance(x, Constant) for [x] in logs):
        first, second = (pt.log(as_float64(x)) for [x] in logs)
        return first - second
    return as_float64(w)


def is_input(x: Variable) -> bool:
    """Whether `x` is an input of the graph, or part of one, in which derivatives may be taken.

    In a tiny `x` they cancel if they pass through ``log(x)``. A model's are in the argument of a
    link function, where they do not, and there the logarithm is cheaper and survives an overflow.
    """
    if (source := _source(x)) is not None:
        return is_input(source)
    return uncast(x).owner is None and not isinstance(uncast(x), Constant | SharedVariable)


def shares(w: Variable) -> tuple[Variable, Variable] | None:
    """The a and b of ``w = log(a) - log(b)``, if `b` `is_input`."""
    w = before_broadcasting(w)
    if found := operands(w, ps.Neg):
        pair = shares(found[0])
        return pair and (pair[1], pair[0])
    logs = [operands(before_broadcasting(term), ps.Log) for term in operands(w, ps.Sub)]
    if not (logs and all(logs) and is_input(logs[1][0])):
        return None
    return as_float64(logs[0][0]), as_float64(logs[1][0])


def lesser_odds(w: Variable) -> Variable:
    """``exp(-abs(w))``, with the derivatives at 0 of the side above it."""
    if (pair := shares(w)) is None:
        return pt.exp(pt.switch(w < 0, w, -w))
    return pt.switch(w < 0, *pair) / pt.switch(w < 0, *reversed(pair))


def _log_sigmoid(w: Variable) -> Variable:
    if (pair := shares(w)) is None:
        return -pt.softplus(-w)
    return pt.second(w, from_shares(*pair, pt.add(*pair), False))


def log_probability(p: Variable) -> Variable | None:
    """``log(p)``, if `p` is a sigmoid or a softmax."""
    if (w := log_odds(p)) is not None:
        return _log_sigmoid(w)
    node = uncast(p).owner
    if node and isinstance(node.op, Softmax):
        return pt.special.log_softmax(as_float64(node.inputs[0]), axis=node.op.axis)
    return _selected(log_probability, p)


def log_of(p: Variable) -> Variable:
    exact = log_probability(p)
    return pt.log(p) if exact is None else exact


def unrounded(p: Variable) -> Variable:
    """`p`, with all its digits even if it was made by subtracting a sigmoid from 1."""
    exact = log_probability(p)
    return p if exact is None else pt.exp(exact)


def with_exact_logs(result: Variable, *inputs: Variable) -> Variable:
    """`result`, with each ``log(p)`` and ``log(1 - p)`` taken from the log-odds if there are any.

    PyTensor has such rewrites, but `pt.grad` runs before them, and a stack of weights hides `p`.
    All that `inputs` depend on is left alone, as a model would not know a copy of its own variable.
    """
    replacements = {}
    for node in toposort([result], blockers=list(ancestors(inputs))):
        var, exact = node.outputs[0], None
        if found := operands(var, ps.Log):
            exact = log_probability(found[0])
        elif (w := log_odds(inside(var, (ps.Log1p, 0), (ps.Neg, 0)))) is not None:
            exact = _log_sigmoid(-w)
        if exact is not None and var is uncast(var):
            replacements[var] = exact.astype(var.dtype)
    return graph_replace(result, replacements, strict=False) if replacements else result
