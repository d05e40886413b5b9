"""The Op that runs a kernel on the GPU, and its launch."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from scalarscan._compat import Apply
from scalarscan.kernel.compile import Options, Part, Target, compile_kernel
from scalarscan.kernel.description import Kernel
from scalarscan.kernel.op import KernelOp
from scalarscan.ops.shapes import ShapeMismatch
from scalarscan.targets.cuda.codegen.arguments import (
    ENTRY,
    TOTALS,
    TOTALS_THREADS,
    Gpu,
    Layout,
    Program,
    bits_of,
    uniform_inputs,
)
from scalarscan.targets.cuda.codegen.axis import AxisProgram
from scalarscan.targets.cuda.codegen.elementwise import ElementwiseProgram
from scalarscan.targets.cuda.codegen.source import FIRST_ERROR
from scalarscan.targets.cuda.codegen.tuning import MAX_TOTALS_BLOCKS, VECTOR_BYTES
from scalarscan.targets.cuda.dispatch import Place, device_function, operand_places
from scalarscan.targets.cuda.recording import read
from scalarscan.targets.cuda.runtime import DeviceFunction, bind_launch, load, most_threads, planned
from scalarscan.targets.cuda.segments import Listed, Sorter
from scalarscan.targets.cuda.unchanging import content_key


def emit(kernel: Kernel, options: Options) -> Program:
    return ElementwiseProgram(kernel) if kernel.access.axis is None else AxisProgram(kernel)


CUDA = Target("cuda", None, emit)


class CudaKernel(KernelOp):
    """Under `CudaLinker` the results stay on the GPU. `perform`, as in a `Scan`, fetches them."""

    def compiled(self, node: Apply) -> list[Part[Program]]:
        return compile_kernel(self.kernel_for(node.inputs), CUDA, self.options)

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        how, slow = self.compiled(node)[-1].code.describe()
        return f"cuda, {how}", slow

    def prepare_node(self, node: Apply, storage_map: Any, compute_map: Any, impl: Any) -> None:
        device_function(self, node)

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        perform_on_device(node, inputs, storage)


def perform_on_device(node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
    import cupy

    arrays = [
        x if place is Place.HOST else cupy.asarray(x, var.dtype)
        for x, var, place in zip(
            inputs, node.inputs, operand_places(node.op, node) or (), strict=True
        )
    ]
    for cell, array in zip(storage, device_function(node.op, node)(*arrays), strict=True):
        cell[0] = array.get()


@operand_places.register(CudaKernel)
def _scalars_go_by_value(op: CudaKernel, node: Apply) -> list[Place]:
    scalars = uniform_inputs(op.kernel_for(node.inputs).access)
    return [Place.EITHER if i in scalars else Place.DEVICE for i in range(len(node.inputs))]


@device_function.register(CudaKernel)
def _device_function(op: CudaKernel, node: Apply) -> DeviceFunction:
    *_, last = parts = op.compiled(node)
    *earlier, (launch, _) = [(_launcher(part.code), part.inputs) for part in parts]
    # A sorter holds memory for each row, so it is not in a plan, which outlives data and function.
    sorters = {j: Sorter() for j, _ in last.access.scatters}

    def run(*inputs: Any) -> list[Any]:
        try:
            arrays = inputs
            for launch_part, positions in earlier:
                arrays += tuple(launch_part(*[arrays[i] for i in positions]))
            outputs = launch(*arrays)
        except ShapeMismatch:
            op.check_shapes(node.inputs, [x.shape for x in inputs])  # It knows the inputs' names.
            raise
        for j, sorter in sorters.items():
            if isinstance(outputs[j], Listed):
                indices = content_key(*[arrays[i] for i in last.code.index_inputs[j]])
                fixed_by = None if indices is None else (indices, *(x.shape for x in arrays))
                outputs[j] = outputs[j].summed(sorter, fixed_by)
        return outputs

    return run


@lru_cache(maxsize=256)
def _launcher(program: Program) -> DeviceFunction:
    if isinstance(program, ElementwiseProgram):
        load(program.source, ENTRY)  # This compiles now, so that the first call need not.
    return planned(partial(_plan, program))


def _plan(program: Program, *examples: Any) -> DeviceFunction:
    """Work out, once, everything about a launch that depends only on shapes and strides."""
    import cupy

    new, allocate, access = cupy.ndarray, cupy.cuda.alloc, program.access
    if not access.fits([x.shape for x in examples]):
        raise ShapeMismatch(access.shape_rule)
    layout = Layout(access, examples)
    multiprocessors = cupy.cuda.Device().attributes["MultiProcessorCount"]
    gpu = Gpu(multiprocessors, lambda source: most_threads(load(source, ENTRY)))
    config = program.configure(layout, gpu)
    scalars = [(i, access.reads[i].dtype) for i in uniform_inputs(access)]
    offsets = layout.offsets if any(layout.offsets) else None
    n_blocks = config.launches[0] if config.launches else 0
    n_sums = len(access.totals) + config.n_entries
    sums_bytes = 8 * n_blocks * n_sums
    as_list = (2, math.prod(layout.shape)), "int64"
    written = [as_list if j in config.listed else each for j, each in enumerate(layout.outputs)]
    fixed = [*config.numbers, *layout.numbers]
    n_fields = len(layout.offsets) + len(scalars) + 5 + len(fixed)

    @cache
    def starters(is_aligned: bool) -> list[Callable[..., None]]:
        grids = [(ENTRY, blocks, config.threads) for blocks in config.launches]
        grids += [(TOTALS, min(n_sums, MAX_TOTALS_BLOCKS), TOTALS_THREADS)] * bool(n_sums)
        source = config.source(is_aligned)
        return [bind_launch(load(source, name), n, threads, n_fields) for name, n, threads in grids]

    def run(*inputs: Any) -> list[Any]:
        fields = [x.data.ptr if type(x) is new else 0 for x in inputs]
        is_aligned = math.gcd(VECTOR_BYTES, *fields) == VECTOR_BYTES
        outputs = [new(*output) for output in written]
        fields += [y.data.ptr for y in outputs]
        if offsets:
            fields = list(map(operator.add, fields, offsets))
        for i, dtype in scalars:
            fields.append(0 if fields[i] else bits_of(inputs[i], dtype))
        failure = cupy.zeros((), "int32") if program.errors else None
        workspace = allocate(config.workspace_bytes) if config.workspace_bytes else None
        if workspace is not None and config.needs_zeros:
            workspace.memset_async(0, config.workspace_bytes)
        sums = allocate(sums_bytes) if sums_bytes else None
        fields += (
            0 if failure is None else failure.data.ptr,
            0 if workspace is None else workspace.ptr,
            0 if sums is None else sums.ptr,
            n_blocks,
        )
        for number, start in enumerate(starters(is_aligned)):
            start(*fields, number, *fixed)
        if failure is not None and (number := int(read(failure))):
            error, message = program.errors[FIRST_ERROR - number]
            raise error(message)
        for j in config.listed:
            outputs[j] = Listed(outputs[j], *layout.outputs[j])
        return outputs

    return run
