"""The `__global__` function of a kernel: one thread for each element, in a grid-stride loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from scalarscan._compat import Apply, Graph, Variable, ps
from scalarscan.ops.dataflow import per_element
from scalarscan.ops.graph import captured
from scalarscan.ops.kernel import is_uniform
from scalarscan.targets.cuda.regroup import MAX_ROUNDS, sorter_source, sorting_key
from scalarscan.targets.cuda.source import C_TYPES, PRELUDE, Writer, literal
from scalarscan.targets.maths import PORTABLE
from scalarscan.targets.maths.instructions import library
from scalarscan.targets.maths.legalize import legalize

ENTRY = "scalarscan_kernel"
TOTALS = "scalarscan_totals"
BLOCK = 128
#: Enough blocks to balance uneven loops over any GPU; a thread beyond that takes more elements.
MAX_BLOCKS = 16384
#: Enough tiles to fill a large GPU.
MIN_TILES = 1024

_IN_CUDA_LIBRARY = {
    ps.Erfinv: "erfinv", ps.Erfcinv: "erfcinv", ps.J0: "j0", ps.J1: "j1",
    ps.I0: "cyl_bessel_i0", ps.I1: "cyl_bessel_i1",
}  # fmt: skip
DEFINITIONS = PORTABLE | {op: library(name) for op, name in _IN_CUDA_LIBRARY.items()}


@dataclass(frozen=True)
class Program:
    """C++ that defines the kernel `ENTRY`.

    Its parameters are 8 bytes each: the address of each input; the bits of each input that has one
    element, which are read if its address is 0; the address of each output; that of an int for
    the number of a failed check's message; the length of a tile; and the `layout`.

    A summed output is one float64 for each block. `TOTALS` adds those up, in one block. It takes
    their number, the address of each summed output, and the address of each total.
    """

    source: str
    messages: tuple[str, ...]
    is_sorted: bool

    def tile_for(self, size: int) -> int:
        """How many elements a block takes at a time. Longer tiles sort better, but are fewer."""
        rounds = min(-(-size // (BLOCK * MIN_TILES)), MAX_ROUNDS) if self.is_sorted else 1
        return BLOCK * max(rounds, 1)

    def blocks_for(self, size: int) -> int:
        return min(-(-size // self.tile_for(size)), MAX_BLOCKS)


def generate(node: Apply) -> Program:
    op = node.op
    inputs_vary = tuple(not is_uniform(var) for var in node.inputs)
    graph = legalize(op.fgraph, DEFINITIONS)
    key = sorting_key(op.fgraph, inputs_vary)
    sums = [j for j, summed in enumerate(op.summed) if summed]
    writer = Writer()

    def for_each(body: Graph) -> Callable[[], list[str]]:
        """Write the work that all elements share; the result writes that of element `at`."""
        varying, needed = per_element(body, inputs_vary), set(captured(body.outputs, ()))
        names: dict[Variable, str] = {}

        def emit(*, for_each_element: bool) -> None:
            for i, var in enumerate(body.inputs):
                if var in needed and (var in varying) == for_each_element:
                    names[var] = writer.declare(var.dtype, _element(i, node.inputs[i]))
            for inner in body.toposort():
                if varying.isdisjoint(inner.inputs) != for_each_element:
                    operands = [names.get(x) or literal(x) for x in inner.inputs]
                    names.update(zip(inner.outputs, writer.visit(inner, operands), strict=True))

        def element() -> list[str]:
            _unravel(writer, op.ndim)
            emit(for_each_element=True)
            return [names.get(var) or literal(var) for var in body.outputs]

        emit(for_each_element=False)
        return element

    def store(values: list[str]) -> None:
        for j, value in enumerate(values):
            writer.line(f"sum{j} += {value};" if j in sums else f"y{j}[at] = {value};")

    with writer.block(f'extern "C" __global__ void {ENTRY}({", ".join(_parameters(node))})'):
        element = for_each(graph)
        for j in sums:
            writer.line(f"double sum{j} = 0;")
        if key is None:
            writer.line("const long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x;")
            writer.line("const long long stride = (long long)gridDim.x * blockDim.x;")
            with writer.block("for (long long at = first; at < size; at += stride)"):
                store(element())
        else:
            with _sorted_tiles(writer, for_each(legalize(key, DEFINITIONS))):
                store(element())
        for j in sums:
            writer.line(f"store_block_sum<{BLOCK}>(sum{j}, y{j} + blockIdx.x);")
    if sums:
        _write_totals(writer, {j: node.outputs[j].dtype for j in sums})
    helpers = PRELUDE + ("" if key is None else sorter_source(BLOCK))
    source = helpers + "\n".join(writer.lines) + "\n"
    return Program(source, tuple(writer.messages), is_sorted=key is not None)


@contextmanager
def _sorted_tiles(writer: Writer, key: Callable[[], list[str]]) -> Iterator[None]:
    """A loop over the elements `at`, in which each block takes a tile in the order of `key`."""
    tiles = "for (long long first = blockIdx.x * tile; first < size; first += gridDim.x * tile)"
    with writer.block(tiles):
        writer.line("const int n = size - first < tile ? size - first : tile;")
        with writer.block("const unsigned short* order = sort_tile(n, [&](int i)"):
            writer.line("const long long at = first + i;")
            writer.line(f"return {key()[0]};")
        writer.line(");")
        with writer.block("for (int i = threadIdx.x; i < n; i += blockDim.x)"):
            writer.line("const long long at = first + order[i];")
            yield


def _write_totals(writer: Writer, dtypes: dict[int, str]) -> None:
    parameters = ["long long size", *(f"const double* y{j}" for j in dtypes)]
    parameters += [f"{C_TYPES[dtype]}* total{j}" for j, dtype in dtypes.items()]
    with writer.block(f'extern "C" __global__ void {TOTALS}({", ".join(parameters)})'):
        for j in dtypes:
            writer.line(f"double sum{j} = 0;")
        with writer.block("for (int at = threadIdx.x; at < size; at += blockDim.x)"):
            for j in dtypes:
                writer.line(f"sum{j} += y{j}[at];")
        for j in dtypes:
            writer.line(f"store_block_sum<{BLOCK}>(sum{j}, total{j});")


def _parameters(node: Apply) -> list[str]:
    axes, inputs = range(node.op.ndim), list(enumerate(node.inputs))
    parameters = [f"const char* __restrict__ x{i}" for i, _ in inputs]
    parameters += [f"long long x{i}_bits" for i, var in inputs if is_uniform(var)]
    for j, (var, summed) in enumerate(zip(node.outputs, node.op.summed, strict=True)):
        parameters.append(f"{'double' if summed else C_TYPES[var.dtype]}* __restrict__ y{j}")
    parameters += ["int* failure", "long long tile", "long long size", "long long dense"]
    parameters += [f"long long length{axis}" for axis in axes]
    parameters += [f"long long x{i}_{a}" for i, var in inputs if not is_uniform(var) for a in axes]
    return parameters


def layout(node: Apply, shape: tuple[int, ...], arrays: Sequence[Any]) -> list[int]:
    """The number of elements, whether all are dense in C order, the shape, and strides in bytes."""
    varying = [x for x, var in zip(arrays, node.inputs, strict=True) if not is_uniform(var)]
    dense = all(x.shape == shape and x.flags.c_contiguous for x in varying)
    return [math.prod(shape), dense, *shape, *(stride for x in varying for stride in x.strides)]


def bits_of(scalar: Any) -> int:
    """A host array of one element, as a parameter."""
    return int.from_bytes(scalar.tobytes(), "little", signed=True)


def _unravel(writer: Writer, ndim: int) -> None:
    """Declare the element's index on each axis. Dense inputs spare its divisions."""
    for axis in range(ndim):
        writer.line(f"long long at{axis} = at;")
    if ndim > 1:
        with writer.block("if (!dense)"):
            for axis in range(ndim - 1, 0, -1):
                writer.line(f"at{axis - 1} = at{axis} / length{axis};")
                writer.line(f"at{axis} -= at{axis - 1} * length{axis};")


def _element(i: int, var: Variable) -> str:
    kind = C_TYPES[var.dtype]
    if is_uniform(var):
        return f"x{i} ? *(const {kind}*)x{i} : bit_cast<{kind}>(x{i}_bits)"
    axes = [axis for axis, broadcast in enumerate(var.type.broadcastable) if not broadcast]
    strided = " + ".join(f"at{axis} * x{i}_{axis}" for axis in axes)
    return f"*(const {kind}*)(x{i} + (dense ? at * (long long)sizeof({kind}) : {strided}))"
