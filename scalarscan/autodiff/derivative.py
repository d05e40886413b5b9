"""The Op that stands for partial derivatives until they are all known."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import singledispatch
from typing import Any

from scalarscan._compat import Apply, Graph, Variable, ps
from scalarscan.autodiff.orders import Order, ascending, plus
from scalarscan.ops.algebra import apply
from scalarscan.ops.base import BodyOp
from scalarscan.ops.graph import interpret
from scalarscan.ops.primitives import Primitive, is_float

#: One derivative of one output of an Op.
type Slot = tuple[Order, int]


class Derivative(BodyOp):
    """Partial derivatives of `base` at its inputs: one output for each order and float output.

    The order ``()`` stands for the value, and has an output for every output of `base`.
    """

    __props__ = ("base", "orders")

    def __init__(self, base: BodyOp, orders: Iterable[Order]) -> None:
        self.base = base
        self.orders = ascending(orders)
        self.slots: list[Slot] = [
            (order, j)
            for order in self.orders
            for j, dtype in enumerate(base.output_dtypes)
            if not order or is_float(dtype)
        ]
        labels = ("".join(f"d{i}" for i in order) or "value" for order in self.orders)
        name = f"{base}{{{', '.join(labels)}}}"
        super().__init__(base.input_dtypes, [base.output_dtypes[j] for _, j in self.slots], name)

    @classmethod
    def of(cls, op: BodyOp) -> "Derivative":
        """`op` as a `Derivative` with the same outputs."""
        return op if isinstance(op, cls) else cls(op, [()])

    @property
    def inner_graphs(self) -> Any:
        return self.base.inner_graphs

    def evaluate(self, *inputs: Any) -> list[Any]:
        return interpret(definition(self), inputs)


@singledispatch
def definition(op: BodyOp) -> Graph:
    """The hook through which `expand`, which is written in terms of `Derivative`, defines it."""
    raise NotImplementedError(f"No definition is registered for {op}")


class Undefined(Primitive):
    """Marks a derivative that does not exist, which is an error only if something uses it."""

    __props__ = ("reason",)
    nin = 1

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__()


def partials_in(op: BodyOp, direction: int, inputs: Sequence[Variable]) -> list[Variable | None]:
    """The derivative of each output of `op` in one input; None for outputs that are not floats."""
    known = Derivative.of(op)
    found: dict[Slot, Variable] = {}
    if any(map(is_float, op.output_dtypes)):
        for order in known.orders:
            higher = Derivative(known.base, [plus(order, direction)])
            for (_, j), var in zip(higher.slots, apply(higher, *inputs), strict=True):
                found[order, j] = var
    return [found.get(slot) for slot in known.slots]


def group_derivatives(
    nodes: Iterable[Apply],
) -> Iterator[tuple[Derivative, dict[Apply, list[int]]]]:
    """Find the nodes, scalar or `Elemwise`, that are derivatives of one Op at the same inputs.

    Yields an Op that computes them all, and for each node the positions of its outputs in it.
    """
    groups: defaultdict[Any, dict[Apply, Derivative]] = defaultdict(dict)
    for node in nodes:
        op: ps.ScalarOp = getattr(node.op, "scalar_op", node.op)
        if isinstance(op, BodyOp):
            member = Derivative.of(op)
            inputs = tuple(v.signature() if hasattr(v, "signature") else v for v in node.inputs)
            groups[member.base, inputs][node] = member
    for (base, _), members in groups.items():
        if len(members) > 1:
            merged = Derivative(base, (o for member in members.values() for o in member.orders))
            position = {slot: i for i, slot in enumerate(merged.slots)}
            yield merged, {n: [position[slot] for slot in m.slots] for n, m in members.items()}
