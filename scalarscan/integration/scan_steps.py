"""Read the step of a `Scan` as scalar expressions, if it is elementwise."""

from collections.abc import Callable, Sequence

import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import equal_computations
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from scalarscan._compat import Apply, FunctionGraph, Variable, ancestors
from scalarscan.arrays.simplify import algebra
from scalarscan.frontend.dtypes import Kind
from scalarscan.frontend.reader import Broadcast, Reader, Reading, readers_behind, shape_of
from scalarscan.frontend.stabilize import rewritten
from scalarscan.integration.widening import Widening
from scalarscan.ops.algebra import cast, placeholder
from scalarscan.ops.capacity import MAX_STATE_SIZE
from scalarscan.ops.contract import contract
from scalarscan.ops.elemwise import LoopElemwise
from scalarscan.ops.tensors import fits


class NotElementwise(Exception):
    """The step does not treat each element alike and apart, with one shape for all its outputs."""


class ScalarStep:
    """The step of the `Scan` in `node`, for one element of its outputs.

    Attributes
    ----------
    elements
        The scalars that stand for sequences, with the position of each among those.
    invariants
        The scalars that stand for tensors that are the same in every step.
    histories
        For each recurrent output, a scalar for every step back to its oldest tap, oldest first.
    results
        Those of the recurrent outputs, then the others.
    ndim
        That of one step of every output.
    """

    def __init__(self, node: Apply) -> None:
        op = node.op
        if not all(map(fits, [*node.inputs, *node.outputs])):
            raise NotElementwise
        stepping = [var.type() for var in op.inner_inputs[: -op.info.n_non_seqs or None]]
        outputs = _elementwise_step(node, stepping)
        self.ndim = outputs[0].ndim
        reader = _StepReader(op.outer_non_seqs(node.inputs))
        elements, taps = stepping[: op.info.n_seqs], iter(stepping[op.info.n_seqs :])
        scalars = {var: placeholder(var.dtype) for var in elements}
        self.histories = []
        for offsets, result in zip(op.info.tap_array, node.outputs, strict=False):
            history = [placeholder(result.dtype) for _ in range(-min(offsets))]
            scalars.update((next(taps), history[offset]) for offset in offsets)
            self.histories.append(history)
        if sum(map(len, self.histories)) > MAX_STATE_SIZE:
            raise NotElementwise
        for var, x in scalars.items():
            reader.bind(var, Reading(x, Kind(x.dtype), Broadcast({x: var}, var.ndim)))

        readings = reader.read(outputs)
        sources = shape_of(readings).sources
        is_alike = self._has_one_shape(node, [each.shape for each in readings])
        if not is_alike or reader.obstacles(list(sources.values())):
            raise NotElementwise
        self.invariants = {x: var for x, var in sources.items() if var not in scalars}
        self.elements = {
            scalars[var]: i for i, var in enumerate(elements) if scalars[var] in sources
        }
        results = contract(_simplified([each.scalar for each in readings]))
        self.results = [cast(x, var.dtype) for x, var in zip(results, node.outputs, strict=True)]

    def _has_one_shape(self, node: Apply, shapes: list[Broadcast]) -> bool:
        """One loop gives all its results one shape, so the step must imply that they have it."""
        pattern, *others = {var.type.broadcastable[1:] for var in node.outputs}
        inputs = {x: var.type.broadcastable for each in shapes for x, var in each.sources.items()}
        padded = [(True,) * (self.ndim - len(each)) + each for each in inputs.values()]
        if others or any(a and not b for x in padded for a, b in zip(pattern, x, strict=False)):
            return False
        if None not in {length for var in node.outputs for length in var.type.shape[1:]}:
            return len({var.type.shape[1:] for var in node.outputs}) == 1

        full = {x for x, each in inputs.items() if each == pattern}
        groups = [full.intersection(each.sources) for each in shapes]
        for group, history in zip(groups, self.histories, strict=False):
            group.update(history)
        linked, *apart = groups
        while joining := [group for group in apart if group & linked]:
            linked = linked.union(*joining)
            apart = [group for group in apart if group not in joining]
        return not apart


class _StepReader(Reader):
    """Reads elementwise work on non-sequences too, since it may cancel with the rest."""

    def __init__(self, non_sequences: Sequence[Variable]) -> None:
        super().__init__()
        self._non_sequences = set(non_sequences)

    def enters(self, var: Variable) -> bool:
        if var in self._non_sequences or not super().enters(var):
            return False
        # A scan must keep its meaning, which two rules would change. A disconnected gradient would
        # be zero, and PyMC's subclasses of `Elemwise` mean more than their value. An `Alloc` that
        # varies has been replaced.
        op = var.owner.op
        if isinstance(op, Elemwise):
            is_plain = type(op) in (Elemwise, LoopElemwise, Widening)
            return is_plain and all(map(fits, var.owner.inputs))
        if isinstance(op, Subtensor | AdvancedSubtensor):
            return bool(readers_behind(var))  # Any other look-up is done once, before the steps.
        return not isinstance(op, Alloc | ViewOp)


def _elementwise_step(scan: Apply, stepping: list[Variable]) -> list[Variable]:
    """The outputs of a step, with an elementwise form for the `Alloc`s that PyMC leaves."""
    inputs = [*stepping, *scan.op.outer_non_seqs(scan.inputs)]
    step = FunctionGraph(inputs, scan.op.fgraph.bind(inputs), clone=False)

    def moves(*variables: Variable) -> bool:
        return not set(stepping).isdisjoint(ancestors(variables))

    for node in step.toposort():
        if isinstance(node.op, Alloc) and moves(*node.inputs):
            result = _broadcast(node.inputs[0], node.inputs[1:], moves)
            if result is not None and result.type.in_same_class(node.outputs[0].type):
                step.replace(node.outputs[0], result)
    return step.outputs


def _broadcast(
    value: Variable, lengths: Sequence[Variable], moves: Callable[[Variable], bool]
) -> Variable | None:
    """``pt.alloc(value, *lengths)`` by `pt.second`, from which canonicalization makes it."""
    axes: dict[Variable, set[int]] = {}
    for axis, length in enumerate(lengths, start=-len(lengths)):
        if moves(length):
            model = _measured(length, axis)
            if model is None:
                return None
            axes.setdefault(model, set()).add(axis)
    result = pt.second(pt.zeros([1 if moves(n) else n for n in lengths], "bool"), value)
    for model, taken in axes.items():
        shapes = zip(range(-model.ndim, 0), model.type.shape, strict=True)
        if any(n != 1 and axis not in taken for axis, n in shapes):
            return None
        result = pt.second(model, result)
    return result


def _measured(length: Variable, axis: int) -> Variable | None:
    """The `x` for which `length` is ``x.shape[axis]``, if there is one. `axis` is negative."""
    shape = length.owner.inputs[0].owner if length.owner else None
    if not (shape and isinstance(shape.op, Shape) and -axis <= (x := shape.inputs[0]).ndim):
        return None
    return x if equal_computations([length], [shape.outputs[0][x.ndim + axis]]) else None


def _simplified(results: list[Variable]) -> list[Variable]:
    try:
        return rewritten(results, algebra())
    except NotImplementedError as error:
        raise NotElementwise from error
