"""Compute costly work on constant data that has few values once for each value, and look it up.

Counts are such data: a NegativeBinomial's ``gammaln(y + alpha)`` has a few dozen values in all.
"""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Apply, FunctionGraph, Variable, toposort
from scalarscan.kernel.access import Write
from scalarscan.kernel.body import Body
from scalarscan.ops.algebra import build
from scalarscan.ops.cost import is_speculable, op_cost
from scalarscan.ops.graph import captured, dependents, substitute
from scalarscan.ops.tables import add_at, lookup
from scalarscan.rewrites.kernels import Operands, is_for_gpu
from scalarscan.rewrites.rows.distinct import constant_columns, distinct_rows

#: With a greater share of distinct values, a second kernel and its look-ups gain too little.
MAX_TABULATED_SHARE = 0.1
#: Cheaper work for each element, in multiplications, costs less than that.
MIN_COST = 30
#: A GPU does about this many multiplications in the time that it takes to launch that kernel.
MIN_SAVING_ON_GPU = 10**8


def tabulate(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    body, reads = node.op.kernel.body, node.op.kernel_for(node.inputs).access.reads
    columns = constant_columns(node)
    if not _costly(node, set(columns)):
        return None
    few = {var for var, data in columns.items() if distinct_rows([data], MAX_TABULATED_SHARE)}
    costly = _costly(node, few)
    leaves = captured(costly, ())
    used = [var for var in leaves if var in few]
    if not (rows := distinct_rows([columns[var] for var in used], MAX_TABULATED_SHARE)):
        return None
    saving = len(rows.codes) * sum(op_cost(each.op) for each in toposort(costly))
    if is_for_gpu(fgraph) and saving < MIN_SAVING_ON_GPU:
        return None

    inputs = dict(zip(body.operands, zip(node.inputs, reads, strict=True), strict=True))

    small = Operands()
    entries = {var: small(pt.constant(columns[var][rows.first])) for var in used}
    entries |= {var: small.read(*inputs[var]) for var in leaves if var not in few}
    writes = [Write.DENSE] * len(costly)
    tables = small.apply(Body((), substitute(costly, entries), writes), ["Tabulate"], 1).outputs

    large = Operands()
    code = large(pt.constant(rows.codes.astype(np.min_scalar_type(len(rows.first)))))
    unread = set(leaves) - set(captured(body.results, costly))
    scalars = {var: large.read(*each) for var, each in inputs.items() if var not in unread}
    for var, table in zip(costly, tables, strict=True):
        [scalars[var]] = build(lookup, [code, large.table(table)], (var.dtype,))
    body = replace(body, results=substitute(body.results, scalars))
    return large.apply(body, [*node.op.sources, "Gather"], 1).outputs


def _costly(kernel: Apply, columns: set[Variable]) -> list[Variable]:
    """The largest costly expressions that differ by element only in `columns`."""
    graph, reads = kernel.op.kernel.graph, kernel.op.kernel_for(kernel.inputs).access.reads
    nodes = graph.toposort()
    varying = {var for var, read in zip(graph.inputs, reads, strict=True) if not read.is_uniform}
    fixed = (each for each in nodes if each.op == add_at or not is_speculable(each.op))
    others = dependents(nodes, [*(varying - columns), *(x for each in fixed for x in each.outputs)])
    candidates = dependents(nodes, columns) - others

    def cost(var: Variable) -> int:
        return sum(op_cost(each.op) for each in toposort([var]) if each.outputs[0] in candidates)

    frontier = captured(graph.outputs, candidates)
    return [var for var in frontier if var in candidates and cost(var) >= MIN_COST]
