"""Write the statements of a routine. Elementwise work waits, so that it joins its consumer."""

import math
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce

from scalarscan._compat import Constant, Variable, ps
from scalarscan.arrays import integers
from scalarscan.arrays.array import Array, Buffer, Shape, row_major
from scalarscan.arrays.integers import Int
from scalarscan.arrays.statements import Assign, For, Let, Reduction, Reserve, Shortcut, Statement
from scalarscan.ops.algebra import call, cast, constant, op_of, placeholder
from scalarscan.ops.graph import captured
from scalarscan.ops.primitives import RaiseIf, stop_gradient


class Unsupported(Exception):
    """What a step does that no routine can, as a phrase such as "sorts an array"."""


class Invalid(RaiseIf):
    error = ValueError


MISMATCH = (
    "The shapes of two arrays in or around a loop do not match. Each member of its state must keep "
    "its shape, all members of `xs` need as many steps, and only an axis whose static length is 1 "
    "is broadcast."
)
#: No memory holds this many, and their bytes can still be counted in 64 bits.
MAX_ENTRIES = 2**56
_IMPOSSIBLE = "An array would have a negative length, or be larger than any memory."


@dataclass(eq=False)
class Scope:
    """The body of a loop, or the whole routine."""

    statements: list[Statement] = field(default_factory=list)
    names: set[Variable] = field(default_factory=set)
    buffers: set[Buffer] = field(default_factory=set)
    checks: set[Variable] = field(default_factory=set)
    #: The buffers that hold the same entries in every turn.
    invariants: Set[Buffer] = frozenset()

    def reserve(self, array: Array) -> Array:
        [buffer] = array.buffers
        self.statements.append(Reserve(buffer, buffer.size))
        self.buffers.add(buffer)
        return array


class Builder:
    def __init__(self) -> None:
        self._scopes = [Scope()]
        self.order: float = 0

    def note_cubic(self, *lengths: Int) -> None:
        """Record a product of matrices, a factor or a solve, for `Routine.order`."""
        known = (n if isinstance(n, int) else math.inf for n in lengths)
        self.order = max(self.order, min(known))

    @property
    def scope(self) -> Scope:
        return self._scopes[-1]

    def emit(self, statement: Statement) -> None:
        self.scope.statements.append(statement)

    @contextmanager
    def loop(
        self, count: Int, stop: Array | None = None, invariants: Set[Buffer] = frozenset()
    ) -> Iterator[Int]:
        if count == 1 and stop is None:
            yield 0
            return
        counter = placeholder("int64")
        with self.body({counter}, invariants) as body:
            yield counter
        self.emit(For(counter, count, body.statements, stop))

    @contextmanager
    def body(self, counters: set[Variable], invariants: Set[Buffer]) -> Iterator[Scope]:
        """Gather the statements of a loop, which the caller then emits."""
        self._scopes.append(body := Scope(names=counters, invariants=invariants))
        yield body
        self._scopes.pop()

    @contextmanager
    def loops(self, shape: Shape) -> Iterator[tuple[Int, ...]]:
        with ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(length)) for length in shape)

    def before_steps[T](self, function: Callable[["Builder", Array], T], x: Array) -> T | None:
        """``function(self, x)``, emitted before the loop around here, if `x` is the same in it."""
        *outer, body = self._scopes
        varying = (buffer for buffer in x.buffers - body.invariants if buffer.data is None)
        if not outer or not x.is_stored or any(varying):
            return None
        numbers = map(integers.as_scalar, (*x.shape, *x.views[0].strides, x.views[0].start))
        if not body.names.isdisjoint(captured(list(numbers), ())):
            return None
        self._scopes = outer
        result = function(self, x)
        self._scopes.append(body)
        return result

    def empty(self, shape: Shape, dtype: str) -> Array:
        if sum(length != 1 for length in shape) > 1:  # Lengths that fit alone may not together.
            self.checked_shape(shape)
        return self.scope.reserve(Array.in_buffer(shape, dtype))

    def collect(
        self, row: Array, index: Shape, lengths: Shape, outside: Scope, *, grows: bool = False
    ) -> Callable[[], Array]:
        """Store `row` at `index` of an array of the scope `outside`, which has these `lengths`.

        Once the loops since that scope have ended, the result gives the array. One that `grows`
        has room only for the rows so far, as its lengths may be huge limits.
        """
        inner = {
            x for scope in self._scopes[self._scopes.index(outside) + 1 :] for x in scope.names
        }
        # A length that only the body knows is left in memory, and must be the same in every turn.
        late = {
            n: outside.reserve(Array.in_buffer((), "int64"))
            for n in row.shape
            if not isinstance(n, int) and not inner.isdisjoint(captured([n], ()))
        }
        for length, cell in late.items():
            outside.statements.append(Assign(cell, Array.of_scalar(-1)))
            self.same(length, integers.if_negative(known := self.integer(cell), length, known))
            self.assign(cell, Array.of_scalar(length))

        whole = Array.in_buffer((*lengths, *row.shape), row.dtype)
        if not grows:
            self.checked_shape(whole.shape)
        if grows or late:
            [view], size = whole.views, integers.product(row.shape)
            whole = Array.of_view(whole.shape, replace(view, buffer=Buffer(row.dtype, 0)))
            count = integers.add(index[0], 1) if grows else integers.product(lengths)
            outside.reserve(whole)
            self.emit(Reserve(whole.views[0].buffer, integers.mul(count, size)))
        else:
            outside.reserve(whole)
        self.assign(whole[index], row)

        def finished() -> Array:
            found = {n: integers.maximum(self.integer(cell), 0) for n, cell in late.items()}
            shape = (*lengths, *(found.get(n, n) for n in row.shape))
            return whole.restrided(shape, lambda strides: row_major(shape))

        return finished

    def zeros(self, shape: Shape, dtype: str) -> Array:
        return self.copy(Array(shape, constant(0, dtype)))

    def assign(self, target: Array, source: Array) -> None:
        source = converted(self.fit(source, target.shape), target.dtype)
        if source != target:
            self.emit(Assign(target, source))

    def update(self, target: Array, function: Callable[..., Variable], *others: Array) -> None:
        self.assign(target, self.map(function, target, *others))

    def copy(self, array: Array) -> Array:
        self.assign(result := self.empty(array.shape, array.dtype), array)
        return result

    def computed(self, array: Array) -> Array:
        """`array` in a form that costs nothing to read again."""
        if array.is_stored or (not array.buffers and not array.dtype.startswith("float")):
            return array
        if op_of(array.element) == stop_gradient and not array.element.owner.inputs[0].owner:
            return array  # It is the stored entries themselves, to all but a derivative.
        return self.detached(array) if array.element.owner else array

    def detached(self, array: Array) -> Array:
        """`array` as it is now, whatever is later written to the buffers that it reads."""
        # An axis along which the entries repeat needs room for one of them only.
        moves = (any(view.strides[i] != 0 for view in array.views) for i in range(array.ndim))
        shape = [n if is_moving else 1 for is_moving, n in zip(moves, array.shape, strict=True)]
        if (distinct := array.with_shape(shape)).is_single:
            return Array(array.shape, self._named(distinct))
        return self.copy(distinct).broadcast_to(array.shape)

    def shortcut(self, is_quicker: Variable) -> Variable:
        return self._named(Array((), cast(is_quicker, "int64")), Shortcut)

    def _named(self, array: Array, kind: type[Let] = Let) -> Variable:
        self.emit(kind(name := placeholder(array.dtype), array))
        self.scope.names.add(name)
        return name

    def dense(self, array: Array) -> Array:
        return array if array.is_dense else self.copy(array)

    def reshape(self, array: Array, shape: Shape) -> Array:
        self.same(integers.product(array.shape), integers.product(shape))
        array = self.dense(array) if array.views else array
        return array.restrided(shape, lambda strides: row_major(shape))

    def scalar(self, array: Array) -> Variable:
        """The one entry of `array`."""
        entry = array[(0,) * array.ndim]
        return self._named(entry) if entry.views else entry.element

    def integer(self, array: Array) -> Int:
        return integers.as_int(self.scalar(array))

    def integers(self, vector: Array) -> Shape:
        if not isinstance(length := vector.shape[0], int):
            raise Unsupported("uses a shape with an unknown number of axes")
        return tuple(self.integer(vector[i]) for i in range(length))

    def evaluate(self, value: Variable) -> Int:
        """An integer that may raise, computed here even if nothing reads it."""
        return integers.as_int(
            value if isinstance(value, Constant) else self._named(Array((), value))
        )

    def require(self, holds: Variable, message: str = MISMATCH) -> None:
        if isinstance(holds, Constant):
            if not holds.data:
                raise ValueError(message)
        elif not any(holds in scope.checks for scope in self._scopes):
            self.scope.checks.add(holds)
            self.evaluate(call(Invalid(message), call(ps.invert, holds), constant(0, "int64")))

    def checked_shape(self, lengths: Sequence[Int]) -> Shape:
        """`lengths`, checked so that their product is not negative and does not overflow."""
        size = constant(1, "float64")
        for length in lengths:
            self.require(integers.compare(ps.ge, length, 0), _IMPOSSIBLE)
            size = call(ps.mul, size, cast(integers.as_scalar(length), "float64"))
        self.require(call(ps.lt, size, constant(MAX_ENTRIES, "float64")), _IMPOSSIBLE)
        return tuple(lengths)

    def same(self, *lengths: Int) -> Int:
        """The length that all of these must be."""
        known = min(lengths, key=lambda length: not isinstance(length, int))
        for length in lengths:
            if length != known:
                self.require(integers.compare(ps.eq, length, known))
        return known

    def common_shape(self, *shapes: Shape) -> Shape:
        """The shape that `shapes` broadcast to."""
        ndim = max(map(len, shapes), default=0)
        padded = ((1,) * (ndim - len(shape)) + shape for shape in shapes)
        return tuple(
            self.same(*([n for n in lengths if n != 1] or [1]))
            for lengths in zip(*padded, strict=True)
        )

    def fit(self, array: Array, shape: Shape) -> Array:
        """`array` broadcast to `shape`. Its work is done first, if it would be repeated."""
        for length, wanted in zip(array.shape[::-1], shape[::-1], strict=False):
            if length != 1:
                self.same(length, wanted)
        is_repeated = sum(n != 1 for n in array.shape) < sum(n != 1 for n in shape)
        return (self.computed(array) if is_repeated else array).broadcast_to(shape)

    def map(self, function: Callable[..., Variable], *arrays: Array) -> Array:
        """`function` of the entries of `arrays`, which are broadcast together."""
        shape = self.common_shape(*(array.shape for array in arrays))
        return Array.combined(shape, function, [self.fit(array, shape) for array in arrays])

    def apply(self, op: ps.ScalarOp, *arrays: Array) -> Array:
        return self.map(lambda *entries: call(op, *entries), *arrays)

    def reduce(
        self, reduction: Reduction, terms: Array, axes: Sequence[int], into: Array | None = None
    ) -> Array:
        kept = terms.ndim - len(axes)
        terms = converted(terms.moved(axes, to=kept), reduction.identity.dtype)
        target = into or self.empty(terms.shape[:kept], terms.dtype)
        self.emit(Assign(target, terms, reduction))
        return target

    def vector(self, entries: Sequence[Int], dtype: str = "int64") -> Array:
        """A few scalars as a vector that needs no memory."""
        scalars = [cast(integers.as_scalar(entry), dtype) for entry in entries]

        def entry(position: Variable) -> Variable:
            def choose(rest: Variable, i: int) -> Variable:
                is_chosen = integers.compare(ps.eq, position, i)
                return call(ps.switch, is_chosen, scalars[i], rest)

            last = scalars[-1] if entries else constant(0, dtype)
            return reduce(choose, range(len(entries) - 1), last)

        return self.map(entry, Array.arange(len(entries)))


def converted(array: Array, dtype: str) -> Array:
    return Array(array.shape, cast(array.element, dtype), array.views)
