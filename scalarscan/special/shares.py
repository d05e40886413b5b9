"""Softmax and its logarithm, with gradients that take one reduction and one more pass.

With weights ``w = exp(x - maximum)`` and shares ``y = w / sum(w)``, a cotangent `g` pulls back to::

    y * (g - sum(w * g) / sum(w))    through softmax
    g - y * sum(g)                   through its logarithm

The reduction keeps the term of the largest element apart from the others. At a dominant element the
formulas would cancel, so there that term is taken out of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import node_rewriter

from scalarscan._compat import Apply, FunctionGraph, Variable, ancestors
from scalarscan.frontend.axis import combine_from
from scalarscan.frontend.rows import Rows
from scalarscan.frontend.trace import Trace
from scalarscan.kernel.access import Write
from scalarscan.kernel.axis_loop import AxisLoop
from scalarscan.special.common import times
from scalarscan.special.normalizer import (
    AnchoredNormalizer,
    as_written,
    distance,
    is_dominant,
    merged,
    normalizer,
    weight,
)

type Members = tuple[Variable, ...]

PULLBACK_OF = "pullback of "


def softmax(x: Any, *, axis: int = -1) -> Variable:
    """``exp(x) / sum(exp(x))`` along `axis`, without overflow."""
    return _Shares.of("softmax", _share, normalizer("softmax", x, axis), axis)


def log_softmax(x: Any, *, axis: int = -1) -> Variable:
    """``x - logsumexp(x)`` along `axis`."""
    return _Shares.of("log_softmax", _log_share, normalizer("log_softmax", x, axis), axis)


def _share(x: Variable, top: Variable, rest: Variable) -> Variable:
    return pt.exp(distance(x, top, rest)) * (1 / (1 + rest))


def _log_share(x: Variable, top: Variable, rest: Variable) -> Variable:
    return distance(x, top, rest) - pt.log1p(rest)


class _SecondPass(AxisLoop):
    """Elementwise work on rows and on their reductions, which is differentiated as a whole."""

    #: The rows are this many first inputs.
    n_rows: int

    @classmethod
    def of(
        cls, name: str, formula: Callable[..., Variable], inputs: Sequence[Variable], axis: int
    ) -> Variable:
        with Trace(name) as trace:
            rows = Rows(trace, tuple(inputs), axis)
            result = formula(*rows.element)
            results = [(trace.read([result])[0], trace.kind(result))]
            return rows.run([], [], [], results, Write.DENSE, op=cls)[0]

    @property
    def is_log(self) -> bool:
        return self.sources[0].endswith("log_softmax")

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[i < self.n_rows] for i in range(len(node.inputs))]


class _Shares(_SecondPass):
    n_rows = 1

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        x, name = inputs[0], PULLBACK_OF + self.sources[0]
        seed, number = grads[0].astype(x.dtype), np.dtype(x.dtype).type
        with Trace(name) as trace:
            rows = Rows(trace, (x, number(0), seed, number(0)), self.axis)
            nothing = tuple(map(number, (-np.inf, -1, 0, 0)))
            combine = partial(_merged_with_seeds, self.is_log)
            sums = combine_from(
                nothing, combine, rows, Write.ROW, commutes=True, op=_SeededNormalizer
            )
        gradient = _Gradient.of(
            name, partial(_pulled_back, self.is_log), [x, seed, *sums], self.axis
        )
        return [gradient, *(disconnected_type() for _ in inputs[1:])]


class _SeededNormalizer(AxisLoop):
    """The normaliser, then the cotangent at the maximum, and the sum over the other elements."""


def _merged_with_seeds(is_log: bool, a: Members, b: Members) -> Members:
    first = a[0] >= b[0]
    top, rest = merged(a[:2], b[:2])
    joining = pt.switch(first, b[2] + b[3], a[2] + a[3])
    if not is_log:
        joining = times(joining, weight(pt.switch(first, b[0], a[0]), top))
    return top, rest, pt.switch(first, a[2], b[2]), pt.switch(first, a[3], b[3]) + joining


def _pulled_back(is_log: bool, x: Variable, seed: Variable, *sums: Variable) -> Variable:
    top, rest, of_top, of_rest = sums
    inverse, share = 1 / (1 + rest), _share(x, top, rest)
    usual = seed - times(of_top + of_rest, share if is_log else inverse)
    result = pt.switch(is_dominant(x, top, rest), (of_top * rest - of_rest) * inverse, usual)
    return result if is_log else times(result, share)


class _Gradient(_SecondPass):
    """Its own derivatives come from the normaliser's, which do not cancel at any order."""

    n_rows = 2

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        name, formula = (
            self.sources[0].removeprefix(PULLBACK_OF),
            _log_share if self.is_log else _share,
        )
        rows = x, seed = [var.type() for var in inputs[:2]]
        parts = normalizer(name, x, self.axis)
        first = pt.grad(None, x, known_grads={as_written(name, lambda: formula(*parts)): seed})
        outer = grads[0].type()
        second = pt.grad(None, rows, known_grads={first: outer})
        given = dict(zip([*rows, outer], [*inputs[:2], *grads], strict=True))
        return [
            *graph_replace(second, given, strict=False),
            *(disconnected_type() for _ in inputs[2:]),
        ]


@node_rewriter([AnchoredNormalizer])
def local_share_normalizer(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    """A value takes its normaliser from its gradient's, unless the cotangent needs that value."""
    for other, position in fgraph.clients[node.inputs[0]]:
        if position or not isinstance(other.op, _SeededNormalizer) or other.op.axis != node.op.axis:
            continue
        # A batch of cotangents, as in a Jacobian, has more rows than the value.
        same_rows = other.outputs[0].type.broadcastable == node.outputs[0].type.broadcastable
        if same_rows and set(node.outputs).isdisjoint(ancestors(other.inputs)):
            pairs = zip(node.outputs[:2], other.outputs, strict=False)
            return {old: new for old, new in pairs if fgraph.clients[old]}
    return None
