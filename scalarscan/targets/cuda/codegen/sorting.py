"""The key by which a block sorts its elements, so that the threads of a warp do the same work.

The threads of a warp run every arm that any of them takes, and wait for the longest of their loops.
So each block first evaluates the predicates of the costly branches for a tile of elements, and then
hands out the elements in their order. Within an arm they are in the order of their size, since
operands of like size take a like number of steps. This changes only which thread computes an
element, and not its result.
"""

from collections import Counter
from functools import reduce
from operator import mul, or_

import numpy as np

from scalarscan._compat import Apply, Constant, Graph, Variable, ps, toposort
from scalarscan.ops.algebra import constant, rebuild
from scalarscan.ops.branch import Branch, Unlikely
from scalarscan.ops.cost import cost, is_speculable, op_cost
from scalarscan.ops.graph import dependents, freeze, inline, placeholders
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import is_float
from scalarscan.ops.tables import OutOfRange
from scalarscan.targets.maths.instructions import bits_of, shift_left, shift_right

#: A key has this many bits for the branches, and this many lower ones for the size.
PATH_BITS, SIZE_BITS = 7, 6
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
    #: The floats that each branch around a loop of uneven length takes.
    loop_operands: list[list[Variable]] = []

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
                if _has_uneven_loop(op):
                    floats = (x for x in dict.fromkeys(args) if is_float(x.dtype))
                    loop_operands.append([x for x in floats if _is_foreseeable(x, varying)])
                for inner, condition in zip(op.arms, when, strict=True):
                    explore(inner, args, condition)
            return rebuild(node, operands)

        return inline(arm, operands, visit)

    explore(graph, inputs, constant(True, "bool"))
    heaviest = {pred for pred, _ in weights.most_common(PATH_BITS)}
    key = constant(0, "uint32")
    for pred in filter(heaviest.__contains__, taken):
        key = key + key + ps.cast(reduce(or_, taken[pred]), "uint32")
    if isinstance(key, Constant):
        return None
    # The fewest values that decide a loop say most about it.
    operands = min(filter(None, loop_operands), key=len, default=[constant(0, "float32")])
    return freeze(inputs, [shift_left(key, SIZE_BITS) | _size(operands)])


def _has_uneven_loop(op: ps.ScalarOp) -> bool:
    if isinstance(op, Branch):
        return any(_has_uneven_loop(node.op) for arm in op.arms for node in arm.toposort())
    return isinstance(op, ScalarLoop) and op.is_while


def _size(operands: list[Variable]) -> Variable:
    """The lowest bits of the exponent of the product of `operands`."""
    bits = bits_of(ps.cast(reduce(mul, operands), "float32"))
    return shift_right(bits, np.finfo("float32").nmant) & constant(2**SIZE_BITS - 1, "uint32")


def _is_foreseeable(var: Variable, varying_inputs: set[Variable]) -> bool:
    """Whether `var` differs between elements, and is safe and cheap to compute for any of them."""
    nodes = list(toposort([var]))
    varying = dependents(nodes, varying_inputs)
    total = sum(op_cost(node.op) for node in nodes if node.outputs[0] in varying)
    is_safe = all(is_speculable(node.op) for node in nodes)
    return var in varying and total <= MAX_PREDICATE_COST and is_safe
