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
class Foreign:
    """Another library's device array, seen as CuPy's."""

    array: Any
    #: Call it after queueing work, so that the owner cannot free or overwrite the memory first.
    hand_back: Callable[[], None]


def as_foreign(value: Any) -> Foreign | None:
    """`value`, if it is a device array. The current stream waits for the work that fills it."""
    import cupy

    if isinstance(value, Foreign):
        return value
    ours = cupy.cuda.get_current_stream()
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if not value.is_cuda:
            return None
        theirs = torch.cuda.current_stream(value.device).cuda_stream

        def hand_back() -> None:
            if theirs != ours.ptr:
                finished = ours.record()
                cupy.cuda.runtime.streamWaitEvent(theirs, finished.ptr)

        return Foreign(cupy.from_dlpack(value.detach()), hand_back)
    # Other libraries do not say which stream will reuse the memory, so the host has to wait.
    if hasattr(value, "__dlpack_device__"):
        is_cuda = value.__dlpack_device__()[0] in _DLPACK_CUDA
        return Foreign(cupy.from_dlpack(value), ours.synchronize) if is_cuda else None
    if hasattr(value, "__cuda_array_interface__"):
        return Foreign(cupy.asarray(value), ours.synchronize)
    return None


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
            if isinstance(data, np.ndarray) or (foreign := as_foreign(data)) is None:
                return super().filter(data, strict, allow_downcast)
            return Foreign(self.filter(foreign.array, strict, allow_downcast), foreign.hand_back)

        if data.data.device_id != self._current_device() and data.size:
            raise ValueError(
                f"Got an array on GPU {data.data.device_id}, but the current one is GPU "
                f"{self._current_device()}. Call the function inside `with cupy.cuda.Device(...)`."
            )
        if data.shape != self._valid_shape:
            # PyTensor's own checks of the shape, on a host array that takes no memory.
            super().filter(np.broadcast_to(np.zeros((), self.dtype), data.shape))
            self._valid_shape = data.shape
        if data.dtype == self._dtype:
            return data
        if strict or not (allow_downcast or np.can_cast(data.dtype, self.dtype)):
            raise TypeError(f"Expected {self.dtype}, got a {data.dtype} device array. Cast it.")
        return data.astype(self.dtype)
