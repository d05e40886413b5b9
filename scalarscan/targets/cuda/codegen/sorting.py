"""The key by which a block sorts its elements, so that the threads of a warp do the same work.

The threads of a warp run every arm that any of them takes. So each block first evaluates the
predicates of the costly branches for a tile of elements, and then hands out the elements sorted by
those predicates. This changes only which thread computes an element, and not its result.
"""

from collections import Counter
from functools import reduce
from operator import or_

from scalarscan._compat import Apply, Constant, Graph, Variable, ps, toposort
from scalarscan.ops.algebra import constant, rebuild
from scalarscan.ops.branch import Branch, Unlikely
from scalarscan.ops.cost import cost, is_speculable, op_cost
from scalarscan.ops.graph import dependents, freeze, inline, placeholders
from scalarscan.ops.tables import OutOfRange

KEY_BITS = 7
#: For a branch of fewer multiplications than this, sorting costs more than running both arms.
MIN_BRANCH_COST = 100
#: A predicate is computed twice, for the key and for its branch, so it must cost less than this.
MAX_PREDICATE_COST = 150


def sorting_key(graph: Graph, inputs_vary: tuple[bool, ...]) -> Graph | None:
    """A graph from the same inputs to an integer, with a bit for each branch that is worth one.

    Outer branches have the higher bits, which are set for the costlier arm. So arms with no loop
    come first, while the warps are still in step and fetch the same instructions.
    """
    inputs = placeholders(graph.inputs)
    varying = {var for var, varies in zip(inputs, inputs_vary, strict=True) if varies}
    taken: dict[Variable, list[Variable]] = {}
    cheaper: dict[Variable, bool] = {}
    weights: Counter[Variable] = Counter()

    def explore(arm: Graph, operands: list[Variable], reached: Variable) -> list[Variable]:
        def visit(node: Apply, operands: list[Variable]) -> list[Variable]:
            op = node.op
            if isinstance(op, OutOfRange):
                return operands[1:]  # A `Table` is safe at any index, so a key needs no check.
            if isinstance(op, Branch) and not isinstance(op, Unlikely):
                pred, *args = operands
                when = [reached, reached]
                if op_cost(op) >= MIN_BRANCH_COST and _is_foreseeable(pred, varying):
                    when = [reached & pred, reached & ~pred]
                    cheaper_if = cheaper.setdefault(pred, cost(op.if_true) < cost(op.if_false))
                    taken.setdefault(pred, []).append(when[cheaper_if])
                    weights[pred] += op_cost(op)
                for inner, condition in zip(op.arms, when, strict=True):
                    explore(inner, args, condition)
            return rebuild(node, operands)

        return inline(arm, operands, visit)

    explore(graph, inputs, constant(True, "bool"))
    heaviest = {pred for pred, _ in weights.most_common(KEY_BITS)}
    key = constant(0, "uint32")
    for pred in filter(heaviest.__contains__, taken):
        key = key + key + ps.cast(reduce(or_, taken[pred]), "uint32")
    return None if isinstance(key, Constant) else freeze(inputs, [key])


def _is_foreseeable(pred: Variable, varying_inputs: set[Variable]) -> bool:
    """Whether `pred` differs between elements, and is safe and cheap to compute for any of them."""
    nodes = list(toposort([pred]))
    varying = dependents(nodes, varying_inputs)
    total = sum(op_cost(node.op) for node in nodes if node.outputs[0] in varying)
    is_safe = all(is_speculable(node.op) for node in nodes)
    return pred in varying and total <= MAX_PREDICATE_COST and is_safe
