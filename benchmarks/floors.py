"""The least time that a workload could take, by the bytes it moves and by its arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from pytensor.compile import Function
from pytensor.tensor.elemwise import DimShuffle

from benchmarks.harness import Applied, Workload, timed, to_numpy
from scalarscan._compat import Apply, Graph, ps
from scalarscan.kernel.op import KernelOp
from scalarscan.ops.algebra import is_constant
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import perform, walk
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import TRANSCENDENTAL, Chain, MulAdd, Polynomial

#: The number of elements whose operations are counted.
SAMPLE = 64
#: No float64 `exp` or `log` needs fewer multiply-adds than about this.
TRANSCENDENTAL_OPERATIONS = 10
_ONE_OPERATION = (ps.Mul, ps.TrueDiv, ps.Reciprocal, ps.Sqrt, MulAdd, Chain)


def floor(workload: Workload, ours: Applied, *, gpu: bool) -> dict:
    """The larger of the two times, with the counts and the measured rates behind them."""
    moved = workload.bytes_moved or sum(getattr(x, "nbytes", 8) for x in (*ours.values, *ours()))
    found = {"bytes": moved, "bytes_per_second": _copy_rate(moved, gpu)}
    times = {"bytes": moved / found["bytes_per_second"]}
    if each := operations_per_element(ours):
        rate = _gpu_operation_rate() if gpu else _cpu_operation_rate() * workload.cores
        found |= {"operations_per_element": each, "operations_per_second": rate}
        times["arithmetic"] = each * workload.size / rate
    bound = max(times, key=times.__getitem__)
    return {"seconds": times[bound], "bound": bound, **found}


def _best_seconds(call: Callable[[], Any]) -> float:
    """The least of many times, since anything else that runs can only add to one."""
    return min(timed(call)[1] for _ in range(30))


def _copy_rate(moved: int, gpu: bool) -> float:
    """Bytes read and written in a second. The CPU's copy is as large, to fit the same cache."""
    if not gpu:
        source, target = np.random.default_rng(0).random((2, max(moved // 16, 2**14)))
        return 2 * source.nbytes / _best_seconds(lambda: np.copyto(target, source))
    import cupy

    source, target = cupy.arange(2**28).reshape(2, -1)
    wait = cupy.cuda.runtime.deviceSynchronize
    return 2 * source.nbytes / _best_seconds(lambda: (cupy.copyto(target, source), wait()))


@numba.njit(fastmath=True)
def _multiply_adds(x: np.ndarray, repeats: int) -> None:
    """Twelve for each element, in four short chains, which keeps every unit busy."""
    for _ in range(repeats):
        for i in range(len(x)):
            v = x[i]
            a, b, c, d = v * v + 0.1, v * 0.3 + 0.2, v * 0.2 + 0.3, v * 0.1 + 0.4
            a, b, c, d = a * b + 0.1, b * c + 0.1, c * d + 0.1, d * v + 0.1
            x[i] = (a * b + c) * (c * d + a) + (b * d + 0.1)


def _cpu_operation_rate(size: int = 2048, repeats: int = 200) -> float:
    """Multiply-adds in a second on one core, in float64, on data in the nearest cache."""
    x = np.random.default_rng(0).random(size) / 4
    return 12 * size * repeats / _best_seconds(lambda: _multiply_adds(x, repeats))


def _gpu_operation_rate(size: int = 2**22, steps: int = 4096) -> float:
    """The same on the GPU. A matrix product would use units that kernels do not."""
    import cupy

    body = f"double a = x, b = x; for (int n = 0; n < {steps}; ++n) b = fma(b, a, a); y = b;"
    chain, x = cupy.ElementwiseKernel("float64 x", "float64 y", body), cupy.linspace(0.1, 0.9, size)
    return size * steps / _best_seconds(lambda: (chain(x), cupy.cuda.runtime.deviceSynchronize()))


def only_kernel(call: Applied) -> Apply | None:
    """The function's kernel, if it has just one, elementwise, that reads the arguments."""
    if not isinstance(call.function, Function):
        return None
    fgraph = call.function.maker.fgraph
    kernels = [node for node in fgraph.apply_nodes if isinstance(node.op, KernelOp)]
    if len(kernels) != 1 or kernels[0].op.kernel.access.axis is not None:
        return None
    return kernels[0] if {*map(_source, kernels[0].inputs)} <= {*fgraph.inputs} else None


def _source(var: Any) -> Any:
    return var.owner.inputs[0] if var.owner and isinstance(var.owner.op, DimShuffle) else var


def operations_per_element(call: Applied) -> float | None:
    """The mean number of float64 multiplications for an element, found by interpreting some.

    A division counts as one. Work that all elements share counts as none, and so do additions
    and doublings, which may have units of their own.
    """
    if (kernel := only_kernel(call)) is None:
        return None
    arguments = dict(zip(call.function.maker.fgraph.inputs, call.values, strict=True))
    columns = [to_numpy(arguments[_source(var)]).ravel() for var in kernel.inputs]
    [part] = kernel.op.optimized(kernel)
    counter = _Counter()
    with np.errstate(all="ignore"):
        for i in range(SAMPLE):
            counter.run(part.code.graph, [_Number(x[i % x.size], x.size > 1) for x in columns])
    return counter.operations / SAMPLE


class _Number(NamedTuple):
    value: Any
    varies: bool


class _Counter:
    def __init__(self) -> None:
        self.operations = 0

    def run(self, graph: Graph, inputs: Sequence[_Number]) -> list[_Number]:
        return walk(graph, inputs, self.visit, lambda var: _Number(var.data, False))

    def visit(self, node: Apply, operands: list[_Number]) -> list[_Number]:
        op = node.op
        if isinstance(op, Branch):
            return self.run(op.if_true if operands[0].value else op.if_false, operands[1:])
        if isinstance(op, ScalarLoop):
            n_steps, state, constant = op.split_inputs(operands)
            done = _Number(np.True_, False)
            for _ in range(n_steps.value):
                state, done = op.split_outputs(self.run(op.fgraph, [*state, *constant]))
                if op.is_while and done.value:
                    break
            return [*state, done] if op.is_while else state
        varies = any(x.varies for x in operands)
        if varies and node.outputs[0].dtype == "float64":
            doubles = isinstance(op, ps.Mul | MulAdd) and any(
                is_constant(x, 2) for x in node.inputs[:2]
            )
            self.operations += 0 if doubles else _operations(op)
        return [_Number(value, varies) for value in perform(node, [x.value for x in operands])]


def _operations(op: ps.ScalarOp) -> int:
    if isinstance(op, Polynomial):
        return len(op.coefficients) - 1
    if type(op) in TRANSCENDENTAL:
        return TRANSCENDENTAL_OPERATIONS
    return isinstance(op, _ONE_OPERATION)
