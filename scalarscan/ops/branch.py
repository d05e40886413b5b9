"""The lazy scalar branch."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from scalarscan._compat import Apply, Constant, Graph, Variable
from scalarscan.ops.algebra import apply, constant, rebuild
from scalarscan.ops.base import BodyOp
from scalarscan.ops.graph import captured, dtypes_of, freeze, interpret, known_with
from scalarscan.ops.primitives import Dtypes


class Branch(BodyOp):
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
        outside: Collection[Variable],
    ) -> list[Variable]:
        """Choose between two lists of expressions, computing lazily all that is not `outside`."""
        if isinstance(pred, Constant):
            return list(if_true if pred.data else if_false)
        args = captured([*if_true, *if_false], outside)
        return apply(cls(freeze(args, if_true), freeze(args, if_false)), pred, *args)

    @classmethod
    def only_if(cls, needed: Variable, node: Apply, inputs: Sequence[Variable]) -> list[Variable]:
        """The outputs of `node` on `inputs` where `needed`; elsewhere zeros, at no cost."""
        zeros = [constant(0, var.dtype) for var in node.outputs]
        return cls.build(needed, rebuild(node, inputs), zeros, known_with(inputs))

    @property
    def arms(self) -> tuple[Graph, Graph]:
        return self.if_true, self.if_false

    @property
    def inner_graphs(self) -> dict[str, Graph]:
        return {"if_true": self.if_true, "if_false": self.if_false}

    def signatures(self, inputs: Dtypes, outputs: Dtypes) -> Iterator[tuple[str, Dtypes, Dtypes]]:
        yield from super().signatures(inputs, outputs)
        for arm in self.arms:
            yield "a body's inputs", dtypes_of(arm.inputs), inputs[1:]
            yield "a body's outputs", dtypes_of(arm.outputs), outputs

    def evaluate(self, *inputs: Any) -> list[Any]:
        pred, *args = inputs
        return interpret(self.if_true if pred else self.if_false, args)


class Unlikely(Branch):
    """A `Branch` whose true arm is so rare that elements are not worth sorting by it."""


def where_unlikely(rare: Variable, exceptional: Variable, usual: Variable) -> Variable:
    """`usual`, except where `rare`; `exceptional` is computed only if some lane needs it."""
    return Unlikely.build(rare, [exceptional], [usual], known_with([rare, usual]))[0]
