"""Device copies of constants and shared variables, which outlast a call.

A shared variable's value stays where PyTensor keeps it, on the host, for other functions to use.
Nothing reports a write to a NumPy array, so the device's copy is trusted only while a write is
impossible: nobody has asked for the array, holds it, or has compiled an in-place update of it.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.link.basic import Container

from scalarscan._compat import FunctionGraph
from scalarscan.targets.cuda.unchanging import freeze


def _upload(array: np.ndarray) -> Any:
    import cupy

    copy = cupy.asarray(array)
    cupy.cuda.get_current_stream().synchronize()  # A later call may be on another stream.
    return freeze(copy)


def resident_constant(array: np.ndarray) -> Callable[[], Any]:
    """A function that gives the copy of `array` on the current device."""
    import cupy

    copies: dict[int, Any] = {}
    current_device = cupy.cuda.runtime.getDevice

    def fetch() -> Any:
        if (device := current_device()) not in copies:
            # If another thread came first, a recording may already hold the address of its copy.
            copies.setdefault(device, _upload(array))
        return copies[device]

    return fetch


class SharedCopy:
    """The device's copy of one shared variable, which all compiled functions use."""

    def __init__(self, container: Container) -> None:
        import cupy

        container.__class__ = _WatchedContainer
        self._container = weakref.proxy(container)
        self._current_device = cupy.cuda.runtime.getDevice
        self._lock = threading.RLock()
        self.forget()

    @classmethod
    def of(cls, var: SharedVariable) -> "SharedCopy":
        if var.container not in _copies:
            _copies[var.container] = cls(var.container)
        return _copies[var.container]

    def forget(self) -> None:
        self._keep(None, lambda: None)

    def _keep(self, copy: Any, original: Callable[[], Any]) -> None:
        with self._lock:
            self._copy, self._original = copy, original

    def fetch(self) -> Any:
        import cupy

        with self._lock:
            container = self._container
            cell = container.storage
            if not _is_private(cell) or hasattr(container, "updated_in_place"):
                self.forget()
                return cupy.asarray(cell[0])
            is_current = self._original() is cell[0]
            if not is_current or self._copy.data.device_id != self._current_device():
                self.forget()
                array = cell[0]
                self._keep(_upload(array), weakref.ref(array))
            return self._copy

    def update(self, value: Any) -> np.ndarray:
        """Keep the new `value` on the device, and return a host copy for PyTensor to store."""
        copy = value.copy()  # `value` may view a result or an argument, which callers can edit.
        array = np.empty(copy.shape, copy.dtype)
        copy.get(out=array)
        self._keep(freeze(copy), weakref.ref(array))
        return array


_copies: weakref.WeakKeyDictionary[Container, SharedCopy] = weakref.WeakKeyDictionary()


class _WatchedContainer(Container):
    """Drops the device's copy whenever the host's array is set or handed out."""

    def _touch(self) -> None:
        if copy := _copies.get(self):
            copy.forget()

    @property
    def value(self) -> Any:
        self._touch()
        return self.storage[0]

    @value.setter
    def value(self, value: Any) -> None:
        self._touch()
        Container.__set__(self, value)

    data = value

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain `Container`, so that the shared variable loads without scalarscan."""
        return object.__new__, (Container,), vars(self)


def _references(cell: list[Any]) -> int:
    return sys.getrefcount(cell[0])


_ONLY_THE_CELL = _references([np.empty(0)])


def _is_private(cell: list[Any]) -> bool:
    """Whether the memory of the array in `cell` can be reached through `cell` alone."""
    return _references(cell) == _ONLY_THE_CELL and cell[0].flags.owndata


@graph_rewriter
def note_in_place_updates(fgraph: FunctionGraph) -> None:
    """Mark the shared variables that another mode's function may overwrite. It changes no graph."""
    for position in (fgraph.update_mapping or {}).values():
        if isinstance(var := fgraph.inputs[position], SharedVariable):
            var.container.updated_in_place = True
