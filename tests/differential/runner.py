"""The long mode: check many random programs, and list those that differ."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import pytensor
import pytest

from tests.differential.compare import check, expect
from tests.differential.drawing import BY_NAME, KINDS, draw_case, examine
from tests.differential.report import COMMAND, Report, summarize
from tests.differential.upstream import count_scans
from tests.helpers import TARGETS, mode_for, whole_graphs_on

STALL_SECONDS = 120

faulthandler.enable()
pytensor.config.on_opt_error = "raise"


def parse_arguments():
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=1000, help="how many programs (default: %(default)s)")
    add("--seed", type=int, default=1, help="with its number, this names a program")
    add("--first", type=int, default=0, help="the number of the first program")
    add("--kind", choices=sorted({*KINDS, *BY_NAME}), help="default: all but rows and arrays")
    targets = [*TARGETS, "interpreter"]
    add("--targets", nargs="+", choices=targets, help="default: all, with cuda if there is a GPU")
    add("--jobs", type=int, default=1, help="share the programs among this many processes")
    add("--seconds", type=float, default="inf", help="start no program after this long")
    add("--shrink", action="store_true", help="simplify a failing program, which takes minutes")
    return parser.parse_args()


def available_targets(targets, kind):
    """`targets`, all of which must exist; or every target that does and suits the `kind`."""
    found, suitable = [], {"rows": ["cpu", "cuda-on-host", "cuda"], "arrays": ["cpu"]}
    for target in targets or suitable.get(kind, TARGETS):
        try:
            mode_for(target)
            found.append(target)
        except pytest.skip.Exception as missing:
            if targets:
                sys.exit(f"Cannot run on {target}: {missing}")
    is_spare = not targets and "cuda" in found
    return [target for target in found if not (is_spare and target == "cuda-on-host")]


def run_program(number, options):
    if not options.shrink:
        faulthandler.dump_traceback_later(STALL_SECONDS)  # Shows where, even in a kernel.
    started = _processor_seconds()
    case = draw_case(options.seed, number, options.kind)
    print(f"Program {number}: {case.kind}", flush=True)
    expectation = expect(case)
    report = Report(options.seed, number, options.kind, case.features)
    for target in options.targets:
        try:
            on = whole_graphs_on(target) if case.kind == "rows" else nullcontext(mode_for(target))
            with on as mode:
                if options.shrink:
                    shrink(options.seed, number, options.kind, mode)
                else:
                    check(expectation, mode)
        except Exception as error:
            report.differences[target] = f"{type(error).__name__}: {error}"
            details = f"{case}\n{traceback.format_exc(-4)}"
            print(f"FAILED: {report.command([target])}\n{details}", flush=True)
    report.tally.update(expectation.tally)
    if case.kind == "scan" and not case.lacks and not report.differences:
        report.tally.update(count_scans(expectation))
    report.tally["seconds"] = _processor_seconds() - started
    faulthandler.cancel_dump_traceback_later()
    return report


def _processor_seconds():
    """Of this process, and of the compilers that it has called."""
    return sum(os.times()[:4])


def run_in_worker(numbers, options):
    """Take programs from `numbers`, which is shared. A crash costs only the one that caused it."""
    context, reports = multiprocessing.get_context("spawn"), []
    worker = ProcessPoolExecutor(1, context)
    for number in numbers:
        try:
            reports.append(worker.submit(run_program, number, options).result())
        except BrokenProcessPool:
            crash = dict.fromkeys(options.targets, "The process died.")
            reports.append(Report(options.seed, number, options.kind, differences=crash))
            print(f"FAILED: {reports[-1].command(options.targets)}", flush=True)
            worker = ProcessPoolExecutor(1, context)
    worker.shutdown()
    return reports


def shrink(seed, number, kind, mode):
    failing = []

    def test(case):
        try:
            check(expect(case), mode)
        except Exception:
            failing.append(case)
            raise

    try:
        examine(seed, number, test, kind=kind, shrink=True)
    finally:
        if failing:
            print(f"The simplest failing program:\n{failing[-1]}")


def main():
    options = parse_arguments()
    options.targets = available_targets(options.targets, options.kind)
    deadline = time.monotonic() + options.seconds
    numbers = iter(range(options.first, options.first + options.count))

    def in_time():
        while time.monotonic() < deadline and (number := next(numbers, None)) is not None:
            yield number

    if options.jobs == 1:
        reports = [run_program(number, options) for number in in_time()]
    else:
        with ThreadPoolExecutor(options.jobs) as threads:
            jobs = [threads.submit(run_in_worker, in_time(), options) for _ in range(options.jobs)]
        reports = [report for job in jobs for report in job.result()]
    print(summarize(reports, options.targets))
    if len(reports) < options.count:
        print(f"Time ran out. Go on with --first {options.first + len(reports)}.")
    return any(report.differences for report in reports)
