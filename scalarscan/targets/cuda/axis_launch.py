"""All of the launch of an axis kernel that follows from the shapes and strides of its inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from scalarscan._compat import Apply
from scalarscan.ops.recurrence import Role
from scalarscan.targets.cuda import axis_plan
from scalarscan.targets.cuda.axis_plan import VECTOR_BYTES, Strategy
from scalarscan.targets.cuda.axis_source import AxisSource


class AxisLaunch:
    """The plan for some inputs, and what the caller must allocate and pass.

    Attributes
    ----------
    buffers
        The shape and dtype of each output. A summed one has a term for each block.
    offsets
        For each input and output, the bytes from its address to its first step.
    launches
        The number of blocks in each.
    layout
        The last arguments of the kernel.
    """

    def __init__(
        self, node: Apply, source: AxisSource, inputs: Sequence[Any], multiprocessors: int
    ) -> None:
        op, traits, self._source = node.op, source.traits, source
        shape = op.runtime_shape(node, inputs)
        order = [op.axis, *(axis for axis in range(op.ndim) if axis != op.axis)]
        length, *others = (shape[axis] for axis in order)
        rows = math.prod(others)

        shapes = op.output_shapes(shape, 1)
        dtypes = [np.dtype(var.dtype) for var in (*node.inputs, *node.outputs)]
        layouts = [(x.shape, x.strides) for x in inputs]
        for each, dtype in zip(shapes, dtypes[len(inputs) :], strict=True):
            each = each or (1,) * op.ndim
            layouts.append(
                (each, [dtype.itemsize * math.prod(each[i + 1 :]) for i in range(op.ndim)])
            )
        strides = [[0 if n[axis] == 1 else s[axis] for axis in order] for n, s in layouts]

        self.plan = plan = axis_plan.choose(
            traits, rows, length, _neighbours(strides, others), multiprocessors
        )
        grid = axis_plan.grid_for(traits, plan, rows, length, multiprocessors)
        self.launches = [grid.blocks] if rows else []
        self.workspace_bytes, self.needs_zeros = 0, traits.strategy is Strategy.SCAN
        if plan.split:
            records = grid.groups * plan.across * grid.parts
            if self.needs_zeros:
                words = -(-traits.state_bytes // 4) + -(-traits.summary_bytes // 4)
                self.workspace_bytes = 8 + records * 8 * words
            else:
                self.workspace_bytes = records * (traits.summary_bytes + 8)
                self.launches.append(grid.blocks if traits.has_second_pass else grid.groups)
        self.buffers = [
            ((grid.blocks,), np.dtype("float64")) if role is Role.TOTAL else (each, dtype)
            for each, dtype, role in zip(shapes, dtypes[len(inputs) :], op.roles, strict=True)
        ]

        def is_packed(of_array: list[int], dtype: np.dtype) -> bool:
            along, *rest = of_array
            starts = [*rest, length * along] if op.reverse else rest
            vector = min(plan.items * dtype.itemsize, VECTOR_BYTES)
            return (
                plan.contiguous and along == dtype.itemsize and not any(n % vector for n in starts)
            )

        self._packed = list(map(is_packed, strides, dtypes))
        self.offsets = [max(length - 1, 0) * along if op.reverse else 0 for along, *_ in strides]
        self.layout = [length, rows, grid.groups, grid.parts, grid.span, *others]
        for along, *rest in strides:
            self.layout += [-along if op.reverse else along, *rest]

    def text(self, *, is_aligned: bool) -> str:
        """The source, given whether every input's address is a multiple of `VECTOR_BYTES`."""
        return self._source.text(self.plan, [is_aligned and packed for packed in self._packed])


def _neighbours(strides: Sequence[Sequence[int]], others: Sequence[int]) -> int:
    """How many rows lie nearer to each other than the steps of one do, in the largest array."""
    along, *rest = max(strides, key=lambda each: (each[0] != 0, sum(map(bool, each))))
    nearer = [n for n, stride in zip(others, rest, strict=True) if 0 < abs(stride) < abs(along)]
    return max(math.prod(nearer), 1)
