"""Gathers and scatters with NumPy's meaning.

CuPy wraps an index that is out of bounds, lets any of several writes to one element win, and adds
with atomics, in an order that changes from run to run. Here bounds are checked, and a scatter sorts
its terms by target and adds them in a fixed tree.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from pytensor.tensor.subtensor import unflatten_index_variables

from scalarscan._compat import Apply, Constant, Variable
from scalarscan.targets.cuda.codegen.elementwise import BLOCK, MAX_BLOCKS
from scalarscan.targets.cuda.codegen.source import C_TYPES
from scalarscan.targets.cuda.runtime import bind_launch, load

FAN_IN = 32
ENTRY = "scalarscan_add_segments"


def gather(idx_list: Sequence[Any], variables: Sequence[Variable]) -> Callable[..., Any]:
    """``lambda x, *indices: x[indices]``, where `idx_list` arranges the indices `variables`."""
    import cupy

    checked, axis = [], 0
    for entry in idx_list:
        is_mask = isinstance(entry, int) and variables[entry].dtype == "bool"
        if isinstance(entry, int) and not is_mask:
            checked.append((entry, axis, _extremes(variables[entry], cupy)))
        axis += variables[entry].ndim if is_mask else 1

    def take(x: Any, *indices: Any) -> Any:
        for position, axis, extremes in checked:
            for index in extremes(indices[position]):
                if not -x.shape[axis] <= index < x.shape[axis]:
                    raise IndexError(
                        f"index {index} is out of bounds for axis {axis} with size {x.shape[axis]}"
                    )
        operands = [index if index.ndim else index.item() for index in indices]
        taken = x[unflatten_index_variables(operands, idx_list)]
        return taken if any(var.ndim for var in variables) else taken.copy()

    return take


def _extremes(var: Variable, cupy: Any) -> Callable[[Any], Sequence[int]]:
    """A function for the least and greatest index. Unless `var` is constant, it awaits the GPU."""
    if isinstance(var, Constant):
        known = [int(var.data.min()), int(var.data.max())] if var.data.size else []
        return lambda index: known
    if var.ndim == 0:
        return lambda index: [int(index)]
    return lambda index: cupy.stack([index.min(), index.max()]).tolist() if index.size else []


class _Segments(NamedTuple):
    """The terms of a scatter, sorted into segments that have one target each."""

    shape: tuple[int, ...]
    order: Any
    #: For each sorted term, its flat position in the result, and its rank in its segment.
    targets: Any
    ranks: Any


def scatter(node: Apply) -> Callable[..., Any]:
    """The function of an `AdvancedIncSubtensor` node."""
    import cupy

    op, variables, dtype = node.op, node.inputs[2:], node.outputs[0].dtype
    take = gather(op.idx_list, variables)
    is_fixed = all(isinstance(var, Constant) for var in variables)
    latest: dict[Any, _Segments] = {}

    def sort(x: Any, indices: Sequence[Any]) -> _Segments:
        key = x.shape, cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
        if known := latest.get(key):
            return known
        positions = take(cupy.arange(x.size).reshape(x.shape), *indices)
        order = cupy.argsort(positions.ravel(), kind="stable")
        targets = positions.ravel()[order]
        ranks = cupy.arange(targets.size) - cupy.searchsorted(targets, targets)
        segments = _Segments(positions.shape, order, targets, ranks)
        if is_fixed:
            latest.clear()
            latest[key] = segments
        return segments

    def put(x: Any, y: Any, *indices: Any) -> Any:
        op._check_runtime_broadcast_of_vector_index(node, x, y, indices[0])
        segments, result = sort(x, indices), x.copy(order="C")
        terms = cupy.broadcast_to(y, segments.shape).ravel()[segments.order]
        terms = terms.astype(dtype, copy=False)
        if not terms.size:
            return result
        if op.set_instead_of_inc or op.ignore_duplicates:
            flat, targets = result.reshape(-1), segments.targets
            last = terms[cupy.searchsorted(targets, targets, side="right") - 1]
            flat[targets] = last if op.set_instead_of_inc else flat[targets] + last
        else:
            _add_segments(result, terms, segments)
        return result

    return put


def _add_segments(result: Any, terms: Any, segments: _Segments) -> None:
    function = load(_source(result.dtype.name), ENTRY)
    launch = bind_launch(function, min(-(-terms.size // BLOCK), MAX_BLOCKS), BLOCK, 6)
    addresses = [array.data.ptr for array in (result, terms, segments.targets, segments.ranks)]
    gap = 1
    while gap == 1 or gap < terms.size:
        launch(*addresses, terms.size, gap)
        gap *= FAN_IN


@cache
def _source(dtype: str) -> str:
    """One level of the tree: partial sums that lie `gap` apart are added into the first."""
    kind = C_TYPES[dtype]
    return f"""\
extern "C" __global__ void {ENTRY}({kind}* result, {kind}* terms, const long long* targets,
                                   const long long* ranks, long long size, long long gap) {{
  const long long span = gap * {FAN_IN}, stride = (long long)gridDim.x * blockDim.x;
  for (long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x; at < size; at += stride) {{
    if (ranks[at] & (span - 1)) continue;
    {"double" if dtype == "float32" else kind} sum = terms[at];
    for (long long i = at + gap; i < at + span && i < size && targets[i] == targets[at]; i += gap)
      sum += terms[i];
    if (span < size) terms[at] = sum;
    else result[targets[at]] += sum;
  }}
}}
"""
