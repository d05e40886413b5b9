"""Find the work on each term of a log-density in a rewritten graph, and say where it runs.

What runs in a kernel is read from the graph. The rewrites' own tests say why the rest does not.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from pytensor.graph.op import Op
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, Join
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import IncSubtensor

from scalarscan._compat import Apply, Constant, FunctionGraph, Scan, Variable, toposort
from scalarscan.arrays.loop import ArrayLoop
from scalarscan.arrays.stacks import Stack, Unstack
from scalarscan.cells.indices import is_gather, is_scatter
from scalarscan.cells.lengths import MAX_SHORT, MIN_ELEMENTS, reduced_axes
from scalarscan.cells.unroller import MAX_CELLS
from scalarscan.integration import state
from scalarscan.integration.scan_reasons import why_left_alone
from scalarscan.ops.graph import dependents
from scalarscan.ops.tensors import is_uniform
from scalarscan.report.function import describe_merged_rows, tensor_nodes
from scalarscan.rewrites.kernels import is_along_axis, is_open, reads_table
from scalarscan.rewrites.routines import suits_routine
from scalarscan.rewrites.rows.worth import (
    MIN_GAIN,
    arithmetic,
    connected_work,
    raises_for_integers,
    worth_kernels,
)

#: Like views, these do no arithmetic, or draw a minibatch, so they are not worth a mention.
_BOOKKEEPING = (Alloc, AllocEmpty, ARange, IncSubtensor, Join, RandomVariable, Shape, Shape_i)


class Terms:
    """The terms of the log-density in `fgraph`, each of which is known by its sum in `totals`."""

    def __init__(self, fgraph: FunctionGraph, totals: Sequence[Variable]) -> None:
        self.fgraph, self.order, self.forward = fgraph, fgraph.toposort(), set(toposort(totals))
        self.paying, self.lengths = worth_kernels(fgraph)
        self.candidates = set().union(*connected_work(fgraph, self.order, self.lengths))

    def describe(self, total: Variable) -> list[str]:
        """Whether the term runs in a kernel, followed by the reasons for what does not."""
        if isinstance(total, Constant):
            return ["a constant, which needs no kernel"]
        work = self._work(total)
        kernels, on_rows = list(filter(_is_kernel, work)), list(filter(self._rows, work))
        scans = (node.op for node in tensor_nodes(work) if isinstance(node.op, Scan))
        reasons = [f"PyTensor runs a scan: {why_left_alone(self.fgraph, op)}" for op in scans]
        outside = [n for n in on_rows if not (is_open(n) or _has_scan(n) or _is_bookkeeping(n))]
        if any(isinstance(node.op, ArrayLoop | Stack | Unstack) for node in work):
            outside = [node for node in outside if not suits_routine(node)]
        if outside and not state.is_active():
            reasons.append("ss.enable() is off: call it before you build and sample the model")
        elif outside:
            reasons += self._why_outside(outside, work)
        elif not (kernels or reasons):
            reasons.append(f"it has too few rows to pay: a kernel needs {MIN_ELEMENTS} or more")
        if not kernels:
            return ["not in a kernel", *dict.fromkeys(reasons)]

        count = "a kernel" if len(kernels) == 1 else f"{len(kernels)} kernels"
        notes = [
            describe_merged_rows(n) for n in work if is_open(n) and "EqualRows" in n.op.sources
        ]
        if self._waits_for_all_rows(on_rows):
            notes.append(
                "it takes a second pass, which waits for a sum or a check over all rows; if that "
                "is yours, as in mu - mu.mean(), take it over the data or the parameters instead"
            )
        return [f"{'partly ' * bool(reasons)}in {count}", *dict.fromkeys([*reasons, *notes])]

    def _work(self, total: Variable) -> list[Apply]:
        """The nodes that compute the term from its tables, and its gradient as far as those."""
        found: set[Apply] = set()
        pending = [total]
        for var in pending:
            if var.owner and var.owner not in found:
                found.add(var.owner)
                pending += [x for x in var.owner.inputs if x not in self._tables(var.owner)]

        # The gradient passes tensors of rows to and from that work. Other terms may do so too.
        others, nodes = self.forward - found, list(found)
        for node in nodes:
            for var in self._rows(node):
                clients = (client for client, _ in self.fgraph.clients[var])
                for end in [var.owner, *clients] if var.owner else ():
                    if not (end in found or end in others) and var in self._rows(end):
                        found.add(end)
                        nodes.append(end)

        # A loop counts wherever it is, even if the rows only look up its results.
        found.update(filter(_is_loop, toposort([total])))
        return list(filter(found.__contains__, self.order))

    def _tables(self, node: Apply) -> list[Variable]:
        """The inputs and outputs of `node` that have an entry for each group, not for each row."""
        if is_open(node):
            read = (var for i, var in enumerate(node.inputs) if reads_table(node, i))
            return [*read, *(node.outputs[j] for j, _ in node.op.kernel.access.scatters)]
        if is_scatter(node):
            return [node.inputs[0], *node.outputs]
        return node.inputs[:1] if is_gather(node) else []

    def _rows(self, node: Apply) -> list[Variable]:
        tables, ends = self._tables(node), (*node.inputs, *node.outputs)
        return [var for var in ends if self.lengths.is_large(var) and var not in tables]

    def _waits_for_all_rows(self, nodes: Sequence[Apply]) -> bool:
        reducing = (node for node in nodes if is_open(node) or isinstance(node.op, CAReduce))
        late = dependents(self.order, (x for n in reducing for x in n.outputs if is_uniform(x)))
        return any(not (_is_bookkeeping(node) or late.isdisjoint(node.inputs)) for node in nodes)

    def _why_outside(self, nodes: Sequence[Apply], work: Sequence[Apply]) -> Iterator[str]:
        """Why PyTensor runs `nodes`, which are part of the `work` on a term."""
        others = [node for node in nodes if not isinstance(_core_op(node), Dot | BatchedDot)]
        rest = [node for node in others if node in self.candidates]
        if foreign := [node for node in others if node not in self.candidates]:
            yield (
                f"PyTensor runs what has no kernel form: {_names(foreign)}; if that is yours, do "
                "it to the data beforehand, or write it with elementwise Ops or scalarscan's loops"
            )
        if len(others) < len(nodes):
            yield "BLAS does a matrix product that is batched or too large to unroll"

        if any(map(raises_for_integers, rest)):
            yield (
                "PyTensor keeps //, % and ** of integers, which may raise, and the work around "
                "them: compute them beforehand, or in floats"
            )
        elif reason := self._costly_on_several_axes(rest):
            yield reason
        elif paying := [node for node in rest if node in self.paying]:
            yield self._why_not_fused(paying)
        elif rest and not (foreign or any(map(_has_scan, work))):
            is_all = len(rest) == len(nodes) and not any(map(is_open, work))
            subject = "it" if is_all else "the rest"
            reason = f"{subject} has so little arithmetic that PyTensor's own loop is as fast"
            yield self._long_reduction(rest) or reason

    def _costly_on_several_axes(self, nodes: Sequence[Apply]) -> str | None:
        """What to say if work among `nodes` would pay, were all but one of its axes short."""
        several = (node for node in nodes if len(self.lengths.long_axes(node.outputs[0])) > 1)
        kept = [node for node in several if node not in self.paying]
        if sum(map(arithmetic, kept)) < MIN_GAIN:
            return None
        shape = self.lengths.shape(max(kept, key=arithmetic).outputs[0])
        costly = [node for node in kept if arithmetic(node) > 1]
        return (
            f"PyTensor runs {_names(costly or kept)} on shape {shape}, where broadcasts and sums "
            f"would cost a kernel much of its gain: {_limit_of_unrolling(None in shape[1:])}"
        )

    def _why_not_fused(self, nodes: Sequence[Apply]) -> str:
        """Why `nodes` are in no kernel, although the work around them pays."""
        tensors = (var for node in nodes for var in self._rows(node))
        if (cells := max(map(self.lengths.n_cells, tensors))) > MAX_CELLS:
            return (
                f"each row has {cells} entries on short axes, and a kernel unrolls at most "
                f"{MAX_CELLS}: a Python loop over one of those axes makes smaller tensors"
            )
        if cells > 1:
            return f"PyTensor does the work on each row's {cells} entries, as it needs them whole"
        reason = f"PyTensor runs light work beside it, which needs no change: {_names(nodes)}"
        return self._long_reduction(nodes) or reason

    def _long_reduction(self, nodes: Sequence[Apply]) -> str | None:
        """What to say if one of `nodes` reduces each row along an axis that is not unrolled."""
        for node in nodes:
            if isinstance(node.op, CAReduce) and self.lengths.is_large(node.outputs[0]):
                shape = self.lengths.shape(node.inputs[0])
                length = max(shape[axis] or math.inf for axis in reduced_axes(node))
                if length <= MAX_SHORT:
                    continue
                axis = f"{length:,} entries" if length < math.inf else "unknown length"
                limit = _limit_of_unrolling(length == math.inf)
                return f"PyTensor runs {_names([node])} along an axis of {axis}: {limit}"
        return None


def _limit_of_unrolling(is_unknown: bool) -> str:
    limit = f"a kernel unrolls only an axis that is known to have at most {MAX_SHORT} entries"
    remedy = "; if yours is that short, declare it, as in pm.Data(..., shape=(None, 4))"
    return limit + remedy * is_unknown


def _core_op(node: Apply) -> Op:
    return node.op.core_op if isinstance(node.op, Blockwise) else node.op


def _is_bookkeeping(node: Apply) -> bool:
    return bool(node.op.view_map) or isinstance(node.op, _BOOKKEEPING)


def _is_kernel(node: Apply) -> bool:
    return is_open(node) or isinstance(_core_op(node), ArrayLoop)


def _is_loop(node: Apply) -> bool:
    return is_along_axis(node) or isinstance(_core_op(node), ArrayLoop) or _has_scan(node)


def _has_scan(node: Apply) -> bool:
    return any(isinstance(inner.op, Scan) for inner in tensor_nodes([node]))


def _names(nodes: Iterable[Apply]) -> str:
    return ", ".join(dict.fromkeys(str(_core_op(node)).partition("{")[0] for node in nodes))
