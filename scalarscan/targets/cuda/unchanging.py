"""Device arrays that nothing writes to, so that what is found out about them can be kept."""

import weakref
from collections.abc import Hashable
from itertools import count
from typing import Any

import numpy as np

#: For the `id` of each such array, a number that no other array will have.
_numbers: dict[int, int] = {}
_counter = count()


def freeze(array: Any) -> Any:
    """Promise that the device's `array`, which owns its memory, will never change."""
    _numbers[id(array)] = next(_counter)
    weakref.finalize(array, _numbers.pop, id(array))
    return array


def content_key(*arrays: Any) -> Hashable:
    """A key that is equal only for equal `arrays`, or None if that would take a look at the device.

    Those on the host must be small.
    """
    keys = tuple(map(_content_key, arrays))
    return None if None in keys else keys


def _content_key(array: Any) -> Hashable:
    if isinstance(array, np.ndarray | np.generic):
        return array.tobytes()
    number = _numbers.get(id(array if array.base is None else array.base))
    return None if number is None else (number, array.data.ptr, array.shape, array.strides)
