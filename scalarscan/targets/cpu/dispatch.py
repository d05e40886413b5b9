"""The Numba function of any CPU kernel."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
)

from scalarscan._compat import Apply
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.shapes import Origin
from scalarscan.targets.cache import digest
from scalarscan.targets.cpu.call import Call, broadcast_shape, keep_freed_outputs
from scalarscan.targets.cpu.frame import Foreign
from scalarscan.targets.cpu.llvm_ir import Value
from scalarscan.targets.cpu.native import link
from scalarscan.targets.cpu.program import Program
from scalarscan.targets.cpu.threads import runner


def numba_function(
    node: Apply, program: Program, threads: int
) -> tuple[Callable[..., Any], str | None]:
    """The function that runs `program` on the inputs of `node`, and its key in Numba's cache."""
    keep_freed_outputs()
    team_symbol = runner() if threads > 1 else None
    symbol = link(program.source)
    foreign = [_lane_function(each) for each in program.foreign]
    origins, shape_rule = tuple(map(Origin.of, node.inputs)), node.op.shape_rule
    output_patterns = tuple(var.type.broadcastable for var in node.outputs)
    results = [
        types.Array(numba.from_dtype(np.dtype(var.dtype)), var.ndim, "C") for var in node.outputs
    ]
    result = results[0] if len(results) == 1 else types.Tuple(results)

    @numba.extending.intrinsic
    def launch(typing_context: Any, arrays: types.Type) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
            call = Call(context, builder, program, symbol, team_symbol, threads)
            inputs = [
                context.make_array(kind)(context, builder, value)
                for kind, value in zip(arrays, cgutils.unpack_tuple(builder, args[0]), strict=True)
            ]
            shapes = [cgutils.unpack_tuple(builder, array.shape) for array in inputs]
            shape = broadcast_shape(context, builder, node.op.ndim, shapes, origins, shape_rule)
            outputs = call.run(
                inputs, shape, results, output_patterns, [function for function, _ in foreign]
            )
            return outputs[0] if len(outputs) == 1 else context.make_tuple(builder, result, outputs)

        return result(arrays), codegen

    names = "".join(f"x{i}, " for i in range(len(node.inputs)))
    source = f"def cpu_kernel({names}):\n    return launch(({names}))\n"
    # An exception that holds lengths needs the function's environment, which Numba's cache
    # restores only if it has the name of a module.
    scope = {"launch": launch, "__name__": __name__}
    function = numba_njit(compile_numba_function_src(source, "cpu_kernel", scope))
    keys = [key for _, key in foreign]
    if None in keys:
        return function, None
    code = symbol, team_symbol, threads, program.board_bytes, program.scratch_bytes
    arrays = origins, output_patterns, str(result)
    return function, digest(code, arrays, program.messages, shape_rule, keys, _own_source())


@cache
def _own_source() -> str:
    """Numba's cache holds the wrapper, which any module of this package may help to emit."""
    return digest(*(path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _lane_function(foreign: Foreign) -> tuple[Any, str | None]:
    inputs, outputs = (list(map(placeholder, each)) for each in (foreign.inputs, foreign.outputs))
    return numba_funcify_and_cache_key(foreign.op, node=Apply(foreign.op, inputs, outputs))
