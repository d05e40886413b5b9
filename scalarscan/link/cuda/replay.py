"""Replay the launches of a call as one CUDA graph, which costs the host as much as one of them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from scalarscan.link.cuda.threads import HOST_STATE
from scalarscan.targets.cuda.codegen.tuning import VECTOR_BYTES
from scalarscan.targets.cuda.recording import Notes, notes

#: A recording costs about as much as this many calls, so that many equal ones precede it.
CALLS_BEFORE_RECORDING = 8
#: With more to copy or to keep than this, the launches are a small part of a call.
MAX_COPIED_BYTES, MAX_KEPT_BYTES = 2**20, 2**28

type Launches = Callable[..., list[Any]]


def layout_of(value: Any) -> tuple[tuple[int, ...], str]:
    """The shape of a host value, and its order on the device, which decides the order of sums."""
    array = np.asarray(value)
    return array.shape, "F" if array.flags.fnc else "C"


class _Refused(Exception):
    pass


@dataclass
class _Calls:
    """Calls that differ only in the values that they upload."""

    key: object = None
    #: The key has the identities of device arrays, which must not be reused.
    values: Sequence[Any] = ()
    count: int = 0
    #: There is a recording for each thread that may be in a call at one time.
    idle: list["_Recording"] = field(default_factory=list)
    refusal: str | None = None

    def take(self) -> "_Recording | None":
        try:
            return self.idle.pop()
        except IndexError:  # Another thread could come between a test and the pop.
            return None


class Replayer:
    """Calls ``launches(*uploads, *others)``, or replays it.

    `dtypes` are those of the uploads. The key of a call must tell all else that it depends on.
    A `refusal` says why no call of this function comes here.
    """

    def __init__(self, launches: Launches, dtypes: Sequence[str], refusal: str | None) -> None:
        self._launches, self._dtypes, self._calls = launches, dtypes, _Calls(refusal=refusal)

    def __call__(self, key: object, uploads: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        calls = self._calls
        if key != calls.key:
            with HOST_STATE:  # The old recordings free their memory, which could spoil a capture.
                calls = self._calls = _Calls(key, others)
        calls.count += 1
        if calls.count <= CALLS_BEFORE_RECORDING or calls.refusal:
            return self._launches(*uploads, *others)
        if (recording := calls.take() or self._record(calls, uploads, others)) is None:
            return self._launches(*uploads, *others)
        results = recording.replay(uploads)
        calls.idle.append(recording)
        if results is None:
            results = self._launches(*uploads, *others)  # This raises if a check has failed.
            calls.refusal, calls.idle = "its indices or conditions change from call to call", []
        return results

    def _record(
        self, calls: _Calls, uploads: Sequence[Any], others: Sequence[Any]
    ) -> "_Recording | None":
        arrays = list(map(np.asarray, uploads, self._dtypes))
        try:
            # Another recording's work, such as freeing its memory, would spoil a capture. A lock of
            # its own could deadlock, since this one is taken both around a recording and within it.
            with HOST_STATE:
                return _Recording(lambda *staged: self._launches(*staged, *others), arrays)
        except _Refused as refusal:
            calls.refusal = str(refusal)
            return None

    def describe(self) -> str:
        if self._calls.refusal:
            return f"Replay: none, as {self._calls.refusal}"
        if self._calls.idle:
            return "Replay: as one CUDA graph"
        return (
            f"Replay: to be tried after {CALLS_BEFORE_RECORDING} alike calls with NumPy arguments"
        )


class _Block:
    """Pinned memory on the host, with room for arrays like `models`, which may be the device's."""

    def __init__(self, models: Sequence[Any]) -> None:
        import cupy

        sizes = (-(-x.nbytes // VECTOR_BYTES) * VECTOR_BYTES for x in models)
        *starts, self.size = accumulate(sizes, initial=0)
        if self.size > MAX_COPIED_BYTES:
            raise _Refused(f"its arguments or its results take over {MAX_COPIED_BYTES:,} bytes")
        self._parts = [
            (
                slice(i, i + x.nbytes),
                x.dtype,
                *(layout_of(x) if type(x) is np.ndarray else (x.shape, "C")),
            )
            for x, i in zip(models, starts, strict=True)
        ]
        memory = cupy.cuda.alloc_pinned_memory(max(self.size, 1))
        self.bytes = np.frombuffer(memory, "uint8", self.size)
        self.arrays = self.views(self.bytes)

    def views(self, memory: Any) -> list[Any]:
        return [
            memory[part].view(dtype).reshape(shape, order=order)
            for part, dtype, shape, order in self._parts
        ]


class _Recording:
    """The graph of one call, with its own stream and all the memory that it uses."""

    def __init__(self, launches: Launches, uploads: Sequence[np.ndarray]) -> None:
        import cupy

        self._inputs, self._notes = _Block(uploads), Notes()
        self._stream, self._pool = cupy.cuda.Stream(non_blocking=True), cupy.cuda.MemoryPool()
        self._kept: list[Any] = []
        self._n_bytes = 0
        with self._recording():
            self._staging = cupy.ndarray((self._inputs.size,), "uint8")
            staged = self._inputs.views(self._staging)
            self._stage(uploads)
            self._copy(self._inputs.bytes, self._staging)
            results = launches(*staged)
            self._stream.synchronize()
            if self._n_bytes > MAX_KEPT_BYTES:
                raise _Refused(f"it would keep over {MAX_KEPT_BYTES:,} bytes of the GPU's memory")
            on_device = [y for y in results if type(y) is cupy.ndarray]
            read = [x for x in self._notes.found if isinstance(x, np.ndarray)]
            self._outputs = _Block([*on_device, *read])
            self._graph = self._capture(launches, staged)
        copies = iter(self._outputs.arrays)
        self._results = [next(copies) if type(y) is cupy.ndarray else y.copy() for y in results]
        self._assumed = [(copy, x.tobytes()) for copy, x in zip(copies, read, strict=True)]

    @contextmanager
    def _recording(self) -> Iterator[None]:
        import cupy

        token = notes.set(self._notes)
        try:
            with self._stream, cupy.cuda.using_allocator(self._allocate):
                yield
        except MemoryError as error:
            raise _Refused("the GPU has no memory to spare") from error
        finally:
            notes.reset(token)

    def _allocate(self, n_bytes: int) -> Any:
        memory = self._pool.malloc(n_bytes)
        self._n_bytes += n_bytes
        if self._notes.pending is not None:
            self._kept.append(memory)
        return memory

    def _capture(self, launches: Launches, staged: Sequence[Any]) -> Any:
        import cupy

        self._notes.pending = deque(self._notes.found)
        self._stream.begin_capture()
        try:
            self._copy(self._inputs.bytes, self._staging)
            results = [y for y in launches(*staged) if type(y) is cupy.ndarray]
            results += self._notes.read
            for result, copy in zip(results, self._outputs.arrays, strict=True):
                self._copy(result if result.flags.c_contiguous else result.copy(), copy)
            return self._stream.end_capture()
        except BaseException as error:
            with suppress(RuntimeError):  # A capture that has been spoilt raises as it ends.
                self._stream.end_capture()
            if isinstance(error, RuntimeError):  # CuPy and CUDA refuse so.
                raise _Refused(f"CUDA cannot record one of its Ops: {error}") from error
            raise

    def _copy(self, source: Any, target: Any) -> None:
        """CuPy's own copies refuse to be captured, as the host's memory might not last."""
        import cupy

        runtime = cupy.cuda.runtime
        to, start = (
            x.ctypes.data if type(x) is np.ndarray else x.data.ptr for x in (target, source)
        )
        runtime.memcpyAsync(to, start, source.nbytes, runtime.memcpyDefault, self._stream.ptr)

    def _stage(self, uploads: Sequence[Any]) -> None:
        for place, value in zip(self._inputs.arrays, uploads, strict=True):
            place[...] = value

    def replay(self, uploads: Sequence[Any]) -> list[Any] | None:
        """The results, or None if the device has not arrived at what the capture assumed."""
        self._stage(uploads)
        self._graph.launch(self._stream)
        self._stream.synchronize()
        for copy, expected in self._assumed:
            if copy.tobytes() != expected:
                return None
        return [y.copy() for y in self._results]
