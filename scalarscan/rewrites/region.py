"""Which nodes of a tensor graph can be one kernel, and the kernel that they make."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import mode

from pytensor.tensor import expand_dims
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise

from scalarscan._compat import Apply, FunctionGraph, Variable, ps
from scalarscan.kernel.access import Access, Write, is_uniform
from scalarscan.kernel.body import Body
from scalarscan.ops.cost import cost, op_cost
from scalarscan.ops.primitives import ELEMENTARY, is_float, is_supported
from scalarscan.ops.shapes import Pattern
from scalarscan.ops.tensors import scalar_constant, scalarize
from scalarscan.rewrites.kernels import (
    Operands,
    is_open,
    is_over_elements,
    replace_all,
    source_names,
)

#: A costlier producer is stored, if both passes over a row would compute it.
MAX_REPEATED_COST = 60


def is_fusable(node: Apply) -> bool:
    """Whether `node` is an `Elemwise` that every target implements."""
    return (
        isinstance(node.op, Elemwise)
        and type(node.op.scalar_op) in ELEMENTARY
        and all(is_supported(var.dtype) for var in (*node.inputs, *node.outputs))
    )


class Region:
    """Nodes that can be one kernel with the kernel `seed`, or without one a kernel of scalars."""

    def __init__(self, fgraph: FunctionGraph, order: list[Apply], seed: Apply | None) -> None:
        self.fgraph, self.order, self.seed = fgraph, order, seed
        self.access = seed.op.kernel_for(seed.inputs).access if seed else Access((), (), (), ndim=0)
        self.members: dict[Apply, None] = {}
        #: How the kernel would write each tensor that a member computes.
        self.writes: dict[Variable, Write] = {}

        # Sets of nodes are bits, so that each candidate is tested for a cycle at once.
        self._bit = {node: 1 << i for i, node in enumerate(order)}
        self._ancestors, self._descendants = dict(self._bit), dict(self._bit)
        edges = [(var.owner, node) for node in order for var in node.inputs if var.owner]
        for parent, child in edges:
            self._ancestors[child] |= self._ancestors[parent]
        for parent, child in reversed(edges):
            self._descendants[parent] |= self._descendants[child]
        self._inside = self._above = self._below = 0
        if seed:
            self._add(seed, self.access.writes)

    def consumers(self, node: Apply) -> list[Apply]:
        clients = (client for var in node.outputs for client, _ in self.fgraph.clients[var])
        return [client for client in clients if client in self._bit]

    def neighbours(self, node: Apply) -> list[Apply]:
        return self.consumers(node) + [var.owner for var in node.inputs if var.owner]

    def grow(self, candidates: Callable[[Apply], Iterable[Apply]], taken: set[Apply]) -> None:
        size = 0
        while size < len(self.members):  # A node that is refused may fit once others have joined.
            size, queue = len(self.members), list(self.members)
            for member in queue:
                queue += [n for n in candidates(member) if n not in taken and self.join(n)]

    def join(self, node: Apply) -> bool:
        """Take `node` in if it fits, and say whether it did."""
        between = (self._above | self._ancestors[node]) & (self._below | self._descendants[node])
        if node in self.members or between != self._inside | self._bit[node]:
            return False  # A path that left the region and returned would become a cycle.
        if writes := self._writes_of(node):
            self._add(node, writes)
        return bool(writes)

    def _add(self, node: Apply, writes: Sequence[Write]) -> None:
        self.members[node] = None
        self.writes.update(zip(node.outputs, writes, strict=True))
        self._inside |= self._bit[node]
        self._above |= self._ancestors[node]
        self._below |= self._descendants[node]

    def _writes_of(self, node: Apply) -> Sequence[Write] | None:
        """How the kernel would write the outputs of `node`, or None if it cannot compute them."""
        read = {self.writes[var] for var in node.inputs if var in self.writes}
        if read == {Write.DENSE} and _is_total_sum(node):
            return [Write.TOTAL]
        if read == {Write.ROW} and self._only_toggles_axis(node):
            return [Write.ROW]
        if self.seed is None:
            fits = is_fusable(node) or (read and isinstance(node.op, DimShuffle))
            return [Write.DENSE] if fits and is_uniform(node.outputs[0]) else None
        if not _is_elementwise(node) or Write.TOTAL in read:
            return None

        own = node.op.kernel.access.writes if is_open(node) else [Write.DENSE] * len(node.outputs)
        pattern, full = _pattern(node), self.access.pattern
        if read == {Write.DENSE}:
            return own if pattern == full else None
        if Write.DENSE in read or Write.TOTAL in own:
            return None
        if not read:
            return own if pattern == full and self._can_produce(node) else None
        if len(pattern) < len(full):
            pattern = (*pattern[: self.access.axis], True, *pattern[self.access.axis :])
        if read == {Write.ROW} and pattern == self.access.row_shape(full, True):
            return [Write.ROW] * len(own)
        if pattern == full and self._suits_second_pass(node, read):
            return [Write.SECOND_PASS] * len(own)
        return None

    def _can_produce(self, node: Apply) -> bool:
        """Along an axis, to store a producer's result would rule out a reduction by summaries."""
        if self.access.axis is None:
            return True
        if any(map(self._is_exposed, node.outputs)):
            return False
        price = cost(node.op.kernel.graph) if is_open(node) else op_cost(node.op.scalar_op)
        return price <= MAX_REPEATED_COST or not self._feeds_second_pass(node)

    def _feeds_second_pass(self, producer: Apply) -> bool:
        reached = [producer]
        for node in reached:
            reached += (self.members.keys() & self.consumers(node)) - {self.seed, *reached}
        return any(self.writes[node.outputs[0]] is Write.SECOND_PASS for node in reached[1:])

    def _suits_second_pass(self, node: Apply, read: set[Write]) -> bool:
        """A row's result broadcasts against any length, so `node` must provably have the row's."""
        axis = self.access.axis
        if axis is None or self.seed is None or Write.DENSE in self.access.writes:
            return False
        ours, theirs = (_same_length(each.inputs, axis) for each in (self.seed, node))
        known = [{var.type.shape[axis] for var in each} - {None} for each in (ours, theirs)]
        return Write.SECOND_PASS in read or bool(ours & theirs or known[0] & known[1])

    def _only_toggles_axis(self, node: Apply) -> bool:
        """Whether `node` only drops the kernel's axis from a row's result, or puts it back."""
        if not isinstance(node.op, DimShuffle):
            return False
        order, ndim, axis = list(node.op.new_order), self.access.ndim, self.access.axis
        if node.inputs[0].ndim == ndim:
            return order == [other for other in range(ndim) if other != axis]
        rest = list(range(ndim - 1))
        return order == [*rest[:axis], "x", *rest[axis:]]

    def _is_exposed(self, var: Variable) -> bool:
        return any(client not in self.members for client, _ in self.fgraph.clients[var])

    def fuse(self) -> Apply:
        """Replace the members by one node, and return it."""
        if self.seed is None:  # With the most usual dimensions, the fewest scalars need reshaping.
            self.access = replace(self.access, ndim=mode(var.ndim for var in self.writes))
        access, operands, body = self.access, Operands(), Body((), (), ())
        sources: list[str] = []
        scalars: dict[Variable, Variable] = {}

        def scalar(var: Variable) -> Variable:
            if var not in scalars:
                number = scalar_constant(var)
                scalars[var] = (
                    operands(self._with_ndim(var, access.ndim)) if number is None else number
                )
            return scalars[var]

        for node in filter(self.members.__contains__, self.order):
            results = inputs = list(map(scalar, node.inputs))
            if is_open(node):
                own: Body = node.op.kernel.body
                own = own.substitute(dict(zip(own.operands, inputs, strict=True)), ())
                results = list(own.results)
                if node is self.seed:
                    body = own
            elif isinstance(node.op, Elemwise):
                results = scalarize(node, inputs)
            scalars.update(zip(node.outputs, results, strict=True))
            if not isinstance(node.op, DimShuffle):
                sources += ["Sum"] if isinstance(node.op, CAReduce) else source_names(node)

        exposed = [var for var in scalars if var in self.writes and self._is_exposed(var)]
        exposed.sort(key=lambda var: self.writes[var] is Write.TOTAL)
        results, writes = [scalars[var] for var in exposed], [self.writes[var] for var in exposed]
        body = replace(body, results=results, writes=writes)
        kernel = operands.apply(body, sources, access.ndim, access.axis, access.reverse)
        pairs = zip(exposed, kernel.outputs, strict=True)
        replace_all(self.fgraph, {old: self._with_ndim(new, old.ndim) for old, new in pairs})
        return kernel

    def _with_ndim(self, var: Variable, ndim: int) -> Variable:
        """Add or drop the axes of a scalar or a total, or the kernel's axis of a row's result."""
        if var.ndim == ndim:
            return var
        if is_uniform(var):
            return var.dimshuffle(["x"] * ndim)
        axis = self.access.axis
        return var.squeeze(axis) if var.ndim > ndim else expand_dims(var, axis)


def _is_elementwise(node: Apply) -> bool:
    return is_fusable(node) or is_over_elements(node)


def _is_total_sum(node: Apply) -> bool:
    if not (isinstance(node.op, CAReduce) and isinstance(node.op.scalar_op, ps.Add)):
        return False
    [terms], [total] = node.inputs, node.outputs
    return is_float(terms.dtype) and total.dtype == terms.dtype and is_uniform(total)


def _pattern(node: Apply) -> Pattern:
    if is_open(node):
        return node.op.kernel_for(node.inputs).access.pattern
    return node.outputs[0].type.broadcastable


def _same_length(variables: Sequence[Variable], axis: int) -> set[Variable]:
    """Those of `variables` and of their elementwise ancestors that run along `axis`."""
    found, pending = set(), list(variables)
    while pending:
        if (var := pending.pop()) not in found and not var.type.broadcastable[axis]:
            found.add(var)
            if var.owner and _is_elementwise(var.owner):
                pending += var.owner.inputs
    return found
