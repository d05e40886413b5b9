"""The one argument that every kernel takes: as a struct in C++, and as the numbers that fill it.

Each field is 8 bytes. In order, they are:

- `data`: the address of each input and output.
- `bits`: each uniform input by value, which is read if its address is 0.
- `failure`: the address of an int that receives the number of a failed check's error.
- `workspace`: memory for a kernel's blocks to pass results to each other.
- `block_sums`: for each total, and then each entry of the scatters, a float64 from each of the
  `n_blocks` blocks. `TOTALS` adds them up.
- `launch`: the number of this launch, for a kernel that takes several.
- The `numbers` of the kernel's `LaunchConfig`.
- `shape`, and the strides in bytes of each array that has any. An axis of steps comes first.
- The shape and the strides of each table.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scalarscan.kernel.access import Access
from scalarscan.targets.cuda.codegen.source import C_TYPES, Writer

ENTRY, TOTALS = "scalarscan_kernel", "scalarscan_totals"
TOTALS_THREADS = 128


def uniform_inputs(access: Access) -> list[int]:
    return [i for i, read in enumerate(access.reads) if read.is_uniform and not read.table_ndim]


def tables(access: Access) -> dict[int, int]:
    """The position of each input that is a table, and its number of dimensions."""
    return {i: read.table_ndim for i, read in enumerate(access.reads) if read.table_ndim}


def scatter_fields(access: Access) -> list[str]:
    """The number of entries that warps sum, and which of those belong to each scatter."""
    places = [f"{name}{j}" for j, _ in access.scatters for name in ("start", "n_entries")]
    return ["n_entries", *places] if places else []


def strided_arrays(access: Access) -> list[int]:
    """The positions of the arrays that have strides, counting the inputs and then the outputs."""
    inputs = (not read.is_uniform for read in access.reads)
    outputs = (not write.is_sum for write in access.writes)
    return [i for i, has_strides in enumerate([*inputs, *outputs]) if has_strides and access.ndim]


def declare_arguments(writer: Writer, access: Access, names: Sequence[str]) -> None:
    """Write `Arguments`, with `names` for the `LaunchConfig` numbers, and the kernel `TOTALS`."""
    n_inputs = len(access.reads)
    numbers = ["n_blocks", "launch", *names, *[f"shape[{access.ndim}]"] * (access.ndim > 0)]
    numbers += [f"strides{i}[{access.ndim}]" for i in strided_arrays(access)]
    numbers += [f"table{i}[{2 * ndim}]" for i, ndim in tables(access).items()]
    with writer.braces("struct Arguments", ";"):
        writer.line(f"char* data[{n_inputs + len(access.writes)}];")
        for i in uniform_inputs(access):
            writer.line(f"long long bits{i};")
        writer.line("int* failure; char* workspace; double* block_sums;")
        writer.line(f"long long {', '.join(numbers)};")
    if any(write.is_sum for write in access.writes):
        with writer.braces(f'extern "C" __global__ void {TOTALS}(const Arguments arguments)'):
            _write_totals(writer, access)


def _write_totals(writer: Writer, access: Access) -> None:
    """Each block adds up a row of `block_sums` at a time, and stores it in its output."""
    n_totals = len(access.totals)
    places = {j: (str(row), "1") for row, j in enumerate(access.totals)}
    for j, _ in access.scatters:
        places[j] = f"({n_totals} + arguments.start{j})", f"arguments.n_entries{j}"
    n_rows = f"{n_totals}{' + arguments.n_entries' * bool(access.scatters)}"
    with writer.braces(f"for (long long row = blockIdx.x; row < {n_rows}; row += gridDim.x)"):
        writer.line("double sum = 0;")
        writer.line("for (long long at = threadIdx.x; at < arguments.n_blocks; at += blockDim.x)")
        writer.line("  sum += arguments.block_sums[row * arguments.n_blocks + at];")
        writer.line(f"store_block_sum<{TOTALS_THREADS}>(sum, &sum);")
        for j, (start, size) in places.items():
            output = f"(({C_TYPES[access.dtypes[j]]}*)arguments.data[{len(access.reads) + j}])"
            writer.line(f"if (threadIdx.x == 0 && row >= {start} && row < {start} + {size})")
            writer.line(f"  {output}[row - {start}] = sum;")


def block_sums(access: Access, j: int) -> str:
    """The C++ for where the blocks leave their terms of output `j`."""
    return f"(arguments.block_sums + {access.totals.index(j)} * arguments.n_blocks)"


def uniform_type(access: Access, i: int) -> str:
    read = access.reads[i]
    kind = C_TYPES[read.dtype]
    return f"Table<{kind}, {read.table_ndim}>" if read.table_ndim else kind


def uniform_value(access: Access, i: int) -> str:
    """The C++ for the only element of input `i`, or for the whole of a table."""
    kind, address = uniform_type(access, i), f"arguments.data[{i}]"
    if ndim := access.reads[i].table_ndim:
        numbers = ", ".join(f"arguments.table{i}[{k}]" for k in range(2 * ndim))
        return f"{kind}{{{address}, {numbers}}}"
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
        for i in tables(access):
            self.numbers += [*inputs[i].shape, *inputs[i].strides]


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    #: The most threads that a block of the kernel in a source can have, given their registers.
    most_threads: Callable[[str], int]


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
    #: The number of entries that warps sum, and the scatters whose terms are listed instead.
    n_entries: int = 0
    listed: tuple[int, ...] = ()


class Program(ABC):
    """The generated code of a kernel, for inputs of any shapes and strides."""

    access: Access
    errors: tuple[tuple[type[Exception], str], ...]
    #: For each scatter, the inputs that its positions are computed from.
    index_inputs: dict[int, list[int]]

    @abstractmethod
    def configure(self, layout: Layout, gpu: Gpu) -> LaunchConfig: ...

    @abstractmethod
    def describe(self) -> tuple[str, list[str]]:
        """How the kernel runs, and what in it is slow."""
