"""Test the CUDA target without a GPU: each kernel is launched on the stand-in for CuPy."""

import threading

import numpy as np

import scalarscan as ss
from scalarscan.rewrites.kernels import for_each_kernel, is_open
from scalarscan.targets.cuda.dispatch import Place, device_function, operand_places
from scalarscan.targets.cuda.kernel import CudaKernel
from scalarscan.targets.cuda.routine import CudaRoutine
from tests import cupy_on_host

_INSTALLING = threading.Lock()


class HostKernel(CudaKernel):
    def prepare_node(self, node, storage_map, compute_map, impl):
        self.compiled(node)

    def perform(self, node, inputs, storage):
        # Arrays keep their strides, and scalars go by value.
        arrays = [
            np.asarray(x) if place is Place.EITHER else cupy_on_host.wrap(x)
            for x, place in zip(inputs, operand_places(self, node), strict=True)
        ]
        with _INSTALLING, cupy_on_host.installed():
            outputs = device_function(self, node)(*arrays)
        for cell, array in zip(storage, outputs, strict=True):
            cell[0] = array.get()


class HostRoutine(CudaRoutine):
    def perform(self, node, inputs, storage):
        with _INSTALLING, cupy_on_host.installed():
            super().perform(node, inputs, storage)


def _on_host(fgraph, node):
    if isinstance(node.op, CudaRoutine):
        return HostRoutine(node.op.graph).make_node(*node.inputs).outputs
    return HostKernel.lower(node) if is_open(node) else None


MODE = (
    ss.mode("scan")
    .excluding("scalarscan_scan")
    .including("scalarscan_axis_fuse", "scalarscan_cuda_arrays")
    .register((for_each_kernel(_on_host, lambda node: True), 47.5))
)
