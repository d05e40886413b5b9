"""Compile CUDA C++ to a cubin. This needs no driver and no GPU."""

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from scalarscan.kernel.cache import cached, digest


def compile_cubin(source: str, arch: str) -> bytes:
    """The cubin of `source` for an architecture such as "sm_90"."""
    # The graph says which products and sums fuse, so the compiler must not choose others.
    options = {"arch": arch, "std": "c++17", "fma": False}

    def build() -> bytes:
        return bytes(Program(source, "c++", ProgramOptions(**options)).compile("cubin").code)

    return cached(f"{digest(source, options, nvrtc.nvrtcVersion()[1:])}.cubin", build)
