"""Write the LLVM IR of the benchmarks' kernels to a folder, to compare two commits by `diff -r`.

python -m tools.dump_kernels FOLDER [WORKLOAD ...]
"""

import sys
from pathlib import Path
from unittest.mock import patch

import llvmlite.binding as llvm
import pytensor

from benchmarks.catalog import CPU


def main(folder: str, *names: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    pytensor.config.numba__cache = False
    for name in names or CPU:
        ours = next(iter(CPU[name]().contenders.values()))
        # Nothing is called, so only kernels reach LLVM. One that is loaded already does not.
        with patch.object(llvm, "parse_assembly", wraps=llvm.parse_assembly) as parse:
            ours.build()
        sources = [call.args[0] for call in parse.call_args_list]
        kernels = sorted((text for text in sources if "scalarscan_kernel" in text), key=len)
        for number, text in enumerate(kernels):
            Path(folder, f"{name}-{number}.ll").write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
