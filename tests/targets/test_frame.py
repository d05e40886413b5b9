from llvmlite import ir

from scalarscan.targets.cpu.simd.frame import align_stack
from scalarscan.targets.cpu.simd.machine import host


def test_the_alignment_of_the_stack_reaches_llvm():
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "kernel")
    align_stack(function)
    assert f"alignstack({host().register_bits // 8})" in str(function)
