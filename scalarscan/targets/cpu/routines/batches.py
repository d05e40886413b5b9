"""Read a batch of loops as statements whose members may run at once, in lanes and on threads.

What the members add to a sum is kept apart, and added up afterwards in their order. So no bit
depends on the threads.
"""

from collections.abc import Sequence, Set
from functools import lru_cache, reduce

from scalarscan._compat import Apply, Graph, Variable, ps
from scalarscan.arrays import integers
from scalarscan.arrays.array import Array, Buffer, Span
from scalarscan.arrays.batches import only_sums
from scalarscan.arrays.builder import Builder
from scalarscan.arrays.integers import Int
from scalarscan.arrays.loop import ArrayLoop
from scalarscan.arrays.reader import WRITES, read_arrays, read_graph
from scalarscan.arrays.rules.loops import before_steps
from scalarscan.arrays.simplify import inlined, rebuilt
from scalarscan.arrays.statements import (
    AtOnce,
    Let,
    Reserve,
    Statement,
    named_by,
    names_in,
    nested,
)
from scalarscan.ops.algebra import call, constant, placeholder
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.graph import dependents
from scalarscan.targets.cpu.routines.lanes import LANES, Groups, in_lanes, steps_in, with_own_rows
from scalarscan.targets.cpu.simd.machine import host

#: A batch with sums runs in waves, so that the terms of a wave have about this many entries.
MAX_TERMS = 2**17
#: The members of a wave are a multiple of this.
WAVE = 8 * LANES
#: A step with a longer axis than this is as quick with vectors along its arrays.
MAX_LENGTH = 15
#: A group has the arrays of all its members at once. With more entries for each, they leave the
#: cache, which is worth it only if no axis fills a vector.
MAX_CACHED_ENTRIES = 2**17
MAX_ENTRIES = 2**20


class Batch(ArrayLoop):
    """A loop around other loops, whose state holds only sums."""


@lru_cache(maxsize=64)
def with_batches(graph: Graph) -> Graph:
    """`graph` with each loop that is a `Batch` marked as one, at any depth."""

    def visit(node: Apply) -> Sequence[Variable]:
        if not isinstance(op := node.op, ArrayLoop) or not _holds(op.step, ArrayLoop):
            return node.outputs
        kind = Batch if _is_batch(node) else ArrayLoop
        return kind.like(op, with_batches(op.step)).make_node(*node.inputs).outputs

    return rebuilt(inlined(graph), visit) if _holds(graph, ArrayLoop) else graph


def has_batches(graph: Graph) -> bool:
    return _holds(with_batches(graph), Batch)


def _holds(graph: Graph, kind: type) -> bool:
    return any(isinstance(node.op, kind) for node in nested_nodes(graph))


def _is_batch(node: Apply) -> bool:
    """Adding to a part of a sum is left in turn, as each member would clear and add the whole."""
    step = node.op.step
    sums = dependents(step.toposort(), step.inputs[: node.op.n_state])
    adds_to_part = any(isinstance(var.owner_op, WRITES) for var in sums)
    return not adds_to_part and only_sums(node.op.opened(node.inputs))


@read_arrays.register
def _batch(op: Batch, node: Apply, builder: Builder, *operands: Array) -> list[Array]:
    n, totals, sequences, invariants = before_steps(op, builder, operands)
    outside = builder.scope
    zeros = [Array(x.shape, constant(0, x.dtype)) for x in totals]
    wave, n_waves = _waves(n, totals)
    terms = [builder.empty((wave, *x.shape), x.dtype) for x in totals]

    member, first = placeholder("int64"), placeholder("int64")
    with builder.body({member, first}, {x for each in invariants for x in each.buffers}) as body:
        results = read_graph(
            op.step, builder, [*zeros, *(x[member] for x in sequences), *invariants]
        )
        for rows, term in zip(terms, results, strict=False):
            for pair in zip(term.shape, rows.shape[1:], strict=True):
                builder.same(*pair)
            builder.assign(rows[Span(integers.sub(0, first), n)][member], term)
        traces = [builder.collect(y, (member,), (n,), outside) for y in results[op.n_state :]]
    dense = [x[member] for x in sequences if x.fills_its_buffer and x.ndim > 1]

    with builder.loop(n_waves) as turn:
        builder.emit(Let(first, Array.of_scalar(integers.mul(turn, wave))))
        length = wave if n_waves == 1 else integers.minimum(wave, integers.sub(n, first))
        done = 0
        if not _holds(op.step, Batch):  # The innermost of several batches gets the lanes.
            statements = with_own_rows(body.statements, dense)
            done = _in_groups(builder, statements, outside.buffers, member, first, length)
        if (rest := integers.sub(length, done)) != 0:
            i = placeholder("int64")
            named = Let(member, Array.of_scalar(integers.add(integers.add(first, done), i)))
            builder.emit(AtOnce(i, rest, [named, *body.statements]))
        for total, rows in zip(totals, terms, strict=True):
            with builder.loop(length) as row:
                builder.assign(total, builder.apply(ps.add, total, rows[row]))
    return [*totals, *(finished() for finished in traces), Array.of_scalar(n)]


def _waves(n_members: Int, totals: Sequence[Array]) -> tuple[Int, Int]:
    """The members in a full wave, and the number of waves."""
    if not totals:
        return n_members, 1
    entries = reduce(integers.add, (integers.product(x.shape) for x in totals), 1)
    fitting = integers.maximum(integers.floor_div(MAX_TERMS // WAVE, entries), 1)
    most = integers.mul(fitting, WAVE)
    n_waves = integers.floor_div(integers.add(n_members, integers.sub(most, 1)), most)
    return integers.minimum(n_members, most), n_waves


def _in_groups(
    builder: Builder,
    body: Sequence[Statement],
    shared: Set[Buffer],
    member: Variable,
    first: Variable,
    n_members: Int,
) -> Int:
    """Emit `body` for the whole groups of members, if lanes pay. Give how many they hold."""
    own = {x.buffer for x in nested(body) if isinstance(x, Reserve)} - shared
    pays = _lanes_pay(body, own)
    if pays == 0 or (n_groups := integers.floor_div(n_members, LANES)) == 0:
        return 0
    group, start = placeholder("int64"), placeholder("int64")
    if (statements := in_lanes(body, own, member, start)) is None:
        return 0
    named = Let(start, Array.of_scalar(integers.add(first, integers.mul(group, LANES))))
    builder.emit(Groups(group, n_groups := integers.mul(n_groups, pays), [named, *statements]))
    return integers.mul(n_groups, LANES)


def _lanes_pay(body: Sequence[Statement], own: Set[Buffer]) -> Int:
    """1 if the arrays of `body` are small, as far as is known before it runs, or else 0."""
    inner = named_by(body)
    lengths = list(dict.fromkeys(n for x in steps_in(body) for n in x.source.shape))
    sizes = [x.size for x in nested(body) if isinstance(x, Reserve) and x.buffer in own]
    lengths, sizes = ([n for n in xs if inner.isdisjoint(names_in(n))] for xs in (lengths, sizes))
    longest, entries = reduce(integers.maximum, lengths, 0), reduce(integers.add, sizes, 0)

    def is_within(length: int, size: int) -> Variable:
        tests = map(integers.compare, [ps.le] * 2, (longest, entries), (length, size))
        return call(ps.and_, *tests)

    is_cached = is_within(MAX_LENGTH, MAX_CACHED_ENTRIES)
    return integers.as_int(call(ps.or_, is_cached, is_within(host().lanes(64, 1) - 1, MAX_ENTRIES)))
