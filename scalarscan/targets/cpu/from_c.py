"""Under a C linker, call the CPU's kernel for a large body, such as a special function's.

As a `Scan` its operations would go through the C compiler a few at a time, which takes minutes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.basic import get_active_mode
from pytensor.graph.type import Type
from pytensor.link.c.basic import OpWiseCLinker

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.ops.base import nested_nodes
from scalarscan.targets.cpu.kernel import CpuKernel

#: A smaller body becomes a `Scan`. The smallest special function has several hundred nodes.
MAX_NODES_IN_C = 100


class CalledKernel(CpuKernel):
    """A `CpuKernel` that is a Numba function of its own."""

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        self.shape(node.inputs, [array.shape for array in inputs])  # An error names the user's own.
        function = _compiled(self, tuple(var.type for var in node.inputs))
        for cell, output in zip(storage, function(*inputs), strict=True):
            cell[0] = np.asarray(output)


@lru_cache(maxsize=128)
def _compiled(op: CalledKernel, types: tuple[Type, ...]) -> Any:
    inputs = [each() for each in types]
    outputs = CpuKernel(op.kernel, op.sources, op.options).make_node(*inputs).outputs
    return pytensor.function(inputs, outputs, Mode("numba", None)).vm.jit_fn


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    linker = get_active_mode(fgraph).linker
    if not (isinstance(linker, OpWiseCLinker) or getattr(linker, "c_thunks", False)):
        return None
    size = sum(1 for _ in nested_nodes(node.op.kernel.graph))
    return CalledKernel.lower(node) if size > MAX_NODES_IN_C else None
