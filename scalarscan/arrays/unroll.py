"""Run a small step with static shapes on symbols, so that each entry becomes one scalar.

The loop is then one of the elementwise ones. It has their derivatives and their targets, and a
batch of it has a lane or a thread for each member.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import islice, product

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Apply, Graph, Variable, ancestors, ps, toposort
from scalarscan.arrays import integers
from scalarscan.arrays.array import POSITIONS, Array, Buffer, View
from scalarscan.arrays.integers import Int
from scalarscan.arrays.lanes import step_of_one_member
from scalarscan.arrays.loop import Results, steps_for
from scalarscan.arrays.reader import routine_of
from scalarscan.arrays.simplify import SHIFTING, WholeFunction, inlined, rebuilt, with_fixed_shift
from scalarscan.arrays.stacks import stack, unstack
from scalarscan.arrays.statements import Assign, For, Let, Reduction, Reserve, Statement
from scalarscan.kernel.access import Write
from scalarscan.kernel.axis_loop import AxisLoop
from scalarscan.kernel.body import Body
from scalarscan.ops.algebra import call, constant, is_constant, op_of, placeholder, rebuild
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.contract import contract
from scalarscan.ops.cost import op_cost
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.graph import captured, dependents, freeze, substitute
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import TRANSCENDENTAL, is_float
from scalarscan.ops.subgraph import Subgraph
from scalarscan.ops.tables import OutOfRange

#: The time to compile grows with the entries. Past these limits the arrays stay whole.
MAX_STATE_ENTRIES = 32
MAX_OTHER_ENTRIES = 96
#: That of a step, in multiplications.
MAX_COST = 1000
#: Forward mode repeats the step for each entry of a float input. This limits the product.
MAX_FORWARD_COST = 6000
#: It carries a tangent for each such entry and each of the state. A Hessian has many times more.
MAX_TANGENTS = 200
#: With more functions such as `exp` between one state and the next, vectors along the arrays win.
MAX_WAITING_FUNCTIONS = 3
#: A kernel lists this among its sources if its loop had arrays.
UNROLLED = "unrolled arrays"


class _TooLarge(Exception):
    pass


class _Memory:
    """Executes statements on scalar expressions."""

    def __init__(self) -> None:
        self.buffers: dict[Buffer, dict[int, Variable]] = {}
        self.names: dict[Variable, Variable] = {}
        #: Copies and zeros make no code, but reading a large step to its end would be slow.
        self._entries_left = 8 * MAX_COST

    def run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Reserve(buffer):
                    self.buffers.setdefault(buffer, {})
                case Let(name, source):
                    [self.names[name]] = self.read(source)
                case Assign(target, source, None):
                    self._write(target, self.read(source))
                case Assign(target, source, Reduction() as reduction):
                    terms = iter(self.read(source, reduction.is_product))
                    n = math.prod(map(self._number, source.shape[target.ndim :]))
                    entries = [
                        _reduced(reduction, list(islice(terms, n))) for _ in self._indices(target)
                    ]
                    self._write(target, entries)
                case For(counter, count, body, None):
                    for turn in range(self._number(count)):
                        self._spend(1)
                        self.names[counter] = constant(turn, "int64")
                        self.run(body)
                case _:
                    raise _TooLarge

    def _spend(self, n_entries: int) -> None:
        self._entries_left -= n_entries
        if self._entries_left < 0:
            raise _TooLarge

    def _value(self, n: Int) -> Int:
        return n if isinstance(n, int) else integers.as_int(substitute([n], self.names)[0])

    def _number(self, n: Int) -> int:
        if not isinstance(value := self._value(n), int):
            raise _TooLarge
        return value

    def _indices(self, array: Array) -> list[tuple[int, ...]]:
        shape = list(map(self._number, array.shape))
        self._spend(math.prod(shape))
        return list(product(*map(range, shape)))

    def _places(self, view: View) -> tuple[list[int], list[tuple[Variable, int]]]:
        """The strides of `view`, and each offset that it may have with the test for that."""
        offsets = [(constant(True, "bool"), self._number(view.offset))]
        for position, length, stride in view.picks:
            position, stride = self._value(position), self._number(stride)
            options = [position] if isinstance(position, int) else range(self._number(length))
            self._spend(len(options) * len(offsets))
            offsets = [
                (call(ps.and_, test, integers.compare(ps.eq, position, i)), offset + i * stride)
                for test, offset in offsets
                for i in options
            ]
        return list(map(self._number, view.strides)), offsets

    def _entries(self, view: View, indices: Sequence[tuple[int, ...]]) -> Iterator[Variable]:
        if view.table:
            raise _TooLarge
        (strides, offsets), buffer = self._places(view), view.buffer

        def stored(at: int) -> Variable:
            if buffer is POSITIONS or buffer.data is not None:
                return constant(at if buffer.data is None else buffer.data[at], buffer.dtype)
            return self.buffers[buffer].get(at, constant(0, buffer.dtype))

        for index in indices:
            at = sum(map(int.__mul__, index, strides))
            options = [(test, stored(at + offset)) for test, offset in offsets]
            # With one option the test stays, as it is the test that raises for a bad index.
            entry = options.pop()[1] if len(options) > 1 else constant(0, buffer.dtype)
            for test, option in options:
                entry = call(ps.switch, test, option, entry)
            yield entry

    def read(self, array: Array, is_product: bool = False) -> list[Variable]:
        indices, visit = self._indices(array), partial(_without_zeros, is_product=is_product)
        columns = [list(self._entries(view, indices)) for view in array.views]
        if array.is_stored:
            return columns[0]
        names = {x: self.names[x] for x in captured([array.element], ()) if x in self.names}
        rows = (
            dict(zip(array.operands, (x[i] for x in columns), strict=True))
            for i in range(len(indices))
        )
        return [substitute([array.element], names | row, visit)[0] for row in rows]

    def _write(self, target: Array, entries: Sequence[Variable]) -> None:
        [view] = target.views
        (strides, offsets), memory = self._places(view), self.buffers[view.buffer]
        for index, entry in zip(self._indices(target), entries, strict=True):
            for test, offset in offsets:
                at = offset + sum(map(int.__mul__, index, strides))
                memory[at] = call(ps.switch, test, entry, memory.get(at, entry))


def _without_zeros(node: Apply, inputs: list[Variable], is_product: bool) -> list[Variable]:
    if isinstance(node.op, ps.Add | ps.Mul):
        for zero, other in (inputs, inputs[::-1]):
            if is_constant(zero, 0) and (is_product or isinstance(node.op, ps.Add)):
                return [other if isinstance(node.op, ps.Add) else zero]
    return rebuild(node, inputs)


def _reduced(reduction: Reduction, terms: list[Variable]) -> Variable:
    terms = [x for x in terms if not is_constant(x, reduction.identity.data)]
    return reduce(partial(call, reduction.op), terms) if terms else reduction.identity


def _size(var: Variable) -> float:
    shape = var.type.shape
    return math.inf if None in shape else math.prod(shape)


def _with_fixed_shift(node: Apply) -> Sequence[Variable]:
    is_shifted = isinstance(node.op, SHIFTING)
    return with_fixed_shift(node.op).bind(node.inputs) if is_shifted else node.outputs


def unrolled_step(step: Graph) -> tuple[list[list[Variable]], list[np.ndarray]] | None:
    """A scalar for each entry of each input, and an array of scalars for each output."""
    if sum(map(_size, step.inputs)) > MAX_STATE_ENTRIES + MAX_OTHER_ENTRIES:
        return None
    if any(isinstance(node.op, WholeFunction) for node in nested_nodes(step)):
        return None
    routine, memory = routine_of(inlined(rebuilt(step, _with_fixed_shift))), _Memory()
    inputs = [[placeholder(x.dtype) for _ in range(int(_size(x)))] for x in step.inputs]
    for array, entries in zip(routine.inputs, inputs, strict=True):
        memory.buffers[array.views[0].buffer] = dict(enumerate(entries))
    try:
        memory.run(routine.statements)
        shapes = [list(map(memory._number, array.shape)) for array in routine.outputs]
        flat = [memory.read(array) for array in routine.outputs]
    except _TooLarge:
        return None
    entries = [x for each in flat for x in each]
    # No result reads the index in ``pt.ones(3)[i]``, so only a routine would check it.
    indices = {x for x in memory.names.values() if isinstance(op_of(x), OutOfRange)}
    if not indices.issubset(ancestors(entries)):
        return None
    scalars = iter(contract(entries))
    outputs = [np.fromiter(scalars, object, math.prod(shape)).reshape(shape) for shape in shapes]
    return inputs, outputs


def _cost(expressions: Sequence[Variable]) -> int:
    """A nested loop costs as much to compile whether or not the step around it is unrolled."""
    return sum(min(op_cost(node.op), MAX_COST // 10) for node in toposort(expressions))


def small_step(
    step: Graph, n_state: int, *, is_forward: bool
) -> tuple[list[list[Variable]], list[np.ndarray]] | None:
    """The `unrolled_step`, if it is small enough for a loop whose derivatives may go forward."""
    if (found := unrolled_step(step)) is None:
        return None
    inputs, outputs = found
    cost = _cost([x for array in outputs for x in array.flat])
    n_entries = sum(array.size for array in outputs[:n_state])
    n_directions = sum(is_float(x.dtype) for entries in inputs for x in entries)
    if (
        not all([*inputs, *(array.size for array in outputs)])
        or [x.shape for x in outputs[:n_state]] != [x.type.shape for x in step.inputs[:n_state]]
        or n_entries > MAX_STATE_ENTRIES
        or sum(array.size for array in outputs[n_state:]) > MAX_OTHER_ENTRIES
        or cost > MAX_COST
        or (is_forward and cost * n_directions > MAX_FORWARD_COST)
        or (is_forward and n_entries * n_directions > MAX_TANGENTS)
    ):
        return None
    return found


def _n_waiting_functions(state: Sequence[Variable], update: Sequence[Variable]) -> int:
    waiting = dependents(toposort(update), state)
    return sum(type(op_of(var)) in TRANSCENDENTAL for var in waiting)


def results_of(node: Apply, *, is_alone: bool = False) -> Results:
    """Those of an `ArrayLoop`, which is unrolled if it is small. Raises if it cannot be read.

    A loop that `is_alone` is known to run on the CPU, and in no batch that could fill its vectors.
    """
    routine_of(node.op.alone(node))
    return _unrolled(node, is_alone) or node.op.split_outputs(node.outputs)


def _unrolled(node: Apply, is_alone: bool) -> Results | None:
    """The results of the `ArrayLoop` in `node` from an elementwise loop, if it is small enough."""
    op = node.op
    n_steps, _, sequences, _ = op.split_inputs(node.inputs)
    is_along_axis = bool(sequences) or len(op.step.outputs) > op.n_state
    step, found = op.step, small_step(op.step, op.n_state, is_forward=not is_along_axis)
    if found is None and (one := step_of_one_member(inlined(step))) is not None:
        step, found = one, small_step(one, op.n_state, is_forward=not is_along_axis)
    # The members of a batch that was written by hand lie along a second axis of the loop.
    n_batch = int(step is not op.step)
    if found is None or (op.is_while and is_along_axis):
        return None
    inputs, outputs = found
    state = [x for entries in inputs[: op.n_state] for x in entries]
    update, emitted = (
        [x for array in arrays for x in array.flat]
        for arrays in (outputs[: op.n_state], outputs[op.n_state :])
    )
    if is_alone and not n_batch and _n_waiting_functions(state, update) > MAX_WAITING_FUNCTIONS:
        return None

    first = {x: placeholder(x.dtype) for x in state}
    tensors: dict[Variable, Variable] = {}
    for i, (var, entries) in enumerate(zip(node.inputs[1:], inputs, strict=True)):
        is_sequence = 0 <= i - op.n_state < op.n_sequences
        rows = var if is_sequence else pt.as_tensor(var)[None]  # A check's test is no tensor.
        shape = op.step.inputs[i].type.shape
        if n_batch and step.inputs[i].type == op.step.inputs[i].type:
            rows = rows[:, None]
        else:
            shape = shape[n_batch:]
        columns = unstack(rows, shape)
        tensors.update(zip((first.get(x, x) for x in entries), columns, strict=True))
    if is_along_axis:
        # The counter gives the number of steps, which the sequences must then have.
        tensors[placeholder("bool")] = counter = pt.empty(
            (steps_for(n_steps), *[1] * n_batch), "bool"
        )
        counter.name = "range(n_steps)"
        writes = [Write.ROW] * len(state) + [Write.DENSE] * len(emitted)
        body = Body(list(tensors), [*state, *emitted], writes, state, list(first.values()), update)
        operands, sources = list(tensors.values()), (op.name, UNROLLED)
        results = AxisLoop.run(body, operands, 0, op.reverse, op.name, sources=sources)
    else:
        count = placeholder("int64")
        tensors[count] = pt.atleast_Nd(n_steps.astype("int64"), n=1 + n_batch)
        if op.is_while:
            count = call(ps.switch, first[state[-1]], constant(0, "int64"), count)
        until = update[-1] if op.is_while else None
        final = ScalarLoop.build(count, list(first.values()), state, update, until, op.name)
        graph = freeze(list(tensors), final[: len(state)])
        results = elemwise(Subgraph(graph, op.name), *tensors.values())

    rest = iter(results)
    whole = [stack(list(islice(rest, array.size)), array.shape[n_batch:]) for array in outputs]
    n_taken = node.outputs[-1] if op.is_while else steps_for(n_steps)
    return Results([x.squeeze(0) for x in whole[: op.n_state]], whole[op.n_state :], n_taken)
