"""PyTensor modes that choose a target."""

import os
from importlib import import_module
from numbers import Integral
from types import ModuleType
from typing import Literal

from pytensor.compile.mode import NUMBA, Mode
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.vm import VMLinker
from wrapt import register_post_import_hook

from scalarscan.targets.cpu.linker import ThreadedLinker
from scalarscan.targets.cuda import requirements


def mode(target: Literal["cpu", "cuda", "scan"], *, threads: int = 1, replay: bool = True) -> Mode:
    """A PyTensor `Mode` that runs loops on `target`.

    Parameters
    ----------
    target
        "cpu": SIMD kernels inside PyTensor's Numba function, as in the default mode.

        "cuda": CUDA kernels. NumPy arrays in give NumPy arrays out; device arrays in give CuPy
        arrays out, with no copy to the host. It needs a GPU, and the extra `cuda` or `cuda12`.

        "scan": each loop is a `Scan` over whole tensors that keeps only its last state, and NumPy
        runs the graph. It is slow, but generates no code and can be inspected with `dprint`.
    threads
        For "cpu", the most threads that a kernel may use. One with little work uses fewer. Results
        and errors are the same, to the bit, for any number.
    replay
        For "cuda", whether repeated calls with NumPy arguments may run as one CUDA graph.
    """
    _check_threads(target, threads)
    if not replay and target != "cuda":
        raise ValueError(f"`replay` is an option of the 'cuda' target, not of {target!r}.")
    match target:
        case "cpu":
            if threads == 1:
                return NUMBA
            register_post_import_hook(_extend_sampling, "pymc")
            return Mode(ThreadedLinker(int(threads)), NUMBA.provided_optimizer)
        case "scan":
            return Mode(VMLinker(use_cloop=False, c_thunks=False), _unfused())
        case "cuda":
            from scalarscan.link.cuda.linker import CudaLinker, PlainCudaLinker

            requirements.require_gpu()
            register_post_import_hook(_extend_sampling, "pymc")
            linker = CudaLinker() if replay else PlainCudaLinker()
            return Mode(linker, _unfused().including("scalarscan_cuda_rows"))
    raise ValueError(
        f"Unknown target {target!r}. Choose 'cpu', 'cuda' or 'scan'; for JAX pass mode='JAX' to "
        "PyTensor."
    )


def _extend_sampling(pymc: ModuleType) -> None:
    import_module("scalarscan.integration.gpu_sampling")  # Importing patches PyMC, once.


def _check_threads(target: str, threads: int) -> None:
    if isinstance(threads, bool) or not isinstance(threads, Integral):
        raise TypeError(f"`threads` must be an integer, such as os.cpu_count(), got {threads!r}.")
    if threads < 1:
        raise ValueError(f"`threads` must be at least 1, got {threads}.")
    if threads > 1 and target != "cpu":
        raise ValueError(f"`threads` is an option of the 'cpu' target, not of {target!r}.")
    if threads > 1 and os.name != "posix":
        raise NotImplementedError("More than one thread needs POSIX threads. Pass threads=1.")


def _unfused() -> RewriteDatabaseQuery:
    """All rewrites but fusion, whose `Composite` NumPy would run one element at a time."""
    return RewriteDatabaseQuery(
        include=["fast_run", "scalarscan_take_over_scans"],
        exclude=["fusion", "add_mul_fusion", "inplace"],
    )
