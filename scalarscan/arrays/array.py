"""An array as a scalar expression of strided views, so that only storing it does any work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from scalarscan._compat import Variable
from scalarscan.arrays import integers
from scalarscan.arrays.integers import Int, add, mul
from scalarscan.ops.algebra import constant, placeholder
from scalarscan.ops.graph import substitute

type Shape = tuple[Int, ...]

MAX_AXES = 8


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: str
    size: Int
    #: The entries of a constant.
    data: np.ndarray | None = None


#: Each entry of this buffer is its own position. It takes no memory.
POSITIONS = Buffer("int64", 0)


class Pick(NamedTuple):
    """An index that is known only at run time, into an axis that a view no longer has."""

    position: Variable
    length: Int
    stride: Int


@dataclass(frozen=True)
class View:
    """The entry at `index` is ``buffer[offset + index @ strides]``, moved on by the `picks`."""

    buffer: Buffer
    strides: tuple[Int, ...]
    offset: Int = 0
    picks: tuple[Pick, ...] = ()
    #: If a view has these lengths and strides, it gives the whole table that starts at its entry.
    table: tuple[tuple[Int, Int], ...] = ()

    @property
    def start(self) -> Int:
        start = self.offset
        for pick in self.picks:
            start = add(start, mul(pick.position, pick.stride))
        return start


class Span(NamedTuple):
    """A slice of an axis, which is known to lie within it."""

    start: Int
    length: Int
    step: int = 1


@cache
def operand(number: int, dtype: str) -> Variable:
    """What stands for an entry of the view with this `number` in the element of any array."""
    return placeholder(dtype)


def row_major(shape: Shape) -> tuple[Int, ...]:
    return tuple(integers.product(shape[:axis:-1]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Array:
    shape: Shape
    #: An expression of the `operands`, and of scalars that earlier statements have named.
    element: Variable
    views: tuple[View, ...] = ()

    @classmethod
    def of_view(cls, shape: Shape, view: View) -> "Array":
        return cls(shape, operand(0, view.buffer.dtype), (view,))

    @classmethod
    def in_buffer(cls, shape: Shape, dtype: str, data: np.ndarray | None = None) -> "Array":
        return cls.of_view(
            shape, View(Buffer(dtype, integers.product(shape), data), row_major(shape))
        )

    @classmethod
    def of_data(cls, data: np.ndarray) -> "Array":
        content, dtype = data.tobytes(), data.dtype.name
        if content == content[: data.itemsize] * data.size:
            return cls(data.shape, constant(data.flat[0] if data.size else 0, dtype))
        if dtype == "int64" and np.array_equal(data.ravel(), np.arange(data.size)):
            return cls.of_view(data.shape, View(POSITIONS, row_major(data.shape)))
        return cls.in_buffer(data.shape, dtype, data.flatten())

    @classmethod
    def of_scalar(cls, value: Int) -> "Array":
        return cls((), integers.as_scalar(value))

    @classmethod
    def arange(cls, length: Int) -> "Array":
        return cls.of_view((length,), View(POSITIONS, (1,)))

    @classmethod
    def combined(
        cls, shape: Shape, function: Callable[..., Variable], arrays: Sequence["Array"]
    ) -> "Array":
        """`function` of the elements of `arrays`, which all have this `shape`."""
        views = list(dict.fromkeys(view for array in arrays for view in array.views))
        operands = {view: operand(i, view.buffer.dtype) for i, view in enumerate(views)}
        elements = (array.element_of([operands[view] for view in array.views]) for array in arrays)
        return cls(shape, function(*elements), tuple(views))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        return self.element.dtype

    @property
    def operands(self) -> list[Variable]:
        return [operand(i, view.buffer.dtype) for i, view in enumerate(self.views)]

    @property
    def buffers(self) -> set[Buffer]:
        return {view.buffer for view in self.views} - {POSITIONS}

    @property
    def is_single(self) -> bool:
        return all(length == 1 for length in self.shape)

    @property
    def may_be_shape(self) -> bool:
        """Whether it is a short vector of integers, whose entries are then kept as scalars."""
        return self.ndim == 1 and self.dtype == "int64" and self.shape[0] in range(MAX_AXES + 1)

    @property
    def is_stored(self) -> bool:
        """Whether the entries are in memory, where they can be written too."""
        return [self.element] == self.operands and bool(self.buffers)

    @property
    def is_dense(self) -> bool:
        """Whether it is stored row by row, with no gaps."""
        if not self.is_stored:
            return False
        axes = zip(self.shape, self.views[0].strides, row_major(self.shape), strict=True)
        return all(length == 1 or stride == dense for length, stride, dense in axes)

    @property
    def fills_its_buffer(self) -> bool:
        return self.is_dense and self.views[0].buffer.size == integers.product(self.shape)

    def as_table(self) -> "Array":
        """A stored array as one operand, which only look-ups may read."""
        [view] = self.views
        axes = tuple(zip(self.shape, view.strides, strict=True))
        return Array.of_view((), replace(view, strides=(), table=axes))

    def element_of(self, operands: Sequence[Variable]) -> Variable:
        changes = {old: new for old, new in zip(self.operands, operands, strict=True) if old != new}
        return substitute([self.element], changes)[0] if changes else self.element

    def restrided(
        self, shape: Sequence[Int], strides: Callable[[Sequence[Int]], Sequence[Int]]
    ) -> "Array":
        views = (replace(view, strides=tuple(strides(view.strides))) for view in self.views)
        return Array(tuple(shape), self.element, tuple(views))

    def with_shape(self, shape: Sequence[Int]) -> "Array":
        return replace(self, shape=tuple(shape))

    def reorder(self, order: Sequence[int | str]) -> "Array":
        """As `dimshuffle` does."""

        def ordered(values: Sequence[Int], new: int) -> list[Int]:
            return [values[axis] if isinstance(axis, int) else new for axis in order]

        return self.restrided(ordered(self.shape, 1), lambda strides: ordered(strides, 0))

    def moved(self, axes: Sequence[int], to: int = 0) -> "Array":
        """With `axes` side by side, from position `to` on."""
        rest = [axis for axis in range(self.ndim) if axis not in axes]
        return self.reorder([*rest[:to], *axes, *rest[to:]])

    @property
    def T(self) -> "Array":
        return self.reorder(range(self.ndim)[::-1])

    def broadcast_to(self, shape: Shape) -> "Array":
        """Repeat the axes of length 1, and add leading ones. The others must match already."""
        full = self.reorder(["x"] * (len(shape) - self.ndim) + [*range(self.ndim)])
        return full.restrided(
            shape,
            lambda strides: [0 if n == 1 else s for n, s in zip(full.shape, strides, strict=True)],
        )

    def diagonal(self, length: Int) -> "Array":
        """That of the first two axes, which becomes the last axis."""
        return self.restrided([*self.shape[2:], length], lambda s: [*s[2:], add(s[0], s[1])])

    def __getitem__(self, key: Int | Span | tuple[Int | Span | None, ...] | None) -> "Array":
        """Index the leading axes, with no checks. None takes the whole of an axis."""
        given = (key,) if isinstance(key, Span) or not isinstance(key, tuple) else key
        entries = [*given, *[None] * (self.ndim - len(given))]
        pairs = zip(entries, self.shape, strict=True)
        index = [Span(0, length) if entry is None else entry for entry, length in pairs]

        def indexed(view: View) -> View:
            strides, offset, picks = [], view.offset, list(view.picks)
            for entry, length, stride in zip(index, self.shape, view.strides, strict=True):
                if isinstance(entry, Span):
                    strides.append(mul(stride, entry.step))
                    offset = add(offset, mul(entry.start, stride))
                elif isinstance(entry, int):
                    offset = add(offset, mul(entry, stride))
                elif stride != 0:
                    picks.append(Pick(entry, length, stride))
            return View(view.buffer, tuple(strides), offset, tuple(picks), view.table)

        shape = tuple(entry.length for entry in index if isinstance(entry, Span))
        return Array(shape, self.element, tuple(map(indexed, self.views)))._folded()

    def _folded(self) -> "Array":
        """A single entry that needs no memory, as a scalar. Lengths stay known that way."""
        if not self.is_single:
            return self
        entries = []
        for view in self.views:
            if view.buffer is POSITIONS:
                entries.append(integers.as_scalar(view.start))
            elif view.buffer.data is not None and isinstance(view.start, int) and not view.table:
                entries.append(constant(view.buffer.data[view.start], view.buffer.dtype))
            else:
                return self
        return Array(self.shape, self.element_of(entries))
