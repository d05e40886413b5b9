"""Sum terms into a table of any size: sort them by target, and add each run in a fixed tree."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

from scalarscan.targets.cuda.codegen.source import C_TYPES
from scalarscan.targets.cuda.codegen.tuning import BLOCK, MAX_BLOCKS
from scalarscan.targets.cuda.recording import notes, once, read
from scalarscan.targets.cuda.runtime import bind_launch, for_each_thread, load

FAN_IN = 32
ENTRY = "scalarscan_add_segments"


class Segments(NamedTuple):
    """The terms of a scatter, sorted into segments that have one target each."""

    #: For each term, its flat position in the result.
    positions: Any
    order: Any
    #: For each sorted term, its position, and its rank in its segment.
    targets: Any
    ranks: Any

    def add(self, terms: Any, result: Any) -> None:
        """Add the sorted `terms`, which are overwritten, to `result`, which is in C order."""
        if not terms.size:
            return
        function = load(_source(result.dtype.name), ENTRY)
        launch = bind_launch(function, min(-(-terms.size // BLOCK), MAX_BLOCKS), BLOCK, 6)
        addresses = [array.data.ptr for array in (result, terms, self.targets, self.ranks)]
        gap = 1
        while gap == 1 or gap < terms.size:
            launch(*addresses, terms.size, gap)
            gap *= FAN_IN


class Sorter:
    """Sorts the positions of one scatter, and sorts again only when they change.

    Each thread keeps its own latest sort, since threads may have different streams and indices.
    """

    def __init__(self) -> None:
        self._latest = for_each_thread()

    def sort(self, find_positions: Callable[[], Any], fixed_by: Hashable = None) -> Segments:
        """If the positions depend only on `fixed_by`, they are not found and compared again."""
        if fixed_by is not None:
            return once(lambda: self._sort(find_positions, fixed_by))
        positions = find_positions()
        segments = once(lambda: self._sort(lambda: positions, None))
        if notes.get():  # A replay cannot sort, so it must notice other positions.
            read((segments.positions == positions).all())
        return segments

    def _sort(self, find_positions: Callable[[], Any], fixed_by: Hashable) -> Segments:
        import cupy

        key = fixed_by, cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
        latest: dict[Hashable, Segments] = self._latest()
        known = latest.get(key)
        if known and fixed_by is not None:
            return known
        positions = find_positions()
        if known and cupy.array_equal(known.positions, positions):
            return known
        order = cupy.argsort(positions.ravel(), kind="stable")
        targets = positions.ravel()[order]
        ranks = cupy.arange(targets.size) - cupy.searchsorted(targets, targets)
        latest.clear()
        return latest.setdefault(key, Segments(positions, order, targets, ranks))


class Listed(NamedTuple):
    """A scatter whose terms a kernel has stored, and which is yet to be summed."""

    #: A row of positions, and a row of the bits of float64 terms.
    rows: Any
    shape: tuple[int, ...]
    dtype: Any

    def summed(self, sorter: Sorter, fixed_by: Hashable) -> Any:
        import cupy

        segments = sorter.sort(lambda: self.rows[0], fixed_by)
        result = cupy.zeros(self.shape, "float64")
        segments.add(self.rows[1].view("float64")[segments.order], result)
        return result.astype(self.dtype, copy=False)


@cache
def _source(dtype: str) -> str:
    """One level of the tree: partial sums that lie `gap` apart are added into the first."""
    kind = C_TYPES[dtype]
    return f"""\
extern "C" __global__ void {ENTRY}({kind}* result, {kind}* terms, const long long* targets,
                                   const long long* ranks, long long size, long long gap) {{
  const long long span = gap * {FAN_IN}, stride = (long long)gridDim.x * blockDim.x;
  for (long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x; at < size; at += stride) {{
    if (ranks[at] & (span - 1)) continue;
    {"double" if dtype == "float32" else kind} sum = terms[at];
    for (long long i = at + gap; i < at + span && i < size && targets[i] == targets[at]; i += gap)
      sum += terms[i];
    if (span < size) terms[at] = sum;
    else result[targets[at]] += sum;
  }}
}}
"""
