"""`CpuKernel`, and the Numba function of any kernel."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
    register_funcify_and_cache_key,
)
from pytensor.link.numba.dispatch.vectorize_codegen import compute_itershape

from scalarscan._compat import Apply, FunctionGraph, Graph, Variable
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.kernel import Kernel
from scalarscan.targets.cache import digest
from scalarscan.targets.cpu.call import Call, check_lengths, keep_freed_outputs
from scalarscan.targets.cpu.elementwise import generate
from scalarscan.targets.cpu.frame import Foreign
from scalarscan.targets.cpu.linker import thread_count
from scalarscan.targets.cpu.llvm_ir import Value, int64
from scalarscan.targets.cpu.machine import TILE
from scalarscan.targets.cpu.native import link
from scalarscan.targets.cpu.program import Program
from scalarscan.targets.cpu.threads import elements_per_thread, runner
from scalarscan.targets.maths import IN_C_LIBRARY, PORTABLE, VECTOR


class CpuOp(Protocol):
    """An Op that `funcify_kernel` can run. Its inputs broadcast together.

    An output is 0-d or has the broadcast shape, but for length 1 where its type says so.
    """

    ndim: int
    threads: int
    #: The error for inputs that do not broadcast. With None it is that of `Elemwise`.
    mismatch: str | None

    def program(self, node: Apply) -> Program: ...


class CpuKernel(Kernel):
    """A `Kernel` that Numba runs as SIMD code, on up to `threads` threads."""

    __props__ = (*Kernel.__props__, "threads")
    mismatch: str | None = None

    def __init__(self, *args: Any, threads: int = 1) -> None:
        super().__init__(*args)
        self.threads = threads

    def program(self, node: Apply) -> Program:
        return generate(node)

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        return describe_program(self.program(node), self.threads, self.fgraph)


def describe_program(program: Program, threads: int, *graphs: Graph) -> tuple[str, list[str]]:
    """Where the program of the scalar `graphs` runs, and what in it takes a slow path and why."""
    target = f"cpu, {' and '.join(map(str, sorted(set(program.widths))))} lanes"
    if threads > 1:
        share = max(elements_per_thread(program.cost), TILE)
        target += f", up to {threads} threads, one for every {share:,} elements"
    slow = [f"{each.op} runs lane by lane: it has no vector form" for each in program.foreign]
    in_library = {
        str(inner.op)
        for graph in graphs
        for inner in nested_nodes(graph)
        if type(inner.op) in IN_C_LIBRARY and VECTOR[type(inner.op)] is PORTABLE[type(inner.op)]
    }
    slow += [f"{name} runs lane by lane, in the C library" for name in sorted(in_library)]
    return target, slow


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    op = node.op
    kernel = CpuKernel(op.fgraph, op.summed, op.ndim, op.sources, threads=thread_count(fgraph))
    return kernel.make_node(*node.inputs).outputs


@register_funcify_and_cache_key(CpuKernel)
def funcify_kernel(op: CpuOp, node: Apply, **kwargs: Any) -> tuple[Callable[..., Any], str | None]:
    keep_freed_outputs()
    program = op.program(node)
    team_symbol = runner() if op.threads > 1 else None
    symbol = link(program.source)
    foreign = [_numba_function(each) for each in program.foreign]
    patterns = tuple(var.type.broadcastable for var in node.inputs)
    output_patterns = tuple(var.type.broadcastable for var in node.outputs)
    results = [
        types.Array(numba.from_dtype(np.dtype(var.dtype)), var.ndim, "C") for var in node.outputs
    ]
    result = results[0] if len(results) == 1 else types.Tuple(results)

    @numba.extending.intrinsic
    def launch(typing_context: Any, arrays: types.Type) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
            call = Call(context, builder, program, symbol, team_symbol, op.threads)
            inputs = [
                context.make_array(kind)(context, builder, value)
                for kind, value in zip(arrays, cgutils.unpack_tuple(builder, args[0]), strict=True)
            ]
            shapes = [cgutils.unpack_tuple(builder, array.shape) for array in inputs]
            if op.mismatch:
                check_lengths(context, builder, shapes, patterns, op.mismatch)
            shape = (
                compute_itershape(context, builder, shapes, patterns, None)
                if inputs
                else [int64(1)] * op.ndim
            )
            outputs = call.run(
                inputs, shape, results, output_patterns, [function for function, _ in foreign]
            )
            return outputs[0] if len(outputs) == 1 else context.make_tuple(builder, result, outputs)

        return result(arrays), codegen

    names = "".join(f"x{i}, " for i in range(len(node.inputs)))
    source = f"def cpu_kernel({names}):\n    return launch(({names}))\n"
    function = numba_njit(compile_numba_function_src(source, "cpu_kernel", {"launch": launch}))
    keys = [key for _, key in foreign]
    if None in keys:
        return function, None
    code = symbol, team_symbol, op.threads, program.board_bytes, program.scratch_bytes
    arrays = patterns, output_patterns, str(result)
    return function, digest(code, arrays, program.messages, op.mismatch, keys, _own_source())


@cache
def _own_source() -> str:
    """Numba's cache holds the wrapper, which any module of this package may help to emit."""
    return digest(*(path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _numba_function(foreign: Foreign) -> tuple[Any, str | None]:
    inputs, outputs = (list(map(placeholder, each)) for each in (foreign.inputs, foreign.outputs))
    return numba_funcify_and_cache_key(foreign.op, node=Apply(foreign.op, inputs, outputs))
