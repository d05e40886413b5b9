"""Lower a loop along an axis to a `Scan` over its slices, in order."""

from collections.abc import Sequence

import pytensor.tensor as pt

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.ops.recurrence import Role, reading
from scalarscan.targets.scan import Tensors, checked_inputs

_ONE = pt.constant(1, dtype="int64")


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    op, loop = node.op, node.op.recurrence
    target = Tensors(fgraph, op.ndim)
    values = dict(zip(loop.operands, checked_inputs(node), strict=True))
    shape = [
        next((var.shape[axis] for var in values.values() if not var.broadcastable[axis]), _ONE)
        for axis in range(op.ndim)
    ]
    row_shape = (*shape[: op.axis], 1, *shape[op.axis + 1 :])

    def evaluate(
        expressions: Sequence[Variable], known: dict[Variable, Variable]
    ) -> list[Variable]:
        graph, reads = reading(expressions, ())
        return target.evaluate(graph, [known[var] for var in reads])

    def as_sequence(var: Variable) -> Variable:
        slices = pt.moveaxis(pt.expand_dims(var, op.axis + 1), op.axis, 0)
        return slices[::-1] if op.reverse else slices

    def from_sequence(slices: Variable) -> Variable:
        slices = slices[::-1] if op.reverse else slices
        slices = slices.reshape((shape[op.axis], *row_shape))
        return pt.moveaxis(slices, 0, op.axis).squeeze(op.axis + 1)

    running = {x: as_sequence(var) for x, var in values.items() if not var.broadcastable[op.axis]}
    fixed = {x: var for x, var in values.items() if x not in running}
    model = pt.zeros(row_shape, "bool")
    init = [pt.second(model, var) for var in evaluate(loop.init, values)]

    elements = [pt.tensor(dtype=var.dtype, shape=var.type.shape[1:]) for var in running.values()]
    state, reads = ([var.type() for var in part] for part in (init, [model, *fixed.values()]))
    inner = dict(zip([*running, *loop.state, None, *fixed], elements + state + reads, strict=True))
    emitted = loop.results_of(Role.STEP, Role.TOTAL)
    outputs = [pt.second(reads[0], y) for y in evaluate([*emitted.values(), *loop.update], inner)]
    n, length = len(emitted), shape[op.axis]
    scanned: list[Variable] = []
    if outputs:
        # After no step, every length of what `Scan` emits is 0. So none may be static.
        size = pt.lscalar()
        flat = [y.ravel()[:size] for y in outputs[:n]]
        scan = target.scan(elements, state, [*reads, size], flat, outputs[n:], op.sources[0])
        inputs = [length, *running.values(), *init, *[length] * n, model, *fixed.values()]
        scanned = scan.make_node(*inputs, model.size.astype("int64")).outputs

    results = dict(zip(emitted, map(from_sequence, scanned[:n]), strict=True))
    ending = loop.results_of(Role.ROW, Role.ELEMENT)
    values.update(zip(loop.state, scanned[n:], strict=True))
    for j, var in zip(ending, evaluate([*ending.values()], values), strict=True):
        results[j] = pt.broadcast_to(var, row_shape if op.roles[j] is Role.ROW else shape)
    return [results[j].sum() if summed else results[j] for j, summed in enumerate(op.summed)]
