"""The categorical distribution, and the ordered likelihoods that PyMC builds on it."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, ClassVar, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor.elemwise import DimShuffle

from scalarscan._compat import Variable, ps
from scalarscan.integration import state
from scalarscan.integration.distributions.compositions import MAX_SEPARATED, log_mixed_tail
from scalarscan.integration.distributions.formulas import from_shares
from scalarscan.integration.distributions.law import Checks, Family
from scalarscan.integration.distributions.probabilities import log_probability
from scalarscan.integration.distributions.real import Logistic, Normal
from scalarscan.integration.patterns import operands, uncast
from scalarscan.integration.widening import as_float64


def _entries(table: Variable) -> list[Variable]:
    """The entries along the last axis of `table` if it is known to be short, and otherwise none."""
    n = table.type.shape[-1]
    return [table[..., i] for i in range(n)] if n is not None and n <= MAX_SEPARATED else []


def _select(entries: Sequence[Variable], k: Variable) -> Variable:
    """The entry at `k`, or else 0. Its gradient needs no scatter, and a loop's body can hold it."""
    terms = [pt.switch(pt.eq(k, i), entry, 0) for i, entry in enumerate(entries)]
    return pt.add(*terms) if terms else pt.zeros_like(k)


def _pick(table: Variable, k: Variable) -> Variable:
    """The entry at `k` along the last axis of `table`. It is meaningless if there is none."""
    if entries := _entries(table):
        return _select(entries, k)
    index = pt.clip(k.astype("int64"), 0, table.shape[-1] - 1)
    if table.ndim == 1:
        return table[index]
    ndim = max(table.ndim, index.ndim + 1)
    table, index = (pt.atleast_Nd(x, n=ndim) for x in (table, index[..., None]))
    return pt.take_along_axis(table, index, axis=-1)[..., 0]


class Categorical(Family, of=pm.Categorical):
    p: Variable
    support = property(lambda self: (0.0, self.p.shape[-1] - 1))

    def __new__(cls, p: Variable) -> Any:
        return super().__new__(cls if _ordered_inputs(p) is None else Ordered)

    def logp(self, x: Variable) -> Variable:
        low, high = self.support
        return pt.switch((x >= low) & (x <= high), self._log_category(pt.floor(x)), -np.inf)

    def _log_category(self, k: Variable) -> Variable:
        exact = log_probability(self.p)
        return pt.log(_pick(self.p, k)) if exact is None else _pick(exact, k)

    def mends(self, method: str) -> bool:
        return method == "icdf" or log_probability(self.p) is not None

    def tail(self, z: Variable, upper: bool) -> Variable:
        # JAX has no `arange` of a length that is computed, as that of a `Dirichlet` with dims is.
        is_above = pt.ones_like(self.p).cumsum(-1) - 1 > z[..., None]
        if log_probability(self.p) is None:
            below, above = (pt.switch(side, self.p, 0).sum(-1) for side in (~is_above, is_above))
            return from_shares(below, above, np.float64(1), upper)
        return log_mixed_tail(self.p, pt.switch(is_above if upper else ~is_above, 0.0, -np.inf))

    def quantile(self, p: Variable) -> Variable:
        return (self.p[..., :-1].cumsum(-1) < p[..., None]).sum(-1).astype("float64")


class OrderedProbabilities(OpFromGraph):
    """PyMC's probabilities of ordered categories, as one Op whose inputs can still be read."""

    latent: ClassVar[type[Family]]


class OrderedLogisticProbabilities(OrderedProbabilities):
    latent = Logistic


class OrderedProbitProbabilities(OrderedProbabilities):
    latent = Normal


def marking(compute_p: Callable[..., Variable], op: type[OrderedProbabilities]) -> Any:
    """PyMC's `compute_p`, whose result comes from `op` while scalarscan is enabled."""

    def marked(*args: Any, **keywords: Any) -> Variable:
        if keywords or not state.is_active():
            return compute_p(*args, **keywords)
        inputs = [pt.as_tensor_variable(x) for x in args]
        inner = [var.type() for var in inputs]
        return op(inner, [compute_p(*inner)], inline=True)(*inputs)

    return staticmethod(marked)


def _ordered_inputs(p: Variable, ndim: int = 0) -> tuple[Family, Variable] | None:
    """The latent law and the cutpoints that `p` comes from, if it is that of ordered categories."""
    node, ndim = uncast(p).owner, max(ndim, p.ndim - 1)
    if operands(p, ps.Identity) or (
        node and isinstance(node.op, DimShuffle) and node.op.is_left_expand_dims
    ):
        return _ordered_inputs(node.inputs[0], ndim)
    if not (node and isinstance(node.op, OrderedProbabilities)):
        return None
    eta, cutpoints, *sigma = map(as_float64, node.inputs)
    [scale] = sigma or [pt.constant(1.0, dtype="float64")]
    return node.op.latent(pt.atleast_Nd(eta, n=ndim), scale), cutpoints


def _log_gap(below: Variable, upto: Variable) -> Variable:
    """``log(1 - exp(below - upto))``, with a finite slope for a category that is empty."""
    is_open = below < upto
    return pt.switch(is_open, pt.log1mexp(pt.switch(is_open, below - upto, -1)), -np.inf)


class Ordered(Categorical):
    """Each category is an interval of a latent law, between two cutpoints."""

    def __init__(self, p: Variable) -> None:
        self.p = p
        self.latent, self.cutpoints = cast(tuple[Family, Variable], _ordered_inputs(p))

    support = property(lambda self: (0.0, self.cutpoints.shape[-1]))

    def mends(self, method: str) -> bool:
        return True

    def checks(self) -> Checks:
        ends = self.cutpoints
        if ends.type.shape[-1] is None:
            # For each row, the check joins the likelihood's kernel, and is less to compile.
            ends = ends - self.latent.location[..., None]
        is_ordered = pt.all(ends[..., :-1] <= ends[..., 1:])
        return [("0 <= p <=1, sum(p) = 1", is_ordered), *self.latent.checks()]

    def _log_category(self, k: Variable) -> Variable:
        is_first, is_last = k <= 0, k >= self.cutpoints.shape[-1]
        below, upto = _pick(self.cutpoints, k - 1), _pick(self.cutpoints, k)
        if not isinstance(self.latent, Logistic):
            ends = pt.switch(is_first, -np.inf, below), pt.switch(is_last, np.inf, upto)
            return self.latent.log_between(*ends)
        # The difference of two sigmoids is a product, in which nothing cancels.
        eta = self.latent.location
        if cutpoints := _entries(self.cutpoints):
            # So a gap takes no logarithm for each row, and a cutpoint's gradient takes one sum.
            gap = _select([_log_gap(*pair) for pair in pairwise(cutpoints)], k - 1)
            distances = [cutpoint - eta for cutpoint in cutpoints]
            start, end = _select(distances, k - 1), _select(distances, k)
        else:
            gap = pt.switch(is_first | is_last, 0, _log_gap(below, upto))
            start, end = below - eta, upto - eta
        above = pt.switch(is_first, 0, pt.softplus(start))
        return gap - above - pt.switch(is_last, 0, pt.softplus(-end))

    def tail(self, z: Variable, upper: bool) -> Variable:
        return self.latent.log_tail(_pick(self.cutpoints, z), upper)

    def quantile(self, p: Variable) -> Variable:
        return (self.cutpoints < self.latent.icdf(p)[..., None]).sum(-1).astype("float64")
