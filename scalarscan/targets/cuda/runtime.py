"""Load kernels on CuPy's current device, and launch them at little cost to the host."""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

#: Maps device arrays to a list of device arrays. It may return before the device has finished.
type DeviceFunction = Callable[..., list[Any]]

MAX_PLANS, MAX_THREADS = 64, 32

#: Threads that missed the cache together would each load a module, and only one would stay loaded.
_LOADING = threading.Lock()


def load(source: str, entry: str) -> Any:
    """The ``extern "C"`` kernel `entry` of `source`, as a CuPy function on the current device."""
    import cupy

    with _LOADING:
        return _module(source, cupy.cuda.runtime.getDevice()).get_function(entry)


@cache
def _module(source: str, device_id: int) -> Any:
    """It stays loaded, as a recording may launch it at any time."""
    import cupy

    from scalarscan.targets.cuda.nvrtc import compile_cubin

    device = cupy.cuda.Device(device_id)
    device.use()  # This creates the context that the module is loaded into.
    module = cupy.cuda.Module()
    module.load(compile_cubin(source, f"sm_{device.compute_capability}"))
    return module


def most_threads(function: Any) -> int:
    """The largest block that `function` from `load` can have."""
    import cupy

    driver = cupy.cuda.driver
    return driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function.ptr)


def bind_launch(function: Any, blocks: int, threads: int, n_parameters: int) -> Callable[..., None]:
    """``launch(*integers)``, which runs `function` from `load` on CuPy's current stream.

    Every parameter of the kernel must be an address or a ``long long``. `launch` owns the
    buffer that they are packed into, so only the thread that bound it may call it.
    """
    import cupy

    cupy.cuda.Device().use()  # A new thread has no context until it chooses a device.
    values = (ctypes.c_int64 * n_parameters)()
    first = ctypes.addressof(values)
    addresses = (ctypes.c_void_p * n_parameters)(*range(first, first + 8 * n_parameters, 8))
    pack, address_of = struct.Struct(f"{n_parameters}q").pack_into, ctypes.addressof
    start, current_stream = cupy.cuda.driver.launchKernel, cupy.cuda.get_current_stream

    def launch(*integers: int) -> None:
        pack(values, 0, *integers)
        stream, parameters = current_stream().ptr, address_of(addresses)
        start(function.ptr, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0)

    return launch


def for_each_thread() -> Callable[[], dict[Any, Any]]:
    """A function that gives the calling thread a dictionary of its own, which may be forgotten.

    A `threading.local` would be empty in every call from a thread that Python did not start, such
    as one of nutpie's chains.
    """
    of_thread: Callable[[int], dict[Any, Any]] = lru_cache(MAX_THREADS)(lambda number: {})
    return lambda: of_thread(threading.get_native_id())


def planned(make_plan: Callable[..., DeviceFunction]) -> DeviceFunction:
    """``lambda *arrays: make_plan(*arrays)(*arrays)``, with the plans kept for reuse.

    A plan serves arrays of the same shapes and strides, on one device and in one thread. It must
    not depend on their addresses, nor keep them alive.
    """
    import cupy

    current_device, own_plans = cupy.cuda.runtime.getDevice, for_each_thread()

    def run(*arrays: Any) -> list[Any]:
        plans: dict[Any, DeviceFunction] = own_plans()
        key = (current_device(), *[(array.shape, array.strides) for array in arrays])
        if (plan := plans.get(key)) is None:
            if len(plans) >= MAX_PLANS:
                del plans[next(iter(plans))]
            plan = plans[key] = make_plan(*arrays)
        return plan(*arrays)

    return run
