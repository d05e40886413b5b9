"""Where a mode keeps its thread count: in its linker, which survives PyMC's rebuilding of modes."""

from pytensor.graph.rewriting.basic import get_active_mode
from pytensor.link.numba.linker import NumbaLinker

from scalarscan._compat import FunctionGraph


class ThreadedLinker(NumbaLinker):
    """PyTensor's Numba linker, with kernels that may use up to `threads` threads."""

    def __init__(self, threads: int = 1, *, allow_gc: bool | None = None) -> None:
        super().__init__(allow_gc=allow_gc)
        self.threads = threads

    def __repr__(self) -> str:
        return f"{type(self).__name__}(threads={self.threads})"


def thread_count(fgraph: FunctionGraph) -> int:
    """That of the mode in which `fgraph` is being rewritten."""
    linker = get_active_mode(fgraph).linker
    return linker.threads if isinstance(linker, ThreadedLinker) else 1
