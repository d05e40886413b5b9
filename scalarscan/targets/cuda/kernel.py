"""`CudaKernel`, and its launch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.ops.kernel import Kernel
from scalarscan.targets.cuda.program import BLOCK, ENTRY, arguments, blocks_for, generate


class CudaKernel(Kernel):
    """A `Kernel` that runs on the GPU.

    `CudaLinker` leaves its results there. Elsewhere, as inside a `Scan`, they come to the host.
    """

    def prepare_node(self, node: Apply, storage_map: Any, compute_map: Any, impl: Any) -> None:
        launcher(node)

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        for cell, array in zip(storage, launcher(node)(*inputs), strict=True):
            cell[0] = array.get()

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        return f"cuda, {BLOCK} threads in a block", []


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return CudaKernel.like(node.op).make_node(*node.inputs).outputs


class Launcher:
    """Runs the kernel of one node on host or device arrays, on CuPy's current device and stream."""

    def __init__(self, node: Apply) -> None:
        self.node = node
        self.program = generate(node)
        self._functions: dict[int, Any] = {}
        self._function()

    def _function(self) -> Any:
        import cupy

        from scalarscan.targets.cuda.nvrtc import compile_cubin

        device = cupy.cuda.Device()
        if device.id not in self._functions:
            device.synchronize()  # Which creates the context that a module is loaded into.
            module = cupy.cuda.Module()
            module.load(compile_cubin(self.program.source, f"sm_{device.compute_capability}"))
            self._functions[device.id] = module.get_function(ENTRY)
        return self._functions[device.id]

    def __call__(self, *inputs: Any) -> list[Any]:
        import cupy

        node, op, messages = self.node, self.node.op, self.program.messages
        arrays = [cupy.asarray(x, var.dtype) for x, var in zip(inputs, node.inputs, strict=True)]
        shape = op.runtime_shape(node, arrays)
        blocks = blocks_for(math.prod(shape))
        outputs = [
            cupy.empty(blocks, "float64") if summed else cupy.empty(shape, var.dtype)
            for var, summed in zip(node.outputs, op.summed, strict=True)
        ]
        if blocks:
            failure = cupy.zeros((), "int32") if messages else None
            numbers = arguments(
                node,
                0 if failure is None else failure.data.ptr,
                shape,
                [(array.data.ptr, array) for array in arrays],
                [array.data.ptr for array in outputs],
            )
            self._function()((blocks,), (BLOCK,), tuple(map(np.int64, numbers)))
            if failure is not None and (number := int(failure)):
                raise RuntimeError(messages[number - 1])
        return [
            array.sum().astype(var.dtype) if summed else array
            for array, var, summed in zip(outputs, node.outputs, op.summed, strict=True)
        ]


def launcher(node: Apply) -> Launcher:
    return _launcher(node.op, tuple(var.type for var in node.inputs))


@lru_cache(maxsize=256)
def _launcher(op: CudaKernel, types: tuple[Any, ...]) -> Launcher:
    return Launcher(op.make_node(*(kind() for kind in types)))
