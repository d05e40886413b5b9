"""The most memory that one call holds beyond its arguments."""

import ctypes
import re
import sys
from pathlib import Path

from benchmarks.harness import Call


def peak_host_bytes(call: Call) -> int | None:
    """The growth of the resident set, or None without Linux's means of measuring it."""

    def kibibytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    try:
        ctypes.CDLL(None).malloc_trim(0)  # Or the call would reuse freed memory unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before, _ = kibibytes("VmRSS"), kibibytes("VmHWM")
    except (AttributeError, IndexError, OSError):
        return None
    _results = call()
    return 1024 * (kibibytes("VmHWM") - before)


def peak_device_bytes(call: Call) -> int | None:
    """What CuPy and PyTorch allocate, or None if the call uses neither. JAX keeps no such peak."""
    import cupy

    torch = sys.modules.get("torch")
    if torch:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if torch else 0
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        call()
    return pool.total_bytes() + (torch.cuda.max_memory_allocated() - before if torch else 0) or None
