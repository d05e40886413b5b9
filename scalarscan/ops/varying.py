"""Which variables differ between elements. The rest are computed once, as scalars."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress

from scalarscan._compat import Apply, Graph, Variable
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import dependents
from scalarscan.ops.loop import ScalarLoop

type Flags = tuple[bool, ...]


def per_element(graph: Graph, inputs_vary: Sequence[bool]) -> set[Variable]:
    """The varying inputs and all that is computed from them, which cannot be done beforehand."""
    return dependents(graph.toposort(), compress(graph.inputs, inputs_vary))


@lru_cache(maxsize=1024)
def _varying_variables(graph: Graph, inputs_vary: Flags) -> frozenset[Variable]:
    varying = set(compress(graph.inputs, inputs_vary))
    for node in graph.toposort():
        flags = _outputs_vary(node, tuple(var in varying for var in node.inputs))
        varying.update(var for var, varies in zip(node.outputs, flags, strict=True) if varies)
    return frozenset(varying)


def results_vary(graph: Graph, inputs_vary: Sequence[bool]) -> list[bool]:
    varying = _varying_variables(graph, tuple(inputs_vary))
    return [var in varying for var in graph.outputs]


def loop_varies(op: ScalarLoop, inputs_vary: Sequence[bool]) -> tuple[list[bool], bool]:
    """Whether each member of the state varies while the loop runs, and whether its length does."""
    n_steps, state, constant = op.split_inputs(inputs_vary)
    while True:
        update, until = op.split_outputs(results_vary(op.fgraph, state + constant))
        widened = [a or b for a, b in zip(state, update, strict=True)]
        if widened == state:
            return state, n_steps or bool(until)
        state = widened


def branch_varies(op: Branch, inputs_vary: Sequence[bool]) -> list[bool]:
    pred, *args = inputs_vary
    first, second = (results_vary(arm, args) for arm in op.arms)
    return [pred or a or b for a, b in zip(first, second, strict=True)]


def _outputs_vary(node: Apply, inputs_vary: Flags) -> list[bool]:
    if isinstance(node.op, ScalarLoop):
        state, length = loop_varies(node.op, inputs_vary)
        return [varies or length for varies in state] + [length] * node.op.is_while
    if isinstance(node.op, Branch):
        return branch_varies(node.op, inputs_vary)
    return [any(inputs_vary)] * len(node.outputs)
