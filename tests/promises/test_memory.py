"""Memory does not grow with the number of steps."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import close, peak_bytes


def cosines(mode):
    n, k = pt.lscalar("n"), pt.dvector("k")
    y = ss.fori_loop(0, n, lambda i, s: k * pt.cos(s), 1.0)
    return pytensor.function([n, k], [y, pt.grad(y.sum(), k)], mode)


@pytest.mark.parametrize(
    "mode",
    [ss.mode("cpu"), ss.mode("scan"), "FAST_COMPILE", "CVM"],
    ids=["cpu", "scan", "fast_compile", "C"],
)
def test_value_and_gradient_take_the_same_memory_for_any_number_of_steps(mode):
    function, k = cosines(mode), np.linspace(0.1, 1, 20_000)
    few, _ = peak_bytes(function, 10, k)
    many, (y, slope) = peak_bytes(function, 1000, k)
    assert 2 * k.nbytes < many < few + k.nbytes
    close([y, slope], [k * np.cos(y), np.cos(y) / (1 + k * np.sin(y))])


def test_a_kernel_takes_its_outputs_and_a_fixed_tile():
    function = cosines(ss.mode("cpu"))
    extra = [peak_bytes(function, 5, np.ones(n))[0] - 2 * 8 * n for n in (1000, 1_000_000)]
    assert 0 < extra[0] < 200_000
    assert abs(extra[1] - extra[0]) < 2000


def test_an_error_frees_what_the_kernel_allocated():
    x = pt.dvector("x")
    y = ss.while_loop(lambda s: s > 0, lambda s: s, x, max_steps=1, on_max_steps="raise")
    function, values = pytensor.function([x], y), np.ones(100_000)

    def fail(times):
        for _ in range(times):
            with pytest.raises(RuntimeError):
                function(values)

    assert peak_bytes(fail, 20)[0] < 3 * values.nbytes
