"""Rewrite the statements of one member of a batch so that they take a group of members.

Each array that differs by member gets a last axis with a lane for each. Vectors along that axis
are full, however short the others are.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

from scalarscan._compat import Variable
from scalarscan.arrays import integers
from scalarscan.arrays.array import Array, Buffer, Pick, Span, View
from scalarscan.arrays.integers import Int
from scalarscan.arrays.statements import (
    Assign,
    AtOnce,
    For,
    Let,
    Reserve,
    Shortcut,
    Statement,
    names_in,
    nested,
)
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.graph import substitute

#: The members in a group.
LANES = 8


class Groups(AtOnce):
    """A loop over groups of members."""


def in_lanes(
    body: Sequence[Statement], own: Set[Buffer], member: Variable, first: Variable
) -> list[Statement] | None:
    """`body` for each `member` of the group from `first` on. Only it uses its `own` buffers.

    It is None if the members may differ in their numbers of steps or in the sizes of their arrays.
    """
    group = _Group(body, own, member, first)
    return None if group.diverges(body) else list(group.rewritten(body))


def with_own_rows(body: Sequence[Statement], rows: Sequence[Array]) -> list[Statement]:
    """`body` with a copy of each of a member's dense `rows` that all its steps read.

    In a group the entries of the copies lie side by side, where those of the rows are far apart.
    """
    in_steps = (x.source for x in steps_in(body))
    read = {(view.buffer, view.picks) for source in in_steps for view in source.views}
    places = {(row.views[0].buffer, row.views[0].picks): row for row in rows}
    copies = {at: Array.in_buffer(x.shape, x.dtype) for at, x in places.items() if at in read}

    def moved(view: View) -> View:
        if (copy := copies.get((view.buffer, view.picks[:1]))) is None:
            return view
        return replace(view, buffer=copy.views[0].buffer, picks=view.picks[1:])

    def changed(part: Any) -> Any:
        if isinstance(part, Array):
            return replace(part, views=tuple(map(moved, part.views)))
        if isinstance(part, Let | Assign | For):
            return type(part)(*map(changed, part))
        return list(map(changed, part)) if isinstance(part, list) else part

    reserves = (Reserve(buffer, buffer.size) for x in copies.values() for buffer in x.buffers)
    return [*reserves, *(Assign(x, places[at]) for at, x in copies.items()), *map(changed, body)]


def steps_in(body: Sequence[Statement]) -> list[Assign]:
    """The assignments within the loops of `body`."""
    return [x for x in nested([x for x in body if isinstance(x, For)]) if isinstance(x, Assign)]


class _Group:
    def __init__(
        self, body: Sequence[Statement], own: Set[Buffer], member: Variable, first: Variable
    ) -> None:
        self.member, self.first = member, first
        self.shortcuts = {x.name for x in nested(body) if isinstance(x, Shortcut)}
        #: The names and the buffers that differ by member.
        self.varying: set[Variable | Buffer] = {member}
        effects = [(_reads(x), _writes(x)) for x in nested(body) if isinstance(x, Let | Assign)]
        effects = [x for x in effects if not isinstance(x[1], Buffer) or x[1] in own]
        while more := {y for xs, y in effects if y not in self.varying and self.varying & xs}:
            self.varying |= more
        # A shortcut that only some members could take is left out.
        self.shortcuts &= self.varying
        self.varying -= self.shortcuts
        #: The group's buffer for each of a member's.
        self.buffers = {x: replace(x, size=self._scaled(x, x.size)) for x in own}
        #: The lanes of each name that differs by member.
        self.names = {member: Array.arange(LANES)[Span(first, LANES)]}

    def _varies(self, *numbers: Int) -> bool:
        return not self.varying.isdisjoint(names_in(*numbers))

    def _scaled(self, buffer: Buffer, n: Int) -> Int:
        return integers.mul(n, LANES) if buffer in self.varying else n

    def diverges(self, statements: Sequence[Statement]) -> bool:
        for statement in statements:
            match statement:
                case Reserve(_, size) if self._varies(size):
                    return True
                case For(_, count, body, stop) if count not in self.shortcuts:
                    stops_alone = stop is not None and self.varying & _array_reads(stop)
                    if stops_alone or self._varies(count) or self.diverges(body):
                        return True
        return False

    def rewritten(self, statements: Sequence[Statement]) -> Iterator[Statement]:
        for statement in statements:
            match statement:
                case Reserve(buffer, size):
                    yield Reserve(self.buffers.get(buffer, buffer), self._scaled(buffer, size))
                case Let(name) if name in self.shortcuts:
                    yield Shortcut(name, Array.of_scalar(0))
                case Let(name, source) if name in self.varying:
                    self.names[name] = lanes = Array.in_buffer((LANES,), name.dtype)
                    yield Reserve(lanes.views[0].buffer, LANES)
                    # One member's buffer of one entry stands for the lanes, as any other would.
                    self.buffers[one := Buffer(name.dtype, 1)] = lanes.views[0].buffer
                    self.varying.add(one)
                    yield self._assign(Assign(Array.of_view((), View(one, ())), source))
                case Let(name, source):
                    yield Let(name, self._in_lane(source, 0))
                case Assign():
                    yield self._assign(statement)
                case For(counter, count, body, stop) if count not in self.shortcuts:
                    stop = stop and self._in_lane(stop, 0)
                    yield For(counter, count, list(self.rewritten(body)), stop)

    def _assign(self, statement: Assign) -> Statement:
        target, source, reduction = statement
        if self.varying.isdisjoint(reads := _reads(statement)):
            return Assign(self._in_lane(target, 0), self._in_lane(source, 0), reduction)
        if self._is_regular(target) and self._is_regular(source):
            source = self._with_lanes(source).moved([source.ndim], to=target.ndim)
            return Assign(self._with_lanes(target), source, reduction)
        # The members have indices of their own, and so take their turns in this one statement.
        lane = placeholder("int64")
        names = [Let(name, lanes[lane]) for name, lanes in self.names.items() if name in reads]
        one = Assign(self._in_lane(target, lane), self._in_lane(source, lane), reduction)
        return For(lane, LANES, [*names, one])

    def _is_regular(self, array: Array) -> bool:
        """Whether the entries of the members are evenly spaced in each view of `array`."""
        for view in array.views:
            picks = (x for x in view.picks if x.position is not self.member)
            numbers = [view.offset, *view.strides, *(n for x in picks for n in x)]
            if self._varies(*numbers) or (view.table and self.varying & _view_reads(view)):
                return False
        return not self._varies(*array.shape)

    def _moved(self, view: View) -> View:
        """`view` for the first lane, in the group's own buffers."""

        def scaled(n: Int) -> Int:
            return self._scaled(view.buffer, n)

        return View(
            self.buffers.get(view.buffer, view.buffer),
            tuple(map(scaled, view.strides)),
            scaled(view.offset),
            tuple(x._replace(stride=scaled(x.stride)) for x in view.picks),
            tuple((length, scaled(stride)) for length, stride in view.table),
        )

    def _in_lane(self, array: Array, lane: Int) -> Array:
        def placed(old: View) -> View:
            view, shift = self._moved(old), lane if old.buffer in self.varying else 0
            return replace(view, offset=integers.add(view.offset, shift))

        return replace(array, views=tuple(map(placed, array.views)))

    def _with_lanes(self, array: Array) -> Array:
        def widened(old: View) -> View:
            view, picks = self._moved(old), []
            stride: Int = int(old.buffer in self.varying)
            for pick in view.picks:
                if pick.position is self.member:
                    stride = integers.add(stride, pick.stride)
                    pick = Pick(self.first, pick.length, pick.stride)
                picks.append(pick)
            return replace(view, strides=(*view.strides, stride), picks=tuple(picks))

        shape, read = (*array.shape, LANES), names_in(array.element)
        names = {x: lanes.broadcast_to(shape) for x, lanes in self.names.items() if x in read}

        def entry(element: Variable, *values: Variable) -> Variable:
            return substitute([element], dict(zip(names, values, strict=True)))[0]

        wide = Array(shape, array.element, tuple(map(widened, array.views)))
        return Array.combined(shape, entry, [wide, *names.values()]) if names else wide


def _view_reads(view: View) -> set[Variable | Buffer]:
    axes = (n for axis in view.table for n in axis)
    return {view.buffer, *names_in(view.start, *view.strides, *axes)}


def _array_reads(array: Array) -> set[Variable | Buffer]:
    return {*names_in(array.element, *array.shape)}.union(*map(_view_reads, array.views))


def _reads(statement: Let | Assign) -> set[Variable | Buffer]:
    return set().union(*(_array_reads(x) for x in statement if isinstance(x, Array)))


def _writes(statement: Let | Assign) -> Variable | Buffer:
    return statement.name if isinstance(statement, Let) else statement.target.views[0].buffer
