"""Open what the first release pickled. A pickle names each class by the module that it was in."""

import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

#: For each module that is gone, where its classes are now. Both are relative to the package.
MOVED = {
    "ops.block": {
        "Block": "ops.subgraph:Subgraph",
        "CustomDerivative": "ops.subgraph:CustomDerivative",
    },
    "ops.converge": {"Converge": "ops.loop:Converge"},
    "ops.unlikely": {"Unlikely": "ops.branch:Unlikely"},
    "autodiff.axis": {
        "AxisLoop": "kernel.axis_loop:AxisLoop",
        "AdjointLoop": "kernel.axis_loop:AdjointLoop",
    },
    "ops.axis": {"AxisKernel": "kernel.op:KernelOp"},
    "ops.kernel": {"Kernel": "kernel.op:KernelOp"},
    "ops.recurrence": {
        "Recurrence": "kernel.format_1:Recurrence",
        "Role": "kernel.format_1:Role",
        "Summary": "kernel.body:Summary",
    },
    "rewrites.lazy_switch": {"Guard": "passes.lazy:Guard"},
    "targets.cpu.axis": {"CpuAxisKernel": "targets.cpu.kernel:CpuKernel"},
    "targets.cpu.elementwise": {"CpuKernel": "targets.cpu.kernel:CpuKernel"},
    "targets.cuda.axis": {"CudaAxisKernel": "targets.cuda.kernel:CudaKernel"},
    "targets.cuda.linker": {"CudaLinker": "link.cuda.linker:CudaLinker"},
    "targets.jax": {"JaxKernel": "targets.arrays.jax:JaxKernel"},
    "targets.jax_axis": {"JaxAxisKernel": "targets.arrays.jax:JaxKernel"},
}


def register_old_modules() -> None:
    """Let the modules that are gone be imported. Each imports a class only when asked for it."""
    for name, classes in MOVED.items():
        module = sys.modules[f"scalarscan.{name}"] = ModuleType(f"scalarscan.{name}")
        vars(module)["__getattr__"] = partial(_find, classes)


def _find(classes: dict[str, str], name: str) -> Any:
    if name not in classes:
        raise AttributeError(name)
    return resolve_name(f"scalarscan.{classes[name]}")
