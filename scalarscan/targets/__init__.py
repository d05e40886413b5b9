"""The lowerings of kernels, each a named rewrite. The first that a mode includes takes them."""

from importlib import import_module

from pytensor.graph.rewriting.basic import GraphRewriter

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.rewrites import REQUIRED, rewrites
from scalarscan.rewrites.fuse import elemwise_as_kernels
from scalarscan.rewrites.kernels import replace_kernels


def _lowering(module: str) -> GraphRewriter:
    """The rewrite `lower` of `module`, which is imported only when there is a kernel for it."""

    def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
        return import_module(f"{__name__}.{module}").lower(fgraph, node)

    return replace_kernels(lower)


# On a GPU every elementwise Op is worth a kernel, or its operands would travel to the host.
rewrites.register("scalarscan_cuda_elemwise", elemwise_as_kernels, position=2.5)
# JAX may differentiate a kernel, so it takes it before `scalarscan_expand` forgets how.
rewrites.register("scalarscan_jax", _lowering("jax"), "jax", position=4.5)
rewrites.register("scalarscan_cuda", _lowering("cuda.kernel"), position=10)
rewrites.register("scalarscan_cpu", _lowering("cpu.dispatch"), "numba", position=11)
rewrites.register("scalarscan_scan", _lowering("scan"), *REQUIRED, position=12)
