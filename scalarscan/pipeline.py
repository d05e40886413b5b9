"""Every named rewrite, in the order that they run. Importing this module registers them."""

from pkgutil import resolve_name

from pytensor.compile import optdb
from pytensor.graph.rewriting.basic import GraphRewriter, dfs_rewriter

from scalarscan.autodiff.expand import merge_scalar_derivatives
from scalarscan.integration.scans import give_back_gradients, take_over_scans
from scalarscan.link.cuda.resident import note_in_place_updates
from scalarscan.passes.zero_slope import zero_slope
from scalarscan.rewrites import OPTIONAL, REQUIRED, rewrites
from scalarscan.rewrites.axis import local_axis_kernel, local_last_state, prune_axis_loops
from scalarscan.rewrites.fuse import elemwise_as_kernels, fuse, fuse_scalars_beside_kernels
from scalarscan.rewrites.kernels import (
    for_each_kernel,
    is_along_axis,
    is_over_elements,
    lazy_step,
    local_make_kernel,
    local_mark_dummy,
    on_graph,
    request,
)
from scalarscan.rewrites.merge import merge_derivatives

NUMBA, JAX = ("numba",), ("jax",)
#: `CudaLinker` asks for its rewrites by name.
CUDA = ()


def _lowering(module: str) -> GraphRewriter:
    """The rewrite `lower` of a module, which is imported only when there is a kernel for it."""
    name = f"scalarscan.{module}:lower"
    return for_each_kernel(lambda fgraph, node: resolve_name(name)(fgraph, node))


_SEQUENCE = [
    ("last_state", dfs_rewriter(local_last_state), OPTIONAL),
    ("axis_prune", prune_axis_loops, OPTIONAL),
    ("axis_kernels", dfs_rewriter(local_axis_kernel), REQUIRED),
    ("axis_merge", for_each_kernel(on_graph(merge_scalar_derivatives), is_along_axis), OPTIONAL),
    ("axis_lazy_switch", for_each_kernel(lazy_step, is_along_axis), OPTIONAL),
    ("merge", merge_derivatives, OPTIONAL),
    ("kernels", dfs_rewriter(local_make_kernel), REQUIRED),
    # On a GPU every elementwise Op is worth a kernel, or its operands would travel to the host.
    ("cuda_elemwise", elemwise_as_kernels, CUDA),
    ("fuse", fuse(is_over_elements), OPTIONAL),
    # These two need the whole of a fused expression, but not the steps that it may join next.
    ("lazy_switch", for_each_kernel(lazy_step, is_over_elements), OPTIONAL),
    ("zero_slope", for_each_kernel(on_graph(zero_slope), is_over_elements), OPTIONAL),
    # In a `Scan` the neighbours would run one step at a time, so only generated kernels take them.
    ("axis_fuse", fuse(is_along_axis), NUMBA),
    ("scalars", fuse_scalars_beside_kernels, NUMBA),
    ("axis_products", for_each_kernel(request("axis_products")), NUMBA),
    ("expand", for_each_kernel(request("expand")), REQUIRED),
    ("prune", for_each_kernel(request("prune")), OPTIONAL),
    ("lazy_bodies", for_each_kernel(request("lazy_bodies")), OPTIONAL),
    ("hoist", for_each_kernel(request("hoist")), OPTIONAL),
    # The first lowering that a mode includes takes the kernels. JAX broadcasts lazily by itself.
    ("jax", _lowering("targets.arrays.jax"), JAX),
    ("broadcast", for_each_kernel(request("broadcast")), OPTIONAL),
    ("cuda", _lowering("link.cuda.rewrites"), CUDA),
    ("cpu", _lowering("targets.cpu.kernel"), NUMBA),
    ("cpu_from_c", _lowering("targets.cpu.from_c"), (*OPTIONAL, "cxx_only")),
    ("scan", _lowering("targets.arrays.scan"), REQUIRED),
]

for position, (name, rewriter, tags) in enumerate(_SEQUENCE, start=1):
    rewrites.register(f"scalarscan_{name}", rewriter, *tags, position=position)

# These precede the first merge, so that a scan and its gradient share their forward loop. Modes
# that have no kernels lack the tags of the first, and `ss.mode` includes it by name.
optdb.register("scalarscan_take_over_scans", take_over_scans, *NUMBA, *JAX, position=-0.008)
optdb.register("scalarscan_scan_gradients", give_back_gradients, *REQUIRED, position=-0.007)
# Before any constant folding, and after `inline_ofg_expansion` at -0.01.
optdb.register("scalarscan_mark", dfs_rewriter(local_mark_dummy), *OPTIONAL, position=-0.005)
# After the algebra has settled, and before PyTensor's fusion at 48 and 49 takes the neighbours.
optdb.register("scalarscan", rewrites, *REQUIRED, position=47)
# From the import on, as a function compiled before any for the GPU may overwrite what that reads.
optdb.register("scalarscan_note_updates", note_in_place_updates, "fast_run", "inplace", position=50)
