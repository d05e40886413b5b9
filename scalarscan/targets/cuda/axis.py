"""`CudaAxisKernel`, and its launch."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.ops.axis import AxisKernel
from scalarscan.targets.cuda.axis_launch import AxisLaunch
from scalarscan.targets.cuda.axis_plan import VECTOR_BYTES, Strategy
from scalarscan.targets.cuda.axis_source import AxisSource
from scalarscan.targets.cuda.base import CudaOp, raise_failure
from scalarscan.targets.cuda.program import ENTRY
from scalarscan.targets.cuda.runtime import DeviceFunction, bind_launch, load, planned

_DESCRIPTIONS = {
    Strategy.IN_ORDER: "a thread for each row",
    Strategy.SCAN: "a parallel scan",
    Strategy.REDUCE: "a parallel reduction",
}


class CudaAxisKernel(CudaOp, AxisKernel):
    def launcher(self, node: Apply) -> DeviceFunction:
        return planned(partial(_plan, node, AxisSource(node)))

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        strategy = AxisSource(node).traits.strategy
        slow = ["its steps run in order, so a few long rows leave the GPU idle"]
        return f"cuda, {_DESCRIPTIONS[strategy]}", slow * (strategy is Strategy.IN_ORDER)


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return CudaAxisKernel.like(node.op).make_node(*node.inputs).outputs


def _plan(node: Apply, source: AxisSource, *examples: Any) -> DeviceFunction:
    import cupy

    new = cupy.ndarray
    multiprocessors = cupy.cuda.Device().attributes["MultiProcessorCount"]
    launch = AxisLaunch(node, source, examples, multiprocessors)
    buffers, layout, messages = launch.buffers, launch.layout, source.messages
    offsets = launch.offsets if any(launch.offsets) else None
    sums = [(j, var.dtype) for j, var in enumerate(node.outputs) if node.op.summed[j]]
    n_parameters = len(launch.offsets) + 3 + len(layout)

    @cache
    def starters(is_aligned: bool) -> list[Callable[..., None]]:
        function = load(launch.text(is_aligned=is_aligned), ENTRY) if launch.launches else None
        return [
            bind_launch(function, n, launch.plan.threads, n_parameters) for n in launch.launches
        ]

    def run(*inputs: Any) -> list[Any]:
        addresses = [x.data.ptr for x in inputs]
        is_aligned = math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
        outputs = [new(*buffer) for buffer in buffers]
        addresses += [y.data.ptr for y in outputs]
        if offsets:
            addresses = list(map(operator.add, addresses, offsets))
        failure = cupy.zeros((), "int32") if messages else None
        addresses += [0 if failure is None else failure.data.ptr, 0]
        if size := launch.workspace_bytes:
            workspace = cupy.cuda.alloc(size)
            if launch.needs_zeros:
                workspace.memset_async(0, size)
            addresses[-1] = workspace.ptr
        for is_second, start in enumerate(starters(is_aligned)):
            start(*addresses, is_second, *layout)
        if failure is not None:
            raise_failure(failure, messages)
        for j, dtype in sums:
            outputs[j] = outputs[j].sum().astype(dtype, copy=False)
        return outputs

    return run
