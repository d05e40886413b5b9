"""PyTensor's own Ops on CuPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.conditional.op import IfElse
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)
from pytensor.tensor.type import TensorType

from scalarscan._compat import Apply, Variable
from scalarscan.link.cuda import indexing, reductions
from scalarscan.ops.primitives import is_supported
from scalarscan.targets.cuda.dispatch import Place, device_function, operand_places
from scalarscan.targets.cuda.requirements import require_cublas
from scalarscan.targets.cuda.runtime import DeviceFunction

#: Builds, from an Op, its node and the CuPy module, a function that returns one array or a list.
type Factory = Callable[[Any, Apply, Any], Callable[..., Any]]

#: The device functions of these Ops take NumPy arrays too, so their operand need not move.
ANYWHERE = (DimShuffle, SpecifyShape, DeepCopyOp)
#: These Ops read only the shape, which the host knows wherever the elements are.
MEASURES = (Shape, Shape_i)

_library_ops: list[type] = []


def is_library_op(op: Any) -> bool:
    """Whether `op` is one of PyTensor's Ops in this module, which the host can also run."""
    return isinstance(op, tuple(_library_ops))


def _implements(
    kind: type,
    data: slice | Callable[[Apply], Sequence[bool]] = slice(None),
    only_if: Callable[[Apply], bool] = lambda node: True,
) -> Callable[[Factory], Factory]:
    """Register a `Factory` for `kind`. The inputs that `data` does not pick stay on the host."""

    def places(op: Any, node: Apply) -> list[Place] | None:
        positions = range(len(node.inputs))
        picked = data(node) if callable(data) else [i in positions[data] for i in positions]
        arrays = [var for var, is_data in zip(node.inputs, picked, strict=True) if is_data]
        if not (all(map(_fits_device, [*arrays, *node.outputs])) and only_if(node)):
            return None
        return [Place.DEVICE if is_data else Place.HOST for is_data in picked]

    def register(build: Factory) -> Factory:
        def function(op: Any, node: Apply) -> DeviceFunction:
            import cupy

            run = build(op, node, cupy)
            return lambda *inputs: out if type(out := run(*inputs)) is list else [out]

        _library_ops.append(kind)
        operand_places.register(kind, places)
        device_function.register(kind, function)
        return build

    return register


def _fits_device(var: Variable) -> bool:
    return isinstance(var.type, TensorType) and is_supported(var.dtype)


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


@_implements(DimShuffle)
def _dimshuffle(op: DimShuffle, node: Apply, cupy: Any) -> Callable[..., Any]:
    order = [*op.shuffle, *op.drop]
    moves = order != sorted(order)

    def dimshuffle(x: Any) -> Any:
        lengths = x.shape
        if op.drop and any(lengths[axis] != 1 for axis in op.drop):
            raise ValueError(f"{op} cannot drop an axis of an array of shape {lengths}.")
        shape = [1 if axis == "x" else lengths[axis] for axis in op.new_order]
        return (x.transpose(order) if moves else x).reshape(shape)

    return dimshuffle


@_implements(SpecifyShape, slice(1))
def _specify_shape(op: SpecifyShape, node: Apply, cupy: Any) -> Callable[..., Any]:
    def specify_shape(x: Any, *shape: Any) -> Any:
        if any(n is not None and n != length for n, length in zip(shape, x.shape, strict=True)):
            expected = tuple(None if n is None else int(n) for n in shape)
            raise AssertionError(f"SpecifyShape: Got shape {x.shape}, expected {expected}.")
        return x

    return specify_shape


@_implements(DeepCopyOp)
def _deep_copy(op: DeepCopyOp, node: Apply, cupy: Any) -> Callable[..., Any]:
    return lambda x: x.copy()


@_implements(ViewOp)
def _view(op: ViewOp, node: Apply, cupy: Any) -> Callable[..., Any]:
    return lambda x: x


@_implements(CheckAndRaise, slice(1))
def _check(op: CheckAndRaise, node: Apply, cupy: Any) -> Callable[..., Any]:
    def check(x: Any, *conditions: Any) -> Any:
        if not all(conditions):
            raise op.exc_type(op.msg)
        return x

    return check


@_implements(IfElse, slice(1, None))
def _if_else(op: IfElse, node: Apply, cupy: Any) -> Callable[..., Any]:
    n = len(node.outputs)
    return lambda condition, *arms: [x.copy() for x in (arms[:n] if condition else arms[n:])]


@_implements(Reshape, slice(1))
def _reshape(op: Reshape, node: Apply, cupy: Any) -> Callable[..., Any]:
    def reshape(x: Any, shape: np.ndarray) -> Any:
        if len(shape) != op.ndim:
            raise ValueError(f"Reshape got a shape of length {len(shape)}, expected {op.ndim}.")
        return x.reshape(_integers(shape))

    return reshape


@_implements(basic.Alloc, slice(1))
def _alloc(op: basic.Alloc, node: Apply, cupy: Any) -> Callable[..., Any]:
    def alloc(value: Any, *lengths: Any) -> Any:
        shape = _integers(lengths)
        op._check_runtime_broadcast(node, value, shape)
        return cupy.broadcast_to(value, shape).copy()

    return alloc


@_implements(basic.AllocEmpty, slice(0))
def _alloc_empty(op: basic.AllocEmpty, node: Apply, cupy: Any) -> Callable[..., Any]:
    return lambda *lengths: cupy.empty(_integers(lengths), op.dtype)


@_implements(basic.ARange, slice(0))
def _arange(op: basic.ARange, node: Apply, cupy: Any) -> Callable[..., Any]:
    return lambda *bounds: cupy.arange(*(x.item() for x in bounds), dtype=op.dtype)


@_implements(basic.Eye, slice(0))
def _eye(op: basic.Eye, node: Apply, cupy: Any) -> Callable[..., Any]:
    return lambda *sizes: cupy.eye(*_integers(sizes), dtype=op.dtype)


@_implements(basic.MakeVector)
def _make_vector(op: basic.MakeVector, node: Apply, cupy: Any) -> Callable[..., Any]:
    return lambda *scalars: cupy.concatenate([x.reshape(1) for x in scalars], dtype=op.dtype)


@_implements(basic.Join)
def _join(op: basic.Join, node: Apply, cupy: Any) -> Callable[..., Any]:
    return lambda *parts: cupy.concatenate(parts, axis=op.axis, dtype=node.outputs[0].dtype)


@_implements(basic.Split, slice(1))
def _split(op: basic.Split, node: Apply, cupy: Any) -> Callable[..., Any]:
    def split(x: Any, sizes: np.ndarray) -> list[Any]:
        if len(sizes) != op.len_splits or sizes.sum() != x.shape[op.axis] or (sizes < 0).any():
            raise ValueError(
                f"Split needs {op.len_splits} sizes, none negative, that sum to "
                f"{x.shape[op.axis]}; got {sizes}."
            )
        return list(cupy.split(x, np.cumsum(sizes[:-1]).tolist(), axis=op.axis))

    return split


@_implements(basic.ExtractDiag)
def _diagonal(op: basic.ExtractDiag, node: Apply, cupy: Any) -> Callable[..., Any]:
    return lambda x: x.diagonal(op.offset, op.axis1, op.axis2).copy()


@_implements(extra_ops.CumOp)
def _cumulative(op: extra_ops.CumOp, node: Apply, cupy: Any) -> Callable[..., Any]:
    accumulate = cupy.cumsum if op.mode == "add" else cupy.cumprod
    return lambda x: accumulate(x, axis=op.axis, dtype=node.outputs[0].dtype)


@_implements(Dot)
@_implements(Blockwise, only_if=lambda node: isinstance(node.op.core_op, Dot))
def _matmul(op: Dot | Blockwise, node: Apply, cupy: Any) -> Callable[..., Any]:
    require_cublas()

    def matmul(a: Any, b: Any) -> Any:
        if isinstance(op, Blockwise):
            op._check_runtime_broadcast(node, (a, b))
        return cupy.matmul(a, b).astype(node.outputs[0].dtype, copy=False)

    return matmul


@_implements(CAReduce, only_if=reductions.can_reduce)
def _reduce(op: CAReduce, node: Apply, cupy: Any) -> Callable[..., Any]:
    return reductions.reduction(node)


@_implements(Argmax)
def _argmax(op: Argmax, node: Apply, cupy: Any) -> Callable[..., Any]:
    axes = range(node.inputs[0].ndim)
    reduced = list(axes if op.axis is None else op.axis)
    kept = [axis for axis in axes if axis not in reduced]

    def argmax(x: Any) -> Any:
        length = int(np.prod([x.shape[axis] for axis in reduced]))
        rows = x.transpose(kept + reduced).reshape([*(x.shape[axis] for axis in kept), length])
        return rows.argmax(-1).astype("int64", copy=False)

    return argmax


@_implements(Subtensor, slice(1))
def _slice(op: Subtensor, node: Apply, cupy: Any) -> Callable[..., Any]:
    return lambda x, *bounds: x[unflatten_index_variables(_integers(bounds), op.idx_list)]


@_implements(IncSubtensor, slice(2))
def _update_slice(op: IncSubtensor, node: Apply, cupy: Any) -> Callable[..., Any]:
    def update_slice(x: Any, y: Any, *bounds: Any) -> Any:
        result = x.copy()
        part = result[unflatten_index_variables(_integers(bounds), op.idx_list)]
        part[...] = y if op.set_instead_of_inc else part + y
        return result

    return update_slice


def _arrays_and_indices(n_arrays: int) -> Callable[[Apply], list[bool]]:
    def pick(node: Apply) -> list[bool]:
        return [True] * n_arrays + [var.ndim > 0 for var in node.inputs[n_arrays:]]

    return pick


@_implements(AdvancedSubtensor, _arrays_and_indices(1))
def _gather(op: AdvancedSubtensor, node: Apply, cupy: Any) -> Callable[..., Any]:
    return indexing.gather(op.idx_list, node.inputs[1:])


def _keeps_kind(node: Apply) -> bool:
    """NumPy truncates each partial sum of floats added to integers, which a tree of sums cannot."""
    x, y = node.inputs[:2]
    return node.op.set_instead_of_inc or np.can_cast(y.dtype, x.dtype, "same_kind")


@_implements(AdvancedIncSubtensor, _arrays_and_indices(2), _keeps_kind)
def _scatter(op: AdvancedIncSubtensor, node: Apply, cupy: Any) -> Callable[..., Any]:
    return indexing.scatter(node)
