"""The kernel along an axis: the generated `Row`, and the headers of a strategy that suits it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import partial

import numpy as np

from scalarscan.kernel.description import Kernel
from scalarscan.targets.cuda.codegen.arguments import Gpu, LaunchConfig, Layout, Program
from scalarscan.targets.cuda.codegen.row import RowWriter
from scalarscan.targets.cuda.codegen.source import PRELUDE, constants, header
from scalarscan.targets.cuda.codegen.tuning import VECTOR_BYTES, Strategy, Tuning, choose, grid_for

_DESCRIPTIONS = {
    Strategy.IN_ORDER: "a thread for each row",
    Strategy.SCAN: "a parallel scan",
    Strategy.REDUCE: "a parallel reduction",
}


class AxisProgram(Program):
    def __init__(self, kernel: Kernel) -> None:
        row = RowWriter(kernel)
        self.access, self.commutes, self.traits = kernel.access, kernel.commutes, row.traits()
        self.row, self.errors = "\n".join(row.writer.lines), tuple(row.writer.errors)

    def configure(self, layout: Layout, gpu: Gpu) -> LaunchConfig:
        traits, (length, *others) = self.traits, layout.shape
        rows, neighbours = math.prod(others), _neighbours(layout.strides.values(), others)
        tuning = choose(traits, rows, length, neighbours, gpu.multiprocessors)
        grid = grid_for(traits, tuning, rows, length, gpu.multiprocessors)
        launches = [grid.blocks] if rows else []
        workspace_bytes, is_scan = 0, traits.strategy is Strategy.SCAN
        if tuning.split:
            records = grid.bands * tuning.across * grid.pieces
            if is_scan:
                words = -(-traits.state_bytes // 4) + -(-traits.summary_bytes // 4)
                workspace_bytes = 8 + records * 8 * words
            else:
                workspace_bytes = records * (traits.summary_bytes + 8)
                launches.append(grid.blocks if traits.has_second_pass else grid.bands)
        source = partial(self._source, tuning, self._packed(tuning, layout))
        numbers = [rows, grid.bands, grid.pieces, grid.span]
        return LaunchConfig(source, tuning.threads, launches, numbers, workspace_bytes, is_scan)

    def _packed(self, tuning: Tuning, layout: Layout) -> dict[int, bool]:
        """For each array, whether its steps can move as vectors, given an aligned address."""
        dtypes = [*(read.dtype for read in self.access.reads), *self.access.dtypes]
        packed = {}
        for i, (along, *rest) in layout.strides.items():
            itemsize = np.dtype(dtypes[i]).itemsize
            starts = [*rest, layout.shape[0] * along] if self.access.reverse else rest
            vector = min(tuning.items * itemsize, VECTOR_BYTES)
            is_aligned = not any(n % vector for n in starts)
            packed[i] = tuning.contiguous and along == itemsize and is_aligned
        return packed

    def _source(self, tuning: Tuning, packed: dict[int, bool], is_aligned: bool) -> str:
        values = asdict(tuning) | {
            "reverse": self.access.reverse,
            "commutes": self.commutes,
            "has_second_pass": self.traits.has_second_pass,
            **{f"packed_{i}": is_aligned and flag for i, flag in packed.items()},
        }
        threads, rows, strategy = (
            header(f"axis_{name}") for name in ("threads", "rows", self.traits.strategy)
        )
        return "\n".join([PRELUDE, constants(**values), threads, self.row, rows, strategy])

    def describe(self) -> tuple[str, list[str]]:
        slow = ["its steps run in order, so a few long rows leave the GPU idle"]
        strategy = self.traits.strategy
        return _DESCRIPTIONS[strategy], slow * (strategy is Strategy.IN_ORDER)


def _neighbours(strides: Collection[Sequence[int]], others: Sequence[int]) -> int:
    """Count the rows of the largest array that lie closer together than the steps of one row."""
    along, *rest = max(
        [*strides, [0] * (1 + len(others))], key=lambda each: (each[0] != 0, sum(map(bool, each)))
    )
    nearer = [n for n, stride in zip(others, rest, strict=True) if 0 < abs(stride) < abs(along)]
    return max(math.prod(nearer), 1)
