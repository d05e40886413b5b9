"""Prepare one scalar expression of a routine for a target that generates code."""

from scalarscan._compat import Graph, Variable
from scalarscan.autodiff.expand import expand, merge_scalar_derivatives
from scalarscan.kernel.body import graph_of
from scalarscan.ops.contract import contract
from scalarscan.passes.hoist import hoist
from scalarscan.passes.prune import prune
from scalarscan.targets.maths import Definitions
from scalarscan.targets.maths.legalize import legalize


def legal_expression(
    expression: Variable, definitions: Definitions
) -> tuple[Graph, list[Variable]]:
    """The graph of `expression` in a target's instructions, and the leaves that it reads."""
    graph, leaves = graph_of(contract([expression]), ())
    return legalize(hoist(prune(expand(merge_scalar_derivatives(graph)))), definitions), leaves
