"""What the rewrites for rows take, what they leave alone, and shapes that could mislead them."""

from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

import scalarscan as ss
from tests.helpers import kernels
from tests.rows.helpers import (
    AS_WRITTEN,
    INTERPRETER,
    all_close,
    check_in_kernels,
    costly,
    function_of,
    passes,
    with_gradients,
)

pytestmark = pytest.mark.float64

RNG = np.random.default_rng(0)
x, i = pt.dvector("x"), pt.lvector("i")
table, b = pt.dmatrix("table"), pt.vector("b", dtype="float64", shape=(2,))
pairs = pt.matrix("pairs", dtype="float64", shape=(None, 2))
VALUES = {
    x: RNG.normal(size=13),
    i: RNG.integers(-5, 5, 13),
    table: RNG.normal(size=(5, 2)),
    b: RNG.normal(size=2),
    pairs: RNG.normal(size=(13, 2)),
}
N, LENGTH = x.shape[0], x.shape[0] // 6

#: In each, only a later Op shows that an axis is short, or only one operand has it static.
LEARNED = {
    "gathered rows": lambda: costly(table[i] * b),
    "gathered columns": lambda: costly(table.T[:, i] * b[:, None]),
    "scattered rows": lambda: table[i].inc(costly(pairs)) ** 2,
    "scattered columns": lambda: table.T[:, i].inc(costly(pairs).T) ** 2,
    "an index": lambda: costly(x[(table > 0).astype("int64")] * b),
    "two indices": lambda: costly(table[i[:, None], (table[0] > 0).astype("int64")] * pairs),
    "a slice": lambda: costly(costly(table * b)[:, ::-1].prod(1)),
    "a join": lambda: costly(pt.join(1, table * b, costly(table * b))).max(1),
    "an allocation": lambda: costly(pt.alloc(table[i], N, 2)) + pt.alloc(costly(pairs), N, LENGTH),
}


@pytest.mark.parametrize("name", LEARNED)
def test_a_short_axis_that_is_not_static_everywhere(name):
    total = LEARNED[name]().sum() + (costly(x) * costly(pairs @ b)).sum() + table.sum()
    check_in_kernels(with_gradients(total, [table, b, pairs]), VALUES)


@pytest.mark.parametrize("name", ["gathered rows", "scattered rows"])
def test_a_table_with_more_columns_than_its_use_is_refused(name):
    function = function_of(list(VALUES), LEARNED[name]().sum())
    with pytest.raises((AssertionError, ValueError)):
        function(*(VALUES | {table: np.ones((5, 3))}).values())


def test_a_length_that_is_specified_at_run_time_is_checked():
    n = pt.lscalar("n")
    function = function_of([pairs, b, n], costly(pt.specify_shape(pairs * b, (None, n))).sum())
    with pytest.raises(AssertionError, match="SpecifyShape"):
        function(VALUES[pairs], VALUES[b], 3)


def test_without_shape_unsafe_rewrites_every_length_is_checked():
    sums = (costly(pt.stack([x, i], axis=1)) * b).sum(0)
    function = function_of([x, i, b], sums, INTERPRETER.excluding("shape_unsafe"))
    with pytest.raises(ValueError, match="must match"):
        function(np.ones(4), np.ones(5, "int64"), np.ones(2))


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("reduce", [pt.sum, pt.prod])
@pytest.mark.parametrize(
    "dtypes", [("uint8", "int32"), ("int8", "float32"), ("float64", "float32")]
)
def test_a_reduction_with_a_dtype_of_its_own(dtypes, reduce, axis):
    terms = (costly(pairs) + 1).astype(dtypes[0])[:, ::-1]
    check_in_kernels([reduce(terms, axis, dtype=dtypes[1])], VALUES | {pairs: VALUES[pairs][:5]})


def test_a_column_of_ones_leaves_pytensors_fusion_no_work_on_numbers_alone():
    sums = costly(pt.stack([x, pt.ones_like(x)], axis=1) * [2.0, 3]).sum(0)
    lowerings = ["scalarscan_cpu", "scalarscan_scan", "cxx_only"]
    fused = Mode("py", RewriteDatabaseQuery(["fast_run", "numba"], exclude=lowerings))
    check_in_kernels([sums], VALUES, fused)


@cache
def compiled(mode, enable=True):
    """A likelihood that needs every rewrite for rows."""
    y, group = np.resize([0.5, -1, 2], 260), np.arange(260) % 5
    mean = table[:, 0][group][:, None] + y[:, None] * b
    terms = pt.special.log_softmax(mean, axis=1)[np.arange(260), group % 2]
    total = pt.switch(pt.all(pt.exp(terms) < 2), terms, -np.inf).sum()
    tabulated = pt.gammaln(y + 2 + b[0] ** 2) * np.arange(260)
    return function_of([table, b], [total, tabulated], mode, enable=enable)


def structure(function):
    return [
        (str(node.op), [x.type for x in node.inputs]) for node in function.maker.fgraph.toposort()
    ]


@pytest.mark.parametrize(
    "name", ["inline", "short_axes", "checks", "rows", "constant_rows", "tabulate"]
)
def test_each_rewrite_can_be_excluded(name):
    values, mode = (VALUES[table], VALUES[b]), INTERPRETER.excluding(f"scalarscan_{name}")
    assert structure(compiled(mode)) != structure(compiled(INTERPRETER))
    all_close(compiled(mode)(*values), compiled(AS_WRITTEN)(*values))


def test_without_the_cpus_lowering_pytensors_ops_run_a_kernel_with_tables():
    values = VALUES[table], VALUES[b]
    query = RewriteDatabaseQuery(["fast_run", "numba"], exclude=["scalarscan_cpu", "cxx_only"])
    function = compiled(Mode("py", query))
    assert kernels(compiled(INTERPRETER))
    assert not kernels(function)
    all_close(function(*values), compiled(AS_WRITTEN)(*values))


def test_a_censored_likelihood_keeps_its_loop_in_the_pass_that_checks_its_rates():
    """In a pass of its own, the loop would run for the uncensored rows too."""
    pm = pytest.importorskip("pymc")
    times = np.resize([0.5, 2.0, 1.0], 300)
    with ss.enable(), pm.Model() as model:
        rate = 1 + pm.Flat("slope") * np.resize([1.0, 2.0], 300)
        pm.Censored("y", pm.Gamma.dist(1 + pm.Flat("more"), rate), None, 2, observed=times)
        point = {"slope": np.array(0.0), "more": np.array(0.0)}
        density = model.logp_dlogp_function(
            ravel_inputs=True, initial_point=point, mode=INTERPRETER
        )
    function = density._pytensor_function
    [kernel] = passes(function)
    assert all(var.ndim == 0 for var in kernel.outputs)
    # With the shape and all rates 1, every row's log-probability is minus its time.
    all_close(function(np.zeros(2))[:1], [-times.sum()])
    assert function(np.array([-0.75, 0]))[0] == -np.inf


def test_without_enable_nothing_changes():
    ours, theirs = (compiled(x, False) for x in (INTERPRETER, INTERPRETER.excluding("scalarscan")))
    assert not kernels(ours)
    assert structure(ours) == structure(theirs)


def in_a_scan():
    return pytensor.scan(lambda s: costly(s[i]), outputs_info=x, n_steps=3, return_updates=False)


def wide_mixture():
    terms = -((x[:, None] - pt.specify_shape(table[0], 12)) ** 2) * np.arange(12)
    return with_gradients(pt.log(pt.exp(terms).sum(1)).sum(), [table])


LEFT_ALONE = {
    "small": lambda: costly(pt.specify_shape(x, 255)).sum(),
    "few rows with a short axis": lambda: costly(pt.specify_shape(x, 150)[:, None] * [1, 2, 3]),
    "cheap": lambda: ((x - b[0]) ** 2 * x).sum(),
    "only a gather": lambda: x[i].sum(),
    "light work beside a wide mixture": wide_mixture,
    "the step of a scan": in_a_scan,
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_work_that_would_not_gain_is_left_alone(name):
    function = function_of(list(VALUES), LEFT_ALONE[name]())
    assert "Kernel" not in pytensor.dprint(function, file="str")


def test_a_function_repays_the_broadcasts_and_sums_of_two_long_axes():
    terms = pt.exp(x[:, None] + b[0] * np.arange(12) / 12)
    check_in_kernels([terms.sum(0), terms.sum(1)], VALUES)


def test_work_that_starts_no_kernel_is_not_unrolled():
    outputs = LEFT_ALONE["few rows with a short axis"]().sum()
    ours, theirs = (function_of([x], outputs, enable=enable) for enable in (True, False))
    assert structure(ours) == structure(theirs)


@pytest.mark.parametrize("divide", [pt.int_div, pt.mod, pt.pow])
def test_integer_work_that_may_raise_is_left_to_pytensor(divide):
    """A kernel raises nothing for a divisor of zero or a negative power."""
    outputs = costly(x) * divide(7, i)
    ours, theirs = (function_of([x, i], outputs, enable=enable) for enable in (True, False))
    assert structure(ours) == structure(theirs)


def test_a_sum_after_a_kernel_is_not_left_bare():
    with ss.enable():
        function = pytensor.function([table], costly(table).sum(axis=1), mode="NUMBA")
    ops = [node.op for node in function.maker.fgraph.apply_nodes]
    assert kernels(function) and not any(isinstance(op, pt.math.Sum) for op in ops)
    expected = costly(table).eval({table: VALUES[table]}, mode="FAST_COMPILE").sum(axis=1)
    np.testing.assert_allclose(function(VALUES[table]), expected, rtol=1e-13)
