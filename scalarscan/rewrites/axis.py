"""Turn loops along an axis into kernels of only what the graph uses."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pytensor.graph.rewriting.basic import graph_rewriter, node_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import atleast_Nd
from pytensor.tensor.basic import Alloc
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable, ps, toposort
from scalarscan.autodiff.axis import AdjointLoop, AxisLoop
from scalarscan.ops.algebra import call, constant, placeholder, rebuild
from scalarscan.ops.axis import AxisKernel
from scalarscan.ops.branch import where_unlikely
from scalarscan.ops.graph import captured, freeze, inline, substitute
from scalarscan.ops.kernel import Kernel
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import Chain
from scalarscan.ops.recurrence import Recurrence, Role
from scalarscan.ops.tensors import scalar_constant
from scalarscan.passes.lazy import lazy_switch
from scalarscan.rewrites.kernels import is_for_jax, replace_all

_check_not_empty = CheckAndRaise(IndexError, "A loop of no steps has no last step.")


@node_rewriter([Subtensor])
def local_last_state(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """``accumulate(...)[-1]`` is the final state, which needs no trace."""
    states, *bounds = node.inputs
    if not (states.owner and isinstance(op := states.owner.op, AxisLoop)):
        return None
    index, loop = list(indices_from_subtensor(bounds, node.op.idx_list)), op.recurrence
    last = index[op.axis] if op.axis < len(index) else None
    if not (
        isinstance(last, Constant)
        and last.data == (0 if op.reverse else -1)
        and loop.roles[states.index] is Role.STEP
        and loop.results[states.index] in loop.update
    ):
        return None
    _, _, final = op.split_outputs(states.owner.outputs)
    last = final[loop.update.index(loop.results[states.index])]
    # JAX checks no index, and would warn of the check.
    if not states.type.shape[op.axis] and not is_for_jax(fgraph):
        running = next(x for x in states.owner.inputs if not x.type.broadcastable[op.axis])
        last = _check_not_empty(last, running.shape[op.axis] > 0)
    index[op.axis] = 0
    return [last[tuple(index)]]


@node_rewriter([AxisLoop])
def local_axis_kernel(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return node.op.running(node.op.recurrence).make_node(*node.inputs).outputs


@graph_rewriter
def prune_axis_loops(fgraph: FunctionGraph) -> None:
    """Drop unused results, and the state that only they need.

    A gradient goes first, as the states that it does not read need not be saved.
    """
    if not any(isinstance(node.op, AxisLoop) for node in fgraph.apply_nodes):
        return
    for node in reversed(fgraph.toposort()):
        if isinstance(node.op, AxisLoop) and node in fgraph.apply_nodes:
            kept = [j for j, var in enumerate(node.outputs) if fgraph.clients[var]]
            loop = node.op.recurrence.narrow(kept)
            tensors = dict(zip(loop.operands, node.inputs, strict=True))
            if isinstance(node.op, AdjointLoop):
                _drop_mere_shapes(tensors, set(captured(loop.expressions, ())))
            pruned = apply_kernel(node.op, loop, tensors)
            pairs = zip(kept, (_as_elementwise(pruned) or pruned).outputs, strict=True)
            replace_all(fgraph, {node.outputs[j]: var for j, var in pairs})


def _drop_mere_shapes(tensors: dict[Variable, Variable], used: set[Variable]) -> None:
    """Drop inputs that are not `used`, and `Alloc`s, if the others give the same shape."""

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


def apply_kernel(
    like: AxisKernel, loop: Recurrence, tensors: dict[Variable, Variable], fused: Sequence[str] = ()
) -> Apply:
    """The node that runs `loop` on the `tensors` of its operands, with constants moved inside."""
    distinct: dict[Variable, Variable] = {}
    replacements = {}
    for operand, var in tensors.items():
        if (scalar := scalar_constant(var)) is None:
            scalar = distinct.setdefault(var, placeholder(var.dtype))
        replacements[operand] = scalar
    loop = loop.substitute(replacements, list(distinct.values()))
    return like.running(loop, fused).make_node(*distinct)


def _as_elementwise(node: Apply) -> Apply | None:
    """A plain kernel for a loop that carries nothing, or reads and emits nothing on its way."""
    op, loop = node.op, node.op.recurrence
    if not loop.state and set(loop.roles) == {Role.STEP}:
        graph = freeze(loop.operands, loop.results)
        return Kernel(graph, op.summed, op.ndim, op.sources).make_node(*node.inputs)

    tensors = dict(zip(loop.operands, node.inputs, strict=True))
    running = {x: var for x, var in tensors.items() if not var.type.broadcastable[op.axis]}
    if (
        not loop.state
        or set(loop.roles) != {Role.ROW}
        or len(running) != 1
        or not running.keys().isdisjoint(captured(loop.expressions, ()))
    ):
        return None
    [(operand, counter)] = running.items()
    if counter.type.broadcastable.count(False) > 1:
        return None
    del tensors[operand]
    tensors[n_steps := placeholder("int64")] = atleast_Nd(counter.shape[op.axis], n=op.ndim)
    final = ScalarLoop.build(n_steps, loop.init, loop.state, loop.update, None, (), op.sources[0])
    results = substitute(loop.results, dict(zip(loop.state, final, strict=True)))
    kernel = Kernel(freeze(list(tensors), results), op.summed, op.ndim, op.sources)
    return kernel.make_node(*tensors.values())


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


def plain_products(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """In a gradient's update, test a seed for zero only where its partial is not finite.

    Elsewhere the product is zero anyway, and the test would lengthen the wait between steps.
    """
    loop = node.op.recurrence
    chains = {inner for inner in toposort(loop.update) if isinstance(inner.op, Chain)}
    if not chains:
        return None

    def visit(inner: Apply, operands: list[Variable]) -> list[Variable]:
        results = rebuild(inner, operands)
        if inner not in chains:
            return results
        seed, partial = operands
        is_finite = call(ps.lt, call(ps.abs, partial), constant(np.inf, partial.dtype))
        return [where_unlikely(call(ps.invert, is_finite), results[0], call(ps.mul, seed, partial))]

    graph = freeze(loop.leaves, substitute(loop.expressions, {}, visit))
    return node.op.like(node.op, graph).make_node(*node.inputs).outputs
