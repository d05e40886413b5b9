"""Read the tensor graph that a callable built as an elementwise computation."""

import itertools
import secrets
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import pytensor.tensor as pt
from pytensor.gradient import DisconnectedGrad, ZeroGrad
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from scalarscan._compat import Apply, Constant, OpFromGraph, SymbolicOp, Variable
from scalarscan.frontend.dtypes import Kind, kind_of_literal, signature
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.primitives import Dtypes, stop_gradient

#: Without this memory, each construct in a chain would search the whole chain before it.
_makers: WeakKeyDictionary[Variable, frozenset[int]] = WeakKeyDictionary()


def now() -> int:
    """The number that the next variable would get in its `auto_name`."""
    return next(Variable.__count__)


def made_since(var: Variable, start: int) -> bool:
    return start < int(var.auto_name.removeprefix("auto_")) < now()


def _skip_ahead() -> None:
    """Move to numbers that no unpickled variable has: those keep another process's names."""
    Variable.__count__ = itertools.count(now() + secrets.randbits(48))


def dummy_makers(root: Variable) -> frozenset[int]:
    """The traces whose dummies `root` depends on, each by the time at which it began."""
    for var in postorder([root], lambda var: var.owner.inputs if var.owner else (), _makers):
        own = [var.tag.dummy_of] if hasattr(var.tag, "dummy_of") else []
        inputs = var.owner.inputs if var.owner else ()
        _makers[var] = frozenset(own).union(*(_makers[x] for x in inputs))
    return _makers[root]


def depends_on_dummy(var: Variable) -> bool:
    return bool(dummy_makers(var))


def _only_broadcasts(node: Apply) -> bool:
    return isinstance(node.op, DimShuffle) and node.op.is_left_expand_dims


def _checks_only_parameters(node: Apply) -> bool:
    value, *conditions = node.inputs
    return depends_on_dummy(value) and not any(map(depends_on_dummy, conditions))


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
        _skip_ahead()
        self.start = now()
        self._equivalent: dict[Variable, Variable] = {}
        self._kinds: dict[Variable, Kind] = {}
        self.operand_dtypes: dict[Apply, Dtypes] = {}
        #: Tensors that a callable made, but that are used outside it too.
        self.escaped: set[Variable] = set()

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Keep no reference to what is read meanwhile."""
        caches = [
            (each, len(each)) for each in (self._equivalent, self._kinds, self.operand_dtypes)
        ]
        yield
        for cache, size in caches:
            while len(cache) > size:
                cache.popitem()

    def is_own(self, var: Variable, since: int) -> bool:
        """Whether the node that computes `var` may move inside a construct that began `since`."""
        return var.owner is not None and made_since(var, since) and var not in self.escaped

    def unwrap(self, var: Variable, since: int) -> Variable:
        """`var` without the wrappers made `since` that do nothing to an element."""
        while self.is_own(var, since):
            node = var.owner
            if var in self._equivalent:
                var = self._equivalent[var]
            elif _only_broadcasts(node):
                var = node.inputs[0]
            elif isinstance(node.op, ZeroGrad | DisconnectedGrad):
                [self._equivalent[var]] = elemwise(stop_gradient, *node.inputs)
            elif isinstance(node.op, DimShuffle) and self._can_shuffle_operands(node, since):
                source = node.inputs[0]
                shuffled = [x.dimshuffle(node.op.new_order) for x in source.owner.inputs]
                self._equivalent[var] = source.owner.op.make_node(*shuffled).outputs[source.index]
            elif isinstance(node.op, CheckAndRaise) and _checks_only_parameters(node):
                # The check stays outside, on a zero. PyMC may turn that into -inf, not an error.
                value, *conditions = node.inputs
                verdict = node.op(pt.zeros((), value.dtype), *conditions)
                self._equivalent[var] = pt.switch(pt.eq(verdict, 0), value, verdict)
            elif isinstance(node.op, OpFromGraph) and is_elementwise_function(node.op):
                inlined = node.op.fgraph.bind(node.inputs)
                self._equivalent.update(zip(node.outputs, inlined, strict=True))
            else:
                break
        return var

    def _can_shuffle_operands(self, node: Apply, since: int) -> bool:
        """Whether ``f(x)[:, None]`` is ``f(x[:, None])``, which keeps `f` under the mask."""
        [source] = node.inputs
        return bool(self.operands(source, since)) and not depends_on_dummy(source)

    def operands(self, var: Variable, since: int) -> list[Variable]:
        """The operands of `var` if an `Elemwise` made `since` computes it; otherwise none."""
        if self.is_own(var, since) and isinstance(var.owner.op, Elemwise):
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
    return isinstance(var, Constant) and var.ndim == 0 and made_since(var, since)
