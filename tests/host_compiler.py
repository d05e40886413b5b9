"""Compile CUDA source with g++, to run it without a GPU."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from scalarscan.targets.cuda.nvrtc import compile_cubin

# Without -fno-gnu-unique, all kernels would share the first one's static arrays.
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-gnu-unique"]


@cache
def host_library(source, *, before, after=""):
    """`source` between the C++ that stands in for CUDA. NVRTC must accept it as it is."""
    assert compile_cubin(source, "sm_90").startswith(b"\x7fELF")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"
        command = ["g++", "-xc++", *FLAGS, "-", "-o", library]
        subprocess.run(command, input=before + source + after, text=True, check=True)
        return ctypes.CDLL(str(library))
