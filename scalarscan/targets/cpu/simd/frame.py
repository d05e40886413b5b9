"""How a kernel is called, and how it calls back for the Ops that it cannot compute."""

from dataclasses import dataclass, field

from llvmlite import ir

from scalarscan._compat import ps
from scalarscan.ops.primitives import Dtypes
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.llvm_ir import INT32, INT64, POINTER, Value, int64

#: The function that a source offers. It is renamed after the source when it is loaded.
ENTRY = "scalarscan_kernel"


def numba_function_type(n_pointers: int) -> ir.FunctionType:
    """Numba's convention for ``int64 f(*pointers)``. It returns a status, 0 unless it raised."""
    return ir.FunctionType(INT32, [INT64.as_pointer(), POINTER, *[POINTER] * n_pointers])


@dataclass(frozen=True)
class Foreign:
    """A scalar Op without a vector form, which PyTensor's Numba function computes lane by lane."""

    op: ps.ScalarOp
    inputs: Dtypes
    outputs: Dtypes


@dataclass
class Frame:
    """The kernel function under construction, and what its caller must provide."""

    builder: ir.IRBuilder
    #: Where to put the number of the failed check, counted from 1.
    failure: Value
    exception: Value
    #: An array of functions, one for each of `foreign`, that work on 8-byte slots.
    functions: Value
    messages: list[str] = field(default_factory=list)
    foreign: list[Foreign] = field(default_factory=list)
    #: The lane count of each stage, for `scalarscan.explain`.
    widths: list[int] = field(default_factory=list)
    n_rare_branches: int = 0


def slot(builder: ir.IRBuilder, slots: Value, index: int, kind: ir.Type) -> Value:
    address = llvm_ir.element_pointer(builder, slots, INT64, int64(index))
    return builder.bitcast(address, kind.as_pointer())
