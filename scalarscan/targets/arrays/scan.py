"""Lower a kernel to PyTensor's own Ops. An axis becomes a `Scan` over slices, or over a tree."""

from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.kernel.access import Write
from scalarscan.kernel.body import graph_of
from scalarscan.kernel.compile import Part, run_parts
from scalarscan.kernel.description import Kernel
from scalarscan.ops.shapes import Origin, mismatch_message
from scalarscan.ops.tables import unwrapped
from scalarscan.targets.arrays.scan_loops import Tensors, like
from scalarscan.targets.phases import bind, drifts

_ONE = pt.constant(1, dtype="int64")


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    target = Tensors(fgraph, node.op.kernel.access.ndim)

    def run(part: Part[Kernel], inputs: list[Variable]) -> list[Variable]:
        if part.access.axis is None:
            # Every input contributes to the shape of the results, even one that they do not read.
            model = target.fill(target.number(False, "bool"), inputs)
            results = target.evaluate(part.code.terms_and_positions(), inputs)
            outputs = [pt.second(model, var) for var in results]
            for j, i in reversed(part.access.scatters):
                table, position = unwrapped(inputs[i]), outputs.pop()
                sums = table.zeros_like().ravel()[position].inc(outputs[j])
                outputs[j] = sums.reshape(table.shape)
        else:
            outputs = _Rows(target, part.code, inputs, node.op.sources[0]).outputs()
        return [var.sum() if j in part.access.totals else var for j, var in enumerate(outputs)]

    return run_parts(node.op.optimized(node), _checked_inputs(node), run)


def _checked_inputs(node: Apply) -> list[Variable]:
    """Wrap the inputs of a kernel in a check that they broadcast together.

    A `Scan` alone would stop at the end of its shortest sequence.
    """
    operands, matches = node.op.operands(node.inputs), []
    compared: dict[Variable, tuple[str, None]] = {}
    for axis in range(node.op.kernel.access.ndim):
        running = [var for var in operands if not var.broadcastable[axis]]
        if len(running) > 1 and any(var.type.shape[axis] is None for var in running):
            matches += [pt.eq(running[0].shape[axis], var.shape[axis]) for var in running[1:]]
            compared |= {var: (Origin.of(var).label, None) for var in running}
    rule = node.op.kernel.access.shape_rule
    check = CheckAndRaise(ValueError, mismatch_message(compared.values(), rule))
    return [check(var, *matches) if var in compared else var for var in operands]


class _Rows:
    """Runs a kernel along an axis. The state and the `fixed` operands keep it, with length 1."""

    def __init__(self, target: Tensors, kernel: Kernel, inputs: list[Variable], name: str) -> None:
        access = kernel.access
        assert access.axis is not None
        self.target, self.body, self.name = target, kernel.body, name
        self.axis, self.reverse = access.axis, access.reverse
        self.shape = access.shape([tuple(var.shape) for var in inputs], _ONE)
        self.row_shape = access.row_shape(self.shape, 1)
        self.operands = bind(self.body.operands, inputs)
        self.fixed = {x: var for x, var in self.operands.items() if var.broadcastable[self.axis]}
        self.model = pt.zeros(self.row_shape, "bool")
        init = self.evaluate(self.body.init, self.operands)
        self.init = [pt.second(self.model, var) for var in init]

    def outputs(self) -> list[Variable]:
        body, emitted = self.body, self.body.results_of(Write.DENSE, Write.TOTAL)
        if drifts(body.summary) and not emitted:
            results, final = {}, self.in_pairs()
        else:
            steps, final = self.in_order(list(emitted.values()))
            results = dict(zip(emitted, steps, strict=True))
        ending = body.results_of(Write.ROW, Write.SECOND_PASS)
        values = self.evaluate([*ending.values()], self.operands | bind(body.state, final))
        for j, var in zip(ending, values, strict=True):
            shape = self.row_shape if body.writes[j] is Write.ROW else self.shape
            results[j] = pt.broadcast_to(var, shape)
        return [results[j] for j in range(len(results))]

    def evaluate(
        self, expressions: Sequence[Variable], known: Mapping[Variable, Variable]
    ) -> list[Variable]:
        graph, reads = graph_of(expressions, ())
        return self.target.evaluate(graph, [known[var] for var in reads])

    def in_order(self, emitted: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        """Take the steps one by one. Return the tensors of `emitted`, and the final state."""
        body, model, fixed = self.body, self.model, self.fixed
        if not emitted and not body.state:
            return [], []
        running = {x: self._as_sequence(var) for x, var in self.operands.items() if x not in fixed}
        elements = [pt.tensor(dtype=x.dtype, shape=x.type.shape[1:]) for x in running.values()]
        state, reads = like(self.init), like([model, *fixed.values()])
        inner = bind([*running, *body.state, *fixed], elements + state + reads[1:])
        outputs = [pt.second(reads[0], y) for y in self.evaluate([*emitted, *body.update], inner)]
        # Where there are no rows, no step would compute anything.
        n, length = len(emitted), pt.switch(model.size > 0, self.shape[self.axis], 0)
        # A `Scan` of no steps emits an array whose every length is 0. No length of it may therefore
        # be static, so each step's results are flattened and cut to a symbolic `size`.
        size = pt.lscalar()
        flat = [y.ravel()[:size] for y in outputs[:n]]
        scan = self.target.scan(elements, state, [*reads, size], flat, outputs[n:], self.name)
        inputs = [length, *running.values(), *self.init, *[length] * n, model, *fixed.values()]
        scanned = scan.make_node(*map(unwrapped, inputs), model.size.astype("int64")).outputs
        return list(map(self._from_sequence, scanned[:n])), scanned[n:]

    def _as_sequence(self, var: Variable) -> Variable:
        slices = pt.moveaxis(pt.expand_dims(var, self.axis + 1), self.axis, 0)
        return slices[::-1] if self.reverse else slices

    def _from_sequence(self, slices: Variable) -> Variable:
        slices = slices[::-1] if self.reverse else slices
        slices = slices.reshape((self.shape[self.axis], *self.row_shape))
        return pt.moveaxis(slices, 0, self.axis).squeeze(self.axis + 1)

    def in_pairs(self) -> list[Variable]:
        """The final state. Each step of the `Scan` halves the rows, by combining neighbours."""
        summary, axis, length = self.body.summary, self.axis, self.shape[self.axis]

        def cut(var: Variable, *bounds: Variable | int | None) -> Variable:
            return var[(*[slice(None)] * axis, slice(*bounds))]

        def spread(values: list[Variable], model: Variable) -> list[Variable]:
            return [pt.second(model, var) for var in values]

        whole = pt.zeros(self.shape, "bool")
        lifted = spread(self.evaluate(summary.lifted, self.operands), whole)
        lifted = [cut(var, None, None, -1) for var in lifted] if self.reverse else lifted
        shrinking = [*self.model.type.shape[:axis], None, *self.model.type.shape[axis + 1 :]]
        runs = [pt.tensor(dtype=var.dtype, shape=shrinking) for var in lifted]
        reads, paired = like(self.fixed.values()), runs[0].shape[axis] // 2 * 2
        earlier, later = ([cut(var, start, paired, 2) for var in runs] for start in (0, 1))
        inner = bind([*summary.earlier, *summary.later, *self.fixed], earlier + later + reads)
        pairs = zip(spread(self.evaluate(summary.combined, inner), later[0]), runs, strict=True)
        halved = [pt.join(axis, both, cut(var, paired, None)) for both, var in pairs]
        scan = self.target.scan([], runs, reads, [], halved, self.name)
        levels = (length > 2 ** np.arange(63)).sum()
        total = scan.make_node(levels, *lifted, *map(unwrapped, self.fixed.values())).outputs

        bound = bind([*self.body.state, *summary.later], self.init + total)
        after = spread(self.evaluate(summary.applied, self.fixed | bound), total[0])
        # An empty row has no summary, and so ends in its first state.
        states = (pt.join(axis, *pair) for pair in zip(after, self.init, strict=True))
        return [pt.specify_broadcastable(cut(var, 1), axis) for var in states]
