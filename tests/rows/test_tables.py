"""Gathers and scatters in generated code: any lengths, layouts and threads, and bad indices."""

from functools import cache

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.compile.debug.debugmode import DebugMode

import scalarscan as ss
from scalarscan.targets.cpu.schedule.threads import elements_per_thread
from tests import cupy_on_host
from tests.dirty_memory import between_guard_pages
from tests.rows.helpers import INTERPRETER, all_close, costly, function_of, mode_of, passes

pytestmark = pytest.mark.float64

ROWS, COLUMNS = 4, 3


def results(xp, table, i, j, k, is_kept):
    """A masked gather by two indices, and what is then scattered by a third."""
    entries = table[i, j]
    terms = xp.where(is_kept, xp.exp(xp.sin(entries)) * xp.cos(entries), 0)
    if xp is pt:
        return [terms.sum(), pt.zeros(ROWS)[k].inc(terms)]
    return [terms.sum(), np.bincount(k % ROWS, terms, ROWS)]


@cache
def compiled(target, threads=1):
    indices = (pt.vector(x, dtype=t) for x, t in {"i": "int64", "j": "uint8", "k": "int16"}.items())
    inputs = [pt.dmatrix("table"), *indices, pt.vector("is_kept", dtype="bool")]
    mode = ss.mode("cpu", threads=threads) if target == "cpu" else mode_of(target)
    function = function_of(inputs, results(pt, *inputs), mode)
    [kernel] = passes(function)
    assert {"Gather", "Scatter"} <= set(kernel.op.sources)
    return function


def call(target, *values):
    """The stand-in gets the arrays themselves, with their strides and their guard pages."""
    if target == "cuda-on-host":
        return [result.get() for result in compiled(target)(*cupy_on_host.wrap(list(values)))]
    return compiled(target)(*values)


def arguments(rng, size):
    i, k = (rng.integers(-ROWS, ROWS, size, dtype) for dtype in ("int64", "int16"))
    j = rng.integers(COLUMNS, size=size, dtype="uint8")
    return [rng.normal(size=(ROWS, COLUMNS)), i, j, k, rng.random(size) < 0.8]


@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 255, 256, 257, 513, 20_000])
@pytest.mark.parametrize("run_length", [1, 3, 8, 100])
def test_any_length_and_any_runs_of_equal_indices(target, size, run_length, rng):
    table, i, j, k, is_kept = arguments(rng, size)
    values = [table, *(np.repeat(x, run_length)[:size] for x in (i, j, k)), is_kept]
    all_close(call(target, *values), results(np, *values))


@pytest.mark.parametrize("size", [5, 256, 263])
def test_nothing_outside_an_array_is_read_in_any_layout(target, size, rng):
    table, *columns = arguments(rng, size)
    copies = list(map(between_guard_pages, (table, table.T, *columns)))
    for side in (0, 1):
        guarded, transposed, *rest = (pair[side] for pair in copies)
        for view in (guarded, guarded[::-1, ::-1], transposed.T):
            for values in ([view, *rest], [view, *(x[::-2] for x in rest)]):
                all_close(call(target, *values), results(np, *values))


def test_a_nan_reaches_only_its_own_entry(target, rng):
    table, i, j, k, is_kept = arguments(rng, 100)
    k, i, table[0] = np.sort(k % ROWS), np.where(np.arange(100) == 42, 0, 1), np.nan
    values = table, i, j, k, np.ones_like(is_kept)
    all_close(got := call(target, *values), results(np, *values))
    assert np.isnan(got[1]).sum() == 1


@pytest.mark.parametrize("target", ["cpu", "interpreter", "cuda-on-host", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("position", "index"),
    [(1, ROWS), (1, -ROWS - 1), (1, 2**62), (1, -(2**63)), (2, COLUMNS), (2, 255),
     (3, ROWS), (3, -ROWS - 1), (3, -(2**15))],
)  # fmt: skip
def test_an_index_out_of_range_raises_even_in_a_masked_row(target, position, index, rng):
    for size, row in [(1, 0), (20, 19), *[(600, 300), (600, 599)] * (target != "interpreter")]:
        for is_kept in (True, False):
            values = arguments(rng, size)
            values[0] = between_guard_pages(values[0])[index > 0]
            values[position][row], values[4][row] = index, is_kept
            with pytest.raises(IndexError, match=f"out of bounds: `{'ijk'[position - 1]}`"):
                call(target, *values)


def test_an_index_is_checked_in_a_row_whose_loop_is_skipped(target):
    table, i, is_kept = pt.dvector("table"), pt.lvector("i"), pt.vector("is_kept", dtype="bool")
    halved = ss.while_loop(lambda s: s > 1, lambda s: s / 2, table[i])
    function = function_of([table, i, is_kept], pt.where(is_kept, halved, 0), mode_of(target))
    [kernel] = passes(function)
    assert "Gather" in kernel.op.sources
    all_close([function([3, 5], [1, 0, 0], [True, True, False])], [[0.625, 0.75, 0]])
    with pytest.raises(IndexError, match="`i`"):
        function([3, 5], [1, 0, 2], [True, True, False])


@pytest.mark.parametrize("shape", [(0, COLUMNS), (ROWS, 0)])
def test_an_empty_table_has_no_index(target, shape, rng):
    all_close(call(target, np.zeros(shape), *arguments(rng, 0)[1:]), [0, np.zeros(ROWS)])
    with pytest.raises(IndexError):
        call(target, np.zeros(shape), *arguments(rng, 9)[1:])


@pytest.mark.parametrize("index", [5, -6])
@pytest.mark.parametrize("use", ["gather", "scatter", "pick"])
def test_a_constant_index_out_of_range_raises(use, index):
    table, at, x = pt.vector("table", shape=(5,)), np.arange(300) % 5, np.linspace(0, 1, 300)
    at[7] = index
    output = {
        "gather": lambda: costly(table[at]).sum(),
        "scatter": lambda: table[at].inc(costly(x * table.sum())),
        "pick": lambda: costly(x[:, None] * table)[np.arange(300), at].sum(),
    }[use]()
    function = function_of([table], output, INTERPRETER)
    assert passes(function)
    with pytest.raises(IndexError):
        function(np.ones(5))


def test_sums_have_the_same_bits_in_every_run_and_on_any_number_of_threads(rng):
    [kernel] = passes(compiled("cpu"))
    [part] = kernel.op.compiled(kernel)
    values = arguments(rng, 6 * elements_per_thread(part.code.cost))
    first = compiled("cpu")(*values)
    all_close(first, results(np, *values))
    for threads in (1, 2, 5) * 3:
        np.testing.assert_equal(compiled("cpu", threads)(*values), first)
    values[3][-1] = ROWS
    with pytest.raises(IndexError, match="`k`"):
        compiled("cpu", 5)(*values)


def test_debug_mode_agrees(rng):
    """It runs each kernel in the interpreter twice, and compares what every rewrite replaced."""
    inputs, values = compiled("cpu").maker.inputs, arguments(rng, 20)
    inputs = [each.variable for each in inputs]
    mode = DebugMode(INTERPRETER.provided_optimizer, stability_patience=2, check_c_code=False)
    function = function_of(inputs, results(pt, *inputs), mode)
    assert passes(function)
    all_close(function(*values), results(np, *values))
