"""How a kernel is called, and how it calls back for the Ops that it cannot compute."""

from dataclasses import dataclass, field

from llvmlite import ir

from scalarscan._compat import ps
from scalarscan.ops.primitives import Dtypes
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.llvm_ir import INT32, INT64, POINTER, Value, int64
from scalarscan.targets.cpu.simd.machine import host

#: The name of a module's entry point. Loading replaces it with a name unique to the source.
ENTRY = "scalarscan_kernel"


def numba_function_type(n_pointers: int) -> ir.FunctionType:
    """Numba's convention for ``int64 f(*pointers)``. It returns a status, 0 unless it raised."""
    return ir.FunctionType(INT32, [INT64.as_pointer(), POINTER, *[POINTER] * n_pointers])


def align_stack(function: ir.Function) -> None:
    """Without an aligned stack, the vectors that LLVM spills would straddle cache lines."""
    function.attributes.alignstack = host().register_bits // 8
    function.attributes.add("noinline")  # llvmlite prints the alignment only beside an attribute.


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
    #: The address that receives the number of a failed check, counted from 1.
    failure: Value
    exception: Value
    #: An array with a function for each of `foreign`. Each passes its values in 8-byte slots.
    functions: Value
    #: The class and the message of what each check raises.
    errors: list[tuple[type[Exception], str]] = field(default_factory=list)
    foreign: list[Foreign] = field(default_factory=list)
    #: The lane count of each stage, for `scalarscan.explain`.
    widths: list[int] = field(default_factory=list)
    n_rare_branches: int = 0

    def raise_if(self, failed: Value, error: tuple[type[Exception], str]) -> None:
        if error not in self.errors:
            self.errors.append(error)
        with self.builder.if_then(failed, likely=False):
            self.builder.store(int64(self.errors.index(error) + 1), self.failure)
            self.builder.ret(INT32(0))


def slot(builder: ir.IRBuilder, slots: Value, index: int, kind: ir.Type = INT64) -> Value:
    """A pointer to the `kind` that lies in 8-byte slot number `index`."""
    address = llvm_ir.element_pointer(builder, slots, INT64, int64(index))
    return builder.bitcast(address, kind.as_pointer())
