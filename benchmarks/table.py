"""One line for each whole model: its log-density and gradient with `ss.enable()`, and the peers'.

The answers are checked first. Unlike `python -m benchmarks`, this keeps the compile cache between
runs, and measures nothing but the call.
"""

import argparse
import os
import sys
import traceback
from fnmatch import fnmatch
from functools import cache
from itertools import product
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks import extras_models, never_worse, report, runner, stan
from benchmarks.harness import Call, Workload, median_seconds
from benchmarks.never_worse import OURS, PYMC, STAN
from benchmarks.published_models import MissingData

#: If our call or Stan's is shorter than this, each side's empty call is taken off their ratio.
SHORT_SECONDS = 20e-6
#: What is left must be longer than this, or the ratio would be one of noise.
RESOLUTION_SECONDS = 1e-6
OUR_EMPTY, STANS_EMPTY = "our empty call", "Stan's empty call"
ROW = "{:34}{:>10}{:>11}{:>11}{:>11}{:>11}{:>11}"
HEADER = ROW.format("us a call", "rows", "ours", "PyMC", "Stan", "PyMC/ours", "Stan/ours")


@cache
def empty_calls() -> dict[str, Call]:
    return {OUR_EMPTY: never_worse.empty_call(), STANS_EMPTY: stan.empty_call()}


def measure(workload: Workload) -> dict[str, float]:
    calls: dict[str, Call] = {}
    for name, contender in workload.contenders.items():
        calls[name] = contender.bind(contender.build())
        workload.check(name, calls[name]())
    if STAN in calls:
        calls |= empty_calls()
    # Most rounds this short escape the other processes of a busy machine.
    return median_seconds(calls, rounds=301, round_seconds=2e-4)


def is_short(seconds: dict[str, float]) -> bool:
    return min(seconds[OURS], seconds[STAN]) < SHORT_SECONDS


def gain(seconds: dict[str, float], peer: str) -> float | None:
    """The peer's time over ours. None if it did not run, or the calls are too short to tell."""
    if peer not in seconds:
        return None
    ours, theirs = seconds[OURS], seconds[peer]
    if peer == STAN and is_short(seconds):
        ours, theirs = ours - seconds[OUR_EMPTY], theirs - seconds[STANS_EMPTY]
        if min(ours, theirs) < RESOLUTION_SECONDS:
            return None
    return theirs / ours


def describe(name: str, size: int, seconds: dict[str, float]) -> str:
    times = [f"{seconds[by] * 1e6:,.1f}" if by in seconds else "-" for by in (OURS, PYMC, STAN)]
    gains = [f"{ratio:.2f}" if (ratio := gain(seconds, peer)) else "-" for peer in (PYMC, STAN)]
    line = ROW.format(name, f"{size:,}", *times, *gains)
    if STAN in seconds and is_short(seconds):
        ours, stans = seconds[OUR_EMPTY], seconds[STANS_EMPTY]
        line += f"  less empty calls of {stans * 1e6:.1f} and {ours * 1e6:.1f}"
    return line


def store(path: Path, name: str, workload: Workload, seconds: dict[str, float]) -> None:
    contenders = {contender: {"seconds": time} for contender, time in seconds.items()}
    report.store(path, name, runner.heading(workload, gpu=False) | {"contenders": contenders})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.table", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="models, or patterns: 'radon*'")
    parser.add_argument(
        "--size", type=int, action="append", help="rows, in place of the usual; may be repeated"
    )
    parser.add_argument(
        "--output",
        type=Path,
        help="a JSON file to update, such as benchmarks/results/models.json; runs may share it",
    )
    options, known = parser.parse_args(), never_worse.MODELS
    if not extras_models.is_installed():
        print(
            "The models of pymc-extras are left out: `make test-oldest` installs it in .venv-oldest"
        )
    names = []
    for pattern in options.names:
        if not (matches := [name for name in known if fnmatch(name, pattern)]):
            parser.error(f"no model named {pattern}; choose from {', '.join(known)}")
        names += matches
    if options.size and min(options.size) < 1:
        parser.error(f"--size must be at least 1, got {min(options.size)}")
    if options.output and options.output.is_dir():
        parser.error(f"--output must name a file, and {options.output} is a directory")

    threadpool_limits(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    if not stan.is_installed():
        print("Stan is left out, as stanli is not installed: pip install stanli")
    print(HEADER)
    failed = []
    for name, size in product(dict.fromkeys(names), options.size or [None]):
        try:
            workload = never_worse.workload(name, "", size)
            seconds = measure(workload)
            print(describe(name, workload.size, seconds), flush=True)
            if options.output:
                store(options.output, f"{name} at {size}" if size else name, workload, seconds)
        except Exception as error:  # The other models are still worth their time.
            is_plain = isinstance(error, MissingData)
            print(f"{name}: {error if is_plain else traceback.format_exc()}", flush=True)
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
