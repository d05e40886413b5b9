"""Loops, which may be the whole of a routine or a part of another's step."""

from collections.abc import Mapping, Sequence

from scalarscan._compat import Apply, Variable
from scalarscan.arrays import integers
from scalarscan.arrays.array import Array, Span
from scalarscan.arrays.builder import Builder
from scalarscan.arrays.integers import Int
from scalarscan.arrays.loop import ArrayLoop
from scalarscan.arrays.reader import read_arrays, read_graph
from scalarscan.arrays.simplify import inlined
from scalarscan.kernel.access import Read, Write
from scalarscan.kernel.axis_loop import AxisLoop
from scalarscan.kernel.lookups import TableElemwise
from scalarscan.ops.graph import captured, substitute


def _invariant(builder: Builder, x: Array) -> Array:
    """`x` computed once. Scalars are loaded too, so that a shape may be known from them."""
    if x.is_single and x.views:
        return builder.detached(x)
    return builder.vector(builder.integers(x)) if x.may_be_shape else builder.computed(x)


def before_steps(
    op: ArrayLoop, builder: Builder, operands: Sequence[Array]
) -> tuple[Int, list[Array], list[Array], list[Array]]:
    """The number of steps, a copy of the first state, and the computed sequences and invariants."""
    count, init, sequences, invariants = op.split_inputs(operands)
    # A sequence gives the number if there is one, as its length is known even in an empty batch.
    lengths = (x.shape[0] for x in sequences)
    return (
        builder.same(*lengths, integers.maximum(builder.integer(count), 0)),
        list(map(builder.copy, init)),
        list(map(builder.computed, sequences)),
        [_invariant(builder, x) for x in invariants],
    )


def _advance(builder: Builder, state: Sequence[Array], update: Sequence[Array]) -> None:
    """``state = update``, where the update may read any member of the state."""
    update = list(update)
    for j, member in enumerate(state):
        for pair in zip(update[j].shape, member.shape, strict=True):
            builder.same(*pair)
        [place] = member.views
        for k in range(j, len(state)):
            reads = (view for view in update[k].views if view.buffer is place.buffer)
            if any(k > j or view != place for view in reads):
                update[k] = builder.detached(update[k])
        builder.assign(member, update[j])


def _position(turn: Int, n_steps: Int, reverse: bool) -> Int:
    return integers.sub(integers.sub(n_steps, 1), turn) if reverse else turn


@read_arrays.register
def _array_loop(op: ArrayLoop, node: Apply, builder: Builder, *operands: Array) -> list[Array]:
    n_steps, state, sequences, invariants = before_steps(op, builder, operands)
    outside = builder.scope
    taken = builder.zeros((), "int64") if op.is_while else Array.of_scalar(n_steps)

    fixed = {buffer for x in invariants for buffer in x.buffers}
    with builder.loop(n_steps, state[-1] if op.is_while else None, fixed) as turn:
        t = _position(turn, n_steps, op.reverse)
        inputs = [*state, *(x[t] for x in sequences), *invariants]
        results = read_graph(inlined(op.step), builder, inputs, n_writable=op.n_state)
        traces = [
            builder.collect(row, (t,), (n_steps,), outside, grows=op.is_while)
            for row in results[op.n_state :]
        ]
        _advance(builder, state, results[: op.n_state])
        if op.is_while:
            builder.assign(taken, Array.of_scalar(integers.add(turn, 1)))
    length = builder.integer(taken)
    return [*state, *(finished()[Span(0, length)] for finished in traces), taken]


def _operand(builder: Builder, read: Read, x: Array) -> Array:
    if not read.table_ndim:
        return builder.computed(x)
    return (x if x.is_stored else builder.copy(x)).as_table()


def _mapped(builder: Builder, expression: Variable, arrays: Mapping[Variable, Array]) -> Array:
    """`expression` for each entry of the `arrays` of its leaves."""
    leaves = captured([expression], ())

    def entry(*entries: Variable) -> Variable:
        return substitute([expression], dict(zip(leaves, entries, strict=True)))[0]

    return builder.map(entry, *map(arrays.__getitem__, leaves))


@read_arrays.register
def _with_tables(op: TableElemwise, node: Apply, builder: Builder, *inputs: Array) -> list[Array]:
    body, reads = op.kernel.body, op.kernel.access.reads
    operands = [_operand(builder, *pair) for pair in zip(reads, inputs, strict=True)]
    shape = builder.common_shape((1,) * op.kernel.access.ndim, *(x.shape for x in operands))
    arrays = dict(zip(body.operands, operands, strict=True))
    return [builder.fit(_mapped(builder, var, arrays), shape) for var in body.results]


@read_arrays.register
def _axis_loop(op: AxisLoop, node: Apply, builder: Builder, *inputs: Array) -> list[Array]:
    body, access = op.kernel.body, op.kernel.access
    operands = [_operand(builder, *pair) for pair in zip(access.reads, inputs, strict=True)]
    shape = builder.common_shape(*(x.shape for x in operands))
    operands = [builder.fit(x, shape).moved([op.axis]) for x in operands]
    n_steps, *row = operands[0].shape

    def at(t: Int, expression: Variable, state: Sequence[Array]) -> Array:
        arrays = dict(zip(body.leaves, [*(x[t] for x in operands), *state], strict=False))
        return builder.fit(_mapped(builder, expression, arrays), tuple(row))

    state = [builder.copy(at(0, var, ())) for var in body.init]
    outputs = [
        builder.empty((n_steps if write is Write.DENSE else 1, *row), var.dtype)
        for var, write in zip(body.results, body.writes, strict=True)
    ]
    with builder.loop(n_steps) as turn:
        t = _position(turn, n_steps, access.reverse)
        for j, var in body.results_of(Write.DENSE).items():
            builder.assign(outputs[j][t], at(t, var, state))
        _advance(builder, state, [at(t, var, state) for var in body.update])
    for j, var in body.results_of(Write.ROW).items():
        builder.assign(outputs[j][0], at(0, var, state))
    return [y.moved([0], to=op.axis) for y in outputs]
