"""Checks inside a body, such as the ``sigma > 0`` of a log-density.

What a failed `CheckAndRaise` does is up to the mode: PyMC's compiles one to -inf, or drops it. The
rewrites that do so cannot see into a body. So a body holds a `Check`, which raises, until
`failure_of` has tried those rewrites on the Op, and `settle` has given the `Check` their effect.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.aliasing import Supervisor
from pytensor.graph.rewriting.basic import get_active_mode
from pytensor.raise_op import CheckAndRaise

from scalarscan._compat import Apply, Constant, FunctionGraph, Graph, Variable, ps
from scalarscan.ops.algebra import build, call, cast, constant, rebuild
from scalarscan.ops.base import BodyOp, nested_nodes
from scalarscan.ops.graph import dtypes_of, transform
from scalarscan.ops.primitives import RaiseIf


class Check(RaiseIf):
    """The second operand, or what a failure of `op` does where the first is true.

    A check that `is_derivative` guards a derivative of the checked value.
    """

    __props__ = ("op", "is_derivative")

    def __init__(self, op: CheckAndRaise, is_derivative: bool = False) -> None:
        self.op, self.is_derivative, self.error = op, is_derivative, op.exc_type
        super().__init__(op.msg)

    def __str__(self) -> str:
        return str(self.op)


class Failure(Enum):
    RAISES = auto()
    IS_IGNORED = auto()


def checked(op: CheckAndRaise, holds: Variable, value: Variable) -> Variable:
    """The scalar `value`, checked by `op` that the scalar boolean `holds`."""
    return call(Check(op), call(ps.invert, holds), value)


def failure_of(op: CheckAndRaise, fgraph: FunctionGraph) -> Failure | float:
    """What a failed `op` does in the mode that is compiling `fgraph`, or the number it gives."""
    value = pt.dscalar()
    trial = FunctionGraph([value], [op(value, np.False_)], clone=False)
    trial.attach_feature(Supervisor([value]))
    get_active_mode(fgraph).optimizer.rewrite(trial)
    [result] = trial.outputs
    if isinstance(result, Constant):
        return float(result.data)
    return Failure.IS_IGNORED if result is value else Failure.RAISES


def settle(graph: Graph, failure: Callable[[CheckAndRaise], Failure | float]) -> Graph:
    """`graph` with each `Check`, at any depth, replaced by its effect, unless that is to raise."""

    def visit(node: Apply, inputs: list[Variable]) -> list[Variable]:
        op = node.op
        if isinstance(op, BodyOp):
            settled = op.with_graphs(lambda body: settle(body, failure))
            return build(settled, inputs, dtypes_of(node.outputs))
        if not isinstance(op, Check) or (effect := failure(op.op)) is Failure.RAISES:
            return rebuild(node, inputs)
        failed, value = inputs
        if effect is Failure.IS_IGNORED:
            return [value]
        number = constant(0 if op.is_derivative else effect, "float64")
        return [call(ps.switch, failed, cast(number, value.dtype), value)]

    return transform(graph, visit) if _has_checks(graph) else graph


@lru_cache(maxsize=1024)
def _has_checks(graph: Graph) -> bool:
    return any(isinstance(node.op, Check) for node in nested_nodes(graph))
