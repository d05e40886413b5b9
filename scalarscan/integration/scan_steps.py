"""Read the step of a `Scan` as scalar expressions, or say why that cannot be done."""

from collections.abc import Sequence
from functools import cache
from itertools import filterfalse

from pytensor.compile import optdb
from pytensor.conditional.op import IfElse
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter, SequentialGraphRewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from scalarscan._compat import Apply, OpFromGraph, Variable, toposort
from scalarscan.frontend.actions import action_of
from scalarscan.frontend.reader import is_elementwise_function
from scalarscan.frontend.stabilize import rewritten
from scalarscan.ops.algebra import cast, placeholder
from scalarscan.ops.capacity import MAX_STATE_SIZE
from scalarscan.ops.contract import contract
from scalarscan.ops.elemwise import LoopElemwise
from scalarscan.ops.primitives import is_supported
from scalarscan.ops.tensors import scalar_constant, scalarize


class LeftAlone(Exception):
    """Why a `Scan` stays as it is, and what its author could change."""


_SPLIT = "give each shape a scan of its own, or broadcast the initial values to one shape"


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
        _check_options(node)
        stepping = [var.type() for var in op.inner_inputs[: -op.info.n_non_seqs or None]]
        outputs = op.fgraph.bind([*stepping, *op.outer_non_seqs(node.inputs)])
        self.ndim = outputs[0].ndim
        self.invariants: dict[Variable, Variable] = {}
        self._scalars = {var: placeholder(var.dtype) for var in stepping}

        elements, taps = stepping[: op.info.n_seqs], iter(stepping[op.info.n_seqs :])
        self.histories = []
        for offsets, result in zip(op.info.tap_array, node.outputs, strict=False):
            history = [placeholder(result.dtype) for _ in range(-min(offsets))]
            self._scalars.update((next(taps), history[offset]) for offset in offsets)
            self.histories.append(history)
        if sum(map(len, self.histories)) > MAX_STATE_SIZE:
            raise LeftAlone(
                f"its taps reach back over more than {MAX_STATE_SIZE} values in all; shorten them"
            )
        self._patterns = {self._scalars[var]: var.type.broadcastable for var in stepping}

        self._moving, self._outer = set(stepping), set(op.outer_non_seqs(node.inputs))
        #: For each tensor that was read, the scalars of the tensors that give it its shape.
        self._sources: dict[Variable, frozenset[Variable]] = {}
        self._obstacles: list[Op] = []
        self._read(outputs)
        if any(isinstance(op, IfElse) for op in self._obstacles):
            raise LeftAlone("its step uses `ifelse`; use pt.switch, or ss.cond for lazy arms")
        if self._obstacles:
            raise LeftAlone(
                f"its step {action_of(self._obstacles)}, and a kernel takes only elementwise "
                "steps; do that before or after the scan, or make each entry of a small array an "
                "output of its own"
            )
        self.results = list(map(self._scalar, outputs))
        # An operand that cancels, or that only `ones_like` reads, still gives its shape.
        shapers = [self._sources_of([var]) for var in outputs]
        used = frozenset().union(*shapers)
        self.invariants = {x: var for x, var in self.invariants.items() if x in used}
        self.elements = {
            self._scalars[x]: i for i, x in enumerate(elements) if self._scalars[x] in used
        }
        self._check_shapes(node, shapers)
        results = contract(_simplified(self.results))
        self.results = [cast(x, var.dtype) for x, var in zip(results, node.outputs, strict=True)]

    def _read(self, outputs: Sequence[Variable]) -> None:
        """Elementwise work on non-sequences is read too, since it may cancel with the rest."""
        for node in list(toposort(outputs, blockers=[*self._scalars, *self._outer])):
            moves = not self._moving.isdisjoint(node.inputs)
            if moves:
                self._moving.update(node.outputs)
                _check_types([*node.inputs, *node.outputs] if _is_elementwise(node.op) else [])
            if not (_is_elementwise(node.op) and all(map(_fits, [*node.inputs, *node.outputs]))):
                self._obstacles += [node.op] * moves
                continue
            if isinstance(node.op, OpFromGraph):
                self._outer.update(node.inputs)
                self._read(inlined := node.op.fgraph.bind(node.inputs))
                results = list(map(self._scalar, inlined))
                sources = [self._sources_of([var]) for var in inlined]
            else:
                inputs = list(map(self._scalar, node.inputs))
                results = inputs if isinstance(node.op, DimShuffle) else scalarize(node, inputs)
                sources = [self._sources_of(node.inputs)] * len(results)
            self._scalars.update(zip(node.outputs, results, strict=True))
            self._sources.update(zip(node.outputs, sources, strict=True))

    def _sources_of(self, variables: Sequence[Variable]) -> frozenset[Variable]:
        return frozenset().union(*(self._sources.get(x, {self._scalar(x)}) for x in variables))

    def _scalar(self, var: Variable) -> Variable:
        if var not in self._scalars:
            if (scalar := scalar_constant(var)) is None:
                scalar = placeholder(var.dtype)
                self.invariants[scalar], self._patterns[scalar] = var, var.type.broadcastable
            self._scalars[var] = scalar
        return self._scalars[var]

    def _check_shapes(self, node: Apply, shapers: list[frozenset[Variable]]) -> None:
        """One loop gives all its results one shape, so the step must imply that they have it."""
        patterns = {var.type.broadcastable[1:] for var in node.outputs}
        if len(patterns) > 1:
            raise LeftAlone(f"its outputs have different shapes; {_SPLIT}")
        [pattern] = patterns
        full = {scalar for scalar, each in self._patterns.items() if each == pattern}
        padded = [(True,) * (self.ndim - len(each)) + each for each in self._patterns.values()]
        if any(a and not b for each in padded for a, b in zip(pattern, each, strict=False)):
            raise LeftAlone(f"its outputs have different shapes from its inputs; {_SPLIT}")
        if None not in {length for var in node.outputs for length in var.type.shape[1:]}:
            if len({var.type.shape[1:] for var in node.outputs}) > 1:
                raise LeftAlone(f"its outputs have different shapes; {_SPLIT}")
            return

        groups = [full & sources for sources in shapers]
        for group, history in zip(groups, self.histories, strict=False):
            group.update(history)
        linked, *others = groups
        while joining := [group for group in others if group & linked]:
            linked = linked.union(*joining)
            others = [group for group in others if group not in joining]
        if others:
            raise LeftAlone(
                "its outputs are unrelated, and so may differ in length; give each a scan of its "
                "own, or give the initial values a static shape"
            )


def _simplified(results: list[Variable]) -> list[Variable]:
    """After the algebra that PyTensor would apply to the step, on which its accuracy may rest."""
    try:
        return rewritten(results, _algebra())
    except NotImplementedError as error:
        raise LeftAlone(
            "PyTensor simplifies its step to one that is not elementwise; ss.accumulate runs a "
            "step as it is written"
        ) from error


@cache
def _algebra() -> GraphRewriter:
    stages = ("canonicalize", "stabilize", "specialize")
    query = RewriteDatabaseQuery(include=["fast_run"], exclude=["cxx_only"])
    return SequentialGraphRewriter(*(optdb[stage].query(query) for stage in stages))


def _check_options(node: Apply) -> None:
    op, info = node.op, node.op.info
    if info.n_untraced_sit_sot:
        raise LeftAlone(
            "it has updates or untraced state, such as a random generator; draw the noise "
            "beforehand, and pass it as a sequence"
        )
    if info.as_while:
        raise LeftAlone("it stops on a condition; if the last state is enough, use ss.while_loop")
    if op.truncate_gradient != -1:
        raise LeftAlone("its gradient is truncated; leave out `truncate_gradient`")
    if op.profile:
        raise LeftAlone("it is being profiled; leave out `profile`")
    _check_types([*node.inputs, *node.outputs])


def _is_elementwise(op: Op) -> bool:
    if isinstance(op, OpFromGraph):
        return is_elementwise_function(op)
    return (
        op.is_left_expand_dims
        if isinstance(op, DimShuffle)
        else type(op) in (Elemwise, LoopElemwise)
    )


def _fits(var: Variable) -> bool:
    return isinstance(var.type, TensorType) and is_supported(var.dtype)


def _check_types(variables: Sequence[Variable]) -> None:
    for var in filterfalse(_fits, variables):
        raise LeftAlone(
            f"it holds {getattr(var.type, 'dtype', var.type)} values; kernels take only dense "
            "tensors of booleans, integers, float32 and float64"
        )
