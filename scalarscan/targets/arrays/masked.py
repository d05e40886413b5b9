"""Evaluate a scalar graph on whole arrays, with a mask for the elements that are active."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from scalarscan._compat import Apply, Constant, Graph, Variable, ps
from scalarscan.ops.algebra import constant
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import walk
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import ELEMENTARY, MulAdd, Polynomial, RaiseIf, is_float
from scalarscan.ops.tables import Lookup

#: Takes one step of a loop, given the state and the arrays that the loop reads. Returns the next
#: state, and which elements will take another step.
type Step[T] = Callable[[list[T], list[T]], tuple[list[T], T]]


class MaskedArrays[T](ABC):
    """The walk that array targets share. Inactive elements are computed too, and discarded."""

    @abstractmethod
    def literal(self, var: Constant) -> T: ...

    @abstractmethod
    def elementwise(self, op: ps.ScalarOp, *operands: T) -> list[T]:
        """Apply one of PyTensor's own scalar Ops."""

    @abstractmethod
    def raise_if(self, op: RaiseIf, failed: T, value: T) -> T:
        """Return `value`, or raise at run time if any element has `failed`."""

    @abstractmethod
    def look_up(self, table: T, indices: Sequence[T]) -> T:
        """The entries of `table`, and 0 where `indices` are outside it."""

    @abstractmethod
    def repeat(self, limits: T, step: Step[T], init: list[T], reads: list[T], name: str) -> list[T]:
        """Run `step` while any element goes on, and at most ``max(limits)`` times.

        The first member of the state stays a scalar; the rest grow to the shape of all operands.
        """

    def once(self, value: T) -> T:
        """Make all uses of `value` see the same bits, since a comparison is one of several uses."""
        return value

    def call(self, op: ps.ScalarOp, *operands: T) -> T:
        return self.elementwise(op, *operands)[0]

    def number(self, value: float, dtype: str) -> T:
        return self.literal(constant(value, dtype))

    def evaluate(self, graph: Graph, inputs: Sequence[T], mask: T | None = None) -> list[T]:
        tested = _tested_floats(graph)

        def visit(node: Apply, operands: list[T]) -> list[T]:
            pairs = zip(node.outputs, self._visit(node, operands, mask), strict=True)
            return [self.once(value) if var in tested else value for var, value in pairs]

        return walk(graph, inputs, visit, self.literal)

    def _within(self, mask: T | None, condition: T) -> T:
        return condition if mask is None else self.call(ps.and_, mask, condition)

    def _visit(self, node: Apply, operands: list[T], mask: T | None) -> list[T]:
        op, dtype = node.op, node.outputs[0].dtype
        match op:
            case ScalarLoop():
                return self._loop(op, operands, mask)
            case Branch():
                pred, *args = operands
                first = self.evaluate(op.if_true, args, self._within(mask, pred))
                otherwise = self._within(mask, self.call(ps.invert, pred))
                second = self.evaluate(op.if_false, args, otherwise)
                return self._select(pred, first, second)
            case RaiseIf():
                return [self.raise_if(op, self._within(mask, operands[0]), operands[1])]
            case Lookup():
                return [self.look_up(operands[-1], operands[:-1])]
            case MulAdd():
                return [self.call(ps.add, self.call(ps.mul, *operands[:2]), operands[2])]
            case Polynomial():
                total, *lower = (self.number(c, dtype) for c in reversed(op.coefficients))
                for coefficient in lower:
                    total = self.call(ps.add, self.call(ps.mul, total, operands[0]), coefficient)
                return [total]
            case ps.IntDiv() | ps.Mod() if not is_float(dtype) and not _is_nonzero(node.inputs[1]):
                # As in NumPy, and unlike in XLA, a divisor of zero gives zero.
                a, b = operands
                zero = self.number(0, dtype)
                divides = self.call(ps.neq, b, zero)
                result = self.call(op, a, self._or_one(divides, b, dtype))
                return [self.call(ps.switch, divides, result, zero)]
        if mask is not None and _may_trap(op, dtype):
            operands = [
                x if isinstance(var, Constant) else self._or_one(mask, x, var.dtype)
                for x, var in zip(operands, node.inputs, strict=True)
            ]
        return self.elementwise(op, *operands)

    def _select(self, condition: T, if_true: list[T], if_false: list[T]) -> list[T]:
        pairs = zip(if_true, if_false, strict=True)
        return [self.call(ps.switch, condition, *pair) for pair in pairs]

    def _or_one(self, mask: T, value: T, dtype: str) -> T:
        return self.call(ps.switch, mask, value, self.number(1, dtype))

    def _loop(self, op: ScalarLoop, operands: list[T], mask: T | None) -> list[T]:
        n_steps, init, closed_over = op.split_inputs(operands)
        zero = self.number(0, "int64")
        if mask is not None:
            n_steps = self.call(ps.switch, mask, n_steps, zero)

        def step(carried: list[T], reads: list[T]) -> tuple[list[T], T]:
            (i, running, *state), (limits, *constants) = carried, reads
            active = self.call(ps.and_, running, self.call(ps.lt, i, limits))
            update, until = op.split_outputs(self.evaluate(op.fgraph, state + constants, active))
            state = self._select(active, update, state)
            if until is not None:
                running = self.call(ps.xor, running, self.call(ps.and_, active, until))
            i = self.call(ps.add, i, self.number(1, "int64"))
            return [i, running, *state], self.call(ps.and_, running, self.call(ps.lt, i, limits))

        start = [zero, self.call(ps.gt, n_steps, zero), *init]
        _, running, *final = self.repeat(n_steps, step, start, [n_steps, *closed_over], op.name)
        return [*final, self.call(ps.invert, running)] if op.is_while else final


def _tested_floats(graph: Graph) -> set[Variable]:
    return {
        var
        for node in graph.toposort()
        if isinstance(node.op, ps.LogicalComparison)
        for var in node.inputs
        if is_float(var.dtype) and len(graph.clients[var]) > 1
    }


def _is_nonzero(var: Variable) -> bool:
    """A test of such a divisor would be all constants, on which PyTensor's fusion fails."""
    return isinstance(var, Constant) and bool(var.data)


def _may_trap(op: ps.ScalarOp, dtype: str) -> bool:
    """Whether some backend raises for some operands of `op`, as for ``a % 0``."""
    if isinstance(op, ps.IntDiv | ps.Mod):
        return True
    return not is_float(dtype) if isinstance(op, ps.Pow) else type(op) not in ELEMENTARY
