"""The named rewrites that take dummy Ops to optimised kernels, in the order that they run.

`scalarscan.targets` adds the lowerings of those kernels to the same sequence.
"""

from pytensor.compile import optdb
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.rewriting.db import SequenceDB

from scalarscan.autodiff import expand
from scalarscan.autodiff.expand import merge_scalar_derivatives
from scalarscan.passes.hoist import hoist
from scalarscan.passes.lazy import lazy_bodies
from scalarscan.passes.prune import prune
from scalarscan.passes.zero_slope import zero_slope
from scalarscan.rewrites.axis import (
    lazy_step,
    local_axis_kernel,
    local_last_state,
    prune_axis_loops,
)
from scalarscan.rewrites.fuse import fuse_into_kernels
from scalarscan.rewrites.kernels import (
    is_open_axis_kernel,
    lazy_kernel,
    local_make_kernel,
    local_mark_dummy,
    on_kernels,
    replace_kernels,
    split_kernel,
)
from scalarscan.rewrites.merge import merge_derivatives

OPTIONAL = ("fast_run", "fast_compile")
REQUIRED = (*OPTIONAL, "minimum_compile")

# Before any constant folding, and after `inline_ofg_expansion` at -0.01.
optdb.register("scalarscan_mark", dfs_rewriter(local_mark_dummy), *OPTIONAL, position=-0.005)

# After the algebra has settled, and before PyTensor's fusion at 48 and 49 takes the neighbours.
rewrites = SequenceDB()
optdb.register("scalarscan", rewrites, *REQUIRED, position=47)

rewrites.register("scalarscan_last_state", dfs_rewriter(local_last_state), *OPTIONAL, position=0.55)
rewrites.register("scalarscan_axis_prune", prune_axis_loops, *OPTIONAL, position=0.6)
rewrites.register(
    "scalarscan_axis_kernels", dfs_rewriter(local_axis_kernel), *REQUIRED, position=0.7
)
rewrites.register(
    "scalarscan_axis_merge",
    on_kernels(merge_scalar_derivatives, is_open_axis_kernel),
    *OPTIONAL,
    position=0.8,
)
rewrites.register(
    "scalarscan_axis_lazy_switch",
    replace_kernels(lazy_step, is_open_axis_kernel),
    *OPTIONAL,
    position=0.9,
)
rewrites.register("scalarscan_merge", merge_derivatives, *OPTIONAL, position=1)
rewrites.register("scalarscan_kernels", dfs_rewriter(local_make_kernel), *REQUIRED, position=2)
rewrites.register("scalarscan_fuse", fuse_into_kernels, *OPTIONAL, position=3)
rewrites.register("scalarscan_lazy_switch", replace_kernels(lazy_kernel), *OPTIONAL, position=4)
rewrites.register("scalarscan_zero_slope", on_kernels(zero_slope), *OPTIONAL, position=4.2)
rewrites.register("scalarscan_expand", on_kernels(expand), *REQUIRED, position=5)
rewrites.register("scalarscan_prune", on_kernels(prune), *OPTIONAL, position=6)
rewrites.register("scalarscan_lazy_bodies", on_kernels(lazy_bodies), *OPTIONAL, position=7)
rewrites.register("scalarscan_hoist", on_kernels(hoist), *OPTIONAL, position=8)
rewrites.register("scalarscan_broadcast", replace_kernels(split_kernel), *OPTIONAL, position=9)
