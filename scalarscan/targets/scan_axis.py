"""Lower a loop along an axis to a `Scan` over its slices, or over the levels of a tree."""

from collections import ChainMap
from collections.abc import Iterable, Sequence

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.ops.recurrence import Role, reading
from scalarscan.targets.scan import Tensors, checked_inputs
from scalarscan.targets.stages import drifts

type Bindings = dict[Variable, Variable]

_ONE = pt.constant(1, dtype="int64")


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    op, loop, rows = node.op, node.op.recurrence, _Rows(fgraph, node)
    emitted = loop.results_of(Role.STEP, Role.TOTAL)
    if drifts(loop.summary) and not emitted:
        results, final = {}, rows.in_pairs()
    else:
        steps, final = rows.in_order(list(emitted.values()))
        results = dict(zip(emitted, steps, strict=True))

    ending = loop.results_of(Role.ROW, Role.ELEMENT)
    values = rows.evaluate([*ending.values()], rows.operands, _bind(loop.state, final))
    for j, var in zip(ending, values, strict=True):
        results[j] = pt.broadcast_to(var, rows.row_shape if op.roles[j] is Role.ROW else rows.shape)
    return [results[j].sum() if summed else results[j] for j, summed in enumerate(op.summed)]


class _Rows:
    """The tensors of one node. The state and the `fixed` operands keep the axis, with length 1."""

    def __init__(self, fgraph: FunctionGraph, node: Apply) -> None:
        self.op, self.loop, self.axis = node.op, node.op.recurrence, node.op.axis
        self.target = Tensors(fgraph, node.op.ndim)
        inputs = checked_inputs(node)
        self.shape = shape = [
            next((var.shape[axis] for var in inputs if not var.broadcastable[axis]), _ONE)
            for axis in range(node.op.ndim)
        ]
        self.row_shape = (*shape[: self.axis], 1, *shape[self.axis + 1 :])
        self.operands = _bind(self.loop.operands, inputs)
        self.fixed = {x: var for x, var in self.operands.items() if var.broadcastable[self.axis]}
        self.model = pt.zeros(self.row_shape, "bool")
        init = self.evaluate(self.loop.init, self.operands)
        self.init = [pt.second(self.model, var) for var in init]

    def evaluate(self, expressions: Sequence[Variable], *bindings: Bindings) -> list[Variable]:
        graph, reads = reading(expressions, ())
        known = ChainMap(*bindings)
        return self.target.evaluate(graph, [known[var] for var in reads])

    def in_order(self, emitted: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        """The tensors of `emitted`, and the final state."""
        loop, model, fixed = self.loop, self.model, self.fixed
        if not emitted and not loop.state:
            return [], []
        running = {x: self._as_sequence(var) for x, var in self.operands.items() if x not in fixed}
        elements = [pt.tensor(dtype=x.dtype, shape=x.type.shape[1:]) for x in running.values()]
        state, reads = _like(self.init), _like([model, *fixed.values()])
        inner = _bind([*running, *loop.state, *fixed], elements + state + reads[1:])
        outputs = [pt.second(reads[0], y) for y in self.evaluate([*emitted, *loop.update], inner)]
        n, length = len(emitted), self.shape[self.axis]
        # After no step, every length of what `Scan` emits is 0. So none may be static.
        size = pt.lscalar()
        flat = [y.ravel()[:size] for y in outputs[:n]]
        name = self.op.sources[0]
        scan = self.target.scan(elements, state, [*reads, size], flat, outputs[n:], name)
        inputs = [length, *running.values(), *self.init, *[length] * n, model, *fixed.values()]
        scanned = scan.make_node(*inputs, model.size.astype("int64")).outputs
        return list(map(self._from_sequence, scanned[:n])), scanned[n:]

    def _as_sequence(self, var: Variable) -> Variable:
        slices = pt.moveaxis(pt.expand_dims(var, self.axis + 1), self.axis, 0)
        return slices[::-1] if self.op.reverse else slices

    def _from_sequence(self, slices: Variable) -> Variable:
        slices = slices[::-1] if self.op.reverse else slices
        slices = slices.reshape((self.shape[self.axis], *self.row_shape))
        return pt.moveaxis(slices, 0, self.axis).squeeze(self.axis + 1)

    def in_pairs(self) -> list[Variable]:
        """The final state. Each step of the `Scan` halves the rows, by combining neighbours."""
        summary, axis, length = self.loop.summary, self.axis, self.shape[self.axis]

        def part(var: Variable, *bounds: Variable | int | None) -> Variable:
            return var[(*[slice(None)] * axis, slice(*bounds))]

        def spread(values: list[Variable], model: Variable) -> list[Variable]:
            return [pt.second(model, var) for var in values]

        whole = pt.zeros(self.shape, "bool")
        lifted = spread(self.evaluate(summary.lifted, self.operands), whole)
        lifted = [part(var, None, None, -1) for var in lifted] if self.op.reverse else lifted
        shrinking = [*self.model.type.shape[:axis], None, *self.model.type.shape[axis + 1 :]]
        runs = [pt.tensor(dtype=var.dtype, shape=shrinking) for var in lifted]
        reads, paired = _like(self.fixed.values()), runs[0].shape[axis] // 2 * 2
        earlier, later = ([part(var, start, paired, 2) for var in runs] for start in (0, 1))
        inner = _bind([*summary.earlier, *summary.later, *self.fixed], earlier + later + reads)
        pairs = zip(spread(self.evaluate(summary.combined, inner), later[0]), runs, strict=True)
        halved = [pt.join(axis, both, part(var, paired, None)) for both, var in pairs]
        scan = self.target.scan([], runs, reads, [], halved, self.op.sources[0])
        levels = (length > 2 ** np.arange(63)).sum()
        total = scan.make_node(levels, *lifted, *self.fixed.values()).outputs

        bound = _bind([*self.loop.state, *summary.later], self.init + total)
        after = spread(self.evaluate(summary.applied, bound, self.fixed), total[0])
        # An empty row has no summary, and so ends in its first state.
        states = (pt.join(axis, *pair) for pair in zip(after, self.init, strict=True))
        return [pt.specify_broadcastable(part(var, 1), axis) for var in states]


def _bind(variables: Sequence[Variable], tensors: Sequence[Variable]) -> Bindings:
    return dict(zip(variables, tensors, strict=True))


def _like(tensors: Iterable[Variable]) -> list[Variable]:
    return [var.type() for var in tensors]
