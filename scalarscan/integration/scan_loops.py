"""Build the loop along an axis that does the work of a `Scan`, or say why there is none."""

from collections.abc import Sequence
from contextlib import suppress

import pytensor.tensor as pt
from pytensor.gradient import zero_grad
from pytensor.raise_op import CheckAndRaise

from scalarscan._compat import Apply, Scan, Variable, ancestors
from scalarscan.integration.scan_reasons import LeftAlone
from scalarscan.integration.scan_steps import NotElementwise, ScalarStep
from scalarscan.kernel.access import Write
from scalarscan.kernel.axis_loop import AxisLoop
from scalarscan.kernel.body import Body
from scalarscan.ops.algebra import cast, placeholder
from scalarscan.ops.primitives import is_float
from scalarscan.ops.shapes import ShapeMismatch

#: An elementwise loop carries every value back to the oldest tap, and its time to compile grows
#: with them. With more values that no step reads, a loop over arrays keeps them in a ring buffer.
MAX_UNREAD_VALUES = 32

_check_one_step = CheckAndRaise(
    ValueError, "A sequence of a scan has one element, which is fewer than `n_steps`."
)


def check_options(op: Scan) -> None:
    """Raise unless a kernel can run `op`, and would pay, as far as that shows outside its step."""
    if op.info.n_untraced_sit_sot:
        raise LeftAlone(
            "it has updates or untraced state, such as a random generator; draw the noise "
            "beforehand, and pass it as a sequence"
        )
    if op.truncate_gradient != -1:
        raise LeftAlone("its gradient is truncated; leave out `truncate_gradient`")
    if op.profile:
        raise LeftAlone("it is being profiled; leave out `profile`")
    if op.info.n_mit_mot:
        raise LeftAlone("it is PyTensor's gradient of a scan; differentiate under ss.enable()")


def elementwise_results(node: Apply, initial_values: Sequence[Variable]) -> list[Variable] | None:
    """What the steps of a `Scan` write to each output, or None unless they are elementwise."""
    info = node.op.info
    unread = sum(-min(taps) - len(taps) for taps in info.tap_array)
    if not info.as_while and unread <= MAX_UNREAD_VALUES:
        with suppress(NotElementwise, ShapeMismatch):
            return _along_axis(node, initial_values)
    return None


def _along_axis(node: Apply, initial_values: Sequence[Variable]) -> list[Variable]:
    op = node.op
    step = ScalarStep(node)
    initial = {
        placeholder(rows.dtype): rows[i]
        for rows, history in zip(initial_values, step.histories, strict=True)
        for i in range(len(history))
    }
    sequences = {x: op.outer_seqs(node.inputs)[i] for x, i in step.elements.items()}
    # The counter gives the number of steps, which the other sequences must then have.
    n_steps = node.inputs[0]
    if any(x.type.broadcastable[0] for x in sequences.values()):  # It would be repeated instead.
        n_steps = _check_one_step(n_steps, n_steps <= 1)
    sequences[placeholder("bool")] = counter = pt.empty((n_steps,), "bool")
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
    return AxisLoop.run(loop, list(inputs.values()), 0, False, name)
