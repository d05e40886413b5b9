"""A stand-in for CuPy, so that `ss.mode("cuda")` and its linker can be tested without a GPU.

Its arrays hold NumPy's and, like CuPy's, refuse to mix with them. Kernels run through
`host_compiler`. `copies` lists what crosses between the two sides. A stream that captures runs its
work, and notes it too, to run it again in the same memory.
"""

import ctypes
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from scalarscan.targets.cuda import kernel, requirements, runtime

#: ("to device" or "to host", number of elements)
copies = []
#: No real device has this number, so caches that are keyed by device keep the two apart.
DEVICE = -1
#: Kernels run one at a time, as on one stream. A library's block index is a global variable.
_STREAM = threading.Lock()


class _Thread(threading.local):
    #: The work that this thread's stream has captured, if it is capturing.
    graph = None
    stream = None


_thread = _Thread()


def _queue(work):
    if _thread.graph is not None:
        _thread.graph.append(work)
    work()


def _keep(array):
    if _thread.graph is not None:
        _thread.graph.append(lambda: array)
    return array


def _synchronize():
    if _thread.graph is not None:
        raise RuntimeError("operation not permitted when stream is capturing")


class Stream:
    synchronize = staticmethod(_synchronize)

    def __init__(self, non_blocking=False):
        self.ptr = id(self) if non_blocking else 0

    def __enter__(self):
        _thread.stream = self

    def __exit__(self, *exception):
        _thread.stream = None

    def begin_capture(self):
        _thread.graph = []

    def end_capture(self):
        graph, _thread.graph = _thread.graph, None

        def launch(stream):
            for work in graph:
                with suppress(IndexError):  # CuPy would wrap the index round, and go on.
                    work()

        return SimpleNamespace(launch=launch)


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("A NumPy array was used on the device without being copied there.")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value._array if isinstance(value, ndarray) else value


def wrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(wrap, value))
    if not isinstance(value, np.ndarray | np.generic):
        return value
    result = object.__new__(ndarray)
    result._array = np.asarray(value)
    return result


def _on_device(function):
    def call(*args, **kwargs):
        def compute():
            with np.errstate(all="ignore"):
                return function(*_unwrap(args), **kwargs)

        def again():
            value = compute()
            if isinstance(result, ndarray) and not np.may_share_memory(value, result._array):
                result._array[...] = value

        result = wrap(compute())
        if _thread.graph is not None:
            _thread.graph.append(again)
        return result

    return call


class ndarray:
    def __init__(self, shape, dtype):
        self._array = _keep(np.full(shape, 113).astype(dtype))  # An unwritten element shows.

    @property
    def data(self):
        return SimpleNamespace(ptr=self._array.ctypes.data, device_id=DEVICE)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._array, name)
        return _on_device(value) if callable(value) else value

    def __array__(self, *args, **kwargs):
        raise TypeError("A device array was used on the host without being copied there.")

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        if any(isinstance(x, ndarray) and x.dtype == "bool" for x in index):
            _synchronize()  # The host must learn the length of the result.
        return _take(self, index if any(x is ... for x in index) else (*index, ...))

    def get(self, out=None):
        _synchronize()
        copies.append(("to host", self.size))
        out = np.empty(self.shape, self.dtype) if out is None else out
        out[...] = self._array
        return out

    def tolist(self):
        return self.get().tolist()

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())


for _name in ("add", "sub", "mul", "eq", "setitem"):
    setattr(ndarray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__")))


_take = _on_device(np.ndarray.__getitem__)


def asarray(value, dtype=None, order="K"):
    if isinstance(value, ndarray):
        return value
    _synchronize()
    copies.append(("to device", np.size(value)))
    return wrap(np.array(value, dtype, order=order))


def _launch(function, blocks, _y, _z, threads, _ty, _tz, _shared, _stream, parameters, _extra):
    packed = ctypes.string_at(ctypes.c_void_p.from_address(parameters), function.n_bytes)

    def run():
        with _STREAM:
            function(blocks, threads, packed)

    _queue(run)


def _module(source, device_id):
    from tests.host_compiler import host_kernel

    return SimpleNamespace(get_function=lambda name: SimpleNamespace(ptr=host_kernel(source, name)))


def _alloc(size):
    array = _keep(np.full(size, 77, "uint8"))
    return SimpleNamespace(
        ptr=array.ctypes.data, memset_async=lambda value, _: _queue(lambda: array.fill(value))
    )


def _copy(target, source, n_bytes, kind, stream):
    _queue(lambda: ctypes.memmove(target, source, n_bytes))


cupy = ModuleType("cupy")
cupy.ndarray, cupy.empty, cupy.asarray = ndarray, ndarray, asarray
for _name in (
    *("arange", "argsort", "broadcast_to", "concatenate", "cumprod", "cumsum", "eye", "matmul"),
    *("array_equal", "full", "ones", "searchsorted", "split", "stack", "zeros"),
):
    setattr(cupy, _name, _on_device(getattr(np, _name)))
cupy.cuda = SimpleNamespace(
    Device=lambda: SimpleNamespace(use=lambda: None, attributes={"MultiProcessorCount": 2}),
    alloc=_alloc,
    cublas=SimpleNamespace(),
    driver=SimpleNamespace(
        launchKernel=_launch,
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK=0,
        funcGetAttribute=lambda *_: 896,
    ),
    Stream=Stream,
    get_current_stream=lambda: _thread.stream or Stream(),
    MemoryPool=lambda: None,
    using_allocator=nullcontext,
    alloc_pinned_memory=bytearray,
    runtime=SimpleNamespace(
        getDevice=lambda: DEVICE, deviceSynchronize=_synchronize, memcpyAsync=_copy, memcpyDefault=4
    ),
)


@contextmanager
def installed():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setattr(requirements, "require_gpu", lambda: None)
        patch.setattr(runtime, "_module", _module)
        kernel._launcher.cache_clear()
        try:
            yield cupy
        finally:
            kernel._launcher.cache_clear()
