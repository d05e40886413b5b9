"""Test the CUDA target without a GPU: each kernel is launched on the stand-in for CuPy."""

import threading

import numpy as np

import scalarscan as ss
from scalarscan.rewrites.kernels import for_each_kernel
from scalarscan.targets.cuda.dispatch import Place, device_function, operand_places
from scalarscan.targets.cuda.kernel import CudaKernel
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


MODE = (
    ss.mode("scan")
    .excluding("scalarscan_scan")
    .including("scalarscan_axis_fuse")
    .register((for_each_kernel(lambda fgraph, node: HostKernel.lower(node)), 47.5))
)
