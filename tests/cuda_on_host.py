"""Test the CUDA target without a GPU.

Each kernel's source is compiled to a cubin by NVRTC, then by g++ for the host, where a few blocks
of one thread each run it.
"""

import ctypes
import math
from itertools import compress

import numpy as np

import scalarscan as ss
from scalarscan.ops.kernel import Kernel, is_uniform
from scalarscan.rewrites.kernels import is_open, is_open_axis_kernel, replace_kernels
from scalarscan.targets.cuda.program import ENTRY, bits_of, generate, layout
from tests import cuda_axis_on_host
from tests.host_compiler import host_library

BLOCKS = 3
SHIM = f"""
#include <math.h>
#include <string.h>
#define __device__
#define __global__
#define __shared__ static
#define __popc __builtin_popcount
struct Index {{ unsigned x; }};
static const Index threadIdx{{0}}, blockDim{{1}};
static Index blockIdx, gridDim{{{BLOCKS}}};
extern "C" void set_grid(unsigned x) {{ gridDim.x = x; }}
extern "C" void set_block(unsigned x) {{ blockIdx.x = x; }}
static void __syncthreads() {{}}
static void __syncwarp() {{}}
static unsigned __match_any_sync(unsigned, int) {{ return 1; }}
static void atomicMax(int* at, int value) {{ if (value > *at) *at = value; }}
"""


def load(source):
    return host_library(source, before=SHIM)


class HostKernel(Kernel):
    def prepare_node(self, node, storage_map, compute_map, impl):
        node.tag.program = generate(node)

    def perform(self, node, inputs, storage):
        program, inputs = node.tag.program, [np.asarray(x) for x in inputs]
        shape = self.runtime_shape(node, inputs)
        outputs = [
            np.zeros(BLOCKS) if summed else np.empty(shape, var.dtype)
            for var, summed in zip(node.outputs, self.summed, strict=True)
        ]
        failure = np.zeros((), "int32")
        by_value = [is_uniform(var) for var in node.inputs]
        numbers = [
            *(0 if small else x.ctypes.data for x, small in zip(inputs, by_value, strict=True)),
            *map(bits_of, compress(inputs, by_value)),
            *(array.ctypes.data for array in (*outputs, failure)),
            program.tile_for(math.prod(shape)),
            *layout(node, shape, inputs),
        ]
        library = load(program.source)
        for block in range(BLOCKS if np.prod(shape) else 0):
            library.set_block(block)
            library[ENTRY](*map(ctypes.c_int64, numbers))
        if failure:
            raise RuntimeError(program.messages[failure - 1])
        for cell, array, var, summed in zip(
            storage, outputs, node.outputs, self.summed, strict=True
        ):
            cell[0] = np.asarray(array.sum(), var.dtype) if summed else array


def lower(fgraph, node):
    if is_open_axis_kernel(node):
        return cuda_axis_on_host.lower(fgraph, node)
    return HostKernel.like(node.op).make_node(*node.inputs).outputs


MODE = (
    ss.mode("scan")
    .excluding("scalarscan_scan")
    .including("scalarscan_axis_fuse")
    .register((replace_kernels(lower, is_open), 47.5))
)
