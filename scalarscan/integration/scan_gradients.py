"""Record the derivatives of a `Scan` until it is known whether a kernel will run it.

That depends on the mode, and `pt.grad` runs before there is one.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor import config
from pytensor.gradient import DisconnectedType, disconnected_type, pushforward_through_pullback
from pytensor.graph.basic import clone_get_equiv
from pytensor.graph.null_type import NullType
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.type import Type

from scalarscan._compat import Apply, Scan, Variable
from scalarscan.integration.scan_arrays import array_results
from scalarscan.integration.scan_buffers import initial_values
from scalarscan.integration.scan_loops import elementwise_results
from scalarscan.ops.primitives import is_float

type Variables = Sequence[Variable]

upstream_pullback = Scan.pullback


class Form(Enum):
    """The loops that a scan is expressed in."""

    UPSTREAM = auto()
    #: Ours, for any target and any batch.
    ANYWHERE = auto()
    #: Ours, for the CPU and no batch.
    ALONE = auto()


class ScanPullback(Op):
    """Gradients of the Op `of`, a `Scan` or another `ScanPullback`, until a rewrite builds them.

    It takes the inputs of `of`, then the cotangents of its outputs at the positions `seeded`, and
    gives the gradients in its inputs at the positions `wanted`.
    """

    __props__ = ("of", "seeded", "wanted", "floatX")

    def __init__(self, of: Op, seeded: Sequence[int], wanted: Sequence[int]) -> None:
        self.of, self.seeded, self.wanted = of, tuple(seeded), tuple(wanted)
        #: The dtype of a gradient in an integer, which must not change before it is built.
        self.floatX = config.floatX
        self.scan: Scan = getattr(of, "scan", of)

    def make_node(self, *inputs: Variable) -> Apply:
        outputs = []
        for i in self.wanted:
            shape = inputs[i].type.shape
            if i <= self.scan.info.n_seqs + self.scan.n_tap_outs:
                shape = (None, *shape[1:])  # A `Scan` gives no static length to what it steps over.
            dtype = inputs[i].dtype if is_float(inputs[i].dtype) else self.floatX
            outputs.append(pt.tensor(dtype=dtype, shape=shape))
        return Apply(self, inputs, outputs)

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[i] for i in self.wanted]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        rows = self.of.connection_pattern(self.of.make_node(*node.inputs[: -len(self.seeded)]))
        return [[any(row)] * len(self.wanted) for row in (*rows, *[[True]] * len(self.seeded))]

    def pullback(self, inputs: Variables, outputs: Variables, grads: Variables) -> list[Variable]:
        return recorded_pullback(self, inputs, outputs, grads)

    def pushforward(self, inputs: Variables, outputs: Variables, tangents: Variables) -> Variables:
        return recorded_pushforward(self, inputs, tangents)

    def do_constant_folding(self, fgraph: object, node: Apply) -> bool:
        return False

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        """Only `DebugMode` gets here, as it runs the graph from before the rewrites too."""
        graph = expansion(self, types_of(node.inputs), Form.UPSTREAM)
        mode, unused = "FAST_COMPILE", "ignore"
        function = pytensor.function(graph.inputs, graph.outputs, mode, on_unused_input=unused)
        for cell, value in zip(storage, function(*inputs), strict=True):
            cell[0] = value

    def __str__(self) -> str:
        return f"ScanPullback{{{getattr(self.of, 'name', self.of)}}}"


def recorded_pullback(
    op: Scan | ScanPullback, inputs: Variables, outputs: Variables, grads: Variables
) -> list[Variable]:
    """The terms of ``op.pullback``. They are built once on trial, to see which do not exist."""
    given = [j for j, grad in enumerate(grads) if not isinstance(grad.type, DisconnectedType)]
    seeded = [j for j in given if is_float(outputs[j].dtype) and not is_null(grads[j])]
    pattern = op.connection_pattern(outputs[0].owner)
    terms = [
        x.zeros_like(_gradient_dtype(x)) if any(row[j] for j in given) else disconnected_type()
        for x, row in zip(inputs, pattern, strict=True)
    ]
    if not (wanted := [i for i, row in enumerate(pattern) if any(row[j] for j in seeded)]):
        return terms
    operands = [*inputs, *(grads[j] for j in seeded)]
    trial = expansion(ScanPullback(op, seeded, wanted), types_of(operands), Form.ALONE)
    missing = {i: term for i, term in zip(wanted, trial.outputs, strict=True) if is_null(term)}
    wanted = [i for i in wanted if i not in missing]
    found = ScanPullback(op, seeded, wanted).make_node(*operands).outputs
    known = missing | dict(zip(wanted, found, strict=True))
    return [known.get(i, term) for i, term in enumerate(terms)]


def recorded_pushforward(op: Op, inputs: Variables, tangents: Variables) -> Variables:
    fresh = [var.type() for var in inputs]
    moved = [i for i, var in enumerate(tangents) if is_float(getattr(var.type, "dtype", ""))]
    found = pushforward_through_pullback(
        op.make_node(*fresh).outputs,
        [fresh[i] for i in moved],
        [tangents[i] for i in moved],
        "ignore",
    )
    return graph_replace(found, dict(zip(fresh, inputs, strict=True)), strict=False)


@dataclass(frozen=True)
class Expansion:
    """A graph that computes the outputs of a `Scan` or a `ScanPullback` from stand-in inputs."""

    inputs: Variables
    outputs: Variables
    #: For each read of a buffer's initial values, the position of that input and how many rows.
    reads: dict[Variable, tuple[int, int]]
    #: Whether the step is not elementwise. Its gradients in integers are then zero.
    has_arrays: bool = False

    def bind(self, inputs: Variables) -> list[Variable]:
        replacements = dict(zip(self.inputs, inputs, strict=True))
        replacements |= {x: initial_values(inputs[i], n) for x, (i, n) in self.reads.items()}
        clones = clone_get_equiv(list(replacements), self.outputs, False, False, replacements)
        return [clones[var] for var in self.outputs]


@lru_cache(maxsize=64)
def expansion(op: Scan | ScanPullback, types: tuple[Type, ...], form: Form) -> Expansion:
    """What `op` means, in loops of this `form`.

    A gradient is built on the expansion of its scan, so their forward loops are equal and merge.
    """
    if isinstance(op, Scan):
        # `Scan` may specify the shapes of its inputs. Those must be leaves, or a shape would be
        # inferred from the variable behind one, which nothing replaces.
        specified = op.make_node(*(each() for each in types)).inputs
        node = op.make_node(*(var.type() for var in specified))
        is_own = form is Form.UPSTREAM
        return Expansion(node.inputs, node.outputs, {}) if is_own else _as_loop(node, form)

    with config.change_flags(floatX=op.floatX):
        if form is Form.UPSTREAM:
            # PyTensor lacks some of our gradients, and fails to build a few through integer states.
            with suppress(TypeError, ValueError):
                graph = _gradients(op, types, form)
                if not any(map(is_null, graph.outputs)):
                    return graph
        return _gradients(op, types, Form.ANYWHERE if form is Form.UPSTREAM else form)


def _gradients(op: ScanPullback, types: tuple[Type, ...], form: Form) -> Expansion:
    forward = expansion(op.of, types[: -len(op.seeded)], form)
    seeds = {j: each() for j, each in zip(op.seeded, types[-len(op.seeded) :], strict=True)}
    wrt = [forward.inputs[i] for i in op.wanted]
    if op.of is op.scan and form is Form.UPSTREAM:
        grads = [seeds.get(j, disconnected_type()) for j in range(len(forward.outputs))]
        terms = upstream_pullback(op.scan, list(forward.inputs), list(forward.outputs), grads)
        terms = [terms[i] for i in op.wanted]
    else:
        # A copy keeps the cotangents apart where two outputs are one variable.
        known = {forward.outputs[j].copy(): seed for j, seed in seeds.items()}
        terms = pt.grad(
            None, wrt, known_grads=known, disconnected_inputs="ignore", null_gradients="return"
        )
    outputs = [_as_gradient_in(x, term) for x, term in zip(wrt, terms, strict=True)]
    return Expansion([*forward.inputs, *seeds.values()], outputs, forward.reads, forward.has_arrays)


def _as_loop(node: Apply, form: Form) -> Expansion:
    counts = [-min(taps) for taps in node.op.info.tap_array]
    places = list(enumerate(counts, start=1 + node.op.info.n_seqs))
    reads = {node.inputs[i][:count]: (i, count) for i, count in places}
    elementwise = elementwise_results(node, list(reads))
    outputs = elementwise or array_results(node, list(reads), is_alone=form is Form.ALONE)
    for j, (rows, (i, count)) in enumerate(reads.items()):
        buffer = node.inputs[i]
        if node.op.info.as_while:  # Only the steps that were taken have a row.
            buffer = pt.empty((count + outputs[j].shape[0], *tuple(buffer.shape)[1:]), buffer.dtype)
        outputs[j] = pt.empty_like(buffer)[:count].set(rows)[count:].set(outputs[j])
    return Expansion(node.inputs, outputs, reads, has_arrays=not elementwise)


def _as_gradient_in(var: Variable, term: Variable) -> Variable:
    if isinstance(term.type, DisconnectedType):
        return var.zeros_like(_gradient_dtype(var))
    return term if is_null(term) else term.astype(_gradient_dtype(var))


def _gradient_dtype(var: Variable) -> str:
    return var.dtype if is_float(var.dtype) else config.floatX


def is_null(var: Variable) -> bool:
    return isinstance(var.type, NullType)


def types_of(variables: Variables) -> tuple[Type, ...]:
    return tuple(var.type for var in variables)
