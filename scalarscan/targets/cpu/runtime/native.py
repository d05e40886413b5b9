"""Compile a kernel's LLVM IR to machine code, once, and let Numba functions call it by name.

Inside Numba's own modules the kernel would be optimised and compiled again for every function that
encloses it. The IR is already in its final form, so only instruction selection runs here.
"""

import threading
from functools import cache

import llvmlite.binding as llvm

from scalarscan.kernel.cache import cached, digest
from scalarscan.targets.cpu.simd.frame import ENTRY
from scalarscan.targets.cpu.simd.machine import host

_lock = threading.Lock()


def _target_machine() -> llvm.TargetMachine:
    machine = host()
    relocation = "static" if machine.triple.startswith("x86") else "default"  # As Numba chooses.
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True
    )


@cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())


def _parse(source: str, symbol: str) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = host().triple, str(_target_machine().target_data)
    module.get_function(ENTRY).name = symbol
    module.verify()
    return module


def link(source: str) -> str:
    """Load the kernel that `source` defines into this process, and return its symbol."""
    symbol = f"scalarscan_{digest(source, host(), llvm.llvm_version_info)[:40]}"
    with _lock:
        if not llvm.address_of_symbol(symbol):
            binary = cached(
                f"{symbol}.o", lambda: _target_machine().emit_object(_parse(source, symbol))
            )
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
            engine.finalize_object()
            llvm.add_symbol(symbol, engine.get_function_address(symbol))
    return symbol
