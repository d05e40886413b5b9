"""Choose how a GPU shares out the rows of an axis kernel. All the tuning constants are here."""

from dataclasses import dataclass
from enum import StrEnum

WARP = 32
#: The widest load or store of one thread.
VECTOR_BYTES = 16
#: The least that memory delivers.
SECTOR_BYTES = 32
#: A thread loads this much before it computes, in at most `MAX_STEPS` steps.
BYTES_IN_FLIGHT = 128
MAX_STEPS = 16
#: In multiplications. Unrolling more than this costs registers and compile time, and gains nothing.
MAX_UNROLLED_COST = 1600
#: Two arrays of summaries or states, one for each thread, must fit in static shared memory.
SHARED_BYTES = 12288
USUAL_THREADS, MAX_THREADS = 256, 512
#: Fewer threads than this for each multiprocessor leave its memory system idle.
THREADS_TO_FILL = 1024
#: A step this cheap, with a summary this small, leaves registers for that many threads.
MAX_LIGHT_COST, MAX_LIGHT_BYTES = 64, 8
#: The share of the multiprocessors that should have a block.
MIN_OCCUPIED = 0.75
#: A split reduction has this many times the threads that fill the GPU, which evens out its end.
WAVES = 4
#: A row that one block takes in this many tiles is not worth cutting between blocks.
MIN_SPLIT_TILES = 8
#: Beyond this a block takes several groups of rows.
MAX_BLOCKS = 1 << 16


class Strategy(StrEnum):
    IN_ORDER = "in_order"
    SCAN = "scan"
    REDUCE = "reduce"


@dataclass(frozen=True)
class Traits:
    """What a plan needs to know of a kernel."""

    strategy: Strategy
    has_second_pass: bool
    #: Of one step, in multiplications.
    cost: int
    #: Those of the widest array that a step reads or writes, and of all that it holds at once.
    itemsize: int
    step_bytes: int
    state_bytes: int
    summary_bytes: int


@dataclass(frozen=True)
class Plan:
    """The constants of `axis_threads.cuh`."""

    threads: int
    along: int
    items: int
    rounds: int
    contiguous: bool
    split: bool
    #: The blocks that must fit on a multiprocessor together, which limits their registers.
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
        return self.along * self.items * self.rounds


@dataclass(frozen=True)
class Grid:
    #: The groups of `Plan.across` rows, and the parts that each is cut into.
    groups: int
    parts: int
    #: The steps that a team takes in one part of a reduction.
    span: int
    blocks: int


def choose(traits: Traits, rows: int, length: int, neighbours: int, multiprocessors: int) -> Plan:
    """The plan for `rows` rows of `length` steps.

    `neighbours` rows lie side by side in memory. It is 1 if the steps of a row do.
    """
    contiguous = neighbours == 1
    affordable = min(BYTES_IN_FLIGHT // traits.step_bytes, MAX_UNROLLED_COST // traits.cost)
    steps = min(_floor(affordable), MAX_STEPS, _ceil(length))
    items = min(steps, VECTOR_BYTES // traits.itemsize) if contiguous else steps
    if traits.strategy is Strategy.IN_ORDER:
        # Small blocks spread a few rows over many multiprocessors.
        threads = WARP if rows < multiprocessors * USUAL_THREADS else USUAL_THREADS
        return Plan(threads, 1, items, steps // items, contiguous, split=False)

    def is_scarce(across: int) -> bool:
        """Whether a block for every `across` rows would leave many multiprocessors without one."""
        return 0 < rows < MIN_OCCUPIED * multiprocessors * across

    most = min(_floor(SHARED_BYTES // max(traits.state_bytes, traits.summary_bytes)), MAX_THREADS)
    is_light = traits.cost <= MAX_LIGHT_COST and traits.summary_bytes <= MAX_LIGHT_BYTES
    across = widest = min(_ceil(neighbours), WARP)
    while across * traits.itemsize > SECTOR_BYTES and is_scarce(across):
        across //= 2
    covering = _ceil(-(-length // steps))  # The threads that hold a whole row at once.
    if is_scarce(across) and covering * across > MIN_SPLIT_TILES * most:
        min_blocks = THREADS_TO_FILL // most if is_light else 1
        return Plan(most, most // widest, items, steps // items, contiguous, True, min_blocks)

    filling = _ceil(-(-multiprocessors * THREADS_TO_FILL // max(rows, 1)))
    if traits.has_second_pass:
        wanted = most  # Few rows at a time, so that they stay in the cache.
    elif traits.strategy is Strategy.REDUCE:
        wanted = filling // 2  # Each further team of a row costs a tree of combinations.
    else:
        wanted = filling
    along = min(max(wanted, WARP if contiguous else 1), covering, most // across)
    threads = max(along * across, min(USUAL_THREADS, most))
    if rows * along <= multiprocessors * threads:
        # No other block shares the multiprocessor, and would fill the wait for memory.
        return Plan(threads, along, items, steps // items, contiguous, False, prefetches=contiguous)
    if is_light and traits.strategy is Strategy.SCAN:
        steps = max(steps // 2, items)  # A scan keeps its steps in registers, which are now few.
    min_blocks = THREADS_TO_FILL // threads if is_light else 1
    return Plan(threads, along, items, steps // items, contiguous, False, min_blocks)


def grid_for(traits: Traits, plan: Plan, rows: int, length: int, multiprocessors: int) -> Grid:
    groups, tiles = -(-rows // plan.across), -(-length // plan.tile_steps)
    parts = 1
    if plan.split and traits.strategy is Strategy.SCAN:
        return Grid(groups, tiles, 0, groups * tiles)
    if plan.split:
        wanted = WAVES * multiprocessors * THREADS_TO_FILL // plan.threads
        parts = -(-tiles // -(-tiles * groups // wanted))
    span = -(-tiles // parts) * plan.tile_steps // plan.teams
    return Grid(groups, parts, span, min(groups * parts, MAX_BLOCKS))


def _floor(number: int) -> int:
    """To a power of two, at least 1."""
    return 1 << max(number.bit_length() - 1, 0)


def _ceil(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
