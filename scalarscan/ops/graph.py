"""Walk, inline and freeze scalar graphs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from operator import is_
from typing import Any

import numpy as np

from scalarscan._compat import (
    Apply,
    Constant,
    FrozenApply,
    Graph,
    NominalVariable,
    Output,
    Variable,
    ancestors,
    ps,
    toposort,
)
from scalarscan.ops.algebra import is_normal, placeholder, rebuild

type Visit[T] = Callable[[Apply, list[T]], Sequence[T]]


def walk[T](
    graph: Graph, inputs: Sequence[T], visit: Visit[T], literal: Callable[[Constant], T]
) -> list[T]:
    """Evaluate `graph` in any domain: `visit` gives a node's results, `literal` a constant's."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    return _walk(graph.toposort(), values, graph.outputs, visit, literal)


def _walk[T](
    nodes: Iterable[Apply],
    values: dict[Variable, T],
    outputs: Sequence[Variable],
    visit: Visit[T],
    literal: Callable[[Variable], T],
) -> list[T]:
    def read(variables: Sequence[Variable]) -> list[T]:
        return [values[var] if var in values else literal(var) for var in variables]

    for node in nodes:
        for var, value in zip(node.outputs, visit(node, read(node.inputs)), strict=True):
            values.setdefault(var, value)
    return read(outputs)


def inline(graph: Graph, inputs: Sequence[Variable], visit: Visit = rebuild) -> list[Variable]:
    """The outputs of `graph` as expressions of `inputs`."""
    return walk(graph, inputs, visit, lambda var: var)


def substitute(
    outputs: Sequence[Variable], replacements: Mapping[Variable, Variable], visit: Visit = rebuild
) -> list[Variable]:
    """`outputs` in normal form, with some of their ancestors replaced."""
    nodes = toposort(outputs, blockers=replacements)
    return _walk(nodes, dict(replacements), outputs, visit, lambda var: var)


def revisit(
    outputs: Sequence[Variable], inputs: Sequence[Variable], visit: Visit
) -> list[Variable]:
    """`outputs` with `visit` applied to the nodes that compute them from `inputs`."""
    return substitute(outputs, {var: var for var in inputs}, visit)


@cache
def nominal(position: int, dtype: str) -> Variable:
    """The variable that is the input at `position` of every frozen graph."""
    return NominalVariable(position, ps.get_scalar_type(dtype))


def freeze(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Graph:
    """The graph from `inputs`, which need not be leaves, to `outputs`, in normal form."""
    # `Graph.from_io` would intern every node once more, and this is where compile time goes.
    own = tuple(nominal(i, var.dtype) for i, var in enumerate(inputs))
    nodes = tuple(toposort(outputs)) if all(map(is_, inputs, own)) else None
    if nodes is None or not all(map(is_normal, nodes)):
        outputs = substitute(outputs, dict(zip(inputs, own, strict=True)))
        nodes = tuple(toposort(outputs))
    ends = tuple(FrozenApply(Output(i), (var,), ()) for i, var in enumerate(outputs))
    return Graph(own, nodes, ends)


def transform(graph: Graph, visit: Visit) -> Graph:
    """`graph` with each node replaced by what `visit` makes of it."""
    return freeze(graph.inputs, inline(graph, graph.inputs, visit))


def placeholders(like: Iterable[Variable]) -> list[Variable]:
    return [placeholder(var.dtype) for var in like]


def dtypes_of(variables: Iterable[Variable]) -> tuple[str, ...]:
    return tuple(var.dtype for var in variables)


def captured(
    outputs: Sequence[Variable], outside: Collection[Variable], bound: Collection[Variable] = ()
) -> list[Variable]:
    """What `outputs` are computed from: members of `outside`, and leaves other than `bound`."""
    return [
        var
        for var in ancestors(outputs, blockers=outside)
        if (var.owner is None or var in outside)
        and not isinstance(var, Constant)
        and var not in bound
    ]


def dependents(nodes: Iterable[Apply], sources: Iterable[Variable]) -> set[Variable]:
    """`sources`, and all that `nodes`, in topological order, compute from them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def perform(node: Apply, operands: Sequence[Any]) -> list[Any]:
    """The results of `node` on numbers, by its Op's Python implementation."""
    cells: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, operands, cells)
    return [value for [value] in cells]


def interpret(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Evaluate `graph` on numbers with each Op's Python implementation."""
    typed = [np.dtype(var.dtype).type(x) for var, x in zip(graph.inputs, inputs, strict=True)]
    with np.errstate(all="ignore"):
        return walk(graph, typed, perform, lambda var: var.data)
