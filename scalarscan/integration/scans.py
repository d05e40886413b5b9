"""Take a `Scan` over as it is compiled, with the gradients that were recorded for it.

`pytensor.scan` builds PyTensor's own graph. One rewrite puts our loops in place of each `Scan` and
`ScanPullback` that they suit, and a second makes PyTensor's gradient of any other `ScanPullback`.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial, wraps
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.rewriting import rewrite_inner_graph
from pytensor.graph.op import Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.basic import (
    MergeOptimizer,
    dfs_rewriter,
    get_active_mode,
    graph_rewriter,
)
from pytensor.link.basic import Linker
from pytensor.link.numba.linker import NumbaLinker
from pytensor.tensor.basic import infer_static_shape
from pytensor.tensor.blockwise import Blockwise

from scalarscan._compat import Apply, FunctionGraph, OpFromGraph, Scan, toposort
from scalarscan.arrays.loop import ArrayLoop
from scalarscan.integration import state
from scalarscan.integration.scan_arrays import check_readable, decide_lengths, why_not_faster
from scalarscan.integration.scan_buffers import (
    OUR_LOOPS,
    check_initial_values,
    has_initial_values,
    holds_every_step,
    is_read_whole,
    local_read_part_of_buffer,
)
from scalarscan.integration.scan_gradients import (
    Form,
    ScanPullback,
    Variables,
    expansion,
    is_null,
    recorded_pullback,
    recorded_pushforward,
    types_of,
    upstream_pullback,
)
from scalarscan.integration.scan_loops import check_options
from scalarscan.integration.scan_reasons import LeftAlone, noted, tell_apart
from scalarscan.ops.primitives import is_float
from scalarscan.rewrites.kernels import is_for_jax, replace_all
from scalarscan.targets.arrays.scan_loops import is_lowered_loop

_upstream_init, _upstream_pushforward = Scan.__init__, Scan.pushforward


def install() -> None:
    """The methods stay after `disable`, for the scans built before it, and defer for any other."""
    Scan.__init__, Scan.__call__ = _init, _call
    Scan.pullback, Scan.pushforward = _pullback, _pushforward


@wraps(_upstream_init)
def _init(self: Scan, *args: Any, **kwargs: Any) -> None:
    _upstream_init(self, *args, **kwargs)
    if state.is_active():
        self.built_while_enabled = True  # Neither equality nor a cache's key reads it.


def _call(self: Scan, *inputs: Any, **kwargs: Any) -> Any:
    if state.is_active():
        check_initial_values(self, inputs)
    return super(Scan, self).__call__(*inputs, **kwargs)


def _is_offered(op: Op) -> bool:
    """Whether `op` is a user's `Scan` that was built, or is being used, under `enable`."""
    is_users = type(op) is Scan and not is_lowered_loop(op)
    return is_users and getattr(op, "built_while_enabled", state.is_active())


def _pullback(self: Scan, inputs: Variables, outputs: Variables, grads: Variables) -> Variables:
    upstream = partial(upstream_pullback, self, inputs, outputs, grads)
    if not _is_offered(self) or _why_not(outputs[0].owner):
        return upstream()
    terms = recorded_pullback(self, inputs, outputs, grads)
    if any(map(is_null, terms)) and not hasattr(self, "built_while_enabled"):
        return upstream()  # Its step holds PyTensor's special functions, which we cannot derive.
    return terms


def _pushforward(self: Scan, inputs: Variables, outputs: Variables, tangents: Variables) -> Any:
    if not _is_offered(self) or _why_not(outputs[0].owner):
        return _upstream_pushforward(self, inputs, outputs, tangents)
    return recorded_pushforward(self, inputs, tangents)


def _core(node: Apply) -> Apply:
    """`node` itself, or the node for one member of the batch if it has been vectorised."""
    if not isinstance(node.op, Blockwise):
        return node
    batch = node.op.batch_ndim(node)
    types = (var.type.clone(shape=var.type.shape[batch:]) for var in node.inputs)
    return node.op.core_op.make_node(*(each() for each in types))


def _op(node: Apply) -> Op:
    return node.op.core_op if isinstance(node.op, Blockwise) else node.op


def _scan(node: Apply) -> Scan:
    return getattr(_op(node), "scan", _op(node))


def _is_ours_to_run(node: Apply) -> bool:
    return isinstance(_op(node), ScanPullback) or _is_offered(_op(node))


def _why_not(node: Apply) -> str | None:
    """Why no kernel should run the scan of `node`, in any mode."""
    core, scan = _core(node), _scan(node)
    if core is not node and scan.info.as_while:
        return "it is vectorised, and stops on a condition; vectorise an ss.while_loop instead"
    try:
        check_options(scan)
        check_readable(expansion(core.op, types_of(core.inputs), Form.ALONE).outputs)
    except LeftAlone as reason:
        return str(reason)
    return None


def _why_not_with_arrays(node: Apply, used: list[int], form: Form, is_for_cpu: bool) -> str | None:
    """Why the scan of `node` is left alone in this graph, though a kernel could run its step."""
    core = _core(node)
    if not (graph := expansion(core.op, types_of(core.inputs), form)).has_arrays:
        return None
    wanted = getattr(core.op, "wanted", None)
    if wanted and any(not is_float(core.inputs[wanted[j]].dtype) for j in used):
        return "it is differentiated in an integer; cast that to a float before the scan"
    if core is not node and decide_lengths(_differing(node, graph.inputs), graph.outputs):
        return (
            "it is vectorised, and its members may slice off different lengths; "
            "mask the entries with pt.where instead"
        )
    loops = [x for x in toposort(_expanded(node, form), node.inputs) if isinstance(x.op, ArrayLoop)]
    if loops and not is_for_cpu:
        return (
            "its arrays are not small and static, and only the default mode has kernels for those"
        )
    return next(filter(None, map(why_not_faster, loops)), None)


def _differing(batch: Apply, inputs: Variables) -> Variables:
    """Those of one member's `inputs` that may differ by member. Its number of steps cannot."""
    n = batch.op.batch_ndim(batch)
    pairs = zip(inputs[1:], batch.inputs[1:], strict=True)
    return [var for var, each in pairs if not all(each.type.broadcastable[:n])]


def _expanded(node: Apply, form: Form) -> Variables:
    core = _core(node)
    graph = expansion(core.op, types_of(core.inputs), form)
    if core is node:
        return graph.bind(node.inputs)
    inputs = dict(zip(graph.inputs, node.inputs, strict=True))
    if form is not Form.UPSTREAM:
        # The members of a batch have one shape, and so one number of steps.
        inputs[graph.inputs[0]] = pt.concatenate([node.inputs[0].ravel(), [0]]).max()
    batch = [
        next((x.shape[axis] for x in node.inputs if not x.type.broadcastable[axis]), 1)
        for axis in range(node.op.batch_ndim(node))
    ]
    results = zip(core.outputs, vectorize_graph(graph.outputs, inputs), strict=True)
    return [pt.broadcast_to(y, (*batch, *tuple(y.shape)[y.ndim - x.ndim :])) for x, y in results]


def _scan_nodes(outputs: Variables) -> Iterator[Apply]:
    """The nodes of the offered scans and of their recorded gradients, at any depth."""
    for node in toposort(outputs):
        if _is_ours_to_run(node):
            yield node
        if isinstance(op := _op(node), Scan | OpFromGraph):
            yield from _scan_nodes(op.fgraph.outputs)


def _replace_scans(
    fgraph: FunctionGraph, replacement: Callable[[FunctionGraph, Apply], Variables | None]
) -> None:
    """Offer each scan to `replacement`, before PyTensor's rewrites move any out of inner graphs."""
    seen: set[Apply] = set()
    # A replacement may bring scans with it, such as one that a step ran on its non-sequences.
    while nodes := set(filter(_is_ours_to_run, fgraph.apply_nodes)) - seen:
        seen |= nodes
        for node in filter(nodes.__contains__, reversed(fgraph.toposort())):
            if node in fgraph.apply_nodes and (outputs := replacement(fgraph, node)):
                replace_all(fgraph, dict(zip(node.outputs, outputs, strict=True)))
    if seen and any(isinstance(node.op, OUR_LOOPS) for node in fgraph.apply_nodes):
        dfs_rewriter(local_read_part_of_buffer).rewrite(fgraph)

    def holds_scans(op: Op) -> bool:
        return isinstance(op, Scan | OpFromGraph) and any(_scan_nodes(op.fgraph.outputs))

    def rewrite(linker: Linker, op: Op, node: Apply, inner: FunctionGraph, mode: object) -> None:
        _replace_scans(inner, replacement)

    rewrite_inner_graph(fgraph, holds_scans, rewrite)


def _suits_jax(fgraph: FunctionGraph, node: Apply, differentiated: Collection[Scan]) -> bool:
    """Whether PyTensor's own `lax.scan` can run the scan of `node`.

    Ours would be about as fast, and up to ten times slower under `jax.grad`. But PyTensor's fails
    unless it knows the length of the initial values, and for its gradient or a slice of its
    results the number of steps.
    """
    scan = _scan(node)
    if isinstance(node.op, Blockwise) or scan.info.n_mit_mot:
        return False
    _, [n_steps] = infer_static_shape([node.inputs[0]])
    is_known = n_steps is not None or (scan not in differentiated and is_read_whole(fgraph, node))
    return is_known and has_initial_values(scan, node.inputs)


@graph_rewriter
def take_over_scans(fgraph: FunctionGraph) -> None:
    if not (nodes := list(_scan_nodes(fgraph.outputs))):
        return
    differentiated = {_scan(node) for node in nodes if isinstance(_op(node), ScanPullback)}
    is_for_cpu = isinstance(get_active_mode(fgraph).linker, NumbaLinker)

    def taken_over(graph: FunctionGraph, node: Apply) -> Variables | None:
        used = [j for j, var in enumerate(node.outputs) if graph.clients[var]]
        form = Form.ALONE if is_for_cpu and not isinstance(node.op, Blockwise) else Form.ANYWHERE
        if is_for_jax(fgraph) and _suits_jax(graph, node, differentiated):
            reason = "JAX runs PyTensor's scan as fast as ours; only the other modes have kernels"
        elif obstacle := _why_not(node) or _why_not_with_arrays(node, used, form, is_for_cpu):
            reason = obstacle
        elif isinstance(node.op, Scan) and not holds_every_step(node, used):
            reason = "a rewrite has changed its buffers; compile the graph as it was built"
        else:
            return _expanded(node, form)
        noted(fgraph).pop(_scan(node), None)  # The scan itself, not its gradient, gives the order.
        noted(fgraph)[_scan(node)] = reason
        return None

    MergeOptimizer().rewrite(fgraph)  # Equal lengths must be one variable, to be compared.
    _replace_scans(fgraph, taken_over)


@graph_rewriter
def give_back_gradients(fgraph: FunctionGraph) -> None:
    if not (reasons := noted(fgraph)):  # `take_over_scans` has left none, or did not run.
        for node in _scan_nodes(fgraph.outputs):
            reasons[_scan(node)] = "this mode has no kernels; use the default mode"

    def given_back(graph: FunctionGraph, node: Apply) -> Variables | None:
        return _expanded(node, Form.UPSTREAM) if isinstance(_op(node), ScanPullback) else None

    def renamed(graph: FunctionGraph, node: Apply) -> Variables | None:
        return numbered[node.op].make_node(*node.inputs).outputs if node.op in numbered else None

    _replace_scans(fgraph, given_back)
    if numbered := tell_apart(reasons):
        _replace_scans(fgraph, renamed)
