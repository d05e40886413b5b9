"""Per-element loops for PyTensor: differentiable, and compiled to SIMD and CUDA kernels."""

from scalarscan import special
from scalarscan import targets as _targets  # noqa: F401  Registers the rewrites.
from scalarscan.frontend import cond, converge, custom_derivative, fori_loop, root, while_loop
from scalarscan.integration import disable, enable
from scalarscan.modes import mode
from scalarscan.ops.loop import ScalarLoop
from scalarscan.report import explain

__version__ = "0.1.0"

__all__ = [
    "ScalarLoop",
    "cond",
    "converge",
    "custom_derivative",
    "disable",
    "enable",
    "explain",
    "fori_loop",
    "mode",
    "root",
    "special",
    "while_loop",
]
