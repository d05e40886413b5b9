"""Put dummy Ops in kernels, and rewrite the kernels of a graph one by one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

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
from scalarscan.kernel.access import Read, Write
from scalarscan.kernel.body import Body
from scalarscan.kernel.description import Kernel
from scalarscan.kernel.lookups import TableElemwise
from scalarscan.kernel.op import KernelOp
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.base import BodyOp
from scalarscan.ops.checks import failure_of, settle
from scalarscan.ops.elemwise import LoopElemwise, elemwise, is_dummy
from scalarscan.ops.graph import freeze, inline
from scalarscan.ops.subgraph import inline_subgraphs
from scalarscan.ops.tables import table_of
from scalarscan.ops.tensors import scalar_constant, scalarize
from scalarscan.passes.lazy import lazy_switch

type Replace = Callable[[FunctionGraph, Apply], Sequence[Variable] | None]


class Operands:
    """The inputs of a new kernel. Each tensor is read once, and a constant moves into the body."""

    def __init__(self) -> None:
        #: The placeholder for each tensor, and whether it is read as a table.
        self._scalars: dict[tuple[Variable, bool], Variable] = {}

    def __call__(self, tensor: Variable) -> Variable:
        """The scalar that stands for one element of `tensor`, or for its table."""
        if (table := table_of(tensor)) is not None:
            return self.table(table)
        if (number := scalar_constant(tensor)) is not None:
            return number
        return self._scalars.setdefault((tensor, False), placeholder(tensor.dtype))

    def table(self, tensor: Variable) -> Variable:
        """The placeholder that stands for the whole of `tensor`."""
        return self._scalars.setdefault((tensor, True), placeholder(tensor.dtype))

    def read(self, tensor: Variable, read: Read) -> Variable:
        """The scalar for `tensor`, which another kernel reads in this way."""
        return self.table(tensor) if read.table_ndim else self(tensor)

    def apply(
        self,
        body: Body,
        sources: Sequence[str],
        ndim: int,
        axis: int | None = None,
        reverse: bool = False,
    ) -> Apply:
        """The node that runs `body`, which is written in these scalars, on their tensors."""
        body = replace(body, operands=list(self._scalars.values()))
        reads = [(Read.whole if whole else Read.of)(var, ndim) for var, whole in self._scalars]
        kernel = Kernel.of(body, reads, ndim, axis, reverse)
        return KernelOp(kernel, sources).make_node(*(var for var, _ in self._scalars))


@node_rewriter([Elemwise])
def local_mark_dummy(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Keep a plain ``Elemwise(ScalarLoop)`` from constant folding, as the front end's are."""
    if is_dummy(node) and not isinstance(node.op, LoopElemwise):
        return elemwise(node.op.scalar_op, *node.inputs)
    return None


@node_rewriter([Elemwise, TableElemwise])
def local_make_kernel(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    return as_kernel(fgraph, node) if is_dummy_over_elements(node) else None


def is_dummy_over_elements(node: Apply) -> bool:
    return is_dummy(node) or isinstance(node.op, TableElemwise)


def operands_of(node: Apply) -> Sequence[Variable]:
    """The inputs of `node`, with a tensor of one element that stands for each table."""
    return node.op.operands(node.inputs) if isinstance(node.op, KernelOp) else node.inputs


def scalar_results(node: Apply, operands: Operands) -> list[Variable]:
    """What an elementwise `node` does to one element of its inputs, which join `operands`."""
    results = scalarize(node, list(map(operands, operands_of(node))))
    # The passes must see each look-up, and the `Switch` that may mask it.
    return inline_subgraphs(results) if isinstance(node.op, TableElemwise) else results


def as_kernel(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable]:
    """Replacements that compute the used outputs of an elementwise node in a kernel."""
    operands = Operands()
    results = zip(node.outputs, scalar_results(node, operands), strict=True)
    used = {var: result for var, result in results if fgraph.clients[var]}
    body = Body((), list(used.values()), [Write.DENSE] * len(used))
    kernel = operands.apply(body, source_names(node), node.outputs[0].ndim)
    return dict(zip(used, kernel.outputs, strict=True))


def source_names(node: Apply) -> Sequence[str]:
    if isinstance(node.op, KernelOp):
        return node.op.sources
    return [str(node.op.scalar_op if isinstance(node.op.scalar_op, BodyOp) else node.op)]


def replace_all(fgraph: FunctionGraph, replacements: dict[Variable, Variable]) -> None:
    for old, new in replacements.items():
        copy_stack_trace(old, new)
    fgraph.replace_all(replacements.items(), reason="scalarscan")


def is_open(node: Apply) -> bool:
    """Whether `node` is a kernel that no target has taken yet."""
    return type(node.op) is KernelOp


def is_over_elements(node: Apply) -> bool:
    return is_open(node) and node.op.kernel.access.axis is None


def is_along_axis(node: Apply) -> bool:
    return is_open(node) and node.op.kernel.access.axis is not None


def reads_table(node: Apply, position: int) -> bool:
    return is_open(node) and bool(node.op.kernel.access.reads[position].table_ndim)


def for_each_kernel(rewrite: Replace, accepts: Callable[[Apply], bool] = is_open) -> GraphRewriter:
    """A rewriter that offers each node that it `accepts` to `rewrite`, once."""

    @graph_rewriter
    def rewriter(fgraph: FunctionGraph) -> None:
        if not any(map(accepts, fgraph.apply_nodes)):
            return
        for node in filter(accepts, fgraph.toposort()):
            if node in fgraph.apply_nodes and (outputs := rewrite(fgraph, node)) is not None:
                replace_all(fgraph, dict(zip(node.outputs, outputs, strict=True)))

    return rewriter


def on_graph(transformation: Callable[[Graph], Graph]) -> Replace:
    """The rewrite that transforms the scalar graph of a kernel."""

    def rewrite(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
        kernel = node.op.kernel
        return _with_kernel(node, kernel.with_graph(transformation(kernel.graph)))

    return rewrite


@graph_rewriter
def settle_checks(fgraph: FunctionGraph) -> None:
    """Give the checks in each kernel the effect that this mode gives them outside one."""
    failure = cache(partial(failure_of, fgraph=fgraph))
    for_each_kernel(on_graph(partial(settle, failure=failure))).rewrite(fgraph)


def request(name: str) -> Replace:
    """The rewrite that has `compile_kernel` run the pass `name`, so that a mode can exclude it."""

    def rewrite(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
        options = replace(node.op.options, passes=node.op.options.passes | {name})
        return node.op.replace(options=options).make_node(*node.inputs).outputs

    return rewrite


def lazy_step(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The lazy switch, in what a kernel does for one element. The rest cannot test the state."""
    kernel = node.op.kernel
    body, emitted = kernel.body, kernel.body.results_of(Write.DENSE, Write.TOTAL, Write.SCATTER)
    # Along an axis a seed waits for the state, and the work behind a test of it would wait too.
    # JAX may differentiate the kernel in a seed, and then needs the partial where that is zero.
    test_seeds = kernel.access.axis is None and not is_for_jax(fgraph)
    step = freeze(body.leaves, [*emitted.values(), *body.update])
    outputs = inline(lazy_switch(step, test_seeds), body.leaves)
    results = dict(enumerate(body.results)) | dict(zip(emitted, outputs, strict=False))
    body = replace(body, results=list(results.values()), update=outputs[len(emitted) :])
    return _with_kernel(node, kernel.with_graph(body.graph()))


def _with_kernel(node: Apply, kernel: Kernel) -> list[Variable] | None:
    if kernel == node.op.kernel:
        return None
    return node.op.replace(kernel=kernel).make_node(*node.inputs).outputs


def is_for_gpu(fgraph: FunctionGraph) -> bool:
    """Whether `ss.mode("cuda")` will run `fgraph`."""
    return "scalarscan_cuda" in get_active_mode(fgraph).linker.required_rewrites


def is_for_jax(fgraph: FunctionGraph) -> bool:
    """Whether JAX will run `fgraph`. It can differentiate a kernel, and cannot raise."""
    return isinstance(get_active_mode(fgraph).linker, JAXLinker)
