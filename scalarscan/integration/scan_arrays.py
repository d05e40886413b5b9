"""Build the loop over arrays that does the work of a `Scan` whose step is not elementwise."""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import infer_shape
from pytensor.conditional.op import IfElse
from pytensor.gradient import zero_grad
from pytensor.tensor.basic import infer_static_shape
from pytensor.tensor.shape import Shape, Shape_i

from scalarscan._compat import Apply, Variable, ancestors, toposort
from scalarscan.arrays.builder import Unsupported
from scalarscan.arrays.loop import ArrayLoop, Loop
from scalarscan.arrays.reader import NoRule, routine_of
from scalarscan.arrays.simplify import algebra, simplified
from scalarscan.arrays.unroll import results_of
from scalarscan.integration.scan_reasons import LeftAlone
from scalarscan.ops.primitives import is_float
from scalarscan.ops.tensors import fits
from scalarscan.rewrites.routines import MAX_ORDER

#: Each value back to the oldest tap is copied in every step, unless a ring buffer holds them.
MAX_COPIED_VALUES = 4


def array_results(
    node: Apply, initial_values: Sequence[Variable], *, is_alone: bool
) -> list[Variable]:
    """What the steps of a `Scan` write to each output, given the initial values of its states."""
    op, n_steps = node.op, node.inputs[0]
    outer = list(map(_without_integer_gradient, node.inputs))
    stand_ins = [var.type() for var in op.inner_inputs[: -op.info.n_non_seqs or None]]
    sequences = dict(zip(stand_ins, op.outer_seqs(outer), strict=False))
    given = iter(stand_ins[op.info.n_seqs :])
    histories = [
        _History({offset: next(given) for offset in offsets}, _without_integer_gradient(rows))
        for offsets, rows in zip(op.info.tap_array, initial_values, strict=True)
    ]
    others = op.outer_non_seqs(outer)
    inputs = [*sequences, *(var for history in histories for var in history.taps), *others]
    results = simplified(inputs, op.fgraph.bind(inputs), algebra(fixes_shifts=True))

    emitted = [y.astype(var.dtype) for y, var in zip(results, node.outputs, strict=False)]
    init = {x: value for history in histories for x, value in history.init.items()}
    update = [x for history, y in zip(histories, emitted, strict=False) for x in history.after(y)]
    if op.info.as_while:
        init[pt.scalar(dtype="bool")] = pt.constant(np.False_)
        update.append(results[-1].squeeze().astype("bool"))
    name = op.name.removesuffix("_fn")
    try:
        loop = Loop(name, n_steps, init, update, sequences, emitted, op.info.as_while)
        return list(results_of(loop.node(), is_alone=is_alone).traces)
    except (Unsupported, ValueError) as error:
        raise _left_alone(error) from error


def _without_integer_gradient(var: Variable) -> Variable:
    return var if not fits(var) or is_float(var.dtype) else zero_grad(var)


def check_readable(outputs: Sequence[Variable]) -> None:
    """Raise unless the loops over arrays that compute `outputs` can all be compiled."""
    for node in toposort(outputs):
        try:
            if isinstance(node.op, ArrayLoop):
                routine_of(node.op.alone(node))
        except Unsupported as error:
            raise LeftAlone(f"its gradient {error}, which no kernel does") from error


def why_not_faster(loop: Apply) -> str | None:
    """Why PyTensor may be faster than this `ArrayLoop`, with the shapes that its graph shows."""
    order = routine_of(loop.op.alone(loop)).order
    if order == math.inf:
        _, lengths = infer_static_shape([n for var in loop.inputs for n in _shape(var)])
        known = iter(lengths)
        inputs = [
            var.type.clone(shape=[*islice(known, var.ndim)])() if _shape(var) else var
            for var in loop.inputs
        ]
        order = routine_of(loop.op.alone(loop.op.make_node(*inputs))).order
    if order == math.inf:
        return (
            "its step multiplies or factors matrices whose size is unknown, and BLAS is faster "
            "for large ones; give them a static shape, as with pt.specify_shape"
        )
    if order > MAX_ORDER:
        return f"its step multiplies or factors matrices of order {order}, for which BLAS is faster"
    return None


def decide_lengths(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> bool:
    """Whether the values of `inputs` decide a length of any tensor on the way to `outputs`."""
    tensors = [var for var in ancestors(outputs) if None in getattr(var.type, "shape", ())]
    lengths = [n for shape in infer_shape(tensors, [], []) for n in shape]
    measured = [n for n in ancestors(lengths) if isinstance(n.owner_op, Shape | Shape_i)]
    return not set(inputs).isdisjoint(ancestors(lengths, measured))


def _shape(var: Variable) -> tuple[Variable, ...]:
    return tuple(var.shape) if var.ndim else ()


def _left_alone(error: Exception) -> LeftAlone:
    if isinstance(error, NoRule) and isinstance(error.op, IfElse):
        return LeftAlone("its step uses `ifelse`; use pt.switch, or ss.cond for lazy arms")
    if isinstance(error, Unsupported):
        return LeftAlone(
            f"its step {error}, which no kernel does; do that before or after the scan"
        )
    return LeftAlone(
        "the static lengths of its inputs do not match; give each sequence a row for each step"
    )


class _History:
    """The members of the state that hold the earlier values of one recurrent output."""

    def __init__(self, taps: dict[int, Variable], rows: Variable) -> None:
        depth, model = -min(taps), next(iter(taps.values()))
        if depth - len(taps) <= MAX_COPIED_VALUES:
            self._ring = None
            members = [model.type() for _ in range(depth)]
            self.init = {var: rows[i] for i, var in enumerate(members)}
            self.taps = [members[offset] for offset in taps]
        else:
            self._ring = ring, oldest = (
                model.type.clone(shape=(depth, *model.type.shape))(),
                pt.lscalar(),
            )
            self.init = {ring: rows, oldest: pt.constant(0, dtype="int64")}
            self.taps = [ring[oldest + offset] for offset in taps]

    def after(self, newest: Variable) -> list[Variable]:
        if self._ring is None:
            return [*list(self.init)[1:], newest]
        ring, oldest = self._ring
        following = pt.switch(pt.eq(oldest + 1, ring.type.shape[0]), 0, oldest + 1)
        return [ring[oldest].set(newest), following]
