"""CPU kernels compile for 64-bit Arm, to NEON instructions. `make test-aarch64` runs them."""

import re
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from scalarscan.targets.cpu.runtime import native
from scalarscan.targets.cpu.simd import machine
from tests.helpers import derivatives, kernels

ARM = ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
ELF_MACHINE_AARCH64 = 183


def collatz(x):
    def step(state):
        n, steps = state
        return pt.switch(pt.eq(n % 2, 0), n // 2, 3 * n + 1), steps + x

    return ss.while_loop(lambda state: state[0] > 1, step, (x.astype("int32"), 0))[1]


def float32_maths(x):
    def body(i, s):
        return pt.sin(s) + pt.exp(s) * pt.erf(s) - pt.floor(pt.log(s)) + pt.tan(s) ** s

    return ss.fori_loop(0, 3, body, x.astype("float32"))


GRAPHS = {
    "integers": collatz,
    "float32 maths": float32_maths,
    "gammaincc": lambda x: ss.special.gammaincc(x, x * x).sum(),
    "linear_recurrence": lambda x: ss.linear_recurrence(x, x),
    "fold": lambda x: ss.fold(lambda s, x: pt.tanh(s + x), 0.0, x, axis=0),
    "look-up": lambda x: ss.fori_loop(0, 3, lambda i, s: s * x[i, (s > 0).astype("int8")], x),
    "softmax": ss.special.softmax,
}


@pytest.fixture
def switch_to_arm(monkeypatch):
    def switch():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        codegen = SimpleNamespace(magic_tuple=lambda: ARM)
        target = SimpleNamespace(target_context=SimpleNamespace(codegen=lambda: codegen))
        monkeypatch.setattr(machine, "cpu_target", target)
        machine.host.cache_clear()

    yield switch
    machine.host.cache_clear()


@pytest.mark.parametrize("name", GRAPHS)
def test_kernels_compile_for_aarch64(name, switch_to_arm):
    x = pt.dmatrix("x")
    nodes = kernels(pytensor.function([x], derivatives(GRAPHS[name](x), x)))
    switch_to_arm()
    sources = [part.code.source for node in nodes for part in node.op.compiled(node)]
    assert sources
    compiler = native._target_machine()
    for source in sources:
        assert "llvm.x86" not in source
        binary = compiler.emit_object(native._parse(source, "kernel"))
        assert int.from_bytes(binary[18:20], "little") == ELF_MACHINE_AARCH64
    assembly = compiler.emit_assembly(native._parse(max(sources, key=len), "kernel"))
    assert re.search(r"\bf(mla|mul|add)\s+v\d+\.(2d|4s)", assembly)
