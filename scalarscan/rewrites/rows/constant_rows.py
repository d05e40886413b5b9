"""Arrange constant data for a kernel that gives only sums, to which the order of rows is nothing.

Equal rows are computed once, and weighed by how often they occur. Rows are sorted by their indices,
so that neighbours share their look-ups and their entries of a scatter.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Apply, FunctionGraph, Variable, ps
from scalarscan.kernel.access import Write
from scalarscan.ops.algebra import call, cast, rebuild
from scalarscan.ops.graph import captured
from scalarscan.ops.tables import AddAt, Lookup
from scalarscan.rewrites.kernels import Operands
from scalarscan.rewrites.rows.distinct import constant_columns, distinct_rows

#: With a greater share of distinct rows, the weights would cost about what they save.
MAX_MERGED_SHARE = 0.7


def arrange_constant_rows(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    kernel = node.op.kernel_for(node.inputs)
    access, body, columns = kernel.access, kernel.body, constant_columns(node)
    is_constant = 0 < len(columns) == sum(not read.is_uniform for read in access.reads)
    if not (is_constant and all(write.is_sum for write in access.writes)):
        return None
    distinct = distinct_rows(columns.values(), MAX_MERGED_SHARE)
    rows = distinct.first if distinct else np.arange(len(next(iter(columns.values()))))
    uses = (each for each in kernel.graph.toposort() if isinstance(each.op, Lookup | AddAt))
    indices = captured([var for use in uses for var in use.op.indices(use.inputs)], ())
    order = _sorting([columns[var][rows] for var in indices if var in columns], len(rows))
    if not distinct and (order == rows).all():
        return None

    operands, sources = Operands(), list(node.op.sources)
    scalars = {
        x: operands(pt.constant(columns[x][rows[order]])) if x in columns else operands.read(*each)
        for x, *each in zip(body.operands, node.inputs, access.reads, strict=True)
    }
    body = body.substitute(scalars, ())
    if distinct:
        weight = operands(pt.constant(distinct.counts[order].astype("float64")))
        pairs = zip(body.results, body.writes, strict=True)
        body = replace(body, results=[_weighted(*pair, weight) for pair in pairs])
        sources.append("EqualRows")
    return operands.apply(body, sources, ndim=1).outputs


def _weighted(result: Variable, write: Write, weight: Variable) -> Variable:
    *target, term = result.owner.inputs if write is Write.SCATTER else [result]
    term = call(ps.mul, term, cast(weight, term.dtype))
    return rebuild(result.owner, [*target, term])[0] if target else term


def _sorting(indices: Sequence[np.ndarray], size: int) -> np.ndarray:
    """The index with the fewest values changes slowest, which leaves long runs for the next."""
    keys = sorted(indices, key=lambda index: len(np.unique(index)), reverse=True)
    return np.lexsort(keys) if keys else np.arange(size)
