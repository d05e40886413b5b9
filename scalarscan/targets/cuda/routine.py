"""The Op that runs a loop over arrays on the GPU, and its launch."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from scalarscan._compat import Apply, FunctionGraph, Graph, Variable
from scalarscan.arrays.batches import is_batch, without_sums
from scalarscan.arrays.builder import MISMATCH, Unsupported
from scalarscan.arrays.loop import Loop, steps_for
from scalarscan.arrays.reader import routine_of
from scalarscan.arrays.simplify import inlined
from scalarscan.kernel.compile import compile_flags
from scalarscan.ops.graph import interpret
from scalarscan.rewrites.routines import MAX_ORDER, RoutineOp
from scalarscan.targets.cuda.codegen.arguments import ENTRY
from scalarscan.targets.cuda.codegen.routine import RoutineProgram
from scalarscan.targets.cuda.codegen.source import FIRST_ERROR
from scalarscan.targets.cuda.codegen.tuning import BLOCK, MAX_BLOCKS
from scalarscan.targets.cuda.dispatch import Place, device_function, operand_places
from scalarscan.targets.cuda.kernel import perform_on_device
from scalarscan.targets.cuda.recording import read
from scalarscan.targets.cuda.runtime import DeviceFunction, bind_launch, load

#: Past this, fewer threads run, and each takes several members in turn.
MAX_SCRATCH_BYTES = 2**32


class CudaRoutine(RoutineOp):
    """Its `graph` is one loop. If that is a batch, each of its steps has a thread."""

    def describe(self) -> tuple[str, list[str]]:
        if _program(self.graph)[1]:
            return "cuda, with a thread for each member of the batch", []
        return "cuda, in one thread", ["only a batch, as from pt.vectorize, has more threads"]

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        perform_on_device(node, inputs, storage)


def _program(graph: Graph) -> tuple[RoutineProgram, int]:
    """The code for the loop in `graph`, and the number of its sequences if it is a batch."""
    return _generate(graph, compile_flags())


@lru_cache(maxsize=64)
def _generate(graph: Graph, flags: object) -> tuple[RoutineProgram, int]:
    op = graph.outputs[0].owner.op
    n_rows = op.n_sequences if is_batch(op) else 0
    routine = routine_of(inlined(op.step if n_rows else graph))
    if not n_rows and routine.order > MAX_ORDER:
        raise Unsupported("is no batch, and its matrices may be too large for one thread")
    return RoutineProgram(routine, n_rows), n_rows


def why_on_host(node: Apply) -> str | None:
    """Why the GPU cannot run the `ArrayLoop` in `node`."""
    try:
        _program(node.op.alone(node))
    except Unsupported as reason:
        return f"it {reason}"
    except NotImplementedError as error:
        return f"it has an Op that the GPU lacks. {error}"
    return None


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    def on_device(loop: Loop) -> list[Variable]:
        if why_on_host(node := loop.node()):
            return node.outputs
        *results, n_taken = CudaRoutine(node.op.alone(node)).make_node(*node.inputs).outputs
        return [*results, n_taken if loop.is_while else steps_for(node.inputs[0])]

    return without_sums(node.op.opened(node.inputs), on_device)


@operand_places.register(CudaRoutine)
def _numbers_go_by_value(op: CudaRoutine, node: Apply) -> list[Place]:
    program, n_rows = _program(op.graph)
    first = int(n_rows > 0)  # The count of a batch is no input of its step.
    inputs = range(len(node.inputs) - first)
    return [Place.HOST] * first + [
        Place.HOST if i in program.by_value else Place.DEVICE for i in inputs
    ]


@device_function.register(CudaRoutine)
def _device_function(op: CudaRoutine, node: Apply) -> DeviceFunction:
    import cupy

    program, n_rows = _program(op.graph)
    load(program.source, ENTRY)  # This compiles now, so that the first call need not.

    @lru_cache(maxsize=64)
    def sizes_for(*numbers: int) -> list[int]:
        return list(map(int, interpret(program.sizes, list(map(np.int64, numbers)))))

    def launch(n: int, leading: tuple[int, ...], inputs: Sequence[Any]) -> list[Any]:
        numbers = [length for i, x in enumerate(inputs) for length in x.shape[i < n_rows :]]
        numbers += [int(x) for i in program.by_value for x in np.ravel(inputs[i])]
        words, *lengths = sizes_for(*numbers)
        rest = iter(lengths)
        outputs = [
            cupy.ndarray((*leading, *islice(rest, var.ndim - len(leading))), var.dtype)
            for var in node.outputs[: -1 if n_rows else None]
        ]
        if not n:
            return outputs
        n_threads = max(min(n, MAX_SCRATCH_BYTES // max(8 * words, 1)), 1)
        threads = min(n_threads, BLOCK)
        blocks = min(-(-n_threads // threads), MAX_BLOCKS)
        scratch = cupy.cuda.alloc(8 * words * blocks * threads)
        failure = cupy.zeros((), "int32") if program.errors else None
        dense = [
            None if i in program.by_value else x if x.flags.c_contiguous else x.copy()
            for i, x in enumerate(inputs)
        ]
        addresses = [0 if x is None else x.data.ptr for x in (*dense, *outputs, failure)]
        fields = [*addresses, scratch.ptr, n, *numbers, 0]
        bind_launch(load(program.source, ENTRY), blocks, threads, len(fields))(*fields)
        if failure is not None and (number := int(read(failure))):
            error, message = program.errors[FIRST_ERROR - number]
            raise error(message)
        return outputs

    def run_batch(count: Any, *inputs: Any) -> list[Any]:
        n = max(int(count), 0)
        if any(x.shape[0] != n for x in inputs[:n_rows]):
            raise ValueError(MISMATCH)
        return [*launch(n, (n,), inputs), cupy.full((), n, "int64")]

    return run_batch if n_rows else lambda *inputs: launch(1, (), inputs)
