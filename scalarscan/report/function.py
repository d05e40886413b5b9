"""Say what a compiled function does with its loops and kernels."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pytensor.compile import Function
from pytensor.link.jax.linker import JAXLinker

from scalarscan._compat import Apply, HasMultipleInnerGraph, Scan, Variable
from scalarscan.arrays.limit import Limit
from scalarscan.arrays.loop import ArrayLoop
from scalarscan.integration.odes import describe_left_alone
from scalarscan.integration.scan_reasons import why_left_alone
from scalarscan.kernel.access import Write
from scalarscan.kernel.axis_loop import GRADIENT_OF, TANGENTS_OF
from scalarscan.kernel.op import KernelOp
from scalarscan.link.cuda.linker import CudaLinker
from scalarscan.link.cuda.placement import describe_transfers
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.branch import Branch
from scalarscan.ops.elemwise import is_dummy
from scalarscan.ops.tables import Lookup
from scalarscan.passes.lazy import Guard
from scalarscan.rewrites.routines import RoutineOp
from scalarscan.targets.arrays.scan_loops import is_lowered_loop
from scalarscan.targets.cuda.routine import why_on_host


def describe_function(function: Function) -> str:
    fgraph = function.maker.fgraph
    lines: list[str] = []
    kernels = 0
    for node in tensor_nodes(fgraph.toposort()):
        if isinstance(node.op, KernelOp):
            kernels += 1
            lines += _describe_kernel(kernels, node)
        elif isinstance(node.op, RoutineOp):
            target, slow = node.op.describe()
            lines.append(f"Routine of {len(node.op.graph.apply_nodes)} Ops: {target}")
            loops = (x for x in node.op.graph.toposort() if isinstance(x.op, ArrayLoop))
            lines += [f"  {_describe_array_loop(loop)}" for loop in loops]
            lines += [f"  slow: {reason}" for reason in slow]
        elif isinstance(node.op, ArrayLoop) and isinstance(function.maker.linker, CudaLinker):
            lines.append(f"Python: {_describe_array_loop(node)}")
            lines.append(f"  slow: it runs on the host, as {why_on_host(node)}")
        elif isinstance(node.op, ArrayLoop) and isinstance(function.maker.linker, JAXLinker):
            lines.append(f"JAX: {_describe_array_loop(node)}")
        elif isinstance(node.op, Limit):
            lines.append(f"JAX: loop: {node.op}")
        elif isinstance(node.op, ArrayLoop):
            lines.append(f"Python: {_describe_array_loop(node)}")
            lines.append(
                "  slow: this mode compiles only arrays that are small and of a static shape"
            )
        elif is_lowered_loop(node.op):
            lines.append(f"Scan: {node.op.name}, keeping only its last state")
            lines.append("  slow: each step passes over whole tensors, as this mode has no kernels")
        elif isinstance(scan := getattr(node.op, "core_op", node.op), Scan):  # Perhaps vectorised.
            lines.append(f"Scan: {scan.name}, run by PyTensor")
            lines.append(f"  slow: {why_left_alone(fgraph, scan)}")
        elif is_dummy(node):
            lines.append(f"Elemwise: {node.op}")
            lines.append("  slow: it runs in Python, as the scalarscan rewrites were excluded")
    lines += describe_left_alone(tensor_nodes(fgraph.toposort()))
    if isinstance(function.maker.linker, CudaLinker):
        lines += [function.vm.jit_fn.describe_replay(), *describe_transfers(fgraph)]
    return "\n".join(lines) or "This function has no scalarscan loops or kernels."


def tensor_nodes(nodes: Iterable[Apply]) -> Iterator[Apply]:
    """`nodes`, and those of their inner graphs that are not the body of a kernel."""
    for node in nodes:
        yield node
        if isinstance(node.op, HasMultipleInnerGraph) and not isinstance(
            node.op, KernelOp | ArrayLoop | RoutineOp
        ):
            for inner in node.op.inner_graphs.values():
                yield from tensor_nodes(inner.toposort())


def _tally(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in Counter(names).items())


def _values(count: int) -> str:
    return f"{count} value{'s' * (count != 1)}"


def _describe_kernel(number: int, node: Apply) -> list[str]:
    op, access = node.op, node.op.kernel.access
    target, slow = op.describe(node)
    parts = op.compiled(node)
    sums, rows = sum(write.is_sum for write in access.writes), access.writes.count(Write.ROW)
    full_size = len(access.writes) - sums - rows
    lines = [
        f"Kernel {number}: {target}",
        f"  fused: {_tally(op.sources)}",
        f"  inputs: {len(node.inputs)}; full-size outputs: {full_size}; sums: {sums}",
    ]
    if access.has_tables:
        n_lookups = sum(isinstance(each.op, Lookup) for each in nested_nodes(op.kernel.graph))
        lines.append(
            f"  look-ups by index: {n_lookups}; "
            f"scatters, which sum for each index: {len(access.scatters)}"
        )
    if "EqualRows" in op.sources:
        lines.append(f"  {describe_merged_rows(node)}")
    if access.axis is not None:
        order = "reassociated" if op.kernel.body.summary else "in order"
        lines.append(
            f"  along axis {access.axis}{' in reverse' * access.reverse}: {order}, carrying "
            f"{_values(len(op.kernel.body.state))}; outputs for each row: {rows}"
        )
    if any(name.startswith(TANGENTS_OF) for name in op.sources):
        lines.append("  gradient: in forward mode, which stores no states")
    elif any(name.startswith(GRADIENT_OF) for name in op.sources) and access.axis is not None:
        lines.append("  gradient: in reverse mode, from the states that its loop stored")
    lines += [
        f"  once for each element of its broadcast inputs: {_values(len(part.access.writes))}"
        for part in parts[:-1]
    ]
    lines += [
        f"  loop: {name}, carrying {_values(size)}" for part in parts for name, size in part.loops
    ]
    kinds = [kind for part in parts for kind, _ in part.ops.elements()]
    if branches := [kind for kind in kinds if issubclass(kind, Branch)]:
        guards = branches.count(Guard)
        lines.append(f"  lazy branches: {len(branches)}, of which {guards} from pt.switch")
    return lines + [f"  slow: {reason}" for reason in slow]


def _describe_array_loop(node: Apply) -> str:
    final, traces, _ = node.op.split_outputs(node.outputs)

    def shapes(variables: Iterable[Variable], skipped: int = 0) -> str:
        return ", ".join(str(var.type.shape[skipped:]) for var in variables) or "nothing"

    return f"loop: {node.op.name}, carrying {shapes(final)}; each step stores {shapes(traces, 1)}"


def describe_merged_rows(kernel: Apply) -> str:
    [distinct] = kernel.op.kernel.access.shape([var.type.shape for var in kernel.inputs], 1)
    return f"equal rows of the data are merged, which leaves {distinct:,}"
