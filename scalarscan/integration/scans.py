"""Build a loop along an axis in place of a `pytensor.scan` whose step is elementwise."""

from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import equal_computations
from pytensor.raise_op import CheckAndRaise

from scalarscan._compat import Apply, Scan, Variable
from scalarscan.autodiff.axis import AxisLoop
from scalarscan.integration import state
from scalarscan.integration.scan_steps import LeftAlone, ScalarStep
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.recurrence import Recurrence, Role
from scalarscan.targets.scan import left_to_pytensor

_scan_module: Any = import_module("pytensor.scan.basic")
_check_steps = CheckAndRaise(
    ValueError, "`n_steps` of scan is more than the length of a sequence. Pass fewer, or none."
)


def install() -> None:
    # Only `scan` itself is intercepted. Rewrites and gradients call `Scan` with other buffers.
    _scan_module.Scan = _make_op


def uninstall() -> None:
    _scan_module.Scan = Scan


def _make_op(*args: Any, **options: Any) -> Any:
    op = Scan(*args, **options)
    if not state.is_active():
        return op

    def call(*inputs: Variable) -> Any:
        try:
            return _as_axis_loop(op.make_node(*inputs))
        except LeftAlone as reason:
            return Scan(*args, **options | {"name": left_to_pytensor(op.name, str(reason))})(
                *inputs
            )

    return call


@dataclass
class _Buffer:
    """Stands for an output that starts with its initial taps, which `scan` slices off at once."""

    taps: int
    steps: Variable

    def __getitem__(self, index: slice) -> Variable:
        assert index == slice(self.taps, None), index
        return self.steps


def _as_axis_loop(node: Apply) -> list[Any]:
    op, n_steps = node.op, node.inputs[0]
    step = ScalarStep(node)
    sequences = list(op.outer_seqs(node.inputs))
    buffers = [*op.outer_mitsot(node.inputs), *op.outer_sitsot(node.inputs)]
    # A buffer is an empty array whose start has been set to the initial taps.
    initial = [
        buffer.owner.inputs[1][i]
        for buffer, history in zip(buffers, step.histories, strict=True)
        for i in range(len(history))
    ]
    if sequences and not _is_shortest_length(n_steps, sequences):
        checked = initial or sequences  # An initial value is small, and so needs no fusing.
        checked[0] = _check_steps(checked[0], *(var.shape[0] >= n_steps for var in sequences))

    def as_slice(var: Variable) -> Variable:
        return pt.atleast_Nd(var, n=step.ndim + 1)

    def as_sequence(var: Variable) -> Variable:
        return pt.expand_dims(var, tuple(range(1, step.ndim + 2 - var.ndim)))

    carried = [var for history in step.histories for var in history]
    init, counter = [var.type() for var in carried], pt.empty((n_steps,), "bool")
    operands = {
        **{x: as_sequence(sequences[i]) for x, i in step.elements.items()},
        **{x: as_slice(var) for x, var in step.invariants.items()},
        **dict(zip(init, map(as_slice, initial), strict=True)),
        placeholder("bool"): as_sequence(counter),
    }
    update = [
        var
        for history, result in zip(step.histories, step.results, strict=False)
        for var in (*history[1:], result)
    ]
    roles = [Role.STEP] * len(step.results)
    loop = Recurrence(list(operands), carried, init, update, step.results, roles)
    name = "scan" if op.name == "scan_fn" else op.name
    outputs = AxisLoop.of(loop, 0, step.ndim + 1, False, name).results(*operands.values())
    recurrent = zip(step.histories, outputs, strict=False)
    return [*(_Buffer(len(taps), var) for taps, var in recurrent), *outputs[len(buffers) :]]


def _is_shortest_length(n_steps: Variable, sequences: list[Variable]) -> bool:
    """Whether `scan` took `n_steps` from the sequences, which it has since cut to that length."""
    if not all(var.owner for var in sequences):
        return False
    lengths = (var.owner.inputs[0].shape[0] for var in sequences)
    return equal_computations([n_steps], [reduce(pt.minimum, lengths)])
