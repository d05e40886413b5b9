"""The `__global__` function of a kernel: one thread for each element, in a grid-stride loop."""

import math
from dataclasses import dataclass

from scalarscan._compat import Apply, Variable, ps
from scalarscan.ops.graph import captured
from scalarscan.ops.kernel import is_uniform
from scalarscan.targets.cuda.source import C_TYPES, PRELUDE, Writer, literal
from scalarscan.targets.legalize import legalize
from scalarscan.targets.maths import PORTABLE
from scalarscan.targets.maths.instructions import library
from scalarscan.targets.uniform import per_element

ENTRY = "scalarscan_kernel"
BLOCK = 128
#: Enough blocks to balance uneven loops over any GPU; a thread beyond that takes more elements.
MAX_BLOCKS = 16384

_IN_CUDA_LIBRARY = {
    ps.Erfinv: "erfinv", ps.Erfcinv: "erfcinv", ps.J0: "j0", ps.J1: "j1",
    ps.I0: "cyl_bessel_i0", ps.I1: "cyl_bessel_i1",
}  # fmt: skip
_DEFINITIONS = PORTABLE | {op: library(name) for op, name in _IN_CUDA_LIBRARY.items()}


@dataclass(frozen=True)
class Program:
    """C++ that defines the kernel `ENTRY`.

    Its parameters are 8 bytes each: the address of an int for the number of a failed check's
    message; the number of elements; whether every input that varies is dense in C order; the
    shape; for each input its address and its strides in bytes; and the address of each output.
    A summed output is one float64 for each block, which the caller adds up.
    """

    source: str
    messages: tuple[str, ...]


def blocks_for(size: int) -> int:
    return min(-(-size // BLOCK), MAX_BLOCKS)


def generate(node: Apply) -> Program:
    op = node.op
    graph = legalize(op.fgraph, _DEFINITIONS)
    varying = per_element(graph, tuple(not is_uniform(var) for var in node.inputs))
    needed = set(captured(graph.outputs, ()))
    writer = Writer()
    names: dict[Variable, str] = {}

    def emit(*, for_each_element: bool) -> None:
        for i, var in enumerate(graph.inputs):
            if var in needed and (var in varying) == for_each_element:
                address = f"x{i} + ({_offset(i, node.inputs[i])})"
                names[var] = writer.declare(var.dtype, f"*(const {C_TYPES[var.dtype]}*)({address})")
        for inner in graph.toposort():
            if varying.isdisjoint(inner.inputs) != for_each_element:
                results = writer.visit(inner, [names.get(x) or literal(x) for x in inner.inputs])
                names.update(zip(inner.outputs, results, strict=True))

    with writer.block(f'extern "C" __global__ void {ENTRY}({", ".join(_parameters(node))})'):
        emit(for_each_element=False)
        sums = [j for j, summed in enumerate(op.summed) if summed]
        for j in sums:
            writer.line(f"double sum{j} = 0;")
        writer.line("const long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x;")
        writer.line("const long long stride = (long long)gridDim.x * blockDim.x;")
        with writer.block("for (long long at = first; at < size; at += stride)"):
            _unravel(writer, op.ndim)
            emit(for_each_element=True)
            for j, var in enumerate(graph.outputs):
                value = names.get(var) or literal(var)
                writer.line(f"sum{j} += {value};" if j in sums else f"y{j}[at] = {value};")
        for j in sums:
            writer.line(f"store_block_sum(sum{j}, y{j});")
    return Program(PRELUDE + _BLOCK_SUM + "\n".join(writer.lines) + "\n", tuple(writer.messages))


#: A fixed tree and no atomics, so that a sum has the same bits in every run.
_BLOCK_SUM = f"""\
__device__ inline void store_block_sum(double term, double* sums) {{
  __shared__ double terms[{BLOCK}];
  terms[threadIdx.x] = term;
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {{
    __syncthreads();
    if (threadIdx.x < half) terms[threadIdx.x] += terms[threadIdx.x + half];
  }}
  if (threadIdx.x == 0) sums[blockIdx.x] = terms[0];
  __syncthreads();
}}
"""


def _parameters(node: Apply) -> list[str]:
    axes = range(node.op.ndim)
    parameters = ["int* failure", "long long size", "long long dense"]
    parameters += [f"long long length{axis}" for axis in axes]
    for i in range(len(node.inputs)):
        parameters += [f"const char* __restrict__ x{i}", *(f"long long x{i}_{a}" for a in axes)]
    for j, (var, summed) in enumerate(zip(node.outputs, node.op.summed, strict=True)):
        parameters.append(f"{'double' if summed else C_TYPES[var.dtype]}* __restrict__ y{j}")
    return parameters


def _unravel(writer: Writer, ndim: int) -> None:
    """Declare the element's index on each axis. Dense inputs spare its divisions."""
    for axis in range(ndim):
        writer.line(f"long long at{axis} = at;")
    if ndim > 1:
        with writer.block("if (!dense)"):
            for axis in range(ndim - 1, 0, -1):
                writer.line(f"at{axis - 1} = at{axis} / length{axis};")
                writer.line(f"at{axis} -= at{axis - 1} * length{axis};")


def _offset(i: int, var: Variable) -> str:
    if is_uniform(var):
        return "0"
    axes = [axis for axis, broadcast in enumerate(var.type.broadcastable) if not broadcast]
    strided = " + ".join(f"at{axis} * x{i}_{axis}" for axis in axes)
    return f"dense ? at * (long long)sizeof({C_TYPES[var.dtype]}) : {strided}"


def arguments(
    node: Apply, failure: int, shape: tuple[int, ...], inputs: list, outputs: list[int]
) -> list[int]:
    """The parameters of `Program`, from addresses and from ``(address, array)`` inputs."""
    dense = all(
        is_uniform(var) or (array.shape == shape and array.flags.c_contiguous)
        for var, (_, array) in zip(node.inputs, inputs, strict=True)
    )
    described = [number for address, array in inputs for number in (address, *array.strides)]
    return [failure, math.prod(shape), dense, *shape, *described, *outputs]
