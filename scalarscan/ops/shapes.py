"""Errors about shapes that name the user's own tensors."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytensor.graph.traversal import walk
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle

from scalarscan._compat import Constant, Variable

type Shape = Sequence[int | None]
#: For each axis, whether a tensor is broadcast along it.
type Pattern = tuple[bool, ...]

BROADCAST = (
    "They must broadcast together. Only an axis whose static length is 1 broadcasts; "
    "pt.specify_broadcastable declares one."
)
BROADCAST_ALONG_AXIS = (
    "The tensors that a loop runs over must broadcast together, and `init` and closed-over tensors "
    "against one slice of them. Only an axis whose static length is 1 broadcasts; "
    "pt.specify_broadcastable declares one."
)
MAX_NAMES = 3


def clashing(shapes: Sequence[Shape], patterns: Sequence[Sequence[bool]]) -> list[int]:
    """The positions of the `shapes` that have a length on the first axis where two differ.

    Axes are matched from the last. `patterns` mark those that broadcast.
    """
    for axis in range(-max(map(len, shapes), default=0), 0):
        lengths = {
            i: shape[axis]
            for i, (shape, pattern) in enumerate(zip(shapes, patterns, strict=True))
            if -axis <= len(shape) and not pattern[axis] and shape[axis] is not None
        }
        if len(set(lengths.values())) > 1:
            return list(lengths)
    return []


def mismatch_message(tensors: Iterable[tuple[str, Shape | None]], remedy: str) -> str:
    """`tensors` are what to call each, and its shape if that is known."""
    parts = (f"{label} has shape {tuple(shape)}" if shape else label for label, shape in tensors)
    listed = "; ".join(dict.fromkeys(parts))
    return f"These tensors have lengths that do not match: {listed}. {remedy}"


class Origin(NamedTuple):
    """The user's tensor behind an input of a kernel, which may have gained or reordered axes."""

    label: str
    #: For each of its axes, the input's axis. None stands for one of length 1 that was dropped.
    axes: tuple[int | None, ...]
    #: Which axes of the input broadcast.
    pattern: tuple[bool, ...]

    @classmethod
    def of(cls, var: Variable) -> "Origin":
        pattern = var.type.broadcastable
        axes: list[int | None] = list(range(var.ndim))
        while not var.name and var.owner and isinstance(op := var.owner.op, DimShuffle):
            [var], moved = var.owner.inputs, dict(zip(op.new_order, axes, strict=True))
            axes = [moved.get(axis) for axis in range(var.ndim)]
        return cls(label_of(var), tuple(axes), pattern)

    def shape(self, of_input: Shape) -> Shape:
        return [1 if axis is None else of_input[axis] for axis in self.axes]


def label_of(var: Variable) -> str:
    if var.name:
        return f"`{var.name}`"
    if var.owner is None:
        return "a constant" if isinstance(var, Constant) else "an input with no name"
    reached = walk([var], lambda x: x.owner.inputs if x.owner and not x.name else None)
    names = [f"`{x.name}`" for x in reached if x.name][:MAX_NAMES]
    return f"a tensor computed from {', '.join(names)}" if names else "a computed tensor"


class ShapeMismatch(ValueError):
    """Inputs of a kernel do not broadcast. Compiled code passes their `lengths`, all in a row.

    PyTensor raises an exception again from its text alone, which is then the only argument.
    """

    def __init__(self, text: str, origins: Sequence[Origin] = (), lengths: Shape = ()) -> None:
        if origins:
            ndim = len(origins[0].pattern)
            shapes = [lengths[start : start + ndim] for start in range(0, len(lengths), ndim)]
            culprits = clashing(shapes, [origin.pattern for origin in origins])
            tensors = ((origins[i].label, origins[i].shape(shapes[i])) for i in culprits)
            text = mismatch_message(tensors, text)
        super().__init__(text)


class CheckRows(CheckAndRaise):
    """Raises unless its input has `count` rows. Unlike PyTensor's checks, it holds under JAX."""

    def __init__(self, count: int, message: str) -> None:
        super().__init__(ValueError, message)
        self.count = count

    def of(self, var: Variable) -> Variable:
        return self(var, var.shape[0] >= self.count)
