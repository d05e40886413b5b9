"""What crosses the boundary of a body, and what must stay inside."""

import math

import pytest

from scalarscan._compat import ps
from scalarscan.autodiff import expand
from scalarscan.ops.algebra import call, constant, placeholder
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import freeze, interpret
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import RaiseIf
from scalarscan.ops.scope import Scope
from scalarscan.ops.verify import verify
from scalarscan.passes.broadcast import split_by_shape
from scalarscan.passes.hoist import hoist
from scalarscan.passes.lazy import Guard, lazy_bodies, lazy_switch
from scalarscan.passes.prune import prune

x, y, n, m = map(placeholder, ["float64", "float64", "int64", "int64"])
ZERO, TWO = constant(0, "float64"), constant(2, "float64")


def total_of(term, n_steps):
    """``n_steps * term``, by a loop that computes `term` in each step."""
    total = placeholder("float64")
    return ScalarLoop.build(n_steps, [ZERO], [total], [total + term], None, "total")[0]


def checked(value):
    return call(RaiseIf("negative"), call(ps.lt, value, ZERO), value)


def count(nodes, kind):
    return sum(isinstance(node.op, kind) for node in nodes)


def hoisted(inputs, outputs):
    graph = hoist(freeze(inputs, outputs))
    verify(graph, expanded=True)
    return graph


def test_a_body_takes_each_value_that_it_reads_once_and_nothing_behind_it():
    scope, negated = Scope(), call(ps.neg, x)
    first, _, again, two = map(scope.capture, [negated, y, negated, TWO])
    [body], operands = scope.close([-first * again * two])
    assert operands == [negated]
    assert interpret(body, [3.0]) == [-18.0]


@pytest.mark.parametrize("distance", [1, 500])
@pytest.mark.parametrize("kind", [ps.Exp, ScalarLoop])
def test_an_arm_reuses_what_its_predicate_needed_however_long_ago(kind, distance):
    shared = far = ps.exp(x) if kind is ps.Exp else total_of(ps.sin(x), n)
    for _ in range(distance):
        far = far + y
    [inner] = Branch.build(call(ps.gt, y, ZERO), [shared * y], [y])
    graph = hoisted([x, y, n], Branch.build(call(ps.gt, far, ZERO), [inner], [x]))
    assert count(nested_nodes(graph), kind) == 1
    expected = math.exp(1) if kind is ps.Exp else 2 * math.sin(1)
    assert interpret(graph, [1.0, 3.0, 2]) == pytest.approx([3 * expected])


def test_an_arm_does_not_reuse_what_only_another_output_needs():
    """A kernel along an axis computes some outputs at other times, and on other states."""
    [lazy] = Branch.build(call(ps.gt, x, ZERO), [checked(x)], [TWO])
    graph = hoisted([x], [checked(x), lazy, checked(x)])
    assert interpret(freeze(graph.inputs, graph.outputs[1:2]), [-1.0]) == [2.0]


def test_invariant_work_leaves_every_loop_but_raises_only_if_they_all_run():
    [inner] = ScalarLoop.build(m, [y], [y], [y + (ps.exp(x) + checked(x))], None, "inner")
    graph = hoisted([x, n, m], ScalarLoop.build(n, [ZERO], [y], [inner], None, "outer"))
    assert count(graph.toposort(), ps.Exp) == count(nested_nodes(graph), ps.Exp) == 1
    loops = [node.op for node in nested_nodes(graph) if isinstance(node.op, ScalarLoop)]
    assert [count(nested_nodes(op.fgraph), RaiseIf) for op in loops] == [0, 0]
    assert interpret(graph, [1.0, 2, 3]) == pytest.approx([6 * (math.e + 1)])
    assert interpret(graph, [-1.0, 0, 3]) == interpret(graph, [-1.0, 2, 0]) == [0.0]
    with pytest.raises(RuntimeError, match="negative"):
        interpret(graph, [-1.0, 1, 1])


def test_work_on_a_broadcast_input_leaves_nested_bodies_unless_it_may_raise():
    loop = total_of(ps.exp(x) * y + checked(x), n)
    graph = freeze([x, y, n], Branch.build(call(ps.gt, y, ZERO), [loop], [y]))
    [part], rest = split_by_shape(graph, [(False, True), (False, False), (False, False)])
    verify(rest, expanded=True)
    assert part.inputs == (0,)
    assert count(nested_nodes(rest), ps.Exp) == 0

    def run(*values):
        return interpret(rest, [*values, *interpret(part.graph, values[:1])])

    assert run(1.0, 3.0, 2) == pytest.approx([2 * (3 * math.e + 1)])
    assert run(-1.0, -3.0, 2) == [-3.0]


def test_a_guard_gives_only_what_is_used_of_a_loop():
    total, term = placeholder("float64"), placeholder("float64")
    loop, _ = ScalarLoop.build(n, [ZERO, x], [total, term], [total + term, term * x], None, "sum")
    graph = lazy_switch(freeze([x, n], [call(ps.switch, call(ps.gt, x, ZERO), loop, TWO)]))
    assert [len(node.outputs) for node in graph.toposort() if isinstance(node.op, Guard)] == [1]
    assert [interpret(graph, [value, 3]) for value in (2.0, -1.0)] == [[14.0], [2.0]]


@pytest.mark.parametrize("transformation", [expand, prune, lazy_bodies, hoist])
def test_a_pass_with_nothing_to_do_returns_an_equal_graph(transformation):
    total = placeholder("float64")
    [loop] = ScalarLoop.build(n, [x], [total], [ps.sin(total) * y], None, "loop")
    graph = freeze([x, y, n], Branch.build(call(ps.gt, y, ZERO), [loop], [x]))
    assert transformation(graph) == graph
