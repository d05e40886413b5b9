"""Convert between `Elemwise` nodes and scalar nodes."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Apply, Constant, UpstreamLoop, Variable, ps
from scalarscan.ops.algebra import build, constant
from scalarscan.ops.graph import dtypes_of, inline
from scalarscan.ops.primitives import Dtypes


def tensor_constant(var: Constant) -> Variable:
    return pt.constant(np.asarray(var.data, dtype=var.dtype))


def scalar_constant(var: Variable) -> Variable | None:
    """The scalar constant equal to `var`, if it is a tensor constant with one element."""
    if isinstance(var, Constant) and var.data.size == 1:
        return constant(var.data.item(), var.dtype)
    return None


def scalarize(node: Apply, inputs: Sequence[Variable], dtypes: Dtypes = ()) -> list[Variable]:
    """What the `Elemwise` `node` does to one element, with results of `dtypes` if given."""
    op = node.op.scalar_op
    if isinstance(op, ps.Composite):
        return inline(op.fgraph, inputs)
    if isinstance(op, UpstreamLoop):
        op = op.make_node(*inputs).op  # It adapts to the dtypes it is given.
    return build(op, inputs, dtypes or dtypes_of(node.outputs))
