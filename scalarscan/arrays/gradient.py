"""The gradient of a loop over arrays, which is such a loop run backwards.

The forward loop saves, for each step, the states and the costly results that the backward step
reads. Views and cheap elementwise work are done again, as that is quicker than loading them.
"""

from dataclasses import replace
from itertools import compress

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.null_type import NullType
from pytensor.graph.replace import graph_replace
from pytensor.tensor.basic import Alloc, MakeVector, TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from scalarscan._compat import Graph, Variable, ancestors, toposort
from scalarscan.arrays.loop import ArrayLoop, Loop, Variables, array_pullback, is_small_constant
from scalarscan.arrays.simplify import algebra, inlined, simplified
from scalarscan.ops.cost import WORTH_STORING, op_cost
from scalarscan.ops.elemwise import float_cotangents, integer_gradient
from scalarscan.ops.graph import captured, dependents
from scalarscan.ops.primitives import is_float

#: The results of a nested loop are among these too, since they may be as long as its steps.
_NOT_SAVED = (Alloc, ArrayLoop, DimShuffle, MakeVector, Reshape, SpecifyShape, TensorFromScalar)


@array_pullback.register
def _pullback(op: ArrayLoop, inputs: Variables, outputs: Variables, grads: Variables) -> Variables:
    given = float_cotangents(outputs, grads)
    # The step is differentiated in stand-ins, since one invariant may be computed from another.
    first = 1 + op.n_state + op.n_sequences
    outer = {var.type(): var for var in inputs[first:]}
    loop = op.opened([*inputs[:first], *outer])
    n_taken = outputs[-1] if op.is_while else loop.n_steps
    backward, places = _backward(loop, outer, given, n_taken)
    results = _with_saved_values(loop, backward, outer, n_taken)

    terms = [disconnected_type()]
    for i, (x, var) in enumerate(zip([*loop.stand_ins, *outer], inputs[1:], strict=True), start=1):
        if not is_float(var.dtype):
            terms.append(integer_gradient(op, i, var))
        elif not isinstance(place := places.get(x), int):
            terms.append(var.zeros_like() if place is None else place)
        elif op.is_while and x in loop.sequences:
            terms.append(var.zeros_like()[:n_taken].set(results[place]))
        else:
            terms.append(results[place])
    return terms


def _backward(
    loop: Loop, outer: dict[Variable, Variable], given: dict[int, Variable], n_taken: Variable
) -> tuple[Loop, dict[Variable, int | Variable]]:
    """The backward loop, which still reads the forward step's tensors.

    With it comes, for each stand-in, the position of its gradient among that loop's outputs, or a
    null gradient.
    """
    state, n = list(loop.init), len(loop.init)
    seeded = [state[j] if j < n else loop.outputs[j] for j in given]
    reached = [j for j in loop.needed_state(seeded) if is_float(state[j].dtype)]
    carried = {j: state[j].type() for j in reached}
    seeds = {j: loop.outputs[j].type() for j in given if j >= n}
    # A copy keeps the cotangents apart where two outputs are one variable.
    known = {loop.outputs[j].copy(): seed for j, seed in (carried | seeds).items()}
    wrt = [
        *(state[j] for j in reached),
        *(x for x in (*loop.sequences, *outer) if is_float(x.dtype)),
    ]
    found: list[Variable | None] = [None] * len(wrt)
    if known and wrt:
        found = pt.grad(
            None,
            wrt,
            known_grads=known,
            disconnected_inputs="ignore",
            return_disconnected="none",
            null_gradients="return",
        )
    terms = {x: term for x, term in zip(wrt, found, strict=True) if term is not None}

    nulls = {x: term for x, term in terms.items() if isinstance(term.type, NullType)}
    for x in (x for x in state if x in nulls):  # All that moves such a member has no gradient.
        return replace(loop, init={}, update=(), emitted=()), dict.fromkeys(wrt, nulls[x])
    terms = {x: term.astype(x.dtype) for x, term in terms.items() if x not in nulls}

    zeros = {j: loop.init[state[j]].zeros_like() for j in reached}
    sums = {x: x.type() for x in outer if x in terms}
    rows = [x for x in loop.sequences if x in terms]
    backward = Loop(
        f"gradient of {loop.name}",
        n_taken,
        {carried[j]: given.get(j, zeros[j]) for j in reached}
        | {total: outer[x].zeros_like() for x, total in sums.items()},
        [terms.get(state[j], carried[j].zeros_like()) for j in reached]
        + [total + terms[x] for x, total in sums.items()],
        {seed: given[j] for j, seed in seeds.items()},
        [terms[x] for x in rows],
        reverse=not loop.reverse,
    )
    owners = [*(state[j] for j in reached), *sums, *rows]
    return backward, nulls | {x: place for place, x in enumerate(owners)}


def _with_saved_values(
    loop: Loop, backward: Loop, outer: dict[Variable, Variable], n_taken: Variable
) -> Variables:
    """The outputs of `backward`, run on what another `loop` like the forward one saves for it."""
    if not backward.outputs:
        return []
    # The forward step stays as it is, so that the loop which saves can merge with the value's.
    forward = {*ancestors(loop.outputs), *loop.stand_ins, *outer}
    leaves = captured(backward.outputs, forward)
    outputs = backward.outputs
    # The rewrites must see functions such as `logsumexp` both by their names and from within.
    for _ in range(2):
        outputs = simplified(leaves, outputs, algebra())
        outputs = inlined(Graph.from_io(leaves, outputs)).bind(leaves)
    both = graph_replace([*loop.outputs, *outputs], outer, strict=False)
    loop, outputs = loop.with_outputs(both[: len(loop.outputs)]), both[len(loop.outputs) :]
    outputs = _with_outer_shapes(loop, outputs, backward.stand_ins)

    saved = _to_save(loop, outputs, backward.stand_ins)

    def is_inner(var: Variable) -> bool:
        return is_small_constant(var) and var not in outer.values()

    traces = replace(loop, emitted=[*loop.emitted, *saved]).run(is_inner).traces
    sequences = dict(zip(saved, traces[len(loop.emitted) :], strict=True))
    read = set(ancestors(outputs, saved))
    for row, sequence in loop.sequences.items():
        if row in read:
            sequences[row] = sequence[:n_taken] if loop.is_while else sequence
    rows = {var: var.type() for var in sequences}
    outputs = graph_replace(outputs, rows, strict=False)
    sequences = {rows[var]: sequence for var, sequence in sequences.items()}
    backward = replace(backward, sequences={**backward.sequences, **sequences})
    final, traces, _ = backward.with_outputs(outputs).run(is_inner)
    return [*final, *traces]


def _with_outer_shapes(loop: Loop, outputs: Variables, cotangents: Variables) -> list[Variable]:
    """`outputs`, in which no tensor of the forward step is read just for its shape."""
    nodes = list(toposort(outputs))
    forward = dependents(nodes, loop.stand_ins) - dependents(nodes, cotangents)
    readers = [x for x in nodes if isinstance(x.op, Shape | Shape_i) and x.inputs[0] in forward]
    shapes = loop.shapes([node.inputs[0] for node in readers])
    replacements = {
        node.outputs[0]: (
            shape[node.op.i] if isinstance(node.op, Shape_i) else MakeVector()(*shape)
        ).astype("int64")
        for node, shape in zip(readers, shapes, strict=True)
    }
    return graph_replace(outputs, replacements, strict=False)


def _to_save(loop: Loop, outputs: Variables, cotangents: Variables) -> list[Variable]:
    nodes = list(toposort(outputs))
    forward = dependents(nodes, loop.stand_ins) - dependents(nodes, cotangents)

    def is_saved(var: Variable) -> bool:
        if var.owner is None:
            return var in loop.init
        if isinstance(op := var.owner.op, Elemwise):
            return op_cost(op.scalar_op) > WORTH_STORING
        return isinstance(var.type, pt.TensorType) and not isinstance(op, _NOT_SAVED)

    saved = set(filter(is_saved, forward))
    # A tensor whose shape changes from step to step, such as ``x[:i]``, is computed again.
    unknown = [var for var in saved if None in var.type.shape]
    saved -= set(compress(unknown, map(loop.varies, loop.shapes(unknown))))
    return [var for var in ancestors(outputs, saved) if var in saved]
