"""Run a graph on the GPU, with arrays left there for as long as possible."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.link.basic import JITLinker
from pytensor.tensor.type import TensorType

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.link.cuda.arguments import ArgumentType, borrow
from scalarscan.link.cuda.script import write_function
from scalarscan.link.cuda.threads import HOST_STATE, ArgumentContainer, ThreadCell
from scalarscan.targets.cuda import requirements


class CudaLinker(JITLinker):
    """Nodes that have a `device_function` run on the GPU; others run on the host, through NumPy."""

    required_rewrites = (
        "minimum_compile",
        "py_only",
        "scalarscan_cuda_inline",
        "scalarscan_cuda_arrays",
        "scalarscan_cuda_products",
        "scalarscan_cuda_elemwise",
        "scalarscan_axis_fuse",
        "scalarscan_cuda",
        "scalarscan_cuda_scalars",
    )
    incompatible_rewrites = (
        "cxx_only",
        "inplace",
        "BlasOpt",
        "local_careduce_fusion",
        "specialize_matmul_to_batched_dot",
    )
    replays = True

    def fgraph_convert(self, fgraph: FunctionGraph, **kwargs: Any) -> Callable[..., Any]:
        return write_function(
            fgraph, _arguments(fgraph), kwargs["storage_map"], replays=self.replays
        )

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
        """Replace PyTensor's thunk, which is slower and fails when it rebuilds CuPy's errors."""
        import cupy

        fgraph, device_array = self.fgraph, cupy.ndarray
        run = self.fgraph_convert(fgraph, storage_map=storage_map)
        cells = {var: ThreadCell(storage_map[var]) for var in _arguments(fgraph)}
        takers = [cell.take for cell in cells.values()]
        tensors = [i for i, var in enumerate(cells) if isinstance(var.type, TensorType)]
        updates = fgraph.update_mapping or {}
        targets = [storage_map[fgraph.inputs[updates[j]]] for j in sorted(updates)]

        def with_borrowed_arrays(values: list[Any]) -> list[Any]:
            found = [
                (i, borrowed)
                for i in tensors
                if type(values[i]) is not device_array and (borrowed := borrow(values[i]))
            ]
            try:
                for i, borrowed in found:
                    values[i] = borrowed.array
                return run(any(type(values[i]) is device_array for i in tensors), *values)
            finally:
                for _, borrowed in found:
                    borrowed.hand_back()

        def call() -> list[Any]:
            requirements.require_no_fork()
            values, any_on_device = [take() for take in takers], False
            for i in tensors:
                if type(values[i]) is device_array:
                    any_on_device = True
                elif type(values[i]) is not np.ndarray:
                    return with_borrowed_arrays(values)
            return run(any_on_device, *values)

        def call_and_update() -> list[Any]:
            with HOST_STATE:
                outputs = call()
                for target in reversed(targets):
                    target[0] = outputs.pop()
            return outputs

        thunk: Any = call_and_update if targets else call
        # PyTensor would store the updates too late, when another thread may have read the old ones.
        thunk.need_update_inputs = False
        thunk.cells = cells
        return [thunk], list(order[-1:]), run

    def make_all(self, *args: Any, **kwargs: Any) -> Any:
        requirements.require_gpu()  # A pickle may be loaded on another machine.
        thunk, inputs, *rest = super().make_all(*args, **kwargs)
        for i, var in enumerate(self.fgraph.inputs):
            if var in thunk.cells:
                inputs[i] = ArgumentContainer.around(var, thunk.cells[var])
            if isinstance(var.type, TensorType):
                inputs[i].type = ArgumentType(var.type.dtype, var.type.shape)
        return thunk, inputs, *rest


class PlainCudaLinker(CudaLinker):
    """It launches every kernel of every call. PyTensor's copy of a linker keeps only its class."""

    replays = False


def _arguments(fgraph: FunctionGraph) -> list[Variable]:
    """The inputs that a caller can pass."""
    return [var for var in fgraph.inputs if not isinstance(var, SharedVariable)]
