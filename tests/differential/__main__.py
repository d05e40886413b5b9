"""The long mode: check many random programs against plain Python, and list those that differ."""

import argparse
import faulthandler
import os
import subprocess
import sys
import traceback
from collections import Counter

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import pytensor
import pytest

from tests.differential.cases import draw_case, examine
from tests.differential.compare import check
from tests.differential.expectation import Expectation
from tests.helpers import TARGETS, mode_for

COMMAND = "python -m tests.differential"
STALL_SECONDS = 120


def parse_arguments():
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=1000, help="how many programs (default: %(default)s)")
    add("--seed", type=int, default=1, help="with its number, this names a program")
    add("--first", type=int, default=0, help="the number of the first program")
    add("--targets", nargs="+", choices=TARGETS, help="default: all, with cuda if there is a GPU")
    add("--jobs", type=int, default=1, help="share the programs among this many processes")
    add("--shard", default="0/1", metavar="I/N", help="check every Nth program, from the Ith")
    add("--shrink", action="store_true", help="simplify a failing program, which takes minutes")
    return parser.parse_args()


def available_modes(targets):
    """The modes of `targets`, all of which must exist; or of every target that does."""
    modes = {}
    for target in targets or TARGETS:
        try:
            modes[target] = mode_for(target)
        except pytest.skip.Exception as missing:
            if targets:
                sys.exit(f"Cannot run on {target}: {missing}")
    if not targets and "cuda" in modes:
        modes.pop("cuda-on-host", None)
    return modes


def run_shard(options):
    modes, tally = available_modes(options.targets), Counter()
    shard, n_shards = map(int, options.shard.split("/"))
    for number in range(options.first, options.first + options.count)[shard::n_shards]:
        if not options.shrink:
            faulthandler.dump_traceback_later(STALL_SECONDS)  # Shows where, even in a kernel.
        case = draw_case(options.seed, number)
        expectation = Expectation(case)
        tally.update(programs=1, elements=expectation.is_defined.size)
        tally.update(compared=int(expectation.is_defined.sum()))
        tally.update(differentiated=int(expectation.is_smooth.sum()) * bool(case.derivatives))
        print(f"Program {number}", flush=True)  # In case a target brings the process down.
        for target, mode in modes.items():
            try:
                if options.shrink:
                    shrink(options.seed, number, mode)
                else:
                    check(expectation, mode)
            except Exception:
                tally["failed"] += 1
                again = f"--seed {options.seed} --first {number} --count 1 --targets {target}"
                print(f"FAILED: {COMMAND} {again}\n{case}\n{traceback.format_exc(-4)}", flush=True)
    print(
        f"Shard {options.shard}: {tally['programs']} programs on {', '.join(modes)}; "
        f"{tally['failed']} failed. Of {tally['elements']} elements, {tally['compared']} were "
        f"defined and compared, {tally['differentiated']} of them with derivatives."
    )
    return tally["failed"]


def shrink(seed, number, mode):
    failing = []

    def test(case):
        try:
            check(Expectation(case), mode)
        except Exception:
            failing.append(case)
            raise

    try:
        examine(seed, number, test, shrink=True)
    finally:
        if failing:
            print(f"The simplest failing program:\n{failing[-1]}")


def main():
    options = parse_arguments()
    faulthandler.enable()
    pytensor.config.on_opt_error = "raise"
    if options.jobs == 1:
        return bool(run_shard(options))
    command = [sys.executable, "-m", __package__, *sys.argv[1:], "--jobs=1"]
    shard, n_shards = map(int, options.shard.split("/"))
    shards = [f"{shard + i * n_shards}/{n_shards * options.jobs}" for i in range(options.jobs)]
    workers = [subprocess.Popen([*command, f"--shard={each}"]) for each in shards]
    statuses = [worker.wait() for worker in workers]
    print(f"Exit status of each process: {statuses}")
    return any(statuses)


if __name__ == "__main__":
    sys.exit(main())
