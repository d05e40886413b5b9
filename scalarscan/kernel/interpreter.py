"""The meaning of a kernel, in plain Python."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from scalarscan._compat import Variable
from scalarscan.kernel.access import Write
from scalarscan.kernel.body import graph_of
from scalarscan.kernel.description import Kernel
from scalarscan.ops.graph import interpret

type Index = tuple[int, ...]


def interpret_kernel(kernel: Kernel, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    body, access = kernel.body, kernel.access
    shape = access.shape([array.shape for array in inputs], 1)
    row_shape = access.row_shape(shape, 1)
    outputs = [
        np.empty(row_shape if write is Write.ROW else shape, dtype)
        for write, dtype in zip(access.writes, access.dtypes, strict=True)
    ]
    for j, table in access.scatters:
        outputs[j] = np.zeros(inputs[table].shape)
    cached_graph = cache(lambda *expressions: graph_of(expressions, ()))

    def evaluate(expressions: Sequence[Variable], state: Sequence[Any], at: Index) -> list[Any]:
        graph, reads = cached_graph(*expressions)
        values = dict(zip(body.state, state, strict=False))
        for var, read, array in zip(body.operands, access.reads, inputs, strict=True):
            if read.table_ndim:
                values[var] = array
            elif var in reads:
                values[var] = array[tuple(np.minimum(at, np.subtract(array.shape, 1)))]
        return interpret(graph, [values[var] for var in reads])

    def emit(state: Sequence[Any], at: Index, *writes: Write) -> None:
        results = body.results_of(*writes)
        for j, value in zip(results, evaluate([*results.values()], state, at), strict=True):
            outputs[j][at] = value

    for row in np.ndindex(row_shape):
        elements = [row]
        if (axis := access.axis) is not None:
            steps = range(shape[axis])[:: -1 if access.reverse else 1]
            elements = [(*row[:axis], t, *row[axis + 1 :]) for t in steps]
        state = evaluate(body.init, (), row)
        for at in elements:
            emit(state, at, Write.DENSE, Write.TOTAL)
            for j, result in body.results_of(Write.SCATTER).items():
                position, _, term = evaluate(result.owner.inputs, state, at)
                outputs[j].flat[position] += term
            state = evaluate(body.update, state, at)
        emit(state, row, Write.ROW)
        for at in elements:
            emit(state, at, Write.SECOND_PASS)
    for j in access.totals:
        outputs[j] = outputs[j].sum(dtype="float64")
    return list(map(np.asarray, outputs, access.dtypes))
