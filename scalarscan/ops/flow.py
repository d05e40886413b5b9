"""Which members of a loop's state feed which others, after any number of steps.

Dtypes and tangents both spread along these paths. Following them at once spares a pass over the
body for each member of a long chain, such as a delay line.
"""

from collections import defaultdict
from collections.abc import Sequence

from scalarscan._compat import Variable, ps, toposort
from scalarscan.ops.primitives import TRANSCENDENTAL, MulAdd, is_float

#: Ops whose result is as wide as each float operand, and moves with it.
_CARRIERS = TRANSCENDENTAL | {
    ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Abs, ps.Sqr, ps.Sqrt, ps.Reciprocal, ps.Maximum,
    ps.Minimum, MulAdd,
}  # fmt: skip


def feeders(state: Sequence[Variable], update: Sequence[Variable]) -> list[list[int]]:
    """For each member, itself and those known to reach it by float arithmetic; there may be more.

    The variables are scalars, or tensors that `Elemwise` nodes connect.
    """
    sources: defaultdict[Variable, int] = defaultdict(int)  # Sets of members, as bits.
    sources.update((var, 1 << j) for j, var in enumerate(state))
    for node in toposort(update, blockers=state):
        op = getattr(node.op, "scalar_op", node.op)
        if isinstance(op, ps.Switch) or type(op) in _CARRIERS:
            for var in node.inputs[isinstance(op, ps.Switch) :]:
                sources[node.outputs[0]] |= sources[var]

    reach = [1 << j | (sources[var] if is_float(var.dtype) else 0) for j, var in enumerate(update)]
    members = range(len(reach))
    for via in members:  # Warshall's transitive closure.
        reach = [bits | reach[via] if bits >> via & 1 else bits for bits in reach]
    return [[k for k in members if bits >> k & 1] for bits in reach]
