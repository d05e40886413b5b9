"""Work on whole arrays as statements over memory, which are then unrolled or compiled."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scalarscan._compat import Variable, ps
from scalarscan.arrays.array import Array, Buffer
from scalarscan.arrays.integers import Int
from scalarscan.ops.graph import captured


class Reserve(NamedTuple):
    """Give `buffer` room for `size` entries. Those that it has already are kept."""

    buffer: Buffer
    size: Int


class Let(NamedTuple):
    """Give a name to the one entry of `source`."""

    name: Variable
    source: Array


class Shortcut(Let):
    """A name that is 1 where a quicker way gives the same result. It may always be 0."""


class Reduction(NamedTuple):
    op: ps.ScalarOp
    identity: Variable
    #: Whether this is a matrix product, whose terms are left out where a factor is known to be 0.
    is_product: bool = False


class Assign(NamedTuple):
    """``target[...] = source``, with a `reduction` over the further axes that `source` has.

    `source` may read an entry of `target` only to compute that same entry.
    """

    target: Array
    source: Array
    reduction: Reduction | None = None


class For(NamedTuple):
    """``for counter in range(n_turns)``, which ends early when `stop` is true before a turn."""

    counter: Variable
    n_turns: Int
    body: Sequence["Statement"]
    stop: Array | None = None


class AtOnce(For):
    """A loop whose turns may run in any order, each with the buffers that `body` first reserves."""


type Statement = Reserve | Let | Assign | For


class Routine(NamedTuple):
    """Statements that compute `outputs` from `inputs`, each of which is stored densely.

    A length of an input that is not a number is a placeholder, which the caller gives a value.
    """

    inputs: Sequence[Array]
    statements: Sequence[Statement]
    outputs: Sequence[Array]
    #: The largest order of its products, factors and solves, which is infinite if unknown.
    order: float


def nested(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, For):
            yield from nested(statement.body)


def names_in(*expressions: Int) -> set[Variable]:
    return set(captured([x for x in expressions if not isinstance(x, int)], ()))


def named_by(statements: Sequence[Statement]) -> set[Variable]:
    return {x[0] for x in nested(statements) if isinstance(x, Let | For)}


def buffers_in(statement: Statement) -> set[Buffer]:
    """All that `statement` reads, writes or reserves."""
    parts = [part for each in nested([statement]) for part in each]
    arrays = (part.buffers for part in parts if isinstance(part, Array))
    return {part for part in parts if isinstance(part, Buffer)}.union(*arrays)
