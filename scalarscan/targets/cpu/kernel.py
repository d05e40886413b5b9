"""What the CPU's Ops share, whether they run over elements or along an axis."""

from abc import abstractmethod
from typing import Any

from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

from scalarscan._compat import Apply
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.kernel import Kernel
from scalarscan.targets.cpu.dispatch import numba_function
from scalarscan.targets.cpu.machine import TILE
from scalarscan.targets.cpu.program import Program
from scalarscan.targets.cpu.threads import elements_per_thread
from scalarscan.targets.maths import IN_C_LIBRARY, PORTABLE, VECTOR


class CpuOp(Kernel):
    """A kernel that Numba runs as SIMD code, on up to `threads` threads.

    Its inputs broadcast together. An output is 0-d or has the broadcast shape, but for length 1
    where its type says so.
    """

    def __init__(self, *args: Any, threads: int = 1) -> None:
        super().__init__(*args)
        self.threads = threads

    @abstractmethod
    def program(self, node: Apply) -> Program: ...

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        program = self.program(node)
        target = f"cpu, {' and '.join(map(str, sorted(set(program.widths))))} lanes"
        if self.threads > 1:
            share = max(elements_per_thread(program.cost), TILE)
            target += f", up to {self.threads} threads, one for every {share:,} elements"
        slow = [f"{each.op} runs lane by lane: it has no vector form" for each in program.foreign]
        in_library = {
            str(inner.op)
            for inner in nested_nodes(self.fgraph)
            if (kind := type(inner.op)) in IN_C_LIBRARY and VECTOR[kind] is PORTABLE[kind]
        }
        slow += [f"{name} runs lane by lane, in the C library" for name in sorted(in_library)]
        return target, slow


@register_funcify_and_cache_key(CpuOp)
def numba_funcify_CpuOp(op: CpuOp, node: Apply, **kwargs: Any) -> tuple[Any, str | None]:
    return numba_function(node, op.program(node), op.threads)
