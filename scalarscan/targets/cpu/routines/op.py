"""The Op that PyTensor's Numba backend runs as a compiled routine."""

from typing import Any

from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

from scalarscan._compat import Apply, FunctionGraph, Graph, Variable
from scalarscan.arrays.builder import Unsupported
from scalarscan.arrays.compile import compile_routine
from scalarscan.arrays.statements import Routine
from scalarscan.rewrites.routines import RoutineOp
from scalarscan.targets.cpu.linker import thread_count
from scalarscan.targets.cpu.routines.batches import has_batches, with_batches
from scalarscan.targets.cpu.routines.emitter import Code, Emitter
from scalarscan.targets.cpu.routines.function import numba_function
from scalarscan.targets.cpu.simd.machine import host


class CpuRoutine(RoutineOp):
    __props__ = ("graph", "threads")

    def __init__(self, graph: Graph, threads: int) -> None:
        super().__init__(graph)
        self.threads = threads

    def compiled(self) -> Code:
        try:
            return compile_routine(with_batches(self.graph), emit, host(), self.threads)
        except Unsupported as error:  # Only a gradient gets here, as a step is read when built.
            raise NotImplementedError(
                f"The gradient of a loop with elementwise=False {error}, which a compiled loop "
                "cannot do. Use pytensor.scan."
            ) from None

    def describe(self) -> tuple[str, list[str]]:
        code = self.compiled()
        slow = [f"{each.op} runs lane by lane: it has no vector form" for each in code.foreign]
        target = "cpu, with vectors along its arrays"
        if code.has_lanes:
            target += ", or across a batch if they are short"
        if self.threads > 1:
            target += f"; up to {self.threads} threads for the members of a batch"
        return target, slow


def emit(routine: Routine, threads: int) -> Code:
    return Emitter(routine, threads).emit()


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    threads = thread_count(fgraph) if has_batches(node.op.graph) else 1
    return CpuRoutine(node.op.graph, threads).make_node(*node.inputs).outputs


@register_funcify_and_cache_key(CpuRoutine)
def numba_funcify_CpuRoutine(op: CpuRoutine, node: Apply, **kwargs: Any) -> tuple[Any, str | None]:
    return numba_function(node, op.compiled())
