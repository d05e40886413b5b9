"""Turn loops along an axis into kernels of only what the graph uses."""

from collections.abc import Sequence
from dataclasses import replace

from pytensor.graph.rewriting.basic import graph_rewriter, node_rewriter
from pytensor.tensor import atleast_Nd
from pytensor.tensor.basic import Alloc

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.autodiff.axis import AxisLoop
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.graph import captured, freeze, inline
from scalarscan.ops.kernel import Kernel
from scalarscan.ops.recurrence import Recurrence, Role
from scalarscan.ops.tensors import scalar_constant
from scalarscan.rewrites.kernels import is_open_axis_kernel, replace_all
from scalarscan.rewrites.lazy_switch import lazy_switch


@node_rewriter([AxisLoop])
def local_axis_kernel(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return node.op.running(node.op.recurrence).make_node(*node.inputs).outputs


@graph_rewriter
def prune_axis_kernels(fgraph: FunctionGraph) -> None:
    """Drop unused results, and the state and inputs that only they need.

    A gradient goes first, as the states that it does not read need not be saved.
    """
    if not any(map(is_open_axis_kernel, fgraph.apply_nodes)):
        return
    for node in filter(is_open_axis_kernel, reversed(fgraph.toposort())):
        if node in fgraph.apply_nodes:
            kept = [j for j, var in enumerate(node.outputs) if fgraph.clients[var]]
            loop, inputs = with_needed_inputs(node.op.recurrence.narrow(kept), node.inputs)
            op = node.op.running(loop)
            if not loop.state and set(loop.roles) == {Role.STEP}:
                op = Kernel(freeze(loop.operands, loop.results), op.summed, op.ndim, op.sources)
            pairs = zip(kept, op.make_node(*inputs).outputs, strict=True)
            replace_all(fgraph, {node.outputs[j]: var for j, var in pairs})


def with_needed_inputs(
    loop: Recurrence, inputs: Sequence[Variable]
) -> tuple[Recurrence, list[Variable]]:
    """Move constants into `loop`, and drop the inputs that give neither a value nor the shape."""
    tensors = dict(zip(loop.operands, inputs, strict=True))
    used = set(captured(loop.expressions, ()))

    def others_give_its_shape(operand: Variable) -> bool:
        others = [var.type.broadcastable for x, var in tensors.items() if x is not operand]
        axes = enumerate(tensors[operand].type.broadcastable)
        return all(single or not all(p[axis] for p in others) for axis, single in axes)

    for operand, var in list(tensors.items())[::-1]:
        if var.owner and others_give_its_shape(operand):
            if operand not in used:
                del tensors[operand]
            elif isinstance(var.owner.op, Alloc):
                tensors[operand] = atleast_Nd(var.owner.inputs[0], n=var.ndim)

    distinct: dict[Variable, Variable] = {}
    replacements = {}
    for operand, var in tensors.items():
        if (scalar := scalar_constant(var)) is None:
            scalar = distinct.setdefault(var, placeholder(var.dtype))
        replacements[operand] = scalar
    return loop.substitute(replacements, list(distinct.values())), list(distinct)


def lazy_step(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The lazy switch, in the step alone: the other parts cannot test the state."""
    loop = node.op.recurrence
    emitted = loop.results_of(Role.STEP, Role.TOTAL)
    step = freeze(loop.leaves, [*emitted.values(), *loop.update])
    if (lazy := lazy_switch(step)) == step:
        return None
    outputs = inline(lazy, loop.leaves)
    results = dict(enumerate(loop.results)) | dict(zip(emitted, outputs, strict=False))
    loop = replace(loop, results=list(results.values()), update=outputs[len(emitted) :])
    return node.op.running(loop).make_node(*node.inputs).outputs
