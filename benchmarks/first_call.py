"""Processor time from a model's data to its first result, in new processes, cold and warm.

Each figure is the median over several processes. It includes building the graph and loading the
compilers, but not importing PyMC or making the data.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.catalog import CPU


def measure(name: str, position: int, size: int | None) -> None:
    workload = CPU[name](size=size) if size else CPU[name]()
    label, contender = list(workload.contenders.items())[position]
    start = time.process_time()
    results = contender.bind(contender.build())()
    seconds = time.process_time() - start
    workload.check(label, results)
    print(seconds, label)


def cold_and_warm(name: str, position: int, size: int | None) -> tuple[str, list[float]]:
    """The label of a contender, and its seconds in two processes that share a new cache."""
    script = f"from benchmarks.first_call import measure; measure({name!r}, {position}, {size})"
    with tempfile.TemporaryDirectory() as cache:
        flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache}"
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment = os.environ | threads | {"PYTENSOR_FLAGS": flags}
        command = [sys.executable, "-c", script]
        runs = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
    seconds, labels = zip(*(run.strip().split(" ", 1) for run in runs), strict=True)
    return labels[0], list(map(float, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(CPU), metavar="name", help="workloads")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--size", type=int, help="about how many elements, in place of the usual")
    options = parser.parse_args()
    for option in ("repeats", "size"):
        if (value := getattr(options, option)) is not None and value < 1:
            parser.error(f"--{option} must be at least 1, got {value}")
    for name in options.names:
        # Ours and the first peer take turns, so that a change in the host's speed falls on both.
        try:
            rounds = [
                [cold_and_warm(name, i, options.size) for i in range(2)]
                for _ in range(options.repeats)
            ]
        except subprocess.CalledProcessError:
            sys.exit(f"The process that measured {name} failed, as shown above.")
        for runs in zip(*rounds, strict=True):
            cold, warm = map(statistics.median, zip(*(each for _, each in runs), strict=True))
            print(f"{name}, {runs[0][0]}: cold {cold:.2f} s, warm {warm:.2f} s", flush=True)


if __name__ == "__main__":
    main()
