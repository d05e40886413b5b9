"""The kernel over elements: one thread for each, in a grid-stride loop."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate

import numpy as np

from scalarscan._compat import Graph, Variable
from scalarscan.kernel.access import Access, Write
from scalarscan.kernel.description import Kernel
from scalarscan.ops.dataflow import per_element
from scalarscan.ops.graph import captured, freeze
from scalarscan.targets.cuda.codegen.arguments import (
    ENTRY,
    Gpu,
    LaunchConfig,
    Layout,
    Program,
    block_sums,
    declare_arguments,
    scatter_fields,
    uniform_value,
)
from scalarscan.targets.cuda.codegen.sorting import KEY_BITS, sorting_key
from scalarscan.targets.cuda.codegen.source import (
    C_TYPES,
    DEFINITIONS,
    PRELUDE,
    Writer,
    constants,
    header,
    literal,
)
from scalarscan.targets.cuda.codegen.tuning import (
    BLOCK,
    MAX_BLOCKS,
    MAX_SHARED_ENTRIES,
    MAX_THREADS,
    MAX_TILE,
    NEARLY_FULL,
    THREADS_TO_FILL,
    WARP,
    copied_entries,
    scattering_warps,
    sorted_tile,
)
from scalarscan.targets.maths.legalize import legalize

WARPS = BLOCK // WARP


class ElementwiseProgram(Program):
    def __init__(self, kernel: Kernel) -> None:
        self.access = kernel.access
        key = sorting_key(kernel.graph, tuple(not read.is_uniform for read in self.access.reads))
        self.is_sorted = key is not None
        # Each warp of a kernel that scatters has a copy of the entries in shared memory.
        self.max_threads = MAX_THREADS if self.is_sorted and not self.access.scatters else BLOCK
        writer = Writer()
        fields = ["tile", "size", "dense", *scatter_fields(self.access)]
        declare_arguments(writer, self.access, fields)
        _write_kernel(writer, kernel, key)
        self.source = "\n".join([*self._helpers(), *writer.lines])
        self.errors, body = tuple(writer.errors), kernel.body
        self.index_inputs = {
            j: list(map(body.operands.index, captured(result.owner.inputs[:1], ())))
            for j, result in body.results_of(Write.SCATTER).items()
        }

    def _helpers(self) -> Iterator[str]:
        yield PRELUDE
        yield constants(max_threads=self.max_threads)
        if self.is_sorted:
            yield constants(keys=2**KEY_BITS, max_tile=MAX_TILE)
            yield header("sorting")
        if self.access.scatters:
            yield constants(warps=WARPS, max_shared_entries=MAX_SHARED_ENTRIES)
            yield header("scatter")

    def configure(self, layout: Layout, gpu: Gpu) -> LaunchConfig:
        size, reads = math.prod(layout.shape), self.access.reads
        source, threads, tile = self.source, BLOCK, BLOCK
        if self.is_sorted:
            resident = gpu.most_threads(source)
            # Fewer registers take a second compilation, which only a large call is worth.
            is_large = size > gpu.multiprocessors * MAX_TILE and self.max_threads == MAX_THREADS
            if is_large and NEARLY_FULL <= resident < THREADS_TO_FILL:
                bounds = f"__launch_bounds__({MAX_THREADS}, {THREADS_TO_FILL // MAX_THREADS})"
                source, resident = source.replace(ENTRY, f"{bounds} {ENTRY}"), THREADS_TO_FILL
            threads, tile = sorted_tile(size, self.max_threads, resident, gpu.multiprocessors)
        shape = layout.shape
        c_order = [math.prod(shape[axis + 1 :]) * (n != 1) for axis, n in enumerate(shape)]
        is_dense = all(
            strides == [np.dtype(reads[i].dtype).itemsize * n for n in c_order]
            for i, strides in layout.strides.items()
            if i < len(reads)
        )
        scatters = [j for j, _ in self.access.scatters]
        copied = copied_entries([math.prod(layout.outputs[j][0]) for j in scatters])
        *starts, n_entries = accumulate(copied, initial=0)
        places = [n for place in zip(starts, copied, strict=True) for n in place]
        most = scattering_warps(n_entries) // WARPS if n_entries else MAX_BLOCKS
        blocks = min(-(-size // tile), most)
        return LaunchConfig(
            lambda is_aligned: source,
            threads,
            [blocks] if size else [],
            [tile, size, is_dense, *([n_entries, *places] if scatters else [])],
            workspace_bytes=8 * blocks * WARPS * n_entries * (n_entries > MAX_SHARED_ENTRIES),
            n_entries=n_entries,
            listed=tuple(j for j, n in zip(scatters, copied, strict=True) if not n),
        )

    def describe(self) -> tuple[str, list[str]]:
        return "tiles sorted by branch" if self.is_sorted else f"{BLOCK} threads in a block", []


def _write_kernel(writer: Writer, kernel: Kernel, key: Graph | None) -> None:
    access = kernel.access
    inputs_vary = [not read.is_uniform for read in access.reads]

    def for_each(graph: Graph) -> Callable[[], list[str]]:
        """Write the work that all elements share. Return a writer of the work for element `at`."""
        graph = legalize(graph, DEFINITIONS)
        varying, needed = per_element(graph, inputs_vary), set(captured(graph.outputs, ()))
        names: dict[Variable, str] = {}

        def emit(*, for_each_element: bool) -> None:
            for i, var in enumerate(graph.inputs):
                if var in needed and (var in varying) == for_each_element:
                    names[var] = _read(writer, access, i)
            for inner in graph.toposort():
                if varying.isdisjoint(inner.inputs) != for_each_element:
                    operands = [names.get(x) or literal(x) for x in inner.inputs]
                    names.update(zip(inner.outputs, writer.visit(inner, operands), strict=True))

        def element() -> list[str]:
            _unravel(writer, access.ndim)
            emit(for_each_element=True)
            return [names.get(var) or literal(var) for var in graph.outputs]

        emit(for_each_element=False)
        return element

    def store(values: list[str]) -> None:
        remaining = iter(values)
        for j, (write, value) in enumerate(zip(access.writes, remaining, strict=False)):
            if write is Write.SCATTER:
                writer.line(f"term{j}.set({value}, {next(remaining)}, y{j}, at, size);")
            else:
                writer.line(f"sum{j} += {value};" if write.is_sum else f"y{j}[at] = {value};")

    # The compiler heeds `__restrict__` only on a parameter, so the work is a function of its own.
    pointers = [("const char*", f"x{i}") for i in range(len(access.reads))]
    pointers += [(f"{C_TYPES[dtype]}*", f"y{j}") for j, dtype in enumerate(access.dtypes)]
    parameters = ", ".join(f"{kind} __restrict__ {name}" for kind, name in pointers)
    head = f"__device__ __forceinline__ void run(const Arguments& arguments, {parameters})"
    with writer.braces(head):
        writer.line("int* const failure = arguments.failure;")
        writer.line("const long long tile = arguments.tile, size = arguments.size;")
        element = for_each(_with_positions(kernel))
        for j in access.totals:
            writer.line(f"double sum{j} = 0;")
        if access.scatters:
            writer.line("const Copies copies(arguments.workspace, arguments.n_entries);")
        if key is None:
            writer.line("const long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x;")
            writer.line("const long long stride = (long long)gridDim.x * blockDim.x;")
            with _loop(writer, access, "long long", "at", "first", "size", "stride"):
                store(element())
        else:
            with _sorted_tiles(writer, access, for_each(key)):
                store(element())
        for j in access.totals:
            place = f"{block_sums(access, j)} + blockIdx.x"
            writer.line(f"store_block_sum<MAX_THREADS>(sum{j}, {place});")
        if access.scatters:
            n_totals = len(access.totals)
            writer.line(f"copies.store(arguments.block_sums + {n_totals} * arguments.n_blocks);")
    with writer.braces(f'extern "C" __global__ void {ENTRY}(const Arguments arguments)'):
        addresses = (f"({kind})arguments.data[{i}]" for i, (kind, _) in enumerate(pointers))
        writer.line(f"run(arguments, {', '.join(addresses)});")


def _with_positions(kernel: Kernel) -> Graph:
    """The kernel's graph, with two outputs in place of each `AddAt`: its position and its term."""
    outputs: list[Variable] = []
    for result, write in zip(kernel.graph.outputs, kernel.access.writes, strict=True):
        outputs += result.owner.inputs[::2] if write is Write.SCATTER else [result]
    return freeze(kernel.graph.inputs, outputs)


@contextmanager
def _loop(
    writer: Writer, access: Access, kind: str, i: str, start: str, stop: str, step: str
) -> Iterator[None]:
    """A thread's loop over its elements. A warp adds its terms together, so it leaves together."""
    first_in_warp = f"{i} - lane()" if access.scatters else i
    with writer.braces(f"for ({kind} {i} = {start}; {first_in_warp} < {stop}; {i} += {step})"):
        for j, _ in access.scatters:
            writer.line(f"Term term{j}{{arguments.start{j}, arguments.n_entries{j}}};")
        with writer.braces(f"if ({i} < {stop})") if access.scatters else nullcontext():
            yield
        for j, _ in access.scatters:
            writer.line(f"term{j}.add_to(copies);")


@contextmanager
def _sorted_tiles(writer: Writer, access: Access, key: Callable[[], list[str]]) -> Iterator[None]:
    """A loop over the elements `at`, in which each block takes a tile in the order of `key`."""
    tiles = "for (long long first = blockIdx.x * tile; first < size; first += gridDim.x * tile)"
    with writer.braces(tiles):
        writer.line("const int n = size - first < tile ? size - first : tile;")
        with writer.braces("const unsigned short* order = sort_tile(n, [&](int i)", ");"):
            writer.line("const long long at = first + i;")
            writer.line(f"return {key()[0]};")
        with _loop(writer, access, "int", "i", "threadIdx.x", "n", "blockDim.x"):
            writer.line("const long long at = first + order[i];")
            yield


def _unravel(writer: Writer, ndim: int) -> None:
    """Declare the element's index on each axis. If all inputs are dense, skip the divisions."""
    for axis in range(ndim):
        writer.line(f"long long at{axis} = at;")
    if ndim > 1:
        with writer.braces("if (!arguments.dense)"):
            for axis in range(ndim - 1, 0, -1):
                writer.line(f"at{axis - 1} = at{axis} / arguments.shape[{axis}];")
                writer.line(f"at{axis} -= at{axis - 1} * arguments.shape[{axis}];")


def _read(writer: Writer, access: Access, i: int) -> str:
    """The C++ for input `i` as the body sees it."""
    read = access.reads[i]
    if read.is_uniform:
        value = uniform_value(access, i)
        return value if read.table_ndim else writer.declare(read.dtype, value)
    kind = C_TYPES[read.dtype]
    axes = [axis for axis, broadcast in enumerate(read.pattern) if not broadcast]
    strided = " + ".join(f"at{axis} * arguments.strides{i}[{axis}]" for axis in axes)
    offset = f"arguments.dense ? at * (long long)sizeof({kind}) : {strided}"
    return writer.declare(read.dtype, f"*(const {kind}*)(x{i} + ({offset}))")
