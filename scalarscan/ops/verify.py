"""Check that a scalar graph is well formed, so that a faulty pass fails where it goes wrong."""

from functools import lru_cache

from scalarscan._compat import (
    Apply,
    Constant,
    Graph,
    HasMultipleInnerGraph,
    NominalVariable,
    Variable,
    resolve_dtypes,
)
from scalarscan.ops.algebra import build
from scalarscan.ops.base import BodyOp
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import dtypes_of
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import ELEMENTARY, Chain, NanIf, StopGradient


class MalformedGraphError(Exception):
    """A pass made a graph that breaks the rules of scalar graphs. It is a fault of scalarscan."""


@lru_cache(maxsize=1024)
def verify(graph: Graph, *, expanded: bool = False) -> None:
    """Raise `MalformedGraphError` unless `graph` and every body in it are well formed.

    An `expanded` graph must also hold none of the Ops that `expand` replaces.
    """
    if graph.inputs != tuple(NominalVariable(i, var.type) for i, var in enumerate(graph.inputs)):
        raise MalformedGraphError(f"The inputs {graph.inputs} are not numbered in order.")
    defined = set(graph.inputs)
    for position, node in enumerate(graph.toposort()):
        try:
            _check_defined(node.inputs, defined)
            _check_node(node, expanded)
        except MalformedGraphError as error:
            where = f"node {position}, {node.op}({', '.join(dtypes_of(node.inputs))})"
            raise MalformedGraphError(f"{error}\n  in {where}") from None
        defined.update(node.outputs)
    _check_defined(graph.outputs, defined)


def _check_defined(variables: tuple[Variable, ...], defined: set[Variable]) -> None:
    for var in variables:
        if var not in defined and not isinstance(var, Constant):
            raise MalformedGraphError(f"{var} is neither an input nor computed before its use.")


def _check_node(node: Apply, expanded: bool) -> None:
    op, inputs, outputs = node.op, dtypes_of(node.inputs), dtypes_of(node.outputs)
    is_replaced = isinstance(op, HasMultipleInnerGraph | Chain | NanIf | StopGradient)
    if expanded and is_replaced and not isinstance(op, ScalarLoop | Branch):
        raise MalformedGraphError(f"A {type(op).__name__} is left in an expanded graph.")
    if op.nin not in (-1, len(inputs)) or op.nout != len(outputs):
        raise MalformedGraphError(f"The Op takes {op.nin} operands and gives {op.nout} results.")
    if isinstance(op, BodyOp):
        for what, found, expected in op.signatures(inputs, outputs):
            if found != expected:
                raise MalformedGraphError(f"The dtypes of {what} are {found}, not {expected}.")
        for body in op.inner_graphs.values():
            verify(body, expanded=expanded)
    if tuple(build(op, node.inputs, outputs)) != tuple(node.outputs):
        raise MalformedGraphError("The node is not in normal form.")

    if type(op) in ELEMENTARY and (expected := tuple(resolve_dtypes(op, inputs)[1])) != outputs:
        raise MalformedGraphError(f"The dtypes of the results are {outputs}, not {expected}.")
