"""Run a loop that only one arm of a `Switch` needs only for the elements that take that arm."""

from collections.abc import Iterable
from functools import partial, reduce

from scalarscan._compat import Apply, Constant, Graph, Variable, ancestors, ps
from scalarscan.ops.algebra import call, constant, op_of
from scalarscan.ops.branch import Branch
from scalarscan.ops.cost import is_speculable, op_cost
from scalarscan.ops.graph import freeze, substitute, transform
from scalarscan.ops.primitives import Chain
from scalarscan.ops.scope import rebuild_nested
from scalarscan.ops.tables import Lookup

#: A boolean variable and the value that it must have.
type Literal = tuple[Variable, bool]
#: A condition on an element: all the literals of at least one of these sets hold.
type Condition = frozenset[frozenset[Literal]]

ALWAYS: Condition = frozenset({frozenset()})
NEVER: Condition = frozenset()

#: A longer condition is replaced by the literals that all its alternatives share.
MAX_ALTERNATIVES = 4
#: Cheaper Ops are not worth sorting the elements for.
MIN_COST = 100


class Guard(Branch):
    """A `Branch` that `lazy_switch` made, and so leaves alone."""


def lazy_switch(graph: Graph, test_seeds: bool = False) -> Graph:
    """`graph` with each costly node inside a `Branch` on the condition that it is needed.

    With `test_seeds`, a derivative is not needed where its seed turns out to be zero, as it does
    when a constant mask has been folded into the seed.
    """
    while lazier := _guard_one(graph, test_seeds):
        graph = lazier
    return graph


def lazy_bodies(graph: Graph) -> Graph:
    """`lazy_switch` inside the loops and branches of an expanded graph."""

    def visit(node: Apply, inputs: list[Variable]) -> list[Variable]:
        return rebuild_nested(node, inputs, visit, lazy_switch)

    return transform(graph, visit)


def _guard_one(graph: Graph, test_seeds: bool) -> Graph | None:
    unguarded = (node for node in graph.toposort() if not isinstance(node.op, Guard))
    costly = [n for n in unguarded if op_cost(n.op) >= MIN_COST or not is_speculable(n.op)]
    if not costly:
        return None
    demand = _demand(graph, test_seeds)
    for node in costly:
        condition = _either(demand.get(var, NEVER) for var in node.outputs)
        # What is computed from the node cannot decide whether it runs.
        condition = _either(
            frozenset({frozenset(lit for lit in term if not _depends_on(lit[0], node))})
            for term in condition
        )
        if condition != ALWAYS:
            used = [var for var in node.outputs if var in demand]
            guarded = Guard.only_if(_as_variable(condition, graph), node, node.inputs, used)
            replacements = dict(zip(used, guarded, strict=True))
            return freeze(graph.inputs, substitute(graph.outputs, replacements))
    return None


def _depends_on(var: Variable, node: Apply) -> bool:
    return any(ancestor.owner is node for ancestor in ancestors([var]))


def _either(conditions: Iterable[Condition]) -> Condition:
    terms = {term for condition in conditions for term in condition}
    terms = {term for term in terms if not any(other < term for other in terms)}
    for term in terms:
        for var, value in term:  # (c and x) or (c and not x) is c.
            rest = term - {(var, value)}
            if rest | {(var, not value)} in terms:
                return _either([frozenset({*terms, rest})])
    if len(terms) > MAX_ALTERNATIVES:
        return frozenset({frozenset.intersection(*terms)})
    return frozenset(terms)


def _both(a: Condition, b: Condition) -> Condition:
    return _either([frozenset(x | y for x in a for y in b)])


def _holds(var: Variable, value: bool) -> Condition:
    if op_of(var) == ps.invert:
        return _holds(var.owner.inputs[0], not value)
    return frozenset({frozenset({(var, value)})})


def _demand(graph: Graph, test_seeds: bool) -> dict[Variable, Condition]:
    """For each variable, a condition outside which its value does not reach the outputs."""
    nonzero = _nonzero(graph)
    demand = dict.fromkeys(graph.outputs, ALWAYS)
    for node in reversed(graph.toposort()):
        needed = _either(demand.get(var, NEVER) for var in node.outputs)
        limits = [ALWAYS] * len(node.inputs)
        if isinstance(node.op, Lookup) and not node.op.guarded:
            needed = ALWAYS  # It runs for every element, so its indices must all be checked.
        elif isinstance(node.op, ps.Switch):
            limits[1:] = _holds(node.inputs[0], True), _holds(node.inputs[0], False)
        elif isinstance(node.op, Chain):
            seed = node.inputs[0]
            limits[1] = nonzero.get(seed, ALWAYS)
            if test_seeds:
                is_nonzero = call(ps.neq, seed, constant(0, seed.dtype))
                limits[1] = _both(limits[1], _holds(is_nonzero, True))
        for var, limit in zip(node.inputs, limits, strict=True):
            demand[var] = _either([demand.get(var, NEVER), _both(needed, limit)])
    return demand


def _nonzero(graph: Graph) -> dict[Variable, Condition]:
    """For each variable, a condition outside which it is zero or NaN.

    The gradient of a `Switch` is zero in the arm not taken. Following that zero to the seed of a
    `Chain` shows where the derivative of a loop in that arm is not needed.
    """
    found: dict[Variable, Condition] = {}

    def of(var: Variable) -> Condition:
        return NEVER if isinstance(var, Constant) and var.data == 0 else found.get(var, ALWAYS)

    for node in graph.toposort():
        first, *rest = node.inputs or [None]
        match node.op:
            case ps.Switch():
                arms = zip((True, False), rest, strict=True)
                condition = _either(_both(_holds(first, value), of(arm)) for value, arm in arms)
            case ps.Mul() | Chain():
                condition = _both(of(first), of(rest[0]))
            case ps.Add() | ps.Sub():
                condition = _either(map(of, node.inputs))
            case ps.Neg() | ps.TrueDiv():
                condition = of(first)
            case _:
                continue
        found[node.outputs[0]] = condition
    return found


def _as_variable(condition: Condition, graph: Graph) -> Variable:
    """`condition` as a boolean, the same in every process so that caches find the kernel."""
    position = {var: i for i, var in enumerate(ancestors(graph.outputs))}

    def rank(literal: Literal) -> tuple[int, bool, bool]:
        var, value = literal
        is_new = var not in position  # The test of a seed for zero is not yet in the graph.
        return position[var.owner.inputs[0] if is_new else var], is_new, value

    terms = sorted((sorted(term, key=rank) for term in condition), key=lambda t: [*map(rank, t)])
    result = constant(False, "bool")
    for term in terms:
        literals = [var if value else call(ps.invert, var) for var, value in term]
        result = call(ps.or_, result, reduce(partial(call, ps.and_), literals))
    return result
