"""The Numba function of a kernel."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from pytensor.link.numba.dispatch.basic import get_numba_type, numba_funcify_and_cache_key

from scalarscan._compat import Apply
from scalarscan.kernel.cache import digest, generator_digest
from scalarscan.kernel.compile import Part
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.shapes import Origin
from scalarscan.targets.cpu.runtime.call import Call, keep_freed_outputs, numba_type
from scalarscan.targets.cpu.runtime.native import link
from scalarscan.targets.cpu.schedule.program import Program
from scalarscan.targets.cpu.schedule.threads import runner
from scalarscan.targets.cpu.simd.frame import Foreign
from scalarscan.targets.cpu.simd.llvm_ir import Value


def numba_function(node: Apply, parts: list[Part[Program]]) -> tuple[Any, str | None]:
    """The function that runs `parts` on the inputs of `node`, and its key in Numba's cache.

    It is an intrinsic, since Numba would compile a jitted function once more before its caller.
    """
    keep_freed_outputs()
    access, threads = node.op.kernel_for(node.inputs).access, node.op.options.threads
    symbols = [link(part.code.source) for part in parts]
    team_symbol = link(runner()) if threads > 1 else None
    foreign = {each: lane_function(each) for part in parts for each in part.code.foreign}
    functions = {each: function for each, (function, _) in foreign.items()}
    origins = {i: Origin.of(x) for i, x in enumerate(node.inputs) if not access.reads[i].is_uniform}
    if all(None not in var.type.shape for var in node.inputs):
        # Only a caller who misleads PyTensor can see this error, and equal kernels share the rest.
        origins = {i: origin._replace(label="an input") for i, origin in origins.items()}
    results = [get_numba_type(var.type, "C") for var in node.outputs]
    result = results[0] if len(results) == 1 else types.Tuple(results)

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        # Inlined, the call would be optimised again in each function around it, for each use.
        builder.function.attributes.add("noinline")
        call = Call(context, builder, functions, team_symbol, threads)
        values = cgutils.unpack_tuple(builder, args[0])
        operands = list(map(call.argument, access.reads, signature.args[0], values))
        call.check_shapes(access, operands, origins)
        for part, symbol in zip(parts, symbols, strict=True):
            arrays = [
                types.Array(numba_type(each), access.ndim, "C") for each in part.access.dtypes
            ]
            kinds = results if part is parts[-1] else arrays
            outputs = call.run(symbol, part, [operands[i] for i in part.inputs], kinds)
            operands += outputs
        values = call.finish(outputs, results)
        return values[0] if len(values) == 1 else context.make_tuple(builder, result, values)

    @numba.extending.intrinsic
    def cpu_kernel(typing_context: Any, *inputs: types.Type) -> Any:
        return result(types.StarArgTuple.from_types(inputs)), codegen

    keys = [key for _, key in foreign.values()]
    calls = [
        (p.access, p.inputs, p.code.board_bytes, p.code.scratch_bytes, p.code.errors) for p in parts
    ]
    described = symbols, team_symbol, threads, calls, origins, str(result), keys
    return cpu_kernel, None if None in keys else digest(*described, generator_digest())


def lane_function(foreign: Foreign) -> tuple[Any, str | None]:
    inputs, outputs = (list(map(placeholder, each)) for each in (foreign.inputs, foreign.outputs))
    return numba_funcify_and_cache_key(foreign.op, node=Apply(foreign.op, inputs, outputs))
