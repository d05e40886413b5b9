"""What the GPU's Ops share, whether they run over elements or along an axis."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from scalarscan._compat import Apply
from scalarscan.ops.kernel import Kernel
from scalarscan.ops.shapes import ShapeMismatch
from scalarscan.targets.cuda.dispatch import device_function
from scalarscan.targets.cuda.runtime import DeviceFunction


class CudaOp(Kernel):
    """A kernel that runs on the GPU.

    `CudaLinker` leaves its results there. Elsewhere, as inside a `Scan`, they come to the host.
    """

    @abstractmethod
    def launcher(self, node: Apply) -> DeviceFunction:
        """It serves every node of this Op that has the same types."""

    def prepare_node(self, node: Apply, storage_map: Any, compute_map: Any, impl: Any) -> None:
        device_function(self, node)

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        import cupy

        arrays = [cupy.asarray(x, var.dtype) for x, var in zip(inputs, node.inputs, strict=True)]
        for cell, array in zip(storage, device_function(self, node)(*arrays), strict=True):
            cell[0] = array.get()


@device_function.register(CudaOp)
def _device_function(op: CudaOp, node: Apply) -> DeviceFunction:
    launch = _launcher(op, tuple(var.type for var in node.inputs))

    def run(*arrays: Any) -> list[Any]:
        try:
            return launch(*arrays)
        except ShapeMismatch:
            op.runtime_shape(node, arrays)  # This node knows the names of the inputs.
            raise

    return run


@lru_cache(maxsize=256)
def _launcher(op: CudaOp, types: tuple[Any, ...]) -> DeviceFunction:
    return op.launcher(op.make_node(*(kind() for kind in types)))


def raise_failure(failure: Any, messages: Sequence[str]) -> None:
    """`failure` is the device's int in which a kernel leaves the number of a failed check."""
    if number := int(failure):
        raise RuntimeError(messages[number - 1])
