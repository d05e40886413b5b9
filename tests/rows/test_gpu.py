"""What only the GPU does with rows: its ways to sum a scatter, and what it finds worth a launch."""

import gc
import weakref
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special

import scalarscan as ss
from scalarscan.link.cuda import indexing
from scalarscan.rewrites.rows import start, tabulate
from scalarscan.targets.cuda import segments
from scalarscan.targets.cuda.codegen.tuning import MAX_COPIED_ENTRIES, MAX_SHARED_ENTRIES
from tests.helpers import close
from tests.rows.helpers import all_close, check_in_kernels, function_of, passes

pytestmark = pytest.mark.float64

x, i, n = pt.dvector("x"), pt.lvector("i"), pt.lscalar("n")
#: The kernel of `two_scatters` has this many entries besides those of its second scatter.
FEW = 3


@cache
def two_scatters(cupy):
    terms = 2 * x
    small, large = pt.zeros(FEW)[i % FEW].inc(terms), pt.zeros(n, "float32")[i]
    outputs = [terms.sum(), small, large.inc(terms.astype("float32"))]
    function = function_of([x, i, n], outputs, ss.mode("cuda"))
    [kernel] = passes(function)
    assert len(kernel.op.kernel.access.scatters) == 2
    return function


def check_two_scatters(cupy, values, indices, length):
    results = two_scatters(cupy)(values, indices, length)
    all_close(results[:2], [2 * values.sum(), np.bincount(indices % FEW, 2 * values, FEW)])
    assert results[2].dtype == "float32"
    close(results[2], np.bincount(indices % length, 2 * values.astype("float32"), length), 1e-7)
    return results


LIMITS = [MAX_SHARED_ENTRIES - FEW, MAX_COPIED_ENTRIES - FEW]


@pytest.mark.parametrize("length", [1, *(limit + more for limit in LIMITS for more in (0, 1))])
def test_a_table_of_any_size_has_the_same_bits_in_every_call(cupy, length, rng):
    """With the most entries that warps copy, each thread takes more than one element."""
    values = rng.normal(size=40_001)
    indices = np.where(rng.random(values.size) < 0.5, -1, rng.integers(length, size=values.size))
    first = check_two_scatters(cupy, values, indices, length)
    np.testing.assert_equal(two_scatters(cupy)(values, indices, length), first)


@pytest.mark.parametrize("length", [LIMITS[0] + 1, LIMITS[1] + 1])
def test_an_index_outside_a_large_table_raises(cupy, length):
    for index in (length, -length - 1, 2**62):
        with pytest.raises(IndexError, match="`i`"):
            two_scatters(cupy)(np.ones(3), [0, index, 1], length)


def test_the_terms_of_a_large_table_are_sorted_again_only_for_other_indices(cupy, monkeypatch, rng):
    monkeypatch.setattr(cupy, "argsort", argsort := Mock(wraps=cupy.argsort))
    indices, length = rng.integers(50, size=200), 10 * MAX_COPIED_ENTRIES
    for n_sorts in (1, 2):
        indices[7] += 1
        for values in rng.normal(size=(2, 200)):
            check_two_scatters(cupy, values, indices, length)
        assert argsort.call_count == n_sorts
    check_two_scatters(cupy, np.zeros(0), indices[:0], length)


@pytest.mark.parametrize("excluded", [(), ("scalarscan_cuda_rows",)], ids=["kernel", "CuPy"])
def test_the_indices_of_a_model_are_looked_at_only_when_they_change(
    cupy, monkeypatch, rng, excluded
):
    pm = pytest.importorskip("pymc")
    length, y = MAX_COPIED_ENTRIES + 1, rng.normal(size=300)
    with ss.enable(), pm.Model(coords={"group": range(length), "row": range(y.size)}) as model:
        group = pm.Data("group_of", np.zeros(y.size, int), dims="row")
        pm.Normal("y", pm.Flat("u", dims="group")[group], observed=y, dims="row")
        function = model.compile_dlogp(mode=ss.mode("cuda").excluding(*excluded))
    looks = Mock()
    for owner, name in [
        (cupy, "argsort"),
        (cupy, "array_equal"),
        (segments, "read"),
        (indexing, "read"),
    ]:
        looks.attach_mock(Mock(wraps=getattr(owner, name)), name)
        monkeypatch.setattr(owner, name, getattr(looks, name))
    for indices in rng.integers(length, size=(2, y.size)):
        pm.set_data({"group_of": indices}, model=model)
        for u in rng.normal(size=(12, length)):
            close(function({"u": u}), np.bincount(indices, y - u[indices], length), 1e-11)
        # The recording sorts once more if it has another stream.
        assert {call[0] for call in looks.mock_calls} == {"argsort"}
        assert len(looks.mock_calls) <= 2
        assert "Replay: as one CUDA graph" in ss.explain(function.f)
        looks.reset_mock()
    pm.set_data({"group_of": indices + length}, model=model)
    with pytest.raises(IndexError):
        function({"u": u})


def test_only_the_latest_sort_is_kept_and_only_as_long_as_its_function(cupy, monkeypatch):
    orders, argsort = [], cupy.argsort

    def watched_argsort(*args, **kwargs):
        orders.append(weakref.ref(order := argsort(*args, **kwargs)))
        return order

    def kept():
        gc.collect()
        return [order() is not None for order in orders]

    monkeypatch.setattr(cupy, "argsort", watched_argsort)
    first, second = (two_scatters.__wrapped__(cupy) for _ in range(2))
    for size in (3, 4, 5):
        first(np.ones(size), np.arange(size), 10 * MAX_COPIED_ENTRIES)
    assert kept() == [False, False, True]
    second(np.ones(5), -np.arange(5), 10 * MAX_COPIED_ENTRIES)
    assert kept()[2:] == [True, True]
    del first
    assert kept()[2:] == [False, True]


def test_elements_that_are_sorted_by_a_looked_up_branch_are_scattered(cupy, rng):
    k = x[i]
    roots = ss.cond(k > 0, lambda: ss.converge(lambda s: (s + k / s) / 2, 1.0), lambda: k)
    function = function_of([x, i], pt.grad(roots.sum(), x), ss.mode("cuda"))
    assert "sorted by branch" in ss.explain(function)
    assert [len(kernel.op.kernel.access.scatters) for kernel in passes(function)] == [1]
    table = np.array([4.0, -1, 9, -3, 0.25])
    for size in (45, 140_001):  # With the second, each thread takes two elements of a tile.
        indices = rng.integers(5, size=size)
        close(function(table, indices), np.bincount(indices) * [1 / 4, 1, 1 / 6, 1, 1], 1e-11)
    with pytest.raises(IndexError):
        function(table, [0, 2**40])


def test_a_bad_index_is_blamed_and_not_the_loop_that_it_spoils(cupy):
    doubled = ss.while_loop(lambda s: s < 5, lambda s: 2 * s, x[i], max_steps=9)
    function = function_of([x, i], doubled, ss.mode("cuda"))
    close(function([1, 3], [1, 0]), [6, 8])
    with pytest.raises(IndexError, match="`i`"):
        function([1, 3], [1, 2])


def test_a_table_on_the_device_may_have_any_strides(cupy, rng):
    table, values = pt.dmatrix("table"), rng.normal(size=(6, 8))
    function = function_of([table, i], table[i, i + 1], ss.mode("cuda"))
    assert len(passes(function)) == 1
    on_device, indices = cupy.asarray(values).transpose()[::-2, 1:], np.array([3, -2, 0])
    close(function(on_device, indices).get(), values.T[::-2, 1:][indices, indices + 1])


@pytest.mark.parametrize("more", [0, 1])
def test_only_few_sums_along_an_axis_are_a_scatter(cupy, more, rng):
    matrix = pt.tensor("matrix", shape=(start.MAX_SUMS_ON_GPU + more, 11), dtype="float64")
    values = {matrix: rng.normal(size=matrix.type.shape)}
    [kernel] = passes(check_in_kernels([(matrix**2).sum(1)], values, ss.mode("cuda")))
    assert len(kernel.op.kernel.access.scatters) == 1 - more


def test_a_short_axis_is_not_unrolled_for_elementwise_work_alone(cupy):
    pairs = pt.matrix("pairs", dtype="float64", shape=(None, 2))
    function = function_of([pairs], pt.exp(pt.sin(pairs)), ss.mode("cuda"))
    assert len(function.maker.fgraph.apply_nodes) == 1


def test_kernels_that_only_read_the_same_rows_are_one_launch(cupy, rng):
    pairs = pt.matrix("pairs", dtype="float64", shape=(None, 2))
    values = {pairs: rng.normal(size=(70, 2))}
    assert len(passes(check_in_kernels([pairs.T @ pairs], values, ss.mode("cuda")))) == 1
    apart = ss.mode("cuda").excluding("scalarscan_cuda_siblings")
    assert len(passes(function_of([pairs], pairs.T @ pairs, apart))) > 1


def test_a_kernel_that_waits_for_a_sum_of_the_same_rows_stays_apart(cupy, rng):
    outputs = [x * (x**2).sum(keepdims=True), (x**3).sum()]
    assert len(passes(check_in_kernels(outputs, {x: rng.normal(size=70)}, ss.mode("cuda")))) == 2


def test_work_is_tabulated_only_if_that_saves_a_launchs_time(cupy, monkeypatch, rng):
    a, counts, weights = pt.dscalar("a"), rng.poisson(2, 300), rng.normal(size=300)
    total = (pt.gammaln(counts + a) * weights).sum()
    assert len(passes(function_of([a], total, ss.mode("cuda")))) == 1
    monkeypatch.setattr(tabulate, "MIN_SAVING_ON_GPU", 300 * tabulate.MIN_COST)
    function = function_of([a], total, ss.mode("cuda"))
    assert passes(function)[0].op.sources == ("Tabulate",)
    close(function(1.5), special.gammaln(counts + 1.5) @ weights, 1e-12)
