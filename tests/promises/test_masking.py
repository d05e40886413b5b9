"""What an untaken branch or a finished element computes raises nothing and leaves no NaN."""

from functools import cache

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.tensor.elemwise import Elemwise

import scalarscan as ss
from tests.dirty_memory import FILLS, new_memory_filled_with
from tests.helpers import close, derivatives, run


def test_no_nan_from_an_untaken_arm(mode):
    x = pt.dvector("x")
    y = ss.cond(x > 0, lambda: pt.sqrt(x) * pt.log(x), lambda: x * x)
    close(
        run(derivatives(y, x, 2), {x: [-1.0, 0.0, 1.0]}, mode), [[1, 0, 0], [-2, 0, 1], [2, 2, 0]]
    )


def test_no_nan_from_a_finished_element(mode):
    x = pt.dvector("x")
    y = ss.while_loop(lambda s: s > 0, lambda s: pt.sqrt(s) - 2, x)
    close(run(derivatives(y, x), {x: [-4.0, 1.0, 9.0]}, mode), [[-4, -1, -1], [1, 1 / 2, 1 / 12]])


def test_no_nan_from_an_element_that_the_cost_ignores(mode):
    x = pt.dvector("x")
    y = ss.fori_loop(0, 2, lambda i, s: pt.sqrt(s), x)
    close(run(pt.grad(y[1:].sum(), x), {x: [-1.0, 16.0]}, mode), [0, 1 / 32])


@pytest.mark.parametrize("linker", ["CVM", "FAST_COMPILE"])
def test_integer_division_by_zero_on_the_c_and_python_linkers(linker):
    test_integer_division_by_zero(linker)


def test_integer_division_by_zero(mode):
    a, b = pt.lvectors("a", "b")
    divisor, _ = ss.while_loop(lambda s: pt.neq(s[1], 0), lambda s: (s[1], s[0] % s[1]), (a, b))
    power = ss.cond(b > 0, lambda: a ** (b - 1) // b, lambda: -1)
    results = run([divisor, power], {a: [12, 7, 5], b: [8, 0, 3]}, mode)
    assert [y.tolist() for y in results] == [[4, 7, 1], [12**7 // 8, -1, 8]]


@cache
def dividing(dtype):
    """The test for a zero divisor leaves the loop, for a stage that fills fewer lanes."""
    x, rows, divisor = pt.dvector("x"), pt.matrix("rows", dtype=dtype), pt.vector("d", dtype=dtype)

    def step(state, item):
        return (state + item) // divisor + state % divisor

    outputs = [
        ss.fori_loop(0, 3, lambda i, s: step(s, rows[0]), (x * x).astype(dtype)),
        ss.fold(step, (x * x).astype(dtype), rows, axis=0),
    ]
    return pytensor.function([x, rows, divisor], outputs, ss.mode("cpu"))


@pytest.mark.parametrize("byte", FILLS)
@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64"])
def test_lanes_past_the_last_element_do_not_trap_in_a_division(dtype, byte):
    function = dividing(dtype)

    def in_python(d):
        state = 9
        for _ in range(3):
            state = (state + 20) // d + state % d if d else 0
        return state

    for n in (1, 4, 9, 17, 33, 70):
        divisors = np.arange(n, dtype=dtype) % 5
        with new_memory_filled_with(byte):
            results = function(np.full(n, 3.0), np.full((3, n), 20, dtype), divisors)
        assert [y.tolist() for y in results] == [list(map(in_python, divisors.tolist()))] * 2


def test_a_loop_in_an_untaken_arm_does_not_run_or_raise(mode):
    def doubled(s):
        return ss.while_loop(lambda s: s < 8, lambda s: 2 * s, s, max_steps=2**62)

    def checked(s):
        return ss.while_loop(lambda s: s < 8, lambda s: 2 * s, s, max_steps=5, on_max_steps="raise")

    x = pt.dvector("x")
    top = ss.cond(x > 0, lambda: doubled(x) + checked(x), lambda: x)
    nested = ss.while_loop(lambda s: s > 0, lambda s: s - doubled(s) - checked(s), x)
    close(run([top, nested], {x: [3.0, 0.0, -1.0]}, mode), [[24, 0, -1], [-21, 0, -1]])


class PositiveOnly(ps.UnaryScalarOp):
    output_types_preference = staticmethod(lambda x: [x])  # PyTensor 3.3 has no default.

    def impl(self, x):
        if x <= 0:
            raise ArithmeticError("not positive")
        return 2 * x


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
@pytest.mark.parametrize("target", ["cpu", "scan"])
def test_an_op_that_raises_does_so_only_for_active_elements(target):
    x, f = pt.dvector("x"), Elemwise(PositiveOnly())
    y = ss.cond(x > -1, lambda: f(x), lambda: x)
    close(run(y, {x: [-2.0, 3.0]}, ss.mode(target)), [-2, 6])
    with pytest.raises(ArithmeticError, match="not positive"):
        run(y, {x: np.array([-0.5, 3.0])}, ss.mode(target))


def test_no_nan_from_an_arm_that_adds_an_axis_afterwards(mode):
    x, y = pt.dvectors("x", "y")
    z = ss.cond(x[:, None] > 0, lambda: pt.sqrt(x)[:, None] * y, lambda: 0.0)
    close(run(pt.grad(z.sum(), x), {x: [-1.0, 4.0], y: [1.0, 3.0]}, mode), [0, 1])
