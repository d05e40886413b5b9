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

from threadpoolctl import threadpool_limits

from benchmarks import extras_models, never_worse, stan
from benchmarks.harness import Call, Workload, median_seconds
from benchmarks.never_worse import OURS, PYMC, STAN
from benchmarks.published_models import MissingData

#: If our call or Stan's is shorter than this, each side's empty call is taken off their ratio.
SHORT_SECONDS = 20e-6
ROW = "{:34}{:>10}{:>11}{:>11}{:>11}{:>11}{:>11}"
HEADER = ROW.format("us a call", "rows", "ours", "PyMC", "Stan", "PyMC/ours", "Stan/ours")


@cache
def empty_calls() -> dict[str, Call]:
    return {"our empty call": never_worse.empty_call(), "Stan's empty call": stan.empty_call()}


def measure(workload: Workload) -> dict[str, float]:
    calls: dict[str, Call] = {}
    for name, contender in workload.contenders.items():
        calls[name] = contender.bind(contender.build())
        workload.check(name, calls[name]())
    if STAN in calls:
        calls |= empty_calls()
    # Most rounds this short escape the other processes of a busy machine.
    return median_seconds(calls, rounds=301, round_seconds=2e-4)


def describe(name: str, size: int, seconds: dict[str, float]) -> str:
    ours, pymc, by_stan = seconds[OURS], seconds[PYMC], seconds.get(STAN)
    times = ["-" if time is None else f"{time * 1e6:,.1f}" for time in (ours, pymc, by_stan)]
    ratio, note = "-" if by_stan is None else f"{by_stan / ours:.2f}", ""
    if by_stan is not None and min(ours, by_stan) < SHORT_SECONDS:
        our_empty, stans_empty = seconds["our empty call"], seconds["Stan's empty call"]
        are_resolved = ours > our_empty and by_stan > stans_empty
        ratio = f"{(by_stan - stans_empty) / (ours - our_empty):.2f}" if are_resolved else "-"
        note = f"  less empty calls of {stans_empty * 1e6:.1f} and {our_empty * 1e6:.1f}"
    return ROW.format(name, f"{size:,}", *times, f"{pymc / ours:.2f}", ratio) + note


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.table", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="models, or patterns: 'radon*'")
    parser.add_argument(
        "--size", type=int, action="append", help="rows, in place of the usual; may be repeated"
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
            print(describe(name, workload.size, measure(workload)), flush=True)
        except Exception as error:  # The other models are still worth their time.
            is_plain = isinstance(error, MissingData)
            print(f"{name}: {error if is_plain else traceback.format_exc()}", flush=True)
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
