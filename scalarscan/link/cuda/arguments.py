"""Let device arrays into a compiled function without a copy, in order with their streams."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.tensor.type import TensorType

#: DLPack's numbers for CUDA's device memory and managed memory.
_DLPACK_CUDA = (2, 13)


@dataclass(frozen=True)
class Borrowed:
    """Another library's device array, seen as CuPy's."""

    array: Any
    #: Call this after queueing work, so that the owner cannot free or overwrite the memory first.
    hand_back: Callable[[], None]


def borrow(value: Any) -> Borrowed | None:
    """Borrow `value` if it is a device array. The current stream waits until it is filled."""
    import cupy

    if isinstance(value, Borrowed):
        return value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _from_torch(value, torch, cupy) if value.is_cuda else None
    # Other libraries do not say which stream will reuse the memory, so the host has to wait.
    ours = cupy.cuda.get_current_stream()
    if hasattr(value, "__dlpack_device__"):
        is_cuda = value.__dlpack_device__()[0] in _DLPACK_CUDA
        return Borrowed(cupy.from_dlpack(value), ours.synchronize) if is_cuda else None
    if hasattr(value, "__cuda_array_interface__"):
        return Borrowed(cupy.asarray(value), ours.synchronize)
    return None


def _from_torch(tensor: Any, torch: Any, cupy: Any) -> Borrowed:
    """Borrow by address, since PyTorch's side of DLPack takes several times as long as a launch."""
    tensor, device = tensor.resolve_neg().resolve_conj(), tensor.get_device()
    if (name := str(tensor.dtype).removeprefix("torch.")) not in np.sctypeDict:
        raise TypeError(f"PyTensor has no dtype {name}. Cast the tensor, as with `.float()`.")
    itemsize = tensor.element_size()
    strides = [itemsize * stride for stride in tensor.stride()]
    extent = itemsize + sum((n - 1) * step for n, step in zip(tensor.shape, strides, strict=True))
    if not tensor.numel():
        return Borrowed(cupy.empty(tuple(tensor.shape), name), lambda: None)
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), extent, tensor, device)
    array = cupy.ndarray(tuple(tensor.shape), name, cupy.cuda.MemoryPointer(memory, 0), strides)

    ours, theirs = cupy.cuda.get_current_stream().ptr, torch.cuda.current_stream(device).cuda_stream
    _order_streams(theirs, ours, cupy)
    return Borrowed(array, lambda: _order_streams(ours, theirs, cupy))


def _order_streams(first: int, then: int, cupy: Any) -> None:
    """Make later work on the stream `then` wait for what `first` has been given so far."""
    if first != then:
        event = cupy.cuda.Event(disable_timing=True)
        cupy.cuda.runtime.eventRecord(event.ptr, first)
        cupy.cuda.runtime.streamWaitEvent(then, event.ptr)


class ArgumentType(TensorType):
    """The type of an argument's container, whose filter accepts device arrays too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        import cupy

        super().__init__(*args, **kwargs)
        self._device_array, self._current_device = cupy.ndarray, cupy.cuda.runtime.getDevice
        self._dtype = np.dtype(self.dtype)
        self._valid_shape = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorType, (self.dtype, self.shape)

    def filter(self, data: Any, strict: bool = False, allow_downcast: bool | None = None) -> Any:
        if type(data) is not self._device_array:
            if isinstance(data, np.ndarray) or (borrowed := borrow(data)) is None:
                return super().filter(data, strict, allow_downcast)
            return Borrowed(self.filter(borrowed.array, strict, allow_downcast), borrowed.hand_back)

        if data.data.device_id != self._current_device() and data.size:
            raise ValueError(
                f"Got an array on GPU {data.data.device_id}, but the current one is GPU "
                f"{self._current_device()}. Call the function inside `with cupy.cuda.Device(...)`."
            )
        if data.shape != self._valid_shape:
            # PyTensor checks the shape itself, on a host array that takes no memory.
            super().filter(np.broadcast_to(np.zeros((), self.dtype), data.shape))
            self._valid_shape = data.shape
        if data.dtype == self._dtype:
            return data
        if strict or not (allow_downcast or np.can_cast(data.dtype, self.dtype)):
            raise TypeError(f"Expected {self.dtype}, got a {data.dtype} device array. Cast it.")
        return data.astype(self.dtype)
