"""Run the CUDA kernels of loops along an axis without a GPU, on emulated warps and blocks."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from scalarscan.ops.axis import AxisKernel
from scalarscan.targets.cuda.axis_launch import AxisLaunch
from scalarscan.targets.cuda.axis_plan import VECTOR_BYTES
from scalarscan.targets.cuda.axis_source import AxisSource
from scalarscan.targets.cuda.nvrtc import compile_cubin

MULTIPROCESSORS = 2
SHIM = Path(__file__).with_name("warps_on_host.h")
CALL = "static void call_kernel() { scalarscan_kernel(*(const Arguments*)packed_arguments); }"


@cache
def load(source):
    assert compile_cubin(source, "sm_90").startswith(b"\x7fELF")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"
        flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-ffp-contract=off"]
        flags.append("-fno-gnu-unique")  # Or all kernels would share the first one's arrays.
        command = ["g++", "-xc++", *flags, "-include", SHIM, "-", "-o", library]
        subprocess.run(command, input=source + CALL, text=True, check=True)
        return ctypes.CDLL(str(library))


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
            library = load(launch.text(is_aligned=is_aligned))
            library.launch(blocks, launch.plan.threads, ctypes.c_void_p(arguments.ctypes.data))
        if failure:
            raise RuntimeError(source.messages[failure - 1])
        for cell, array, var, summed in zip(
            storage, outputs, node.outputs, self.summed, strict=True
        ):
            cell[0] = np.asarray(array.sum(), var.dtype) if summed else array


def lower(fgraph, node):
    return HostAxisKernel.like(node.op).make_node(*node.inputs).outputs
