"""Run the CUDA kernels of loops along an axis without a GPU, on emulated warps and blocks."""

import ctypes
from pathlib import Path

import numpy as np

from scalarscan.ops.axis import AxisKernel
from scalarscan.targets.cuda.axis_launch import AxisLaunch
from scalarscan.targets.cuda.axis_plan import VECTOR_BYTES
from scalarscan.targets.cuda.axis_source import AxisSource
from tests.host_compiler import host_library

MULTIPROCESSORS = 2
SHIM = Path(__file__).with_name("warps_on_host.h").read_text()
CALL = "static void call_kernel() { scalarscan_kernel(*(const Arguments*)packed_arguments); }"


class HostAxisKernel(AxisKernel):
    def prepare_node(self, node, storage_map, compute_map, impl):
        node.tag.source = AxisSource(node)

    def perform(self, node, inputs, storage):
        source, inputs = node.tag.source, [np.asarray(x) for x in inputs]
        launch = AxisLaunch(node, source, inputs, MULTIPROCESSORS)
        outputs = [np.full(shape, 77, dtype) for shape, dtype in launch.buffers]
        failure = np.zeros((), "int32")
        workspace = np.full(launch.workspace_bytes, 0 if launch.needs_zeros else 77, "uint8")
        addresses = np.add([x.ctypes.data for x in (*inputs, *outputs)], launch.offsets)
        is_aligned = not any(x.ctypes.data % VECTOR_BYTES for x in (*inputs, *outputs))
        for is_second, blocks in enumerate(launch.launches):
            extra = failure.ctypes.data, workspace.ctypes.data, is_second
            arguments = np.array([*addresses, *extra, *launch.layout], "int64")
            library = host_library(launch.text(is_aligned=is_aligned), before=SHIM, after=CALL)
            library.launch(blocks, launch.plan.threads, ctypes.c_void_p(arguments.ctypes.data))
        if failure:
            raise RuntimeError(source.messages[failure - 1])
        for cell, array, var, summed in zip(
            storage, outputs, node.outputs, self.summed, strict=True
        ):
            cell[0] = np.asarray(array.sum(), var.dtype) if summed else array


def lower(fgraph, node):
    return HostAxisKernel.like(node.op).make_node(*node.inputs).outputs
