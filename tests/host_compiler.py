"""Compile CUDA source with g++, to run it without a GPU."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from scalarscan.targets.cuda.nvrtc import compile_cubin

# Without -fno-gnu-unique, all kernels would share the first one's static arrays.
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-gnu-unique"]


#: Converts to the type of any parameter, which it reads from the packed arguments.
FIELD = "struct Field { long long* at; template <class T> operator T() { return *(T*)at; } };"


def host_kernel(source, name):
    """``launch(blocks, threads, arguments)`` for the kernel `name` of `source`."""
    return _library(source)[f"launch_{name}"]


@cache
def _library(source):
    """`source` after the C++ that stands in for CUDA. NVRTC must accept it as it is."""
    assert compile_cubin(source, "sm_90").startswith(b"\x7fELF")
    shim = "warps_on_host.h" if "__shfl_sync" in source else "threads_on_host.h"
    text = [Path(__file__).with_name(shim).read_text(), source, FIELD]
    for name, parameters in re.findall(r"__global__ .* (scalarscan_\w+)\(([^)]*)", source):
        fields = ", ".join(f"Field{{at + {i}}}" for i in range(parameters.count(",") + 1))
        text.append(
            f'extern "C" void launch_{name}(int blocks, int threads, long long* at) '
            f"{{ launch(blocks, threads, [=] {{ {name}({fields}); }}); }}"
        )
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"
        command = ["g++", "-xc++", *FLAGS, "-", "-o", library]
        subprocess.run(command, input="\n".join(text), text=True, check=True)
        return ctypes.CDLL(str(library))
