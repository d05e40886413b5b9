"""Run a graph on the GPU, with arrays left there for as long as possible."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from pytensor.link.basic import JITLinker
from pytensor.tensor.type import TensorType

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.targets.cuda import kernel as _kernel  # noqa: F401  Registers it and its rewrite.
from scalarscan.targets.cuda.arguments import ArgumentType, borrow
from scalarscan.targets.cuda.schedule import write_function


def require_gpu() -> None:
    """Raise, saying what is missing, unless kernels can be compiled and launched."""
    for module, package in (("cupy", "CuPy"), ("cuda", "cuda-core"), ("cuda.core", "cuda-core")):
        if find_spec(module) is None:
            raise ImportError(
                f"ss.mode('cuda') needs {package}, which is not installed. Install scalarscan with "
                "its `cuda` extra, or use ss.mode('cpu')."
            )
    import cupy

    try:
        reason = None if cupy.cuda.runtime.getDeviceCount() else "no device is visible"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        reason = str(error)
    if reason:
        raise RuntimeError(
            f"ss.mode('cuda') needs an NVIDIA GPU and its driver, but CUDA says: {reason}. Check "
            "`nvidia-smi` and CUDA_VISIBLE_DEVICES, or use ss.mode('cpu')."
        )


class CudaLinker(JITLinker):
    """Nodes that have a `device_function` run on the GPU; others run on the host, through NumPy."""

    required_rewrites = (
        "minimum_compile",
        "py_only",
        "scalarscan_cuda_inline",
        "scalarscan_cuda_elemwise",
        "scalarscan_axis_fuse",
        "scalarscan_cuda",
        "scalarscan_cuda_scalars",
    )
    incompatible_rewrites = ("cxx_only", "inplace", "BlasOpt", "local_careduce_fusion")

    def fgraph_convert(self, fgraph: FunctionGraph, **kwargs: Any) -> Callable[..., Any]:
        return write_function(fgraph, kwargs["storage_map"])

    def jit_compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def create_thunk_inputs(self, storage_map: dict[Variable, list[Any]]) -> list[list[Any]]:
        return [storage_map[var] for var in self.fgraph.inputs]

    def create_jitable_thunk(
        self,
        compute_map: Any,
        order: Sequence[Apply],
        input_storage: Any,
        output_storage: Any,
        storage_map: dict[Variable, list[Any]],
    ) -> tuple[list[Any], list[Apply], Callable[..., Any]]:
        """PyTensor's own thunk costs more, and rebuilds exceptions in a way that CuPy's refuse."""
        import cupy

        run = self.fgraph_convert(self.fgraph, storage_map=storage_map)
        cells = [storage_map[var] for var in self.fgraph.inputs if isinstance(var.type, TensorType)]
        device_array = cupy.ndarray

        def with_borrowed_arrays() -> list[Any]:
            found = [
                (cell, borrowed)
                for cell in cells
                if type(cell[0]) is not device_array and (borrowed := borrow(cell[0]))
            ]
            try:
                for cell, borrowed in found:
                    cell[0] = borrowed.array
                return run(any(type(cell[0]) is device_array for cell in cells))
            finally:
                for _, borrowed in found:
                    borrowed.hand_back()

        def thunk() -> list[Any]:
            any_on_device = False
            for cell in cells:
                if type(cell[0]) is device_array:
                    any_on_device = True
                elif type(cell[0]) is not np.ndarray:
                    return with_borrowed_arrays()
            return run(any_on_device)

        return [thunk], list(order[-1:]), run

    def make_all(self, *args: Any, **kwargs: Any) -> Any:
        function, inputs, *rest = super().make_all(*args, **kwargs)
        for container in inputs:
            if isinstance(container.type, TensorType):
                container.type = ArgumentType(container.type.dtype, container.type.shape)
        return function, inputs, *rest
