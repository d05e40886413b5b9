"""The lowerings of kernels, each a named rewrite. The first that a mode includes takes them."""

from importlib import import_module

from pytensor.compile import optdb
from pytensor.graph.rewriting.basic import GraphRewriter

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.rewrites import REQUIRED, rewrites
from scalarscan.rewrites.axis import plain_products
from scalarscan.rewrites.axis_fuse import fuse_into_axis_kernels
from scalarscan.rewrites.fuse import elemwise_as_kernels
from scalarscan.rewrites.kernels import is_open, is_open_axis_kernel, replace_kernels
from scalarscan.targets.cuda.resident import note_in_place_updates


def _lowering(elementwise: str, along_axis: str) -> GraphRewriter:
    """The rewrite `lower` of two modules, each imported only when there is a kernel for it."""

    def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
        module = along_axis if is_open_axis_kernel(node) else elementwise
        return import_module(f"{__name__}.{module}").lower(fgraph, node)

    return replace_kernels(lower, is_open)


# From the import on, as a function compiled before any for the GPU may overwrite what that reads.
optdb.register("scalarscan_note_updates", note_in_place_updates, "fast_run", "inplace", position=50)

# On a GPU every elementwise Op is worth a kernel, or its operands would travel to the host.
rewrites.register("scalarscan_cuda_elemwise", elemwise_as_kernels, position=2.5)
# JAX may differentiate a kernel, so it takes it before `scalarscan_expand` forgets how.
rewrites.register("scalarscan_jax", _lowering("jax", "jax_axis"), "jax", position=4.5)
# In a `Scan` the neighbours would run one step at a time, so only generated kernels take them.
rewrites.register("scalarscan_axis_fuse", fuse_into_axis_kernels, "numba", position=4.7)
rewrites.register(
    "scalarscan_axis_products",
    replace_kernels(plain_products, is_open_axis_kernel),
    "numba",
    position=4.8,
)
rewrites.register("scalarscan_cuda", _lowering("cuda.kernel", "cuda.axis"), position=10)
rewrites.register("scalarscan_cpu", _lowering("cpu.elementwise", "cpu.axis"), "numba", position=11)
rewrites.register("scalarscan_scan", _lowering("scan", "scan_axis"), *REQUIRED, position=12)
