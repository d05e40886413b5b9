"""The processor that Numba compiles for, and how many lanes suit a piece of code on it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from numba.core.registry import cpu_target

from scalarscan.ops.primitives import is_float
from scalarscan.targets.cpu.simd.llvm_ir import bits
from scalarscan.targets.maths import SCALING, VECTOR, Definitions

#: The number of elements in a tile. It is large so that a rare arm still fills its groups of lanes.
TILE = 2048
#: Every lane count divides this number, so a buffer padded to it holds whole groups of lanes.
MAX_LANES = 128
#: The largest result of `registers_per_value`.
MAX_REGISTERS_PER_VALUE = 8


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def has_mask_registers(self) -> bool:
        return self.has("avx512vl")

    @property
    def has_spare_adders(self) -> bool:
        """Whether vector additions run beside multiplications, instead of competing with them."""
        return self.cpu.startswith("znver")

    @property
    def definitions(self) -> Definitions:
        """The definitions of mathematical Ops that `legalize` should use for this processor."""
        return SCALING if self.has("avx512vl") else VECTOR

    @property
    def register_bits(self) -> int:
        return 512 if self.has("avx512vl") else 256 if self.has("avx") else 128

    @property
    def n_registers(self) -> int:
        return 32 if self.has("avx512vl") or not self.is_x86 else 16

    @property
    def is_short_of_registers(self) -> bool:
        """Whether spills cost more than does an order in which each instruction awaits the last."""
        return self.n_registers < 32

    def lanes(self, element_bits: int, registers: int) -> int:
        return min(self.register_bits // element_bits * registers, MAX_LANES)


@cache
def host() -> Machine:
    """The host, or what `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` describe."""
    return Machine(*cpu_target.target_context.codegen().magic_tuple())


def registers_per_value(size: int, state: int, lockstep: bool, columns: int = 0) -> int:
    """How many registers each value of a stage should span.

    Independent registers hide the latency of a dependent chain. More of them cost spills, code
    size and, unless the lanes run in `lockstep`, waiting for the slowest of more lanes.

    Parameters
    ----------
    size
        The number of instructions in the stage.
    state
        The number of varying values that its loop carries, or 0 if it is not a loop.
    columns
        The number of varying values that it loads and stores.
    """
    if size >= 400:
        return 1 if size >= 1200 else 2
    if not state:
        # A few instructions between many loads and stores have no long chain, and would only spill.
        return 2 if size < 4 * columns and 4 * columns > host().n_registers else 4
    if lockstep:
        return 8 if state <= 2 and size < 200 else 4
    fitting = host().n_registers // (2 * state + 2)
    return 8 if fitting >= 8 else 4 if fitting >= 4 else 2


def element_bits(dtypes: Collection[str]) -> int:
    """The bits in a lane and in its mask. Floats decide, as they do most of the arithmetic."""
    return max([32, *map(bits, list(filter(is_float, dtypes)) or dtypes)])
