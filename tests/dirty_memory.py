"""Arrange memory so that a kernel that reads what it should not fails every time."""

import ctypes
import mmap
import platform
from contextlib import contextmanager

import numpy as np

M_PERTURB = -6
#: As integers and floats: 0, which traps as a divisor; -1 and NaN; and huge numbers. Only glibc
#: fills memory on request.
FILLS = (0x00, 0xFF, 0x7F) if platform.libc_ver()[0] == "glibc" else ()


@contextmanager
def new_memory_filled_with(byte):
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_PERTURB, ~byte)  # glibc writes the complement, and takes 0 for off.
    try:
        yield
    finally:
        mallopt(M_PERTURB, 0)


def between_guard_pages(array):
    """Two copies of `array`. Any access before the first, or after the second, is a fault."""
    page = mmap.PAGESIZE
    size = -(-2 * array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), "uint8")
    for guard in (memory, memory[-page:]):
        address = ctypes.c_void_p(guard.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    usable = memory[page:-page].view(array.dtype)
    usable[: array.size] = usable[-array.size :] = array.ravel()
    return usable[: array.size].reshape(array.shape), usable[-array.size :].reshape(array.shape)
