"""Time a workload from 10 to 1e7 elements, and at ten times its usual size."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.harness import Applied, Call, Maker, Workload, median_seconds, timed

SIZES = [10**exponent for exponent in range(1, 8)]
#: A size is left out if one call would take longer than this, for ours and for a peer.
OUR_LIMIT_SECONDS, PEER_LIMIT_SECONDS = 5.0, 0.5


@dataclass
class Sweep:
    """Adds to the `record` of the workload `usual`, whose contenders are compiled as `calls`."""

    make: Maker
    usual: Workload
    calls: dict[str, Applied]
    record: dict[str, Any]
    peak_bytes: Callable[[Call], int | None]

    def __post_init__(self) -> None:
        self.ours = next(iter(self.calls))
        self.rows = {
            name: row
            for name, row in self.record["contenders"].items()
            if self.usual.contenders[name].is_swept
        }
        self.sizes = (SIZES[0], self.usual.largest_size) if self.usual.compiles_its_data else SIZES
        self.tenfold = 10 * self.usual.size

    def run(self, progress: Callable[[str], None]) -> None:
        for row in self.rows.values():
            row["seconds_by_size"] = {}
        for size in sorted({*self.sizes, self.tenfold}):
            wanted = self.rows if size in self.sizes else [self.ours]
            if names := [name for name in wanted if self._is_affordable(name, size)]:
                progress(f"{size:,} elements")
                self._measure(size, names)

    def _measure(self, size: int, names: list[str]) -> None:
        workload = self.make(size=size)
        present = [name for name in names if name in workload.contenders]
        calls = {name: self._checked_call(workload, name) for name in present}
        if size in self.sizes:
            self._add_step(workload.size, calls)
        if size == self.tenfold and self.ours in calls:
            self._add_tenfold(workload.size, calls[self.ours])

    def _is_affordable(self, name: str, size: int) -> bool:
        row = self.rows[name]
        known = {self.usual.size: row["seconds"], **row["seconds_by_size"]}
        seconds = size * min(time / n for n, time in known.items())
        n_bytes = size * self.record["floor"]["bytes"] / self.usual.size
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limit = OUR_LIMIT_SECONDS if name == self.ours else PEER_LIMIT_SECONDS
        return seconds <= limit and n_bytes <= memory / 2

    def _checked_call(self, workload: Workload, name: str) -> Applied:
        contender, compiled = workload.contenders[name], self.calls[name].function
        call = contender.bind(contender.build() if workload.compiles_its_data else compiled)
        workload.check(name, call())
        return call

    def _add_step(self, size: int, calls: dict[str, Applied]) -> None:
        seconds = {name: timed(call)[1] for name, call in calls.items()}
        quick = {name: call for name, call in calls.items() if seconds[name] < PEER_LIMIT_SECONDS}
        for name, time in (seconds | median_seconds(quick, rounds=5)).items():
            self.rows[name]["seconds_by_size"][size] = time

    def _add_tenfold(self, size: int, call: Applied) -> None:
        """The usual size is timed again, in turn with it, so that the ratio is of one moment."""
        seconds = median_seconds({"usual": self.calls[self.ours], "tenfold": call})
        self.record["tenfold"] = {
            "size": size,
            "seconds": seconds["tenfold"],
            "time_ratio": seconds["tenfold"] / seconds["usual"],
            "peak_bytes": self.peak_bytes(call),
        }
