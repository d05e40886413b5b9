"""The Op that PyTensor's Numba backend runs as a compiled routine."""

from typing import Any

from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.arrays.builder import Unsupported
from scalarscan.arrays.compile import compile_routine
from scalarscan.arrays.statements import Routine
from scalarscan.rewrites.routines import RoutineOp
from scalarscan.targets.cpu.routines.emitter import Code, Emitter
from scalarscan.targets.cpu.routines.function import numba_function
from scalarscan.targets.cpu.simd.machine import host


class CpuRoutine(RoutineOp):
    def compiled(self) -> Code:
        try:
            return compile_routine(self.graph, emit, host())
        except Unsupported as error:  # Only a gradient gets here, as a step is read when built.
            raise NotImplementedError(
                f"The gradient of a loop with elementwise=False {error}, which a compiled loop "
                "cannot do. Use pytensor.scan."
            ) from None

    def describe(self) -> tuple[str, list[str]]:
        foreign = self.compiled().foreign
        slow = [f"{each.op} runs lane by lane: it has no vector form" for each in foreign]
        return "cpu, with vectors along its arrays", slow


def emit(routine: Routine) -> Code:
    return Emitter(routine).emit()


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return CpuRoutine(node.op.graph).make_node(*node.inputs).outputs


@register_funcify_and_cache_key(CpuRoutine)
def numba_funcify_CpuRoutine(op: CpuRoutine, node: Apply, **kwargs: Any) -> tuple[Any, str | None]:
    return numba_function(node, op.compiled())
