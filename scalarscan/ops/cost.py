"""Rough costs of scalar graphs, and which of them may run for elements that do not need them."""

from scalarscan._compat import Graph, ps
from scalarscan.ops.base import BodyOp
from scalarscan.ops.branch import Branch
from scalarscan.ops.primitives import ELEMENTARY, TRANSCENDENTAL, Polynomial, Primitive, RaiseIf
from scalarscan.ops.subgraph import Subgraph

#: Costs are counted in multiplications. This is the cost of a loop, or of an unknown Op.
UNBOUNDED = 10_000
#: Cheaper work costs less to repeat than to store and load.
WORTH_STORING = 8


def op_cost(op: ps.ScalarOp) -> int:
    if isinstance(op, Branch):
        return sum(map(cost, op.arms))
    if isinstance(op, Subgraph | ps.Composite):
        return cost(op.fgraph)
    if isinstance(op, Polynomial):
        return len(op.coefficients)
    if type(op) in TRANSCENDENTAL:
        return 30
    if isinstance(op, ps.TrueDiv | ps.Sqrt | ps.IntDiv | ps.Mod):
        return 8
    return 1 if type(op) in ELEMENTARY or isinstance(op, Primitive) else UNBOUNDED


def cost(graph: Graph) -> int:
    return sum(op_cost(node.op) for node in graph.toposort())


def is_speculable(op: ps.ScalarOp) -> bool:
    """Whether `op` ends soon and raises nothing, whatever its operands."""
    if isinstance(op, Branch):
        return all(is_speculable(node.op) for arm in op.arms for node in arm.toposort())
    return not isinstance(op, BodyOp | RaiseIf) and op_cost(op) < UNBOUNDED
