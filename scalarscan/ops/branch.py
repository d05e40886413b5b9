"""The lazy scalar branch."""

from collections.abc import Sequence
from typing import Any

from scalarscan._compat import Apply, Constant, Graph, Variable, ancestors
from scalarscan.ops.algebra import apply, constant, rebuild
from scalarscan.ops.graph import captured, dtypes_of, freeze, inline, interpret
from scalarscan.ops.scope import ControlFlow, Scope


class Branch(ControlFlow):
    """``if_true(*args) if pred else if_false(*args)``; the other arm is not evaluated."""

    __props__ = ("if_true", "if_false")

    def __init__(self, if_true: Graph, if_false: Graph) -> None:
        self.if_true, self.if_false = if_true, if_false
        super().__init__(("bool", *dtypes_of(if_true.inputs)), dtypes_of(if_true.outputs), "Branch")

    @classmethod
    def build(
        cls,
        pred: Variable,
        if_true: Sequence[Variable],
        if_false: Sequence[Variable],
        eager: Sequence[Variable] = (),
    ) -> list[Variable]:
        """Choose between two lists of traced expressions.

        All their work is lazy, except that which the values in `eager` need anyway.
        """
        if isinstance(pred, Constant):
            return list(if_true if pred.data else if_false)
        args = captured([*if_true, *if_false], set(ancestors(eager)))
        return apply(cls(freeze(args, if_true), freeze(args, if_false)), pred, *args)

    @classmethod
    def close(cls, control: Variable, scope: Scope, *results: list[Variable]) -> list[Variable]:
        (if_true, if_false), args = scope.close(*results)
        if isinstance(control, Constant):
            return inline(if_true if control.data else if_false, args)
        return apply(cls(if_true, if_false), control, *args)

    @classmethod
    def only_if(
        cls,
        needed: Variable,
        node: Apply,
        inputs: Sequence[Variable],
        wanted: Sequence[Variable] = (),
    ) -> list[Variable]:
        """The outputs of `node` on `inputs` where `needed`; elsewhere zeros, at no cost.

        If some of the outputs of `node` are `wanted`, the others are left out.
        """
        scope = Scope()
        every = rebuild(node, list(map(scope.capture, inputs)))
        outputs = [every[node.outputs.index(var)] for var in wanted] or every
        return cls.close(needed, scope, outputs, [constant(0, var.dtype) for var in outputs])

    @property
    def arms(self) -> tuple[Graph, Graph]:
        return self.if_true, self.if_false

    @property
    def inner_graphs(self) -> dict[str, Graph]:
        return {"if_true": self.if_true, "if_false": self.if_false}

    def evaluate(self, *inputs: Any) -> list[Any]:
        pred, *args = inputs
        return interpret(self.if_true if pred else self.if_false, args)


class Unlikely(Branch):
    """A `Branch` whose true arm is so rare that elements are not worth sorting by it."""


def where_unlikely(rare: Variable, exceptional: Variable, usual: Variable) -> Variable:
    """``exceptional if rare else usual``, with `exceptional` computed only if a lane needs it."""
    return Unlikely.build(rare, [exceptional], [usual], eager=[rare, usual])[0]
