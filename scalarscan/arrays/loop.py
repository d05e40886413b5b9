"""The loop whose step is a graph of whole tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial, singledispatch
from typing import Any, NamedTuple, Self

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import infer_shape
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.tensor.shape import Shape_i

from scalarscan._compat import (
    Apply,
    Constant,
    FunctionGraph,
    Graph,
    HasMultipleInnerGraph,
    SymbolicOp,
    Variable,
    ancestors,
    toposort,
)
from scalarscan.arrays.builder import MISMATCH
from scalarscan.ops.graph import dependents

type Variables = Sequence[Variable]

#: A larger constant is an input of the loop, and not a part of its code.
MAX_CONSTANT_SIZE = 4096


def is_small_constant(var: Variable) -> bool:
    return isinstance(var, Constant) and np.size(var.data) <= MAX_CONSTANT_SIZE


def steps_for(count: Variable) -> Variable:
    """The steps of a loop that does not stop early. Its `count` may be negative, or a boolean."""
    return pt.maximum(count.astype("int64"), 0)


class Results(NamedTuple):
    final: Variables
    #: What each step emitted, along a new first axis.
    traces: Variables
    n_taken: Variable


@dataclass(frozen=True)
class Loop:
    """A loop as tensor expressions that can be edited::

        state = init
        for t in range(n_steps):            # Or from the last to the first.
            if is_while and state[-1]:
                break
            rows = [sequence[t] for sequence in sequences]
            traces[t], state = emitted(state, rows), update(state, rows)

    The expressions may read any other tensor. Each sequence has exactly `n_steps` rows.
    """

    name: str
    n_steps: Variable
    #: The initial value for the stand-in of each member of the state.
    init: Mapping[Variable, Variable]
    update: Variables
    #: The sequence for the stand-in of each row.
    sequences: Mapping[Variable, Variable] = field(default_factory=dict)
    emitted: Variables = ()
    is_while: bool = False
    reverse: bool = False

    @property
    def stand_ins(self) -> list[Variable]:
        return [*self.init, *self.sequences]

    @property
    def outputs(self) -> list[Variable]:
        return [*self.update, *self.emitted]

    def with_outputs(self, outputs: Variables) -> Self:
        return replace(self, update=outputs[: len(self.init)], emitted=outputs[len(self.init) :])

    def invariants(
        self, is_inner: Callable[[Variable], bool] = is_small_constant
    ) -> list[Variable]:
        """The tensors that the step takes from outside: all that neither vary nor are inner."""
        varying = dependents(toposort(self.outputs), self.stand_ins)
        outer = {x for x in ancestors(self.outputs) if x not in varying and not is_inner(x)}
        return [var for var in ancestors(self.outputs[::-1], outer) if var in outer]

    def node(self, is_inner: Callable[[Variable], bool] = is_small_constant) -> Apply:
        invariants = self.invariants(is_inner)
        step = Graph.from_io([*self.stand_ins, *invariants], self.outputs, dedup_nodes=True)
        sizes = len(self.init), len(self.sequences)
        op = ArrayLoop(step, *sizes, self.is_while, self.reverse, self.name)
        return op.make_node(
            self.n_steps, *self.init.values(), *self.sequences.values(), *invariants
        )

    def run(self, is_inner: Callable[[Variable], bool] = is_small_constant) -> Results:
        node = self.node(is_inner)
        return node.op.split_outputs(node.outputs)

    def needed_state(self, results: Variables) -> list[int]:
        """The positions of the members that `results` depend on, through any number of steps."""
        needed: list[int] = []
        while True:
            read = set(ancestors([*results, *(self.update[j] for j in needed)]))
            if (wider := [j for j, var in enumerate(self.init) if var in read]) == needed:
                return needed
            needed = wider

    def varies(self, variables: Variables) -> bool:
        """Whether any of `variables` is computed from the state or the rows."""
        return not set(self.stand_ins).isdisjoint(ancestors(variables))

    def shapes(self, variables: Variables) -> list[tuple[Variable, ...]]:
        """The shapes of tensors of the step, from those of the tensors outside it."""
        outer = [tuple(var.shape) for var in self.init.values()]
        outer += [tuple(var.shape)[1:] for var in self.sequences.values()]
        return infer_shape(variables, self.stand_ins, outer)


class Inputs[T](NamedTuple):
    n_steps: T
    init: Sequence[T]
    sequences: Sequence[T]
    invariants: Sequence[T]


class ArrayLoop(Op, HasMultipleInnerGraph):
    """Runs a `Loop`, in Python. A target compiles it alone or within a routine.

    `step` maps ``(*state, *rows, *invariants)`` to ``(*update, *emitted)``.
    """

    __props__ = ("step", "n_state", "n_sequences", "is_while", "reverse")

    def __init__(
        self, step: Graph, n_state: int, n_sequences: int, is_while: bool, reverse: bool, name: str
    ) -> None:
        self.step, self.n_state, self.n_sequences = step, n_state, n_sequences
        self.is_while, self.reverse, self.name = is_while, reverse, name

    @classmethod
    def like(cls, op: "ArrayLoop", step: Graph | None = None) -> Self:
        return cls(step or op.step, op.n_state, op.n_sequences, op.is_while, op.reverse, op.name)

    @property
    def inner_graphs(self) -> dict[str, Graph]:
        return {"": self.step}

    def split_inputs[T](self, inputs: Sequence[T]) -> Inputs[T]:
        first, last = 1 + self.n_state, 1 + self.n_state + self.n_sequences
        return Inputs(inputs[0], inputs[1:first], inputs[first:last], inputs[last:])

    def split_outputs(self, outputs: Sequence[Any]) -> Results:
        return Results(outputs[: self.n_state], outputs[self.n_state : -1], outputs[-1])

    def opened(self, inputs: Variables, stand_ins: Variables = ()) -> Loop:
        """The loop on these `inputs`, with its step written in `stand_ins` or in new ones."""
        n_steps, init, sequences, invariants = self.split_inputs(inputs)
        own = self.step.inputs[: self.n_state + self.n_sequences]
        stand_ins = stand_ins or [var.type() for var in own]
        state, rows = stand_ins[: self.n_state], stand_ins[self.n_state :]
        return Loop(
            self.name,
            n_steps,
            dict(zip(state, init, strict=True)),
            (),
            dict(zip(rows, sequences, strict=True)),
            is_while=self.is_while,
            reverse=self.reverse,
        ).with_outputs(self.step.bind([*stand_ins, *invariants]))

    def alone(self, node: Apply) -> Graph:
        """The graph of this one node."""
        inputs = [var.type() for var in node.inputs]
        return Graph.from_io(inputs, self.make_node(*inputs).outputs)

    def make_node(self, *inputs: Variable) -> Apply:
        # A boolean count is kept, since only its type tells JAX that there is one step at most.
        if (n_steps := pt.as_tensor_variable(inputs[0])).dtype != "bool":
            n_steps = n_steps.astype("int64")
        lengths = [var.type.shape[0] for var in self.split_inputs(inputs).sequences]
        if isinstance(n_steps, Constant):
            lengths.append(max(int(n_steps.data), 0))
        length = None if self.is_while else next((n for n in lengths if n is not None), None)
        final = [var.type() for var in self.step.inputs[: self.n_state]]
        traces = [
            pt.tensor(dtype=var.dtype, shape=(length, *var.type.shape))
            for var in self.step.outputs[self.n_state :]
        ]
        return Apply(self, [n_steps, *inputs[1:]], [*final, *traces, pt.lscalar()])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        _, init, sequences, _ = self.split_inputs(shapes)
        loop = self.opened(node.inputs)
        rows = infer_shape(loop.emitted, loop.stand_ins, [*init, *(x[1:] for x in sequences)])
        most = sequences[0][0] if sequences else steps_for(node.inputs[0])
        length = node.outputs[-1] if self.is_while else most

        def outer(trace: Variable, axis: int, n: Variable) -> Variable:
            return Shape_i(axis)(trace) if loop.varies([n]) else n

        traces = [
            tuple(outer(trace, axis, n) for axis, n in enumerate([length, *shape]))
            for trace, shape in zip(self.split_outputs(node.outputs).traces, rows, strict=True)
        ]
        return [*init, *traces, ()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        n = len(node.outputs)
        return [[i > 0] * (n - 1) + [False] for i in range(len(node.inputs))]

    def pullback(self, inputs: Variables, outputs: Variables, grads: Variables) -> Variables:
        return array_pullback(self, inputs, outputs, grads)

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        n_steps, init, sequences, invariants = self.split_inputs(inputs)
        if any(len(sequence) != n_steps for sequence in sequences):
            raise ValueError(MISMATCH)
        state, steps = list(init), []
        for t in range(int(n_steps))[:: -1 if self.reverse else 1]:
            if self.is_while and state[-1]:
                break
            results = in_python(self.step)(*state, *(x[t] for x in sequences), *invariants)
            state = results[: self.n_state]
            if list(map(np.shape, state)) != list(map(np.shape, init)):
                raise ValueError(MISMATCH)
            steps.append(results[self.n_state :] or ())
        traces = (
            zip(*steps[:: -1 if self.reverse else 1], strict=True)
            if steps
            else self._no_traces(node, inputs)
        )
        for cell, var, value in zip(
            storage, node.outputs, [*state, *traces, len(steps)], strict=True
        ):
            cell[0] = np.array(value, var.dtype)

    def _no_traces(self, node: Apply, values: Sequence[Any]) -> list[np.ndarray]:
        loop = self.opened(list(map(pt.constant, values)))
        # A shape may be computed from the shape of a stand-in, as that of a padded trace is.
        blanks = {row: np.zeros(x.data.shape[1:], x.dtype) for row, x in loop.sequences.items()}
        blanks |= {member: x.data for member, x in loop.init.items()}
        return [
            np.empty(
                [0, *(n.eval(blanks, mode="FAST_COMPILE", on_unused_input="ignore") for n in shape)]
            )
            for shape in loop.shapes(loop.emitted)
        ]

    def __str__(self) -> str:
        return f"{type(self).__name__}{{{self.name}{', reverse' * self.reverse}}}"


@lru_cache(maxsize=64)
def in_python(graph: Graph) -> Callable[..., list[np.ndarray]]:
    inputs = [var.type() for var in graph.inputs]
    return pytensor.function(inputs, graph.bind(inputs), "FAST_COMPILE", on_unused_input="ignore")


@singledispatch
def array_pullback(op: Op, inputs: Variables, outputs: Variables, grads: Variables) -> Variables:
    """The hook through which `gradient.py`, which builds further loops, differentiates this Op."""
    raise NotImplementedError


class Longest(SymbolicOp):
    """The largest of some numbers of steps. The members of a further batch all share it."""

    inline = True

    def build_inner_graph(self, counts: Variable) -> list[Variable]:
        return [pt.concatenate([counts.ravel(), [0]]).max()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False]]


@_vectorize_node.register(Longest)
def _longest_of_all(op: Longest, node: Apply, counts: Variable) -> Variables:
    return [Longest()(counts)]


@_vectorize_node.register(ArrayLoop)
def _vectorize(op: ArrayLoop, node: Apply, *inputs: Variable) -> Variables:
    """A batch is a loop around the loop, which has no state and emits its results.

    Members that take different numbers of steps pad what they save for a gradient, to the longest.
    """
    ndims = [var.ndim for var in node.inputs]
    if [var.ndim for var in inputs] == ndims:
        return op.make_node(*inputs).outputs
    batch = partial(for_each_member, f"batch of {op.name}", ndims, inputs)

    def count(*members: Variable) -> Variables:
        return [replace(op.opened(members), emitted=()).run().n_taken]

    def run(*members: Variable) -> Variables:
        n_steps, init, sequences, invariants = op.split_inputs(members)
        cut = [x[: steps_for(n_steps)] for x in sequences] if reads_padded else sequences
        final, traces, n = op.split_outputs(op.make_node(n_steps, *init, *cut, *invariants).outputs)
        if is_ragged:
            traces = [pt.zeros((longest, *tuple(y.shape)[1:]), y.dtype)[:n].set(y) for y in traces]
        return [*final, *traces, n]

    has_traces = len(op.step.outputs) > op.n_state
    reads_padded = any(hasattr(x.tag, "is_padded") for x in op.split_inputs(inputs).sequences)
    sets_own_length = reads_padded or not op.n_sequences
    if is_ragged := has_traces and sets_own_length and (op.is_while or inputs[0].ndim > 0):
        [counts] = batch(count) if op.is_while else inputs[:1]
        longest = Longest()(counts.astype("int64"))
    outputs = batch(run)
    for trace in op.split_outputs(outputs).traces if is_ragged else ():
        trace.tag.is_padded = True
    # PyTensor cannot vectorise an index that is one of several outputs of a node.
    pairs = zip(node.outputs, outputs, strict=True)
    return [y.copy() if x.ndim == 0 and "int" in x.dtype else y for x, y in pairs]


def for_each_member(
    name: str, ndims: Sequence[int], inputs: Variables, function: Callable[..., Variables]
) -> Variables:
    """`function` of tensors with `ndims` axes, over the leading axes that `inputs` have besides."""
    extra = [var.ndim - ndim for var, ndim in zip(inputs, ndims, strict=True)]
    if not any(extra):
        return function(*inputs)
    members, sequences = [], {}
    for var, n in zip(inputs, extra, strict=True):
        if n < max(extra) or var.type.broadcastable[0]:
            members.append(var if n < max(extra) else var[0])
        else:
            members.append(row_of(var))
            sequences[members[-1]] = var
    results = for_each_member(name, ndims, members, function)
    if not sequences:
        return [var[None] for var in results]
    size = next(iter(sequences.values())).shape[0]
    return Loop(name, size, {}, (), sequences, results).run().traces


def row_of(sequence: Variable) -> Variable:
    return pt.tensor(dtype=sequence.dtype, shape=sequence.type.shape[1:])
