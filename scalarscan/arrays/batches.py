"""Find the loops whose steps do not wait for each other, so that a target can take them at once."""

from collections.abc import Callable
from dataclasses import replace

import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor

from scalarscan._compat import Variable, ps, toposort
from scalarscan.arrays.loop import ArrayLoop, Loop, Variables
from scalarscan.ops.graph import dependents


def is_batch(op: ArrayLoop) -> bool:
    return not op.n_state and op.n_sequences > 0


def _adds_to(total: Variable, update: Variable, moved: set[Variable]) -> bool:
    """Whether `update` is `total` plus terms that are not among the `moved` variables."""
    while update is not total:
        reads = [var for var in update.owner.inputs if var in moved] if update.owner else []
        if len(reads) != 1:
            return False
        op, is_first = update.owner.op, reads[0] is update.owner.inputs[0]
        if isinstance(op, Elemwise):
            adds = op.scalar_op == ps.add or (op.scalar_op == ps.sub and is_first)
        elif isinstance(op, IncSubtensor | AdvancedIncSubtensor):
            adds = (
                is_first and not op.set_instead_of_inc and not getattr(op, "ignore_duplicates", 0)
            )
        else:
            adds = is_first and isinstance(op, SpecifyShape)
        if not adds:
            return False
        [update] = reads
    return True


def only_sums(loop: Loop) -> bool:
    """Whether the steps of `loop` read rows, and meet only in the sums that they add to."""
    moved = dependents(toposort(loop.outputs), loop.init)
    are_sums = all(_adds_to(*pair, moved) for pair in zip(loop.init, loop.update, strict=True))
    return (
        bool(loop.sequences) and not loop.is_while and are_sums and moved.isdisjoint(loop.emitted)
    )


def _without_repeated_rows(loop: Loop) -> Loop:
    """PyTensor repeats a length for each member of a batch, which hides that all have the same."""
    repeated = {}
    for row, sequence in loop.sequences.items():
        if isinstance(sequence.owner_op, Alloc) and row.dtype == "int64":
            value = pt.atleast_Nd(sequence.owner.inputs[0], n=sequence.ndim)
            if value.type.shape == (1, *row.type.shape) and None not in row.type.shape:
                given = sequence.owner.inputs[0]
                repeated[row] = given if given.ndim == row.ndim else value[0]
    if not 0 < len(repeated) < len(loop.sequences):
        return loop
    sequences = {row: x for row, x in loop.sequences.items() if row not in repeated}
    outputs = graph_replace(loop.outputs, repeated, strict=False)
    return replace(loop, sequences=sequences).with_outputs(outputs)


def without_sums(loop: Loop, run: Callable[[Loop], Variables]) -> list[Variable]:
    """The outputs that `run` gives for `loop`, or for a batch that does the same.

    The gradient of a batch has only sums as its state. Each step can emit its terms instead.
    """
    loop = _without_repeated_rows(loop)
    if not only_sums(loop):
        return list(run(loop))
    zeros = {
        total: pt.specify_shape(pt.zeros(first.shape, total.dtype), total.type.shape)
        for total, first in loop.init.items()
    }
    terms = graph_replace(loop.update, zeros) if zeros else []
    outputs = run(replace(loop, init={}, update=(), emitted=[*terms, *loop.emitted]))
    pairs = zip(loop.init.values(), outputs, strict=False)
    return [*(x + each.sum(0, dtype=x.dtype) for x, each in pairs), *outputs[len(terms) :]]
