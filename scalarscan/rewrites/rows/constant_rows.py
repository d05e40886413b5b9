"""Arrange constant data for a kernel that gives only sums, to which the order of rows is nothing.

Equal rows are computed once, and weighed by how often they occur. Rows are sorted by their indices,
so that neighbours share their look-ups and their entries of a scatter.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable, ps
from scalarscan.kernel.access import Read, Write
from scalarscan.ops.algebra import call, cast, rebuild
from scalarscan.ops.graph import captured
from scalarscan.ops.tables import AddAt, Lookup
from scalarscan.rewrites.kernels import Operands
from scalarscan.rewrites.rows.lengths import MIN_ELEMENTS

#: With a greater share of distinct rows, the weights would cost about what they save.
MAX_DISTINCT_SHARE = 0.7


def arrange_constant_rows(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    kernel = node.op.kernel_for(node.inputs)
    access, body = kernel.access, kernel.body
    if access.ndim != 1 or not all(write.is_sum for write in access.writes):
        return None
    inputs = list(zip(body.operands, node.inputs, access.reads, strict=True))
    tensors = {scalar: var for scalar, var, read in inputs if not read.is_uniform}
    if not (tensors and all(isinstance(var, Constant) for var in tensors.values())):
        return None
    columns = {scalar: var.data for scalar, var in tensors.items()}
    rows, counts = _distinct_rows(list(columns.values()))
    uses = (each for each in kernel.graph.toposort() if isinstance(each.op, Lookup | AddAt))
    indices = captured([var for use in uses for var in use.op.indices(use.inputs)], ())
    order = _sorting([columns[var][rows] for var in indices if var in columns], len(rows))
    if counts is None and (order == rows).all():
        return None

    operands, sources = Operands(), list(node.op.sources)

    def operand(var: Variable, read: Read) -> Variable:
        if read.table_ndim:
            return operands.table(var)
        return operands(var if read.is_uniform else pt.constant(var.data[rows[order]]))

    body = body.substitute({scalar: operand(var, read) for scalar, var, read in inputs}, ())
    if counts is not None:
        weight = operands(pt.constant(counts[order].astype("float64")))
        pairs = zip(body.results, body.writes, strict=True)
        body = replace(body, results=[_weighted(*pair, weight) for pair in pairs])
        sources.append("EqualRows")
    return operands.apply(body, sources, ndim=1).outputs


def _weighted(result: Variable, write: Write, weight: Variable) -> Variable:
    *target, term = result.owner.inputs if write is Write.SCATTER else [result]
    term = call(ps.mul, term, cast(weight, term.dtype))
    return rebuild(result.owner, [*target, term])[0] if target else term


def _distinct_rows(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """The first position of each distinct row and its count, or if that gains nothing, all rows."""
    size = len(columns[0])
    codes, every_row = np.zeros(size, "int64"), (np.arange(size), None)
    if size < MIN_ELEMENTS:
        return every_row
    # Floats go first, since one column of measurements often settles it.
    for column in sorted(columns, key=lambda column: column.dtype.kind != "f"):
        bits = np.ascontiguousarray(column).view(f"u{column.itemsize}")
        values, digits = np.unique(bits, return_inverse=True)
        if len(values) > MAX_DISTINCT_SHARE * size:
            return every_row
        _, first, codes, counts = np.unique(codes * len(values) + digits, True, True, True)
    return (first, counts) if 1 < len(first) <= MAX_DISTINCT_SHARE * size else every_row


def _sorting(indices: Sequence[np.ndarray], size: int) -> np.ndarray:
    """The index with the fewest values changes slowest, which leaves long runs for the next."""
    keys = sorted(indices, key=lambda index: len(np.unique(index)), reverse=True)
    return np.lexsort(keys) if keys else np.arange(size)
