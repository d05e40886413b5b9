"""Read the tensor graph that a callable built as an elementwise computation."""

from collections.abc import Callable, Container, Iterator, Sequence

import pytensor.tensor as pt
from pytensor.gradient import DisconnectedGrad, ZeroGrad
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from scalarscan._compat import Apply, Constant, OpFromGraph, SymbolicOp, Variable
from scalarscan.frontend.dtypes import Kind, kind_of_literal, signature
from scalarscan.ops.primitives import Dtypes, stop_gradient
from scalarscan.ops.tensors import elemwise


def birth(var: Variable) -> int:
    """The position of `var` among all variables ever created."""
    return int(var.auto_name.removeprefix("auto_"))


def now() -> int:
    return birth(pt.TensorVariable(pt.dscalar, None))


def _only_broadcasts(node: Apply) -> bool:
    return isinstance(node.op, DimShuffle) and node.op.is_left_expand_dims


def is_elementwise_function(op: OpFromGraph) -> bool:
    """Whether `op` can be inlined, as `logaddexp` can. A user's own gradient would be lost."""
    return (isinstance(op, SymbolicOp) or op.pullback_overrides is None) and all(
        isinstance(node.op, Elemwise) or _only_broadcasts(node) for node in op.fgraph.toposort()
    )


def postorder(
    roots: Sequence[Variable],
    operands: Callable[[Variable], Sequence[Variable]],
    done: Container[Variable],
) -> Iterator[Variable]:
    """Yield variables after their `operands`. The caller adds each to `done`."""
    stack = list(reversed(roots))
    while stack:
        if stack[-1] in done:
            stack.pop()
        elif pending := [var for var in operands(stack[-1]) if var not in done]:
            stack += reversed(pending)
        else:
            yield stack.pop()


class Reader:
    """The structure and the kinds of the variables made since the outermost construct began.

    Nested constructs share one, because an inner one must know the true kinds of what it closes
    over before the outer one has finished tracing.
    """

    def __init__(self) -> None:
        self.start = now()
        self._equivalent: dict[Variable, Variable] = {}
        self._kinds: dict[Variable, Kind] = {}
        self.operand_dtypes: dict[Apply, Dtypes] = {}

    def unwrap(self, var: Variable, since: int) -> Variable:
        """`var` without the wrappers made `since` that do nothing to an element."""
        while (node := var.owner) is not None and birth(var) > since:
            if var in self._equivalent:
                var = self._equivalent[var]
            elif _only_broadcasts(node):
                var = node.inputs[0]
            elif isinstance(node.op, ZeroGrad | DisconnectedGrad):
                [self._equivalent[var]] = elemwise(stop_gradient, *node.inputs)
            elif isinstance(node.op, OpFromGraph) and is_elementwise_function(node.op):
                inlined = node.op.fgraph.bind(node.inputs)
                self._equivalent.update(zip(node.outputs, inlined, strict=True))
            else:
                break
        return var

    def operands(self, var: Variable, since: int) -> list[Variable]:
        """The operands of `var` if an `Elemwise` made `since` computes it; otherwise none."""
        if var.owner and isinstance(var.owner.op, Elemwise) and birth(var) > since:
            return [self.unwrap(operand, since) for operand in var.owner.inputs]
        return []

    def kind(self, root: Variable) -> Kind:
        root = self.unwrap(root, self.start)
        for var in postorder([root], lambda var: self.operands(var, self.start), self._kinds):
            if operands := self.operands(var, self.start):
                kinds = [self._kinds[operand] for operand in operands]
                literal = [is_literal(operand, self.start) for operand in operands]
                self.operand_dtypes[var.owner], results = signature(
                    var.owner, operands, kinds, literal
                )
                self._kinds.update(zip(var.owner.outputs, results, strict=True))
            elif is_literal(var, self.start) and not hasattr(var.tag, "weak"):
                self._kinds[var] = kind_of_literal(var)
            else:
                self._kinds[var] = Kind(var.dtype, getattr(var.tag, "weak", False))
        return self._kinds[root]


def is_literal(var: Variable, since: int) -> bool:
    """Whether `var` is a number written in a callable, which nobody can differentiate in."""
    return isinstance(var, Constant) and var.ndim == 0 and birth(var) > since
