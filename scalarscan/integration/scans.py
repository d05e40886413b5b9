"""Build a loop along an axis in place of a `pytensor.scan` whose step is elementwise."""

import sys
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import zero_grad
from pytensor.scan.basic import scan

from scalarscan._compat import Apply, Scan, Variable, ancestors
from scalarscan.integration import state
from scalarscan.integration.scan_steps import LeftAlone, ScalarStep
from scalarscan.kernel.access import Write
from scalarscan.kernel.axis_loop import AxisLoop
from scalarscan.kernel.body import Body
from scalarscan.ops.algebra import cast, placeholder
from scalarscan.ops.primitives import is_float
from scalarscan.ops.shapes import CheckRows
from scalarscan.targets.arrays.scan_loops import left_to_pytensor


def _call(self: Scan, *inputs: Variable, **options: Any) -> Any:
    # Rewrites and gradients call a `Scan` too, with other buffers, and need one back.
    if state.is_active() and sys._getframe(1).f_code is scan.__code__:
        try:
            return _as_axis_loop(self.make_node(*inputs))
        except LeftAlone as reason:
            self.name = left_to_pytensor(self.name, str(reason))
    return super(Scan, self).__call__(*inputs, **options)


def install() -> None:
    Scan.__call__ = _call


def uninstall() -> None:
    if vars(Scan).get("__call__") is _call:
        del Scan.__call__


@dataclass
class _Buffer:
    """Stands for an output that starts with its initial taps, which `scan` slices off at once."""

    taps: int
    steps: Variable

    def __getitem__(self, index: slice) -> Variable:
        assert index == slice(self.taps, None), index
        return self.steps


def _initial_values(buffer: Variable, count: int) -> list[Variable]:
    """A buffer is an empty array whose start has been set to the initial values."""
    message = (
        f"An output of scan has a tap of -{count}, so its initial value needs {count} entries "
        "along its first axis, and it has fewer. Give one for each step back, the oldest first."
    )
    given = CheckRows(count, message).of(buffer.owner.inputs[1])
    return [given[i] for i in range(count)]


def _as_axis_loop(node: Apply) -> list[Any]:
    op, step = node.op, ScalarStep(node)
    buffers = [*op.outer_mitsot(node.inputs), *op.outer_sitsot(node.inputs)]
    initial = {
        placeholder(buffer.dtype): var
        for buffer, history in zip(buffers, step.histories, strict=True)
        for var in _initial_values(buffer, len(history))
    }
    sequences = {x: op.outer_seqs(node.inputs)[i] for x, i in step.elements.items()}
    # This one gives the length, which the others must then have.
    sequences[placeholder("bool")] = counter = pt.empty((node.inputs[0],), "bool")
    counter.name = "range(n_steps)"

    carried = [var for history in step.histories for var in history]
    update = [
        var
        for history, result in zip(step.histories, step.results, strict=False)
        for var in (*history[1:], result)
    ]
    writes = [Write.DENSE] * len(step.results)
    loop = Body((), step.results, writes, carried, list(initial), update)

    inputs: dict[Variable, Variable] = {}
    converted, present = {}, set(ancestors(loop.expressions))
    for x, var in (sequences | step.invariants | initial).items():
        new_axes = range(x in sequences, (x in sequences) + step.ndim + 1 - var.ndim)
        forms = {x: var if is_float(x.dtype) else zero_grad(var)}
        # An integer is converted outside, where PyTensor differentiates it as it would in a `Scan`.
        for as_float in (cast(x, dtype) for dtype in ("float32", "float64")):
            if not is_float(x.dtype) and as_float in present:
                converted[as_float] = placeholder(as_float.dtype)
                forms[converted[as_float]] = var.astype(as_float.dtype)
        inputs |= {x: pt.expand_dims(form, tuple(new_axes)) for x, form in forms.items()}

    loop, name = loop.substitute(converted, list(inputs)), op.name.removesuffix("_fn")
    outputs = AxisLoop.run(loop, list(inputs.values()), 0, False, name)
    recurrent = zip(step.histories, outputs, strict=False)
    return [*(_Buffer(len(taps), var) for taps, var in recurrent), *outputs[len(buffers) :]]
