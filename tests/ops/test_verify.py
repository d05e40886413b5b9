"""The verifier accepts what the passes make, and names each kind of fault."""

import pytest

from scalarscan._compat import FrozenApply, Graph, NominalVariable, Output, ps, toposort
from scalarscan.autodiff import Derivative, expand
from scalarscan.ops.algebra import apply, call, constant
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import freeze
from scalarscan.ops.loop import Converge, ScalarLoop
from scalarscan.ops.primitives import chain, nan_if, stop_gradient
from scalarscan.ops.subgraph import CustomDerivative, Subgraph
from scalarscan.ops.verify import MalformedGraphError, verify

INPUTS = x, y, flag, narrow, n = tuple(
    NominalVariable(i, ps.get_scalar_type(dtype))
    for i, dtype in enumerate(["float64", "float64", "bool", "float32", "int64"])
)
SINE = freeze([x], [ps.sin(x)])
POSITIVE = freeze([x], [x > 0])


def raw(op, *operands, dtypes=("float64",)):
    """A node as given, which the algebra would have corrected or refused."""
    return FrozenApply(op, operands, tuple(map(ps.get_scalar_type, dtypes))).outputs[0]


def graph_of(output, inputs=INPUTS):
    return Graph(inputs, tuple(toposort([output])), (FrozenApply(Output(0), (output,), ()),))


def loop_with_a_narrower_update():
    return ScalarLoop.build(n, [x], [y], [y.astype("float32")], None, "loop")[0]


FAULTS = {
    "free variable": (lambda: call(ps.add, x, ps.float64("stray")), "stray is neither an input"),
    "free output": (lambda: ps.float64("stray"), "stray is neither an input"),
    "body reads the enclosing graph": (
        lambda: apply(Branch(SINE, graph_of(call(ps.add, x, y), (x,))), flag, x)[0],
        r"i1 is neither.*\n  in node 0, add\(float64, float64\)\n  in node 0, Branch",
    ),
    "arity": (lambda: raw(ps.sin, x, y), "takes 1 operands"),
    "operand of a body": (lambda: raw(Subgraph(SINE, "f"), narrow), "the operands are"),
    "result of a body": (lambda: raw(Subgraph(SINE, "f"), x, dtypes=["int64"]), "the results are"),
    "result": (lambda: raw(ps.lt, x, y), "the results are"),
    "arms' outputs": (lambda: apply(Branch(SINE, POSITIVE), flag, x)[0], "body's outputs"),
    "arms' inputs": (lambda: apply(Branch(SINE, freeze([x, y], [y])), flag, x)[0], "body's inputs"),
    "loop state": (loop_with_a_narrower_update, "the updates are"),
    "limit state": (lambda: apply(Converge(POSITIVE, SINE, "c"), n, x, x, x)[0], "the updates"),
    "partial": (lambda: apply(CustomDerivative(SINE, [SINE], "f"), x)[0], "body's inputs"),
    "implicit cast": (lambda: raw(ps.add, x, narrow), "normal form"),
    "long sum": (lambda: raw(ps.add, x, y, x), "normal form"),
    "unfolded": (lambda: raw(ps.exp, constant(1, "float64")), "normal form"),
    "not interned": (lambda: ps.exp(x), "normal form"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault):
    make, message = FAULTS[fault]
    with pytest.raises(MalformedGraphError, match=message):
        verify(graph_of(make()))


def test_inputs_must_be_numbered_in_order():
    with pytest.raises(MalformedGraphError, match="not numbered"):
        verify(graph_of(x, (y, x)))


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        (Subgraph(SINE, "f"), [x]),
        (Derivative(Subgraph(SINE, "f"), [(0,)]), [x]),
        (Converge(SINE, SINE, "c"), [n, x, x, x]),
        (ps.Composite([z := ps.float64()], [z * z + 1]), [x]),
        (chain, [x, y]),
        (nan_if, [flag, x]),
        (stop_gradient, [x]),
    ],
    ids=lambda each: "" if isinstance(each, list) else type(each).__name__,
)
def test_an_expanded_graph_has_only_loops_and_branches_at_any_depth(op, operands):
    arms = freeze(INPUTS, apply(op, *operands)[:1]), freeze(INPUTS, [x])
    graph = freeze(INPUTS, apply(Branch(*arms), flag, *INPUTS))
    verify(graph)
    with pytest.raises(MalformedGraphError, match=f"{type(op).__name__} is left"):
        verify(graph, expanded=True)
    verify(expand(graph), expanded=True)
