"""Compute once for each distinct row of constant data, and weigh it by how often it occurs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable, ps
from scalarscan.kernel.access import Write, is_uniform
from scalarscan.ops.algebra import call, cast, rebuild
from scalarscan.rewrites.kernels import Operands
from scalarscan.rewrites.rows.lengths import MIN_ELEMENTS

#: With a greater share of distinct rows, the weights would cost about what they save.
MAX_DISTINCT_SHARE = 0.7


def merge_equal_rows(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """For a kernel that gives only sums, and whose elements differ only in constant data."""
    access, body = node.op.kernel_for(node.inputs).access, node.op.kernel.body
    columns = [x for x, read in zip(node.inputs, access.reads, strict=True) if not read.is_uniform]
    if access.ndim != 1 or not all(write.is_sum for write in access.writes):
        return None
    if not (columns and all(isinstance(var, Constant) for var in columns)):
        return None
    if (found := _distinct_rows([var.data for var in columns])) is None:
        return None

    operands, (first, counts) = Operands(), found

    def operand(var: Variable, is_table: int) -> Variable:
        if is_table:
            return operands.table(var)
        return operands(var if is_uniform(var) else pt.constant(var.data[first]))

    def weighted(result: Variable, write: Write) -> Variable:
        *target, term = result.owner.inputs if write is Write.SCATTER else [result]
        term = call(ps.mul, term, cast(weight, term.dtype))
        return rebuild(result.owner, [*target, term])[0] if target else term

    scalars = map(operand, node.inputs, (read.table_ndim for read in access.reads))
    body = body.substitute(dict(zip(body.operands, scalars, strict=True)), ())
    weight = operands(pt.constant(counts.astype("float64")))
    body = replace(body, results=list(map(weighted, body.results, body.writes)))
    return operands.apply(body, [*node.op.sources, "EqualRows"], ndim=1).outputs


def _distinct_rows(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """The first position of each distinct row and its count, unless there are too many or one."""
    size = len(columns[0])
    if size < MIN_ELEMENTS:
        return None
    codes = np.zeros(size, "int64")
    for column in sorted(columns, key=lambda column: column.dtype.kind != "f"):
        bits = np.ascontiguousarray(column).view(f"u{column.itemsize}")
        values, digits = np.unique(bits, return_inverse=True)
        if len(values) > MAX_DISTINCT_SHARE * size:
            return None
        found = np.unique(codes * len(values) + digits, True, True, True)
        _, first, codes, counts = found
    order = np.argsort(first)
    is_worthwhile = 1 < len(first) <= MAX_DISTINCT_SHARE * size
    return (first[order], counts[order]) if is_worthwhile else None
