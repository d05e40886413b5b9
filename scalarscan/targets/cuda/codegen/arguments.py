"""The one argument that every kernel takes: as a struct in C++, and as the numbers that fill it.

Each field is 8 bytes. In order, they are:

- `data`: the address of each input and output.
- `bits`: each uniform input by value, which is read if its address is 0.
- `failure`: the address of an int that receives the number of a failed check's message.
- `workspace`: memory for a kernel's blocks to pass results to each other.
- `block_sums`: for each total, a float64 from each of the `n_blocks` blocks. `TOTALS` adds them up.
- `launch`: the number of this launch, for a kernel that takes several.
- The `numbers` of the kernel's `LaunchConfig`.
- `shape`, and the strides in bytes of each array that has any. An axis of steps comes first.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scalarscan.kernel.access import Access, Write
from scalarscan.targets.cuda.codegen.source import C_TYPES, Writer

ENTRY, TOTALS = "scalarscan_kernel", "scalarscan_totals"
TOTALS_THREADS = 128


def uniform_inputs(access: Access) -> list[int]:
    return [i for i, read in enumerate(access.reads) if read.is_uniform]


def strided_arrays(access: Access) -> list[int]:
    """The positions of the arrays that have strides, counting the inputs and then the outputs."""
    inputs = (not read.is_uniform for read in access.reads)
    outputs = (write is not Write.TOTAL for write in access.writes)
    return [i for i, has_strides in enumerate([*inputs, *outputs]) if has_strides and access.ndim]


def declare_arguments(writer: Writer, access: Access, names: Sequence[str]) -> None:
    """Write `Arguments`, with `names` for the `LaunchConfig` numbers, and the kernel `TOTALS`."""
    n_inputs = len(access.reads)
    numbers = ["n_blocks", "launch", *names, *[f"shape[{access.ndim}]"] * (access.ndim > 0)]
    numbers += [f"strides{i}[{access.ndim}]" for i in strided_arrays(access)]
    with writer.braces("struct Arguments", ";"):
        writer.line(f"char* data[{n_inputs + len(access.writes)}];")
        for i in uniform_inputs(access):
            writer.line(f"long long bits{i};")
        writer.line("int* failure; char* workspace; double* block_sums;")
        writer.line(f"long long {', '.join(numbers)};")
    if not access.totals:
        return
    with writer.braces(f'extern "C" __global__ void {TOTALS}(const Arguments arguments)'):
        for j in access.totals:
            writer.line(f"double sum{j} = 0;")
        loop = "for (long long at = threadIdx.x; at < arguments.n_blocks; at += blockDim.x)"
        with writer.braces(loop):
            for j in access.totals:
                writer.line(f"sum{j} += {block_sums(access, j)}[at];")
        for j in access.totals:
            total = f"({C_TYPES[access.dtypes[j]]}*)arguments.data[{n_inputs + j}]"
            writer.line(f"store_block_sum<{TOTALS_THREADS}>(sum{j}, {total});")


def block_sums(access: Access, j: int) -> str:
    """The C++ for where the blocks leave their terms of output `j`."""
    return f"(arguments.block_sums + {access.totals.index(j)} * arguments.n_blocks)"


def uniform_value(access: Access, i: int) -> str:
    """The C++ for the only element of input `i`."""
    kind, address = C_TYPES[access.reads[i].dtype], f"arguments.data[{i}]"
    return f"({address} ? *(const {kind}*){address} : bit_cast<{kind}>(arguments.bits{i}))"


def bits_of(scalar: Any, dtype: str) -> int:
    """The bits of a host array of one element, as the value of an 8-byte field."""
    return int.from_bytes(np.asarray(scalar, dtype).tobytes(), "little", signed=True)


class Layout:
    """The shapes, strides and offsets of all the arrays of a call, worked out from its inputs.

    Attributes
    ----------
    outputs
        The shape and dtype of each output, which is in C order.
    shape, strides
        As in `Arguments`, but before any reversal. A stride is 0 along an axis of length 1.
    offsets
        For each input and output, the bytes from its address to its first step.
    numbers
        The last fields of `Arguments`.
    """

    def __init__(self, access: Access, inputs: Sequence[Any]) -> None:
        shape = access.shape([x.shape for x in inputs], 1)
        shapes = access.output_shapes([x.shape for x in inputs], 1)
        self.outputs = list(zip(shapes, map(np.dtype, access.dtypes), strict=True))
        arrays = [(x.shape, x.strides) for x in inputs] + [
            (each, [dtype.itemsize * math.prod(each[axis + 1 :]) for axis in range(len(each))])
            for each, dtype in self.outputs
        ]
        order = sorted(range(access.ndim), key=lambda axis: axis != access.axis)
        self.shape = [shape[axis] for axis in order]
        self.strides = {
            i: [0 if arrays[i][0][axis] == 1 else arrays[i][1][axis] for axis in order]
            for i in strided_arrays(access)
        }
        self.offsets, self.numbers = [0] * len(arrays), list(self.shape)
        for i, (first, *rest) in self.strides.items():
            if access.reverse:
                self.offsets[i], first = max(self.shape[0] - 1, 0) * first, -first
            self.numbers += [first, *rest]


@dataclass(frozen=True)
class LaunchConfig:
    """How the threads of the GPU share out one `Layout`."""

    #: Returns the C++, given whether every input's address is aligned for vector loads.
    source: Callable[[bool], str]
    threads: int
    #: The number of blocks in each launch. The first launch gives the terms of the totals.
    launches: list[int]
    #: The values of the kernel's own fields in `Arguments`.
    numbers: list[int]
    workspace_bytes: int = 0
    needs_zeros: bool = False


class Program(ABC):
    """The generated code of a kernel, for inputs of any shapes and strides."""

    access: Access
    messages: tuple[str, ...]

    @abstractmethod
    def configure(self, layout: Layout, multiprocessors: int) -> LaunchConfig: ...

    @abstractmethod
    def describe(self) -> tuple[str, list[str]]:
        """How the kernel runs, and what in it is slow."""
