"""Run a graph with its kernels on the GPU, and arrays left there for as long as possible."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp
from pytensor.link.basic import JITLinker
from pytensor.link.utils import fgraph_to_python
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.type import TensorType

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable
from scalarscan.targets.cuda.kernel import CudaKernel, launcher


def require_gpu() -> None:
    """Raise, saying what is missing, unless kernels can be compiled and launched."""
    for module, package in (("cupy", "CuPy"), ("cuda", "cuda-core"), ("cuda.core", "cuda-core")):
        if find_spec(module) is None:
            raise ImportError(
                f"ss.mode('cuda') needs {package}, which is not installed. Install scalarscan with "
                "its `cuda` extra, or use ss.mode('cpu')."
            )
    import cupy

    try:
        reason = None if cupy.cuda.runtime.getDeviceCount() else "no device is visible"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        reason = str(error)
    if reason:
        raise RuntimeError(
            f"ss.mode('cuda') needs an NVIDIA GPU and its driver, but CUDA says: {reason}. Check "
            "`nvidia-smi` and CUDA_VISIBLE_DEVICES, or use ss.mode('cpu')."
        )


def is_on_device(value: Any) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def runs_on_host(node: Apply) -> bool:
    """Whether `node` needs its inputs copied from the device."""
    return not isinstance(node.op, (CudaKernel, *_ON_EITHER))


class CudaLinker(JITLinker):
    """Kernels take and leave arrays on the device; other Ops run on the host, through NumPy."""

    required_rewrites = (
        "minimum_compile",
        "py_only",
        "scalarscan_cuda_elemwise",
        "scalarscan_cuda",
    )
    incompatible_rewrites = ("cxx_only", "inplace")

    def fgraph_convert(self, fgraph: FunctionGraph, **kwargs: Any) -> Callable[..., Any]:
        import cupy

        run = fgraph_to_python(fgraph, _node_function, storage_map=kwargs["storage_map"])
        # The new values of shared variables go where PyTensor keeps those.
        updates = set(fgraph.update_mapping or ())
        is_tensor = [isinstance(var.type, TensorType) for var in fgraph.outputs]

        def function(*inputs: Any) -> list[Any]:
            resident = any(map(is_on_device, inputs))
            return [
                cupy.asarray(value)
                if resident and is_tensor[j] and j not in updates
                else _to_host(value)
                for j, value in enumerate(run(*inputs))
            ]

        return function

    def jit_compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def create_thunk_inputs(self, storage_map: dict[Variable, list[Any]]) -> list[list[Any]]:
        return [storage_map[var] for var in self.fgraph.inputs]

    def make_all(self, *args: Any, **kwargs: Any) -> Any:
        function, inputs, *rest = super().make_all(*args, **kwargs)
        for container in inputs:
            if isinstance(container.type, TensorType):
                container.type = _DeviceTensorType(container.type.dtype, container.type.shape)
        return function, inputs, *rest


class _DeviceTensorType(TensorType):
    """The type of an input's container, which lets device arrays in without a copy."""

    def filter(self, data: Any, strict: bool = False, allow_downcast: bool | None = None) -> Any:
        if not is_on_device(data):
            return super().filter(data, strict, allow_downcast)
        import cupy

        array = cupy.asarray(data)
        if array.dtype != self.dtype and (
            strict or not (allow_downcast or np.can_cast(array.dtype, self.dtype))
        ):
            raise TypeError(f"Expected {self.dtype}, got a {array.dtype} device array. Cast it.")
        # PyTensor's own checks of the shape, on a host array that takes no memory.
        super().filter(np.broadcast_to(np.zeros((), self.dtype), array.shape))
        return array.astype(self.dtype, copy=False)


def _to_host(value: Any) -> Any:
    return value.get() if is_on_device(value) else value


def _dimshuffle(op: DimShuffle, array: Any) -> Any:
    if any(array.shape[axis] != 1 for axis in op.drop):
        raise ValueError(f"{op} cannot drop an axis of an array of shape {array.shape}.")
    shape = [1 if axis == "x" else array.shape[axis] for axis in op.new_order]
    return array.transpose([*op.shuffle, *op.drop]).reshape(shape)


def _specify_shape(op: SpecifyShape, array: Any, *shape: Any) -> Any:
    if any(n is not None and n != length for n, length in zip(shape, array.shape, strict=True)):
        raise AssertionError(f"SpecifyShape: Got shape {array.shape}, expected {shape}.")
    return array


#: Ops that look at no element, and so work on an array wherever it is.
_ON_EITHER: dict[type, Callable[..., Any]] = {
    DimShuffle: _dimshuffle,
    SpecifyShape: _specify_shape,
    Shape: lambda op, array: np.array(array.shape, "int64"),
    Shape_i: lambda op, array: np.array(array.shape[op.i], "int64"),
    DeepCopyOp: lambda op, value: value.copy(),
}


def _node_function(op: Any, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    run = _on_device(node) if isinstance(op, CudaKernel) else _on_host(node)

    def function(*inputs: Any) -> Any:
        if type(op) in _ON_EITHER and is_on_device(inputs[0]):
            return _ON_EITHER[type(op)](op, inputs[0], *map(_to_host, inputs[1:]))
        outputs = run(*inputs)
        return outputs if len(outputs) > 1 else outputs[0]

    return function


def _on_device(node: Apply) -> Callable[..., list[Any]]:
    import cupy

    launch = launcher(node)
    constants = [cupy.asarray(x.data) if isinstance(x, Constant) else None for x in node.inputs]
    return lambda *inputs: launch(
        *(x if c is None else c for x, c in zip(inputs, constants, strict=True))
    )


def _on_host(node: Apply) -> Callable[..., list[Any]]:
    storage: dict[Variable, list[Any]] = {var: [None] for var in (*node.inputs, *node.outputs)}
    computed = {var: [True] for var in storage}
    thunk = node.op.make_thunk(node, storage, computed, [], "py")

    def run(*inputs: Any) -> list[Any]:
        for var, value in zip(node.inputs, inputs, strict=True):
            storage[var][0] = _to_host(value)
        thunk()
        outputs = [storage[var][0] for var in node.outputs]
        for cell in storage.values():
            cell[0] = None
        return outputs

    return run
