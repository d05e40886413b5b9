"""Where the buffers of a routine lie. One that is no longer needed lends its room to another."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from scalarscan.arrays import integers
from scalarscan.arrays.array import Array, Buffer
from scalarscan.arrays.integers import Int
from scalarscan.arrays.statements import AtOnce, For, Reserve, Statement, buffers_in, nested
from scalarscan.targets.cpu.schedule.columns import CACHE_LINE


def n_bytes(buffer: Buffer, size: Int) -> Int:
    return integers.mul(size, np.dtype(buffer.dtype).itemsize)


class Layout:
    """A buffer of a known size lies in the scratch space. Any other is a *block* of its own.

    The caller allocates a block when the routine asks, and keeps those of the outputs, which are
    the first. The `shared` buffers lie elsewhere. With threads, so do those of an `AtOnce`.
    """

    def __init__(
        self,
        statements: Sequence[Statement],
        outputs: Sequence[Array] = (),
        shared: Collection[Buffer] = (),
        *,
        has_threads: bool = False,
    ) -> None:
        self._shared, self._has_threads = shared, has_threads
        self.offsets: dict[Buffer, int] = {}
        kept = (view.buffer for array in outputs for view in array.views)
        self.blocks = {buffer: j for j, buffer in enumerate(kept)}
        self.scratch_bytes, self.n_blocks = 0, len(self.blocks)
        reserves = (x for x in nested(statements) if isinstance(x, Reserve))
        self._growing = {buffer for buffer, size in reserves if size != buffer.size}
        self._unused: defaultdict[Int, list[Buffer]] = defaultdict(list)
        self._place(statements)

    def _place(self, statements: Sequence[Statement]) -> None:
        last_use = {x: i for i, statement in enumerate(statements) for x in buffers_in(statement)}
        ending = defaultdict(list)
        for i, statement in enumerate(statements):
            if isinstance(statement, For) and not (
                self._has_threads and isinstance(statement, AtOnce)
            ):
                self._place(statement.body)
            elif isinstance(statement, Reserve) and self._is_new(buffer := statement.buffer):
                self._place_one(buffer)
                if buffer not in self._growing:
                    ending[last_use[buffer]].append(buffer)
            for buffer in ending[i]:
                self._unused[n_bytes(buffer, buffer.size)].append(buffer)

    def _is_new(self, buffer: Buffer) -> bool:
        return not any(buffer in each for each in (self.offsets, self.blocks, self._shared))

    def _place_one(self, buffer: Buffer) -> None:
        size = n_bytes(buffer, buffer.size)
        if buffer not in self._growing and self._unused[size]:
            lender = self._unused[size].pop()
            places = self.offsets if lender in self.offsets else self.blocks
            places[buffer] = places[lender]
        elif isinstance(size, int) and buffer not in self._growing:
            self.offsets[buffer] = self.scratch_bytes
            self.scratch_bytes += -(-size // CACHE_LINE) * CACHE_LINE
        else:
            self.blocks[buffer], self.n_blocks = self.n_blocks, self.n_blocks + 1
