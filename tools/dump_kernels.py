"""Write the source of the benchmarks' kernels to a folder, to compare two commits by `diff -r`.

python -m tools.dump_kernels FOLDER [--gpu] [WORKLOAD ...]

The source is LLVM IR, or CUDA C++ for the GPU's workloads, which needs no GPU.
"""

import argparse
from pathlib import Path
from unittest.mock import Mock, patch

import llvmlite.binding as llvm
import pytensor

from benchmarks.catalog import CPU, GPU
from scalarscan.targets.cuda import runtime


def llvm_sources(name: str) -> list[str]:
    ours = next(iter(CPU[name]().contenders.values()))
    # Nothing is called, so only kernels reach LLVM. One that is loaded already does not.
    with patch.object(llvm, "parse_assembly", wraps=llvm.parse_assembly) as parse:
        ours.build()
    return [call.args[0] for call in parse.call_args_list if "scalarscan_kernel" in call.args[0]]


def cuda_sources(name: str) -> list[str]:
    """The source depends on the arguments' shapes, so this makes a call that launches nothing."""
    from tests import cupy_on_host

    h100 = Mock(attributes={"MultiProcessorCount": 132})
    with (
        cupy_on_host.installed() as cupy,
        patch.multiple(
            cupy.cuda, Device=lambda: h100, driver=Mock(funcGetAttribute=lambda *_: 1024)
        ),
        patch.object(runtime, "_module") as load,
    ):
        ours = next(iter(GPU[name]().contenders.values()))
        ours.build()(*map(ours.place, ours.values))
    return list(dict.fromkeys(call.args[0] for call in load.call_args_list))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_intermixed_args()
    known, sources, suffix = (GPU, cuda_sources, "cu") if options.gpu else (CPU, llvm_sources, "ll")
    options.folder.mkdir(parents=True, exist_ok=True)
    pytensor.config.numba__cache = False
    for name in options.names or known:
        for number, text in enumerate(sorted(sources(name), key=len)):
            (options.folder / f"{name}-{number}.{suffix}").write_text(text)


if __name__ == "__main__":
    main()
