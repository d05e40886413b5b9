"""Choose the loops of an assignment: their order, and the axis that vectors run along."""

import math
from functools import reduce
from typing import NamedTuple

from scalarscan.arrays import integers
from scalarscan.arrays.integers import Int
from scalarscan.arrays.statements import (
    Assign,
    For,
    Shortcut,
    Statement,
    named_by,
    names_in,
    nested,
)
from scalarscan.ops.algebra import constant
from scalarscan.ops.graph import substitute
from scalarscan.targets.phases import cost_of

#: A length that is known only at run time is taken to be this.
USUAL_LENGTH = 16
#: The cost of reducing a vector to one number, in loads.
HORIZONTAL_COST = 6
#: The cost of setting up the loops of an assignment, in a kernel's multiplications.
START_COST = 100


class Axis(NamedTuple):
    length: Int
    #: That of the target, which is 0 if the axis is reduced, and that of each view of the source.
    strides: tuple[Int, ...]
    is_reduced: bool


def axes_of(statement: Assign) -> list[Axis]:
    """The axes that need a loop, with the reduced ones last. Two that could be one are joined."""
    target, source, _ = statement
    own = [*target.views[0].strides, *[0] * (source.ndim - target.ndim)]
    axes = [
        Axis(length, (own[i], *(view.strides[i] for view in source.views)), i >= target.ndim)
        for i, length in enumerate(source.shape)
        if length != 1
    ]
    joined: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: (axis.is_reduced, axis.strides[0] == 1)):
        spans = tuple(integers.mul(stride, axis.length) for stride in axis.strides)
        if joined and (joined[-1].strides, joined[-1].is_reduced) == (spans, axis.is_reduced):
            axis = axis._replace(length=integers.mul(joined.pop().length, axis.length))
        joined.append(axis)
    return joined


def usual(length: Int) -> int:
    return length if isinstance(length, int) else USUAL_LENGTH


def vector_axis(axes: list[Axis], cost: int, lanes: int) -> int | None:
    """The axis along which vectors do least work, or None if scalars do.

    `cost` is that of one entry's arithmetic, and `lanes` the entries in a register.
    """

    def work_per_entry(i: int | None) -> float:
        if i is None:
            return cost + (len(axes[0].strides) if axes else 0)
        length, strides = max(usual(axes[i].length), 1), axes[i].strides
        n_apart = sum(stride not in (0, 1) for stride in strides)
        work = (cost + len(strides) - n_apart) * math.ceil(length / lanes) / length + 1.5 * n_apart
        reduced = math.prod(max(usual(axis.length), 1) for axis in axes if axis.is_reduced)
        return work + axes[i].is_reduced * HORIZONTAL_COST / reduced

    return min([None, *range(len(axes))[::-1]], key=work_per_entry)


def work_of(loop: For) -> Int:
    """Roughly the cost of a turn in multiplications, as far as is known before the loop starts."""
    unknown = named_by([loop])
    shortcuts = {x.name: constant(0, "int64") for x in nested([loop]) if isinstance(x, Shortcut)}

    def known(n: Int) -> Int:
        [value] = substitute([integers.as_scalar(n)], shortcuts)
        return integers.as_int(value) if unknown.isdisjoint(names_in(value)) else USUAL_LENGTH

    def work(statement: Statement) -> Int:
        match statement:
            case Assign(_, source):
                each = 1 + len(source.views) + cost_of([source.element])
                return integers.add(integers.product([each, *map(known, source.shape)]), START_COST)
            case For(_, count, body, stop):
                turns = integers.minimum(known(count), USUAL_LENGTH) if stop else known(count)
                return integers.mul(turns, reduce(integers.add, map(work, body), 0))
        return 0

    return work(loop._replace(n_turns=1))
