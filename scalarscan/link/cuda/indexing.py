"""The gathers and scatters that stay outside kernels, with NumPy's meaning.

CuPy wraps an index that is out of bounds, lets any of several writes to one element win, and adds
with atomics, in an order that changes from run to run. Here bounds are checked, and a scatter sorts
its terms by target and adds them in a fixed tree.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pytensor.tensor.subtensor import unflatten_index_variables

from scalarscan._compat import Apply, Constant, Variable
from scalarscan.targets.cuda.recording import once, read
from scalarscan.targets.cuda.segments import Sorter
from scalarscan.targets.cuda.unchanging import content_key


def gather(idx_list: Sequence[Any], variables: Sequence[Variable]) -> Callable[..., Any]:
    """``lambda x, *indices: x[indices]``, where `idx_list` arranges the indices `variables`."""
    import cupy

    checked, masks, axis = [], [], 0
    for entry in idx_list:
        is_mask = isinstance(entry, int) and variables[entry].dtype == "bool"
        if is_mask:
            masks.append((entry, axis))
        elif isinstance(entry, int):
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
        arranged = list(unflatten_index_variables(operands, idx_list))
        for position, axis in reversed(masks):
            # CuPy waits to learn what a mask selects, which a recording cannot do.
            mask, at = indices[position], idx_list.index(position)
            if mask.ndim and content_key(mask) and mask.shape == x.shape[axis : axis + mask.ndim]:
                arranged[at : at + 1] = once(mask.nonzero)
        taken = x[tuple(arranged)]
        return taken if any(var.ndim for var in variables) else taken.copy()

    return take


def _extremes(var: Variable, cupy: Any) -> Callable[[Any], Sequence[int]]:
    """A function for the least and greatest index. It awaits the GPU if they may be new."""
    if isinstance(var, Constant):
        known = [int(var.data.min()), int(var.data.max())] if var.data.size else []
        return lambda index: known
    if var.ndim == 0:
        return lambda index: [int(index)]
    latest: tuple[Hashable, list[int]] = None, []

    def of_unchanging(index: Any, key: Hashable) -> list[int]:
        nonlocal latest
        if (found := latest)[0] != key:
            found = latest = key, [int(index.min()), int(index.max())]
        return found[1]

    def of_array(index: Any) -> list[int]:
        if not index.size:
            return []
        if key := content_key(index):
            return once(lambda: of_unchanging(index, key))
        return read(cupy.stack([index.min(), index.max()])).tolist()

    return of_array


def scatter(node: Apply) -> Callable[..., Any]:
    """The function of an `AdvancedIncSubtensor` node."""
    import cupy

    op, variables, dtype = node.op, node.inputs[2:], node.outputs[0].dtype
    take, sorter = gather(op.idx_list, variables), Sorter()

    def put(x: Any, y: Any, *indices: Any) -> Any:
        op._check_runtime_broadcast_of_vector_index(node, x, y, indices[0])
        key = content_key(*indices)
        segments = sorter.sort(
            lambda: take(cupy.arange(x.size).reshape(x.shape), *indices),
            fixed_by=key and (key, x.shape),
        )
        terms = cupy.broadcast_to(y, segments.positions.shape).ravel()[segments.order]
        terms, result = terms.astype(dtype, copy=False), x.copy(order="C")
        if not terms.size:
            return result
        if op.set_instead_of_inc or op.ignore_duplicates:
            flat, targets = result.reshape(-1), segments.targets
            last = terms[cupy.searchsorted(targets, targets, side="right") - 1]
            flat[targets] = last if op.set_instead_of_inc else flat[targets] + last
        else:
            segments.add(terms, result)
        return result

    return put
