"""A look-up works wherever the CUDA target writes scalar code. The kernels are built by hand."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from scalarscan._compat import ps
from scalarscan.kernel.access import Write
from scalarscan.kernel.body import Body, Summary
from scalarscan.ops.algebra import build, constant, placeholder
from scalarscan.ops.branch import Branch
from scalarscan.ops.tables import checked_index, lookup
from scalarscan.rewrites.kernels import Operands
from tests.helpers import close

pytestmark = pytest.mark.float64

table, indices = pt.dvector("table"), pt.lmatrix("indices")
TABLE = np.array([2.0, -1, 0.5, 3, 1])


def entry(whole, index):
    index = checked_index(index, constant(len(TABLE), "int64"), "It is outside the table.")
    return build(lookup, [index, whole], ("float64",))[0]


def test_in_a_loop_inside_a_branch(cupy):
    """An element that does not take the branch may have any index."""
    operands = Operands()
    whole, start = operands.table(table), operands(indices)
    total, at, inner = placeholder("float64"), placeholder("int64"), placeholder("float64")
    loop = ss.ScalarLoop([total, at], [total + entry(inner, at), at + 1], [inner])
    zero = constant(0, "float64")
    walked, _ = loop(constant(3, "int64"), zero, start, whole)
    results = Branch.build(ps.lt(start, 9), [walked], [zero])
    kernel = operands.apply(Body((), results, [Write.DENSE]), ["Walk"], ndim=2)
    function = pytensor.function([table, indices], kernel.outputs[0], ss.mode("cuda"))
    close(function(TABLE, [[0, 2], [2**40, -1]]), [[1.5, 4.5], [0, 2]])
    with pytest.raises(IndexError, match="outside the table"):
        function(TABLE, [[0, 3]])


@pytest.mark.parametrize("strategy", ["a thread for each row", "parallel scan", "reduction"])
def test_along_an_axis(cupy, strategy, rng):
    """The first state, each step, and the results all look up."""
    operands = Operands()
    whole, index = operands.table(table), operands(indices)
    state, earlier, later = (placeholder("float64") for _ in range(3))
    term, first = entry(whole, index), entry(whole, constant(3, "int64"))
    summary = Summary([earlier], [later], [term], [earlier + later], [state + later])
    write = Write.SECOND_PASS if strategy == "reduction" else Write.DENSE
    by_state = entry(whole, ps.cast(ps.gt(state, 5), "int64"))
    body = Body(
        (), [state * term + by_state], [write], [state], [first], [state + term],
        Summary() if "thread" in strategy else summary,
    )  # fmt: skip
    kernel = operands.apply(body, ["Sum"], ndim=2, axis=1)
    function = pytensor.function([table, indices], kernel.outputs[0], ss.mode("cuda"))
    assert strategy in ss.explain(function)

    values = rng.integers(-5, 5, (3, 70))
    terms = TABLE[values]
    states = 3 + (terms.cumsum(1) - terms if write is Write.DENSE else terms.sum(1, keepdims=True))
    close(function(TABLE, values), states * terms + TABLE[(states > 5).astype(int)])
    values[2, 69] = 2**40
    with pytest.raises(IndexError, match="outside the table"):
        function(TABLE, values)
