"""Choose what new memory holds, so that a kernel that relies on it fails every time."""

import ctypes
import platform
from contextlib import contextmanager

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
