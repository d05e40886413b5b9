"""What a device function must do so that its launches can be recorded, and replayed without it.

A recording runs the function twice. The *rehearsal* is an ordinary run. The *capture* only notes
the launches, so nothing in it may wait for the device or copy from the host. It reuses what the
rehearsal found, and a replay counts only if the device arrives at the same.
"""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Notes:
    #: The results of `once` in the rehearsal. They stay here, as the launches may use their memory.
    found: list[Any] = field(default_factory=list)
    #: During the capture, those that it has yet to ask for.
    pending: deque[Any] | None = None
    #: The device arrays that the capture has read. A replay must give them the values in `found`.
    read: list[Any] = field(default_factory=list)


notes: ContextVar[Notes | None] = ContextVar("notes", default=None)


def once[T](function: Callable[[], T]) -> T:
    """``function()``, which a capture takes from the rehearsal."""
    if (current := notes.get()) is None:
        return function()
    if current.pending is not None:
        return current.pending.popleft()
    token = notes.set(None)  # The capture will skip all of it, and so any `once` inside.
    try:
        current.found.append(result := function())
    finally:
        notes.reset(token)
    return result


def read(array: Any) -> np.ndarray:
    """A copy on the host of a few integers or flags, which decide what is launched next."""
    if (current := notes.get()) and current.pending is not None:
        current.read.append(array)
    return once(array.get)
