"""Choose how a GPU shares out the rows of an axis kernel, sorted tiles, and the sums of scatters.

All their tuning constants are here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

WARP = 32
#: The widest load or store of one thread.
VECTOR_BYTES = 16
#: The smallest amount that the GPU's memory delivers.
SECTOR_BYTES = 32
#: A line of the cache, and the share of the cache that falls to each of a full GPU's threads.
LINE_BYTES, CACHED_BYTES = 128, 256
#: A thread loads this much before it computes, in at most `MAX_STEPS` steps.
BYTES_IN_FLIGHT = 128
MAX_STEPS = 16
#: Unrolling more multiplications than this costs registers and compile time, and gains nothing.
MAX_UNROLLED_COST = 1600
#: Two arrays of summaries or states, one for each thread, must fit in static shared memory.
SHARED_BYTES = 12288
USUAL_THREADS, MAX_THREADS = 256, 512
#: Fewer threads than this for each multiprocessor leave its memory system idle.
THREADS_TO_FILL = 1024
#: A step this cheap, with summaries this small, leaves enough registers for `THREADS_TO_FILL`.
#: A scan holds two summaries, and a reduction one.
MAX_LIGHT_COST, MAX_LIGHT_BYTES = 64, 16
#: The share of the multiprocessors that should have a block.
MIN_OCCUPIED = 0.75
#: A split reduction has this many times the threads that fill the GPU, so that few idle at the end.
#: Rows that lie side by side have few threads to join their pieces, and so get only one wave.
WAVES = 4
#: A row that one block takes in this many tiles is not worth cutting between blocks.
MIN_SPLIT_TILES = 8
#: If there are more bands of rows than this, a block takes several of them.
MAX_BLOCKS_FOR_ROWS = 1 << 16

#: The threads in a block of a kernel over elements, unless it sorts them.
BLOCK = 128
#: This many blocks balance uneven loops on any GPU. Past that, each thread takes more elements.
MAX_BLOCKS = 16384
#: A block sorts at most this many elements at once.
MAX_TILE = 4096
#: One block of a multiprocessor can work while another sorts.
MIN_RESIDENT_BLOCKS = 2
#: A kernel with registers for this many threads gains by spilling some, to fit `THREADS_TO_FILL`.
NEARLY_FULL = 768
#: A block that sorts grows only while each thread still gets this many elements of a tile.
MIN_SHARE = 4

#: Each warp has a copy of at most this many entries, for all of a kernel's scatters together.
MAX_COPIED_ENTRIES = 8192
#: Copies of at most this many entries are in shared memory, and longer ones in global memory.
MAX_SHARED_ENTRIES = 512
#: A kernel with scatters has at most this many warps, whose copies have this many entries in all.
MAX_SCATTERING_WARPS, MAX_ENTRIES_OF_ALL_WARPS = 8192, 1 << 23
#: At most this many blocks add up what the blocks of a kernel have summed.
MAX_TOTALS_BLOCKS = 1024


class Strategy(StrEnum):
    IN_ORDER = "in_order"
    SCAN = "scan"
    REDUCE = "reduce"


@dataclass(frozen=True)
class Traits:
    """What `choose` needs to know about a kernel."""

    strategy: Strategy
    has_second_pass: bool
    #: The cost of one step, in multiplications.
    cost: int
    #: The bytes in the widest element that a step reads or writes.
    itemsize: int
    #: The bytes that a thread holds for each step that it has loaded.
    step_bytes: int
    state_bytes: int
    summary_bytes: int


@dataclass(frozen=True)
class Tuning:
    """The compile-time constants of the headers. `axis_threads.cuh` explains them."""

    threads: int
    along: int
    items: int
    loads: int
    contiguous: bool
    split: bool
    #: This many blocks must fit on a multiprocessor together, which limits their registers.
    min_blocks: int = 1
    #: Whether a scan loads a tile while it works on the one before.
    prefetches: bool = False

    @property
    def across(self) -> int:
        return self.threads // self.along

    @property
    def teams(self) -> int:
        spacing = 1 if self.contiguous else min(self.across, WARP)
        return self.along // min(self.along, WARP // spacing)

    @property
    def tile_steps(self) -> int:
        return self.along * self.items * self.loads


@dataclass(frozen=True)
class Grid:
    #: The number of bands of `Tuning.across` rows, and the number of pieces that each is cut into.
    bands: int
    pieces: int
    #: The steps that a team takes in one piece of a reduction.
    span: int
    blocks: int


def choose(traits: Traits, rows: int, length: int, neighbours: int, multiprocessors: int) -> Tuning:
    """The tuning for `rows` rows of `length` steps.

    `neighbours` rows lie side by side in memory. It is 1 if a row's steps lie side by side instead.
    """
    contiguous = neighbours == 1
    affordable = min(BYTES_IN_FLIGHT // traits.step_bytes, MAX_UNROLLED_COST // traits.cost)
    steps = min(_floor(affordable), MAX_STEPS, _ceil(length))
    items = min(steps, VECTOR_BYTES // traits.itemsize) if contiguous else steps
    if traits.strategy is Strategy.IN_ORDER:
        # Small blocks spread a few rows over many multiprocessors.
        threads = WARP if rows < multiprocessors * USUAL_THREADS else USUAL_THREADS
        return Tuning(threads, 1, items, steps // items, contiguous, split=False)

    def is_scarce(across: int) -> bool:
        """Whether a block for every `across` rows would leave many multiprocessors without one."""
        return 0 < rows < MIN_OCCUPIED * multiprocessors * across

    most = min(_floor(SHARED_BYTES // max(traits.state_bytes, traits.summary_bytes)), MAX_THREADS)
    n_held = 2 if traits.strategy is Strategy.SCAN else 1
    is_light = traits.cost <= MAX_LIGHT_COST and n_held * traits.summary_bytes <= MAX_LIGHT_BYTES
    across = widest = min(_ceil(neighbours), WARP)
    while across * traits.itemsize > SECTOR_BYTES and is_scarce(across):
        across //= 2
    covering = _ceil(-(-length // steps))  # So many threads hold a whole row at once.
    if is_scarce(across) and covering * across > MIN_SPLIT_TILES * most:
        min_blocks = THREADS_TO_FILL // most if is_light else 1
        return Tuning(most, most // widest, items, steps // items, contiguous, True, min_blocks)

    filling = _ceil(-(-multiprocessors * THREADS_TO_FILL // max(rows, 1)))
    # For a second pass, a block takes so few rows that they stay in the cache.
    if traits.has_second_pass and not contiguous:
        wanted = most
    elif traits.has_second_pass:
        wanted = max(_ceil(length * traits.step_bytes // CACHED_BYTES), filling // 2)
        most = THREADS_TO_FILL if is_light else most
    elif traits.strategy is Strategy.REDUCE:
        wanted = filling // 2  # Each further team of a row costs a tree of combinations.
    else:
        wanted = filling
    fewest = WARP if traits.strategy is Strategy.SCAN else LINE_BYTES // VECTOR_BYTES
    along = min(max(wanted, fewest if contiguous else 1), covering, most // across)
    threads = max(along * across, min(USUAL_THREADS, most))
    if rows * along <= multiprocessors * threads:
        # No other block on the multiprocessor can work while this one waits, so it prefetches.
        return Tuning(
            threads, along, items, steps // items, contiguous, False, prefetches=contiguous
        )
    if is_light and traits.strategy is Strategy.SCAN:
        # A scan keeps its steps in registers, and `min_blocks` leaves each thread few of them.
        steps = max(steps // 2, items)
    min_blocks = THREADS_TO_FILL // threads if is_light else 1
    return Tuning(threads, along, items, steps // items, contiguous, False, min_blocks)


def grid_for(traits: Traits, tuning: Tuning, rows: int, length: int, multiprocessors: int) -> Grid:
    bands, tiles = -(-rows // tuning.across), -(-length // tuning.tile_steps)
    pieces = 1
    if tuning.split and traits.strategy is Strategy.SCAN:
        return Grid(bands, tiles, 0, bands * tiles)
    if tuning.split:
        waves = WAVES if tuning.contiguous else 1
        wanted = waves * multiprocessors * THREADS_TO_FILL // tuning.threads
        pieces = -(-tiles // -(-tiles * bands // wanted))
    span = -(-tiles // pieces) * tuning.tile_steps // tuning.teams
    return Grid(bands, pieces, span, min(bands * pieces, MAX_BLOCKS_FOR_ROWS))


def sorted_tile(size: int, limit: int, resident: int, multiprocessors: int) -> tuple[int, int]:
    """The threads in a block that sorts, at most `limit`, and the elements that it takes at once.

    A multiprocessor has registers for `resident` threads. Longer tiles sort better. With few large
    blocks, the tiles in progress stay in the cache, and a multiprocessor's warps run the same arm,
    so that they share its instructions.
    """
    blocks = max(resident // limit, MIN_RESIDENT_BLOCKS)
    tile = min(-(-size // (blocks * multiprocessors)), MAX_TILE)
    threads = max(min(tile // MIN_SHARE, resident // blocks, limit) // WARP * WARP, BLOCK)
    return threads, min(max(-(-tile // threads), 1), MAX_TILE // threads) * threads


def copied_entries(sizes: Sequence[int]) -> list[int]:
    """The `sizes` of a kernel's scatters, with 0 for the largest if a warp cannot copy them all."""
    copied = [0] * len(sizes)
    for k in sorted(range(len(sizes)), key=sizes.__getitem__):
        if sum(copied) + sizes[k] <= MAX_COPIED_ENTRIES:
            copied[k] = sizes[k]
    return copied


def scattering_warps(n_entries: int) -> int:
    """The most warps that may each have a copy of `n_entries`."""
    return min(MAX_SCATTERING_WARPS, MAX_ENTRIES_OF_ALL_WARPS // n_entries)


def _floor(number: int) -> int:
    """Round down to a power of two, but not below 1."""
    return 1 << max(number.bit_length() - 1, 0)


def _ceil(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
