"""Make each loop over arrays run once, and compute only what the graph uses."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import graph_rewriter, node_rewriter
from pytensor.raise_op import CheckAndRaise

from scalarscan._compat import Apply, FunctionGraph, Variable, ancestors
from scalarscan.arrays.limit import Limit
from scalarscan.arrays.loop import ArrayLoop
from scalarscan.arrays.simplify import inlined, rebuilt
from scalarscan.kernel.dummy import DummyKernel
from scalarscan.ops.base import BodyOp
from scalarscan.ops.checks import Failure, failure_of, settle
from scalarscan.ops.elemwise import elemwise, is_dummy
from scalarscan.rewrites.kernels import for_each_kernel, is_for_jax, replace_all


def is_array_loop(node: Apply) -> bool:
    """Whether `node` is a loop over arrays that no target has taken yet."""
    return type(node.op) is ArrayLoop


@node_rewriter([Limit, ArrayLoop])
def local_limit_as_loops(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """All gradients have been taken by now, unless JAX is to take more."""
    results = node.outputs if is_for_jax(fgraph) else _without_limits(node)
    return None if results is node.outputs else results


def _without_limits(node: Apply) -> list[Variable]:
    op = node.op
    if isinstance(op, Limit):
        return rebuilt(op.graph, _without_limits).bind(node.inputs)
    if isinstance(op, ArrayLoop) and _has_limits(op):
        return op.like(op, rebuilt(op.step, _without_limits)).make_node(*node.inputs).outputs
    return node.outputs


def _has_limits(op: Op) -> bool:
    inner = op.step.toposort() if isinstance(op, ArrayLoop) else ()
    return isinstance(op, Limit) or any(_has_limits(node.op) for node in inner)


def _steps_of(node: Apply) -> Hashable:
    """What is equal for two loops that pass through the same states."""
    op = node.op
    alone = replace(op.opened(node.inputs), emitted=()).node()
    return alone.op, *alone.inputs


@graph_rewriter
def merge_array_loops(fgraph: FunctionGraph) -> None:
    """A gradient saves values in a loop of its own, which becomes one with the value's."""
    groups = defaultdict(list)
    for node in filter(is_array_loop, fgraph.toposort() if _has_loops(fgraph) else ()):
        groups[_steps_of(node)].append(node)
    for first, *others in groups.values():
        for node in others:
            needed = {var.owner for var in ancestors([*first.inputs, *node.inputs])}
            if needed.isdisjoint([first, node]):
                first = _merged(fgraph, first, node)


def _has_loops(fgraph: FunctionGraph) -> bool:
    return any(map(is_array_loop, fgraph.apply_nodes))


def _merged(fgraph: FunctionGraph, first: Apply, second: Apply) -> Apply:
    loop = first.op.opened(first.inputs)
    emitted = second.op.opened(second.inputs, loop.stand_ins).emitted
    node = replace(loop, emitted=[*loop.emitted, *emitted]).node()
    final, traces, n_taken = node.op.split_outputs(node.outputs)
    n = len(loop.emitted)
    new = [*final, *traces[:n], n_taken, *final, *traces[n:], n_taken]
    replace_all(fgraph, dict(zip([*first.outputs, *second.outputs], new, strict=True)))
    return node


@graph_rewriter
def prune_array_loops(fgraph: FunctionGraph) -> None:
    """A gradient goes first, as the values that it does not read need not be saved."""
    for node in reversed(fgraph.toposort() if _has_loops(fgraph) else ()):
        if is_array_loop(node) and node in fgraph.apply_nodes:
            used = [j for j, var in enumerate(node.outputs) if fgraph.clients[var]]
            results = _narrowed(node, used)
            replace_all(fgraph, {node.outputs[j]: results[j] for j in used})


def _narrowed(node: Apply, used: list[int]) -> dict[int, Variable]:
    """The outputs at `used`, from a loop that has only the state and the rows that they need."""
    loop = node.op.opened(node.inputs)
    state, n = list(loop.init), len(loop.init)
    kept = [j for j in used if n <= j < len(loop.outputs)]
    # Equal results, such as a state that is both returned and saved, are stored once.
    emitted = list(dict.fromkeys(loop.outputs[j] for j in kept))
    stop = state[-1:] if loop.is_while else []
    members = loop.needed_state([*(state[j] for j in used if j < n), *emitted, *stop])
    update = [loop.update[j] for j in members]
    read = set(ancestors([*update, *emitted]))
    final, traces, n_taken = replace(
        loop,
        init={state[j]: loop.init[state[j]] for j in members},
        update=update,
        sequences={row: rows for row, rows in loop.sequences.items() if row in read},
        emitted=emitted,
    ).run()
    results = {j: traces[emitted.index(loop.outputs[j])] for j in kept}
    return results | dict(zip(members, final, strict=True)) | {len(loop.outputs): n_taken}


@graph_rewriter
def settle_array_checks(fgraph: FunctionGraph) -> None:
    """Give the checks in each step the effect that this mode gives them outside one."""
    failure = cache(partial(failure_of, fgraph=fgraph))
    rewriter = for_each_kernel(lambda _, node: _settled(node, failure), is_array_loop)
    rewriter.rewrite(fgraph)


def _settled(node: Apply, failure: Callable[[CheckAndRaise], Failure | float]) -> list[Variable]:
    op, settled = node.op, partial(settle, failure=failure)
    if isinstance(op, ArrayLoop):
        op = op.like(op, rebuilt(inlined(op.step), partial(_settled, failure=failure)))
    elif isinstance(op, DummyKernel):
        op = op.replace(kernel=op.kernel.with_graph(settled(op.kernel.graph)))
    elif is_dummy(node) and isinstance(op.scalar_op, BodyOp):
        return elemwise(op.scalar_op.with_graphs(settled), *node.inputs)
    elif isinstance(op, CheckAndRaise) and (effect := failure(op)) is not Failure.RAISES:
        value, *conditions = node.inputs
        if effect is Failure.IS_IGNORED:
            return [value]
        holds = pt.all([pt.as_tensor(each).astype("bool") for each in conditions])
        return [pt.switch(holds, value, np.asarray(effect).astype(value.dtype))]
    return node.outputs if op is node.op else op.make_node(*node.inputs).outputs
