"""The kernel along an axis: its row, between the headers of the algorithm that suits it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import partial
from importlib.resources import files

import numpy as np

from scalarscan.kernel.description import Kernel
from scalarscan.targets.cuda.codegen import axis_plan
from scalarscan.targets.cuda.codegen.arguments import Layout, Program, Schedule
from scalarscan.targets.cuda.codegen.axis_plan import VECTOR_BYTES, Plan, Strategy
from scalarscan.targets.cuda.codegen.row import RowWriter
from scalarscan.targets.cuda.codegen.source import PRELUDE

_DESCRIPTIONS = {
    Strategy.IN_ORDER: "a thread for each row",
    Strategy.SCAN: "a parallel scan",
    Strategy.REDUCE: "a parallel reduction",
}


class AxisProgram(Program):
    def __init__(self, kernel: Kernel) -> None:
        row = RowWriter(kernel)
        self.access, self.commutes, self.traits = kernel.access, kernel.commutes, row.traits()
        self.row, self.messages = "\n".join(row.writer.lines), tuple(row.writer.messages)

    def schedule(self, layout: Layout, multiprocessors: int) -> Schedule:
        traits, (length, *others) = self.traits, layout.shape
        rows, neighbours = math.prod(others), _neighbours(layout.strides.values(), others)
        plan = axis_plan.choose(traits, rows, length, neighbours, multiprocessors)
        grid = axis_plan.grid_for(traits, plan, rows, length, multiprocessors)
        launches = [grid.blocks] if rows else []
        workspace_bytes, is_scan = 0, traits.strategy is Strategy.SCAN
        if plan.split:
            records = grid.groups * plan.across * grid.parts
            if is_scan:
                words = -(-traits.state_bytes // 4) + -(-traits.summary_bytes // 4)
                workspace_bytes = 8 + records * 8 * words
            else:
                workspace_bytes = records * (traits.summary_bytes + 8)
                launches.append(grid.blocks if traits.has_second_pass else grid.groups)
        source = partial(self._source, plan, self._packed(plan, layout))
        numbers = [rows, grid.groups, grid.parts, grid.span]
        return Schedule(source, plan.threads, launches, numbers, workspace_bytes, is_scan)

    def _packed(self, plan: Plan, layout: Layout) -> dict[int, bool]:
        """For each array, whether its steps can move as vectors if its address is aligned."""
        dtypes = [*(read.dtype for read in self.access.reads), *self.access.dtypes]
        packed = {}
        for i, (along, *rest) in layout.strides.items():
            itemsize = np.dtype(dtypes[i]).itemsize
            starts = [*rest, layout.shape[0] * along] if self.access.reverse else rest
            vector = min(plan.items * itemsize, VECTOR_BYTES)
            packed[i] = (
                plan.contiguous and along == itemsize and not any(n % vector for n in starts)
            )
        return packed

    def _source(self, plan: Plan, packed: dict[int, bool], is_aligned: bool) -> str:
        constants = asdict(plan) | {
            "reverse": self.access.reverse,
            "commutes": self.commutes,
            "has_second_pass": self.traits.has_second_pass,
            **{f"packed_{i}": is_aligned and flag for i, flag in packed.items()},
        }
        lines = [f"constexpr int {name.upper()} = {int(n)};" for name, n in constants.items()]
        threads, rows, strategy = (
            files(__package__).joinpath(f"axis_{name}.cuh").read_text()
            for name in ("threads", "rows", self.traits.strategy)
        )
        return "\n".join([PRELUDE, *lines, threads, self.row, rows, strategy])

    def describe(self) -> tuple[str, list[str]]:
        slow = ["its steps run in order, so a few long rows leave the GPU idle"]
        strategy = self.traits.strategy
        return _DESCRIPTIONS[strategy], slow * (strategy is Strategy.IN_ORDER)


def _neighbours(strides: Collection[Sequence[int]], others: Sequence[int]) -> int:
    """How many rows lie nearer to each other than the steps of one do, in the largest array."""
    along, *rest = max(
        [*strides, [0] * (1 + len(others))], key=lambda each: (each[0] != 0, sum(map(bool, each)))
    )
    nearer = [n for n, stride in zip(others, rest, strict=True) if 0 < abs(stride) < abs(along)]
    return max(math.prod(nearer), 1)
