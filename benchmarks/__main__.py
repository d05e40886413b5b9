"""Run workloads beside their peers, check the answers, and keep the results as JSON."""

import argparse
import atexit
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads; by default all but the whole models")
    parser.add_argument("--list", action="store_true", help="print the workloads' names")
    parser.add_argument("--gpu", action="store_true", help="the GPU's workloads, not the CPU's")
    parser.add_argument("--ours", action="store_true", help="leave out the peers")
    parser.add_argument("--no-sweep", action="store_true", help="leave out the sweep of sizes")
    parser.add_argument("--size", type=int, help="about how many elements, in place of the usual")
    parser.add_argument(
        "--output",
        type=Path,
        help="the JSON file to update; by default cpu.json or gpu.json in benchmarks/results/, "
        "or none after --ours, --no-sweep or --size",
    )
    return parser


def configure(gpu: bool) -> Path:
    """Set what must be set before NumPy, PyTensor and JAX are imported. Gives the empty cache."""
    cache = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, cache)  # First, so that it runs after PyTensor's handlers.
    flags = os.environ.get("PYTENSOR_FLAGS", "")
    os.environ["PYTENSOR_FLAGS"] = f"{flags},base_compiledir={cache}".lstrip(",")
    for name in (
        "CUDA_CACHE_PATH",
        "CUPY_CACHE_DIR",
        "TORCHINDUCTOR_CACHE_DIR",
        "TRITON_CACHE_DIR",
    ):
        os.environ[name] = os.path.join(cache, name.lower())
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    # With its platform named, a JAX without CUDA fails instead of running on the CPU.
    os.environ |= {
        "JAX_PLATFORMS": "cuda" if gpu else "cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    return Path(cache)


def main() -> None:
    parser, start = make_parser(), time.monotonic()
    options = parser.parse_args()
    cache = configure(options.gpu)
    from benchmarks import catalog, report, runner, sweep

    known = catalog.GPU if options.gpu else catalog.CPU
    if options.list:
        print(*known, sep="\n")
        return
    if options.gpu and not find_spec("cupy"):
        parser.error("--gpu needs CuPy; `make bench-gpu` installs it")
    if options.output and options.output.is_dir():
        parser.error(f"--output must name a file, and {options.output} is a directory")
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no workload named {', '.join(unknown)}; choose from {', '.join(known)}")
    names = options.names or (known if options.gpu else catalog.DEFAULT)
    chosen = {name: known[name] for name in names}
    if options.size is not None:
        if options.size < 1:
            parser.error(f"--size must be at least 1, got {options.size}")
        chosen = {name: partial(make, size=options.size) for name, make in chosen.items()}
    output = options.output
    if output is None and not (options.ours or options.no_sweep or options.size):
        output = RESULTS / ("gpu.json" if options.gpu else "cpu.json")

    if not options.no_sweep:
        print(
            "To keep the run short, the sweep leaves out sizes at which a call would take over "
            f"{sweep.PEER_LIMIT_SECONDS} s for a peer, or {sweep.OUR_LIMIT_SECONDS:g} s for ours, "
            "or its arrays would fill over half of the memory."
        )
    runner.warm_up()
    settings = runner.Settings(options.gpu, not options.ours, not options.no_sweep, cache)
    failed, machine = [], None
    for number, (name, make) in enumerate(chosen.items(), 1):
        print(f"\n[{number}/{len(chosen)}, {time.monotonic() - start:.0f} s] {name}", flush=True)
        try:
            record = runner.run(make, settings)
        except ChildProcessError:  # Which has printed its own traceback.
            failed.append(name)
            continue
        if "sweep_error" in record:
            failed.append(f"the sweep of {name}")
        machine = record["machine"]
        print(report.describe(record), flush=True)
        if output:
            report.store(output, name, record)
    if machine:
        print(f"\n{report.describe_machine(machine)}")
        print(f"Took {time.monotonic() - start:.0f} s.", f"Wrote {output}." if output else "")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
