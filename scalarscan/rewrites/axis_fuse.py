"""Fuse the elementwise work before and after a loop along an axis into its kernel."""

from collections.abc import Sequence
from dataclasses import replace

from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor import expand_dims
from pytensor.tensor.elemwise import DimShuffle

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.cost import cost, op_cost
from scalarscan.ops.graph import captured
from scalarscan.ops.kernel import Kernel
from scalarscan.ops.recurrence import Recurrence, Role
from scalarscan.rewrites.axis import apply_kernel
from scalarscan.rewrites.fuse import is_fusable, is_total_sum
from scalarscan.rewrites.kernels import (
    is_open_axis_kernel,
    is_open_kernel,
    replace_all,
    scalar_results,
    source_names,
)

#: A costlier producer is stored, if both passes over the row would compute it.
MAX_REPEATED_COST = 60


@graph_rewriter
def fuse_into_axis_kernels(fgraph: FunctionGraph) -> None:
    if not any(map(is_open_axis_kernel, fgraph.apply_nodes)):
        return
    for node in filter(is_open_axis_kernel, fgraph.toposort()):
        if node in fgraph.apply_nodes:
            fusion = _Fusion(fgraph, node)
            fusion.absorb_consumers()
            fusion.absorb_producers()
            replace_all(fgraph, fusion.replacements())


class _Fusion:
    """An axis kernel that grows over its neighbours."""

    def __init__(self, fgraph: FunctionGraph, node: Apply) -> None:
        self.fgraph, self.node, self.op = fgraph, node, node.op
        self.loop: Recurrence = node.op.recurrence
        self.inputs: list[Variable] = list(node.inputs)
        self.members = {node}
        self.names: list[str] = []
        #: The tensors that the members compute. One for each row may have lost the axis.
        self.results = {
            var: (value, role)
            for var, value, role in zip(
                node.outputs, self.loop.results, self.loop.roles, strict=True
            )
        }
        self.pattern = tuple(length == 1 for length in self.op.static_shape(node.inputs))
        self.row_pattern = (*self.pattern[: self.op.axis], True, *self.pattern[self.op.axis + 1 :])

    def absorb_consumers(self) -> None:
        later = set(self.node.outputs)  # What cannot be an input, as it comes from the kernel.
        for node in self.fgraph.toposort():
            if reads := later.intersection(node.inputs):
                later.update(node.outputs)
                if reads <= self.results.keys() and (results := self._consumed(node, reads)):
                    self.members.add(node)
                    self.results.update(zip(node.outputs, results, strict=True))
        self.results = {var: each for var, each in self.results.items() if self._is_exposed(var)}
        values, roles = zip(*self.results.values(), strict=True)
        self.loop = replace(self.loop, results=values, roles=roles)

    def _consumed(self, node: Apply, reads: set[Variable]) -> list[tuple[Variable, Role]] | None:
        """The results of `node` inside the kernel, if it can join."""
        roles = {self.results[var][1] for var in reads}
        first = self.results.get(node.inputs[0])
        if first and roles == {Role.STEP} and is_total_sum(node):
            self.names.append("Sum")
            return [(first[0], Role.TOTAL)]
        if first and roles == {Role.ROW} and self._only_toggles_axis(node):
            return [first]
        if not _is_elementwise(node) or Role.TOTAL in roles:
            return None

        pattern = _pattern(node)
        if lacks_axis := len(pattern) < self.op.ndim:
            pattern = (*pattern[: self.op.axis], True, *pattern[self.op.axis :])
        summed = getattr(node.op, "summed", [False] * len(node.outputs))
        if roles == {Role.STEP} and pattern == self.pattern:
            role = Role.STEP
        elif Role.STEP in roles or any(summed):
            return None
        elif roles == {Role.ROW} and pattern == self.row_pattern:
            role = Role.ROW
        elif pattern == self.pattern and self._suits_second_pass(node, roles):
            role = Role.ELEMENT
        else:
            return None

        operands = [
            self.results[var][0]
            if var in reads
            else self._operand(expand_dims(var, self.op.axis) if lacks_axis else var)
            for var in node.inputs
        ]
        self.names += source_names(node)
        values = scalar_results(node, operands)
        return [(x, Role.TOTAL if total else role) for x, total in zip(values, summed, strict=True)]

    def _suits_second_pass(self, node: Apply, roles: set[Role]) -> bool:
        """A row's result broadcasts against any length, so `node` must provably have the row's."""
        if Role.STEP in self.op.roles:
            return False
        axis = self.op.axis
        ours, theirs = (_same_length(each.inputs, axis) for each in (self.node, node))
        known = [{var.type.shape[axis] for var in each} - {None} for each in (ours, theirs)]
        return Role.ELEMENT in roles or bool(ours & theirs or known[0] & known[1])

    def _only_toggles_axis(self, node: Apply) -> bool:
        if not isinstance(node.op, DimShuffle):
            return False
        order = list(node.op.new_order)
        if node.inputs[0].ndim == self.op.ndim:
            return order == [axis for axis in range(self.op.ndim) if axis != self.op.axis]
        rest = list(range(self.op.ndim - 1))
        return order == [*rest[: self.op.axis], "x", *rest[self.op.axis :]]

    def _is_exposed(self, var: Variable) -> bool:
        return any(client not in self.members for client, _ in self.fgraph.clients[var])

    def _operand(self, var: Variable) -> Variable:
        self.inputs.append(var)
        self.loop = replace(self.loop, operands=[*self.loop.operands, placeholder(var.dtype)])
        return self.loop.operands[-1]

    def absorb_producers(self) -> None:
        for node in reversed(self.fgraph.toposort()):
            if node not in self.members and self._can_produce(node):
                self.members.add(node)
                self.names[:0] = source_names(node)
                values = scalar_results(node, list(map(self._operand, node.inputs)))
                produced = dict(zip(node.outputs, values, strict=True))
                pairs = list(zip(self.loop.operands, self.inputs, strict=True))
                replacements = {x: produced[var] for x, var in pairs if var in produced}
                self.inputs = [var for var in self.inputs if var not in produced]
                operands = [x for x, var in pairs if var not in produced]
                self.loop = self.loop.substitute(replacements, operands)

    def _can_produce(self, node: Apply) -> bool:
        if (
            not _is_elementwise(node)
            or not any(var in node.outputs for var in self.inputs)
            or any(getattr(node.op, "summed", ()))
            or _pattern(node) != self.pattern
            or any(map(self._is_exposed, node.outputs))
        ):
            return False
        second_pass = captured(list(self.loop.results_of(Role.ELEMENT).values()), ())
        pairs = zip(self.loop.operands, self.inputs, strict=True)
        is_repeated = any(var in node.outputs and x in second_pass for x, var in pairs)
        return not is_repeated or _cost(node) <= MAX_REPEATED_COST

    def replacements(self) -> dict[Variable, Variable]:
        tensors = dict(zip(self.loop.operands, self.inputs, strict=True))
        outputs = apply_kernel(self.op, self.loop, tensors, self.names).outputs
        pairs = zip(self.results, outputs, strict=True)
        return {old: self._with_ndim(new, old.ndim) for old, new in pairs}

    def _with_ndim(self, output: Variable, ndim: int) -> Variable:
        """What is replaced may be a sum that kept its axes, or a row's result that lost one."""
        if output.ndim < ndim:
            return output.dimshuffle(["x"] * ndim)
        return output.squeeze(self.op.axis) if output.ndim > ndim else output


def _is_elementwise(node: Apply) -> bool:
    return is_fusable(node) or is_open_kernel(node)


def _same_length(variables: Sequence[Variable], axis: int) -> set[Variable]:
    """Those of `variables` and of their elementwise ancestors that run along `axis`."""
    found, pending = set(), list(variables)
    while pending:
        if (var := pending.pop()) not in found and not var.type.broadcastable[axis]:
            found.add(var)
            if var.owner and _is_elementwise(var.owner):
                pending += var.owner.inputs
    return found


def _pattern(node: Apply) -> tuple[bool, ...]:
    patterns = (var.type.broadcastable for var in node.inputs)
    return tuple(map(all, zip(*patterns, strict=True)))


def _cost(node: Apply) -> int:
    return cost(node.op.fgraph) if isinstance(node.op, Kernel) else op_cost(node.op.scalar_op)
