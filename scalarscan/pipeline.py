"""Every named rewrite, in the order that they run. Importing this module registers them."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

from pytensor.compile import optdb
from pytensor.graph.rewriting.basic import GraphRewriter, dfs_rewriter, graph_rewriter, in2out
from pytensor.graph.rewriting.db import SequenceDB
from pytensor.tensor.basic import Alloc, AllocEmpty

from scalarscan._compat import Apply
from scalarscan.arrays.limit import Limit
from scalarscan.autodiff.expand import merge_scalar_derivatives
from scalarscan.integration.scan_reasons import tag_reasons
from scalarscan.integration.scans import give_back_gradients, take_over_scans
from scalarscan.integration.takeover import (
    local_give_back,
    local_polygamma_kernel,
    local_take_over,
    when_enabled,
)
from scalarscan.integration.unscaled import local_expand_unscaled, local_log_bessel
from scalarscan.kernel.compile import BROADCAST, PASSES
from scalarscan.link.cuda.resident import note_in_place_updates
from scalarscan.passes.zero_slope import zero_slope
from scalarscan.rewrites.array_loops import (
    is_array_loop,
    local_limit_as_loops,
    merge_array_loops,
    prune_array_loops,
    settle_array_checks,
)
from scalarscan.rewrites.axis import (
    keep_length_checks,
    local_axis_kernel,
    local_last_arrays,
    local_last_state,
    prune_axis_loops,
)
from scalarscan.rewrites.entries import local_sum_for_each_entry
from scalarscan.rewrites.forward_mode import choose_forward_mode
from scalarscan.rewrites.fuse import (
    elemwise_as_kernels,
    fuse,
    fuse_scalars_beside_kernels,
    local_sum_after_kernel,
)
from scalarscan.rewrites.kernels import (
    for_each_kernel,
    is_along_axis,
    is_open,
    is_over_elements,
    lazy_step,
    local_make_kernel,
    local_mark_dummy,
    on_graph,
    request,
    settle_checks,
)
from scalarscan.rewrites.merge import merge_derivatives
from scalarscan.rewrites.routines import RoutineOp, gather_routines, loops_as_routines
from scalarscan.rewrites.rows.checks import checks_as_sums
from scalarscan.rewrites.rows.constant_rows import arrange_constant_rows
from scalarscan.rewrites.rows.short_axes import unroll_short_axes
from scalarscan.rewrites.rows.siblings import merge_siblings
from scalarscan.rewrites.rows.start import inline_large_functions, start_kernels
from scalarscan.rewrites.rows.tabulate import tabulate
from scalarscan.rewrites.stacks import local_lower_stack, local_part_of_stack, local_unstack_stack
from scalarscan.special.shares import local_share_normalizer

OPTIONAL = ("fast_run", "fast_compile")
REQUIRED = (*OPTIONAL, "minimum_compile")
NUMBA, JAX = ("numba",), ("jax",)
#: `CudaLinker` asks for its rewrites by name.
CUDA = ()
#: `ss.mode("cuda")` asks for the rewrites of rows by this tag, so that a user can exclude each.
CUDA_ROWS = ("scalarscan_cuda_rows",)
ROWS = (*NUMBA, *CUDA_ROWS)


def _lowering(module: str, accepts: Callable[[Apply], bool] = is_open) -> GraphRewriter:
    """The rewrite `lower` of a module, which is imported only when there is a kernel for it."""
    name = f"scalarscan.{module}:lower"
    return for_each_kernel(lambda fgraph, node: resolve_name(name)(fgraph, node), accepts)


def _for_cuda(name: str) -> GraphRewriter:
    """A rewrite of the GPU's linker, which is imported only when a mode asks for it."""
    name = f"scalarscan.link.cuda.rewrites:{name}"
    return graph_rewriter(lambda fgraph: resolve_name(name).rewrite(fgraph))


def _loops_or_allocates(node: Apply) -> bool:
    return is_array_loop(node) or isinstance(node.op, Alloc | AllocEmpty | Limit)


_over_elements = partial(for_each_kernel, accepts=is_over_elements)
_PASS_TAGS = {"axis_products": NUMBA, "expand": REQUIRED}
_SEQUENCE = [
    ("give_back", dfs_rewriter(local_give_back), REQUIRED),
    ("part_of_stack", dfs_rewriter(local_unstack_stack, local_part_of_stack), OPTIONAL),
    ("last_state", dfs_rewriter(local_last_state, local_last_arrays), OPTIONAL),
    ("array_merge", merge_array_loops, OPTIONAL),
    ("array_prune", prune_array_loops, OPTIONAL),
    ("array_checks", settle_array_checks, REQUIRED),
    ("jax_arrays", _lowering("targets.arrays.jax_arrays", _loops_or_allocates), JAX),
    ("cuda_arrays", _lowering("targets.cuda.routine", is_array_loop), CUDA),
    ("axis_lengths", keep_length_checks, REQUIRED),
    ("share_normalizer", dfs_rewriter(local_share_normalizer), OPTIONAL),
    ("axis_forward_mode", choose_forward_mode, OPTIONAL),
    ("axis_prune", prune_axis_loops, OPTIONAL),
    ("axis_kernels", dfs_rewriter(local_axis_kernel), REQUIRED),
    ("entries", dfs_rewriter(local_sum_for_each_entry), ROWS),
    ("merge", merge_derivatives, OPTIONAL),
    ("kernels", dfs_rewriter(local_make_kernel), REQUIRED),
    ("settle_checks", settle_checks, REQUIRED),
    ("axis_merge", for_each_kernel(on_graph(merge_scalar_derivatives), is_along_axis), OPTIONAL),
    ("axis_lazy_switch", for_each_kernel(lazy_step, is_along_axis), OPTIONAL),
    ("polygamma", dfs_rewriter(local_polygamma_kernel), NUMBA),
    ("inline", when_enabled(inline_large_functions), ROWS),
    # Columns that never meet in a kernel are not checked to be equally long.
    ("short_axes", when_enabled(unroll_short_axes), (*ROWS, "shape_unsafe")),
    ("checks", when_enabled(checks_as_sums), ROWS),
    ("rows", when_enabled(start_kernels), ROWS),
    ("cuda_products", _for_cuda("vector_products"), CUDA),
    # On a GPU every elementwise Op is worth a kernel, or its operands would travel to the host.
    ("cuda_elemwise", elemwise_as_kernels, CUDA),
    ("fuse", fuse(is_over_elements), OPTIONAL),
    ("constant_rows", when_enabled(_over_elements(arrange_constant_rows)), ROWS),
    ("tabulate", when_enabled(_over_elements(tabulate)), ROWS),
    ("cuda_siblings", when_enabled(merge_siblings), CUDA_ROWS),
    # These two need the whole of a fused expression, but not the steps that it may join next.
    ("lazy_switch", _over_elements(lazy_step), OPTIONAL),
    ("zero_slope", _over_elements(on_graph(zero_slope)), OPTIONAL),
    # In a `Scan` the neighbours would run one step at a time, so only generated kernels take them.
    ("axis_fuse", fuse(is_along_axis), NUMBA),
    ("scalars", fuse_scalars_beside_kernels, NUMBA),
    *((name, for_each_kernel(request(name)), _PASS_TAGS.get(name, OPTIONAL)) for name in PASSES),
    # The first lowering that a mode includes takes the kernels. JAX broadcasts lazily by itself.
    ("jax", _lowering("targets.arrays.jax"), JAX),
    (BROADCAST, for_each_kernel(request(BROADCAST)), OPTIONAL),
    ("cuda", _lowering("link.cuda.rewrites"), CUDA),
    ("cpu", _lowering("targets.cpu.kernel"), NUMBA),
    ("routines", gather_routines, NUMBA),
    ("array_routines", loops_as_routines, NUMBA),
    (
        "cpu_routines",
        _lowering("targets.cpu.routines.op", lambda x: type(x.op) is RoutineOp),
        NUMBA,
    ),
    ("stacks", dfs_rewriter(local_lower_stack), REQUIRED),
    ("cpu_from_c", _lowering("targets.cpu.from_c"), (*OPTIONAL, "cxx_only")),
    ("scan", _lowering("targets.arrays.scan"), REQUIRED),
]

rewrites = SequenceDB()
for position, (name, rewriter, tags) in enumerate(_SEQUENCE):
    rewrites.register(f"scalarscan_{name}", rewriter, *tags, position=position)

#: The places of the others, and of that sequence, among PyTensor's own rewrites.
IN_OPTDB = {
    # These precede the first merge, so that a scan and its gradient share their forward loop.
    # Modes that have no kernels lack the tags of the first, and `ss.mode` includes it by name.
    "scalarscan_take_over_scans": (take_over_scans, (*NUMBA, *JAX), -0.008),
    "scalarscan_scan_gradients": (give_back_gradients, REQUIRED, -0.007),
    # These precede any constant folding, and follow `inline_ofg_expansion` at -0.01.
    "scalarscan_take_over": (in2out(local_take_over), OPTIONAL, -0.006),
    "scalarscan_mark": (dfs_rewriter(local_mark_dummy), OPTIONAL, -0.005),
    "scalarscan_array_limits": (dfs_rewriter(local_limit_as_loops), REQUIRED, -0.004),
    # By now no copies or new axes stand between a probability and its logarithm.
    "scalarscan_take_over_again": (in2out(local_take_over), OPTIONAL, 1.4),
    # The rewrites that know an `OpFromGraph` by its name have run.
    "scalarscan_cuda_inline": (_for_cuda("inline_inner_graphs"), CUDA, 46.9),
    # The algebra has settled, and PyTensor's fusion at 48 and 49 has not yet taken the neighbours.
    "scalarscan": (rewrites, REQUIRED, 47),
    # A function that is compiled before any for the GPU may overwrite what that one will read.
    "scalarscan_note_updates": (note_in_place_updates, ("fast_run", "inplace"), 50),
    # This must see where every other node will run.
    "scalarscan_cuda_scalars": (_for_cuda("fuse_device_scalars"), CUDA, 99),
    # No other rewrite replaces a node after this.
    "scalarscan_scan_reasons": (tag_reasons, REQUIRED, 200),
}
for name, (rewriter, tags, place) in IN_OPTDB.items():
    optdb.register(name, rewriter, *tags, position=place)

# PyMC runs these two stages alone before it differentiates, and a traced body runs the second.
optdb["canonicalize"].register("scalarscan_expand_unscaled", local_expand_unscaled, "fast_run")
for stage in ("canonicalize", "stabilize"):
    optdb[stage].register("scalarscan_log_bessel", local_log_bessel, "fast_run")

# This stage fuses the sums, so a mode that excludes it is left with no needless copy.
optdb["fuse_indexed_into_elemwise"].register(
    "scalarscan_sum_after_kernel", dfs_rewriter(local_sum_after_kernel), *NUMBA, position=-1
)
