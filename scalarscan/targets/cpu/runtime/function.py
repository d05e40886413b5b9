"""The Numba function of any CPU kernel."""

from collections.abc import Callable, Sequence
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
from scalarscan.kernel.cache import digest, generator_digest
from scalarscan.kernel.compile import Part
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.shapes import Origin
from scalarscan.targets.cpu.runtime.call import Call, check_shapes, keep_freed_outputs
from scalarscan.targets.cpu.runtime.native import link
from scalarscan.targets.cpu.schedule.program import Program
from scalarscan.targets.cpu.schedule.threads import runner
from scalarscan.targets.cpu.simd.frame import Foreign
from scalarscan.targets.cpu.simd.llvm_ir import Value


def numba_function(
    node: Apply, parts: list[Part[Program]], threads: int
) -> tuple[Callable[..., Any], str | None]:
    """The function that runs `parts` on the inputs of `node`, and its key in Numba's cache."""
    keep_freed_outputs()
    origins = list(map(Origin.of, node.inputs))
    names = [f"x{i}" for i in range(len(origins))]
    lines, keys = [f"def cpu_kernel({', '.join(names)}):"], []
    # An exception that holds lengths needs the function's environment, which Numba's cache
    # restores only if it has the name of a module.
    scope: dict[str, Any] = {"__name__": __name__}
    for number, part in enumerate(parts):
        checked = tuple(origins[i] for i in part.inputs if i < len(origins))
        scope[f"launch{number}"], key = _launcher(part, checked, threads)
        outputs = [f"x{len(names) + j}" for j in range(len(part.access.writes))]
        inputs = "".join(f"{names[i]}, " for i in part.inputs)
        lines.append(f"{', '.join(outputs)} = launch{number}(({inputs}))")
        names += outputs
        keys.append(key)
    source = "\n    ".join([*lines, f"return {', '.join(outputs)}"])
    function = numba_njit(compile_numba_function_src(source, "cpu_kernel", scope))
    return function, None if None in keys else digest(source, keys, generator_digest())


def _launcher(
    part: Part[Program], origins: Sequence[Origin], threads: int
) -> tuple[Any, str | None]:
    """A Numba intrinsic that calls one part on a tuple of arrays, and a key for its code."""
    program, access = part.code, part.access
    symbol, team_symbol = link(program.source), link(runner()) if threads > 1 else None
    foreign = [_lane_function(each) for each in program.foreign]
    shapes = access.output_shapes([1] * access.ndim, 1)
    results = [
        types.Array(numba.from_dtype(np.dtype(dtype)), len(shape), "C")
        for dtype, shape in zip(access.dtypes, shapes, strict=True)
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
            check_shapes(context, builder, access, shapes, origins)
            outputs = call.run(inputs, access, shapes, results, [each for each, _ in foreign])
            return outputs[0] if len(outputs) == 1 else context.make_tuple(builder, result, outputs)

        return result(arrays), codegen

    keys = [key for _, key in foreign]
    code = symbol, team_symbol, threads, program.board_bytes, program.scratch_bytes
    return launch, None if None in keys else digest(code, access, origins, program.messages, keys)


def _lane_function(foreign: Foreign) -> tuple[Any, str | None]:
    inputs, outputs = (list(map(placeholder, each)) for each in (foreign.inputs, foreign.outputs))
    return numba_funcify_and_cache_key(foreign.op, node=Apply(foreign.op, inputs, outputs))
