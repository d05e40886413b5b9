"""Put dummy Ops in kernels, and apply scalar transformations to those."""

from collections.abc import Callable, Sequence

from pytensor.graph.rewriting.basic import (
    GraphRewriter,
    copy_stack_trace,
    get_active_mode,
    graph_rewriter,
    node_rewriter,
)
from pytensor.link.jax.linker import JAXLinker
from pytensor.tensor.elemwise import Elemwise

from scalarscan._compat import Apply, FunctionGraph, Graph, Variable
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.axis import AxisKernel
from scalarscan.ops.base import BodyOp
from scalarscan.ops.elemwise import LoopElemwise, elemwise, is_dummy
from scalarscan.ops.graph import freeze, inline
from scalarscan.ops.kernel import Kernel
from scalarscan.ops.tensors import scalar_constant, scalarize
from scalarscan.passes.broadcast import split_by_shape
from scalarscan.passes.lazy import lazy_switch


@node_rewriter([Elemwise])
def local_mark_dummy(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Keep a plain ``Elemwise(ScalarLoop)`` from constant folding, as the front end's are."""
    if is_dummy(node) and not isinstance(node.op, LoopElemwise):
        return elemwise(node.op.scalar_op, *node.inputs)
    return None


@node_rewriter([Elemwise])
def local_make_kernel(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    """``Elemwise(dummy)`` becomes a `Kernel` of the outputs that are used."""
    if not is_dummy(node):
        return None
    return as_kernel([node], [var for var in node.outputs if fgraph.clients[var]])


def as_kernel(
    nodes: Sequence[Apply], outputs: Sequence[Variable], sums: Sequence[Variable] = ()
) -> dict[Variable, Variable]:
    """Replacements that compute `outputs`, and the results `sums` of summing, in one kernel.

    `nodes` are `Elemwise` and `Kernel` nodes of one shape, in topological order.
    """
    scalars: dict[Variable, Variable] = {}
    inputs: dict[Variable, Variable] = {}
    sources: list[str] = []
    for node in nodes:
        for var in node.inputs:
            if var not in scalars:
                if (scalar := scalar_constant(var)) is None:
                    scalar = inputs[var] = placeholder(var.dtype)
                scalars[var] = scalar
        results = scalar_results(node, [scalars[var] for var in node.inputs])
        scalars.update(zip(node.outputs, results, strict=True))
        sources += source_names(node)

    elements = [*outputs, *(var.owner.inputs[0] for var in sums)]
    op = Kernel(
        freeze(list(inputs.values()), [scalars[var] for var in elements]),
        [False] * len(outputs) + [True] * len(sums),
        elements[0].ndim,
        [*sources, *["Sum"] * len(sums)],
    )
    replacements = {}
    for old, new in zip([*outputs, *sums], op.make_node(*inputs).outputs, strict=True):
        replacements[old] = new if new.ndim == old.ndim else new.dimshuffle(["x"] * old.ndim)
    return replacements


def scalar_results(node: Apply, operands: Sequence[Variable]) -> list[Variable]:
    """What an `Elemwise` or `Kernel` node does to one element."""
    if isinstance(node.op, Kernel):
        return inline(node.op.fgraph, operands)
    return scalarize(node, operands)


def source_names(node: Apply) -> Sequence[str]:
    if isinstance(node.op, Kernel):
        return node.op.sources
    return [str(node.op.scalar_op if isinstance(node.op.scalar_op, BodyOp) else node.op)]


def replace_all(fgraph: FunctionGraph, replacements: dict[Variable, Variable]) -> None:
    for old, new in replacements.items():
        copy_stack_trace(old, new)
    fgraph.replace_all(replacements.items(), reason="scalarscan")


def is_open_kernel(node: Apply) -> bool:
    """Whether `node` is an elementwise kernel that no target has taken yet."""
    return type(node.op) is Kernel


def is_open_axis_kernel(node: Apply) -> bool:
    return type(node.op) is AxisKernel


def is_open(node: Apply) -> bool:
    return is_open_kernel(node) or is_open_axis_kernel(node)


def replace_kernels(
    replace: Callable[[FunctionGraph, Apply], Sequence[Variable] | None],
    accepts: Callable[[Apply], bool] = is_open_kernel,
) -> GraphRewriter:
    """A rewrite that offers each node that it `accepts` to `replace`, once."""

    @graph_rewriter
    def rewrite(fgraph: FunctionGraph) -> None:
        if not any(map(accepts, fgraph.apply_nodes)):
            return
        for node in filter(accepts, fgraph.toposort()):
            if node in fgraph.apply_nodes and (outputs := replace(fgraph, node)) is not None:
                replace_all(fgraph, dict(zip(node.outputs, outputs, strict=True)))

    return rewrite


def on_kernels(
    transformation: Callable[[Graph], Graph], accepts: Callable[[Apply], bool] = is_open
) -> GraphRewriter:
    """A rewrite that transforms the scalar graph of each kernel."""

    def replace(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
        return node.op.like(node.op, transformation(node.op.fgraph)).make_node(*node.inputs).outputs

    return replace_kernels(replace, accepts)


def lazy_kernel(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    # JAX may differentiate the kernel in a seed, and then needs the partial where that is zero.
    graph = lazy_switch(node.op.fgraph, test_seeds=not is_for_jax(fgraph))
    return Kernel.like(node.op, graph).make_node(*node.inputs).outputs


def split_kernel(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    op, tensors = node.op, list(node.inputs)
    parts, graph = split_by_shape(op.fgraph, [var.type.broadcastable for var in tensors])
    for part in parts:
        kernel = Kernel(part.graph, [False] * len(part.graph.outputs), op.ndim, op.sources)
        tensors += kernel.make_node(*(tensors[i] for i in part.inputs)).outputs
    return Kernel.like(op, graph).make_node(*tensors).outputs


def is_for_jax(fgraph: FunctionGraph) -> bool:
    """Whether JAX will run `fgraph`. It can differentiate a kernel, and cannot raise."""
    return isinstance(get_active_mode(fgraph).linker, JAXLinker)
