"""`CudaKernel`, and its launch."""

import math
from functools import partial
from typing import Any

import numpy as np
from pytensor.compile import optdb

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.ops.kernel import is_uniform
from scalarscan.rewrites.kernels import replace_kernels
from scalarscan.targets import scan
from scalarscan.targets.cuda.base import CudaOp, raise_failure
from scalarscan.targets.cuda.dispatch import Place, operand_places
from scalarscan.targets.cuda.program import (
    BLOCK,
    ENTRY,
    TOTALS,
    Program,
    bits_of,
    generate,
    layout,
)
from scalarscan.targets.cuda.regroup import sorting_key
from scalarscan.targets.cuda.rewrites import fuse_device_scalars, is_shape_arithmetic
from scalarscan.targets.cuda.runtime import DeviceFunction, bind_launch, load, planned


class CudaKernel(CudaOp):
    def launcher(self, node: Apply) -> DeviceFunction:
        program = generate(node)
        load(program.source, ENTRY)  # So that compiling is not left to the first call.
        return planned(partial(_plan, node, program))

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        key = sorting_key(self.fgraph, tuple(not is_uniform(var) for var in node.inputs))
        return f"cuda, {BLOCK} threads in a block{'' if key is None else ', sorted by branch'}", []


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    if is_shape_arithmetic(node):
        return scan.lower(fgraph, node)
    return _lower_to_device(fgraph, node)


def _lower_to_device(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return CudaKernel.like(node.op).make_node(*node.inputs).outputs


# Late, since it must see where every other node will run.
optdb.register(
    "scalarscan_cuda_scalars", fuse_device_scalars(replace_kernels(_lower_to_device)), position=99
)


@operand_places.register(CudaKernel)
def _scalars_go_by_value(op: CudaKernel, node: Apply) -> list[Place]:
    return [Place.EITHER if is_uniform(var) else Place.DEVICE for var in node.inputs]


def _plan(node: Apply, program: Program, *examples: Any) -> DeviceFunction:
    """All that depends only on shapes and strides is worked out here, once."""
    import cupy

    new = cupy.ndarray
    shape = node.op.runtime_shape(node, examples)
    size = math.prod(shape)
    blocks, fixed = (
        program.blocks_for(size),
        [program.tile_for(size), *layout(node, shape, examples)],
    )
    scalars = [(i, var.dtype) for i, var in enumerate(node.inputs) if is_uniform(var)]
    sums = [(j, np.dtype(var.dtype)) for j, var in enumerate(node.outputs) if node.op.summed[j]]
    buffers = [
        ((blocks,), np.dtype("float64")) if summed else (shape, np.dtype(var.dtype))
        for var, summed in zip(node.outputs, node.op.summed, strict=True)
    ]
    n_parameters = len(examples) + len(scalars) + len(buffers) + 1 + len(fixed)
    launch = bind_launch(load(program.source, ENTRY), blocks, BLOCK, n_parameters)
    if sums:
        add_up = bind_launch(load(program.source, TOTALS), 1, BLOCK, 1 + 2 * len(sums))

    def run(*inputs: Any) -> list[Any]:
        numbers = [x.data.ptr if type(x) is new else 0 for x in inputs]
        for i, dtype in scalars:
            numbers.append(0 if numbers[i] else bits_of(np.asarray(inputs[i], dtype)))
        outputs = [new(*buffer) for buffer in buffers]
        numbers += [y.data.ptr for y in outputs]
        if blocks and program.messages:
            failure = cupy.zeros((), "int32")
            launch(*numbers, failure.data.ptr, *fixed)
            raise_failure(failure, program.messages)
        elif blocks:
            launch(*numbers, 0, *fixed)
        if sums:
            parts = [outputs[j] for j, _ in sums]
            for j, dtype in sums:
                outputs[j] = new((), dtype)
            add_up(blocks, *[y.data.ptr for y in parts], *[outputs[j].data.ptr for j, _ in sums])
        return outputs

    return run
