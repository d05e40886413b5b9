"""PyTensor modes that choose a target."""

from typing import Literal

from pytensor.compile.mode import NUMBA, Mode
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.vm import VMLinker


def mode(target: Literal["cpu", "cuda", "scan"]) -> Mode:
    """A PyTensor `Mode` that runs loops on `target`.

    Parameters
    ----------
    target
        "cpu": SIMD kernels inside PyTensor's Numba function, as in the default mode.

        "cuda": CUDA kernels. NumPy arrays in give NumPy arrays out; device arrays in give CuPy
        arrays out, with no copy to the host. It needs the `cuda` extra and a GPU.

        "scan": each loop is a `Scan` over whole tensors that keeps only its last state, and NumPy
        runs the graph. It is slow, but compiles nothing and can be inspected with `dprint`.
    """
    match target:
        case "cpu":
            return NUMBA
        case "scan":
            return Mode(VMLinker(use_cloop=False, c_thunks=False), _unfused())
        case "cuda":
            from scalarscan.targets.cuda.linker import CudaLinker, require_gpu

            require_gpu()
            return Mode(CudaLinker(), _unfused())
    raise ValueError(
        f"Unknown target {target!r}. Choose 'cpu', 'cuda' or 'scan'; for JAX pass mode='JAX' to "
        "PyTensor."
    )


def _unfused() -> RewriteDatabaseQuery:
    """All rewrites but fusion, whose `Composite` NumPy would run one element at a time."""
    return RewriteDatabaseQuery(
        include=["fast_run"], exclude=["fusion", "add_mul_fusion", "inplace"]
    )
