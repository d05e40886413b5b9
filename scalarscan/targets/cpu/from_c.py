"""Under a C linker, call the CPU's kernel for a large body, such as a special function's.

As a `Scan` its operations would go through the C compiler a few at a time, which takes minutes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor
from pytensor.compile import Function
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.basic import get_active_mode
from pytensor.graph.type import Type
from pytensor.link.c.basic import OpWiseCLinker

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.kernel.compile import Part
from scalarscan.kernel.op import KernelOp
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.shapes import ShapeMismatch

#: A smaller body becomes a `Scan`. The smallest special function has several hundred nodes.
MAX_NODES_IN_C = 100


class CalledKernel(KernelOp):
    """Runs its kernel as a function of its own, which PyTensor's Numba backend compiles."""

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        try:
            outputs = self._function(node).vm.jit_fn(*inputs)
        except ShapeMismatch:
            self.check_shapes(node.inputs, [x.shape for x in inputs])  # It knows the user's names.
            raise
        for cell, output in zip(storage, outputs, strict=True):
            cell[0] = np.asarray(output)

    def compiled(self, node: Apply) -> list[Part[Any]]:
        return (called := self._called(node)).op.compiled(called)

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        return (called := self._called(node)).op.describe(called)

    def _called(self, node: Apply) -> Apply:
        nodes = self._function(node).maker.fgraph.toposort()
        return next(each for each in nodes if isinstance(each.op, KernelOp))

    def _function(self, node: Apply) -> Function:
        return _compiled(self, tuple(var.type for var in node.inputs))


@lru_cache(maxsize=128)
def _compiled(op: CalledKernel, types: tuple[Type, ...]) -> Function:
    inputs = [each() for each in types]
    outputs = KernelOp(op.kernel, op.sources, op.options).make_node(*inputs).outputs
    return pytensor.function(inputs, outputs, Mode("numba", None))


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    linker = get_active_mode(fgraph).linker
    if not (isinstance(linker, OpWiseCLinker) or getattr(linker, "c_thunks", False)):
        return None
    size = sum(1 for _ in nested_nodes(node.op.kernel.graph))
    return CalledKernel.lower(node) if size > MAX_NODES_IN_C else None
