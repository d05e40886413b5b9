"""Turn loops along an axis into kernels of only what the graph uses."""

from pytensor.graph.rewriting.basic import graph_rewriter, node_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import atleast_Nd, eq
from pytensor.tensor.basic import Alloc
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable
from scalarscan.arrays.loop import ArrayLoop
from scalarscan.kernel.access import Write
from scalarscan.kernel.axis_loop import AdjointLoop, AxisLoop
from scalarscan.kernel.body import Body
from scalarscan.kernel.op import KernelOp
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.graph import captured, substitute
from scalarscan.ops.loop import ScalarLoop
from scalarscan.rewrites.kernels import Operands, is_for_jax, operands_of, replace_all

_check_not_empty = CheckAndRaise(IndexError, "A loop of no steps has no last step.")
_check_one_step = CheckAndRaise(
    ValueError, "The sequences of a loop have lengths that do not match: one has a single element."
)


@node_rewriter([Subtensor])
def local_last_state(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """``accumulate(...)[-1]`` is the final state, which needs no trace."""
    states, *bounds = node.inputs
    if not (states.owner and isinstance(op := states.owner.op, AxisLoop)):
        return None
    index, body = list(indices_from_subtensor(bounds, node.op.idx_list)), op.kernel.body
    last = index[op.axis] if op.axis < len(index) else None
    if not (
        isinstance(last, Constant)
        and last.data == (0 if op.kernel.access.reverse else -1)
        and body.writes[states.index] is Write.DENSE
        and body.results[states.index] in body.update
    ):
        return None
    _, _, final = op.split_outputs(states.owner.outputs)
    last = final[body.update.index(body.results[states.index])]
    # JAX checks no index, and would warn of the check.
    if not states.type.shape[op.axis] and not is_for_jax(fgraph):
        running = next(x for x in operands_of(states.owner) if not x.type.broadcastable[op.axis])
        last = _check_not_empty(last, running.shape[op.axis] > 0)
    index[op.axis] = 0
    return [last[tuple(index)]]


@node_rewriter([Subtensor])
def local_last_arrays(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The same for a loop over arrays."""
    states, *bounds = node.inputs
    if not (states.owner and isinstance(op := states.owner.op, ArrayLoop)):
        return None
    last, *index = indices_from_subtensor(bounds, node.op.idx_list) or [None]
    final, traces, n_taken = op.split_outputs(states.owner.outputs)
    is_last = isinstance(last, Constant) and last.data == (0 if op.reverse else -1)
    update, result = op.step.outputs[: op.n_state], op.step.outputs[states.index]
    if not (is_last and states in traces and result in update):
        return None
    state = final[update.index(result)]
    if not states.type.shape[0] and not is_for_jax(fgraph):
        state = _check_not_empty(state, n_taken > 0)
    return [state[tuple(index)]]


@graph_rewriter
def keep_length_checks(fgraph: FunctionGraph) -> None:
    """A row that a rewrite has found to have one element would be repeated, and not refused."""
    loops = [x for x in fgraph.toposort() if isinstance(x.op, AxisLoop) and x.op.knows_its_reads]
    for node in loops if not is_for_jax(fgraph) else ():  # JAX would warn of the check.
        axis, pairs = node.op.axis, zip(node.inputs, node.op.kernel.access.reads, strict=True)
        rows = [x for x, read in pairs if not read.is_uniform and not read.pattern[axis]]
        single, other = (
            [x for x in rows if x.type.broadcastable[axis] is flag] for flag in (True, False)
        )
        if single and other:
            checked = _check_one_step(single[0], eq(other[0].shape[axis], 1))
            fgraph.change_node_input(node, node.inputs.index(single[0]), checked)


@node_rewriter([AxisLoop])
def local_axis_kernel(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return KernelOp(node.op.kernel, node.op.sources).make_node(*node.inputs).outputs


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
            body = node.op.kernel.body.narrow(kept)
            tensors = dict(zip(body.operands, operands_of(node), strict=True))
            if isinstance(node.op, AdjointLoop):
                _drop_mere_shapes(tensors, set(captured(body.expressions, ())))
            pairs = zip(kept, _as_kernel(node.op, body, tensors).outputs, strict=True)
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


def _as_kernel(op: AxisLoop, body: Body, tensors: dict[Variable, Variable]) -> Apply:
    """The kernel that runs `body` on the `tensors` of its operands."""
    access, operands = op.kernel.access, Operands()
    running = {x: var for x, var in tensors.items() if not var.type.broadcastable[op.axis]}
    is_elementwise = not body.state and set(body.writes) == {Write.DENSE}
    if _only_counts_steps(body, running):
        [(operand, counter)] = running.items()
        del tensors[operand]
        n_steps = placeholder("int64")
        tensors[n_steps] = atleast_Nd(counter.shape[op.axis], n=access.ndim)
        final = ScalarLoop.build(n_steps, body.init, body.state, body.update, None, op.sources[0])
        results = substitute(body.results, dict(zip(body.state, final, strict=True)))
        body, is_elementwise = Body((), results, [Write.DENSE] * len(results)), True
    body = body.substitute({x: operands(var) for x, var in tensors.items()}, ())
    if is_elementwise:
        return operands.apply(body, op.sources, access.ndim)
    return operands.apply(body, op.sources, access.ndim, access.axis, access.reverse)


def _only_counts_steps(body: Body, running: dict[Variable, Variable]) -> bool:
    """Whether the steps read and emit nothing, so that each row is a loop over one element."""
    return (
        bool(body.state)
        and set(body.writes) == {Write.ROW}
        and [var.type.broadcastable.count(False) for var in running.values()] == [1]
        and running.keys().isdisjoint(captured(body.expressions, ()))
    )
