"""Equal kernels compile once, and kernels that differ in anything never share their code."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.elemwise import Elemwise

import scalarscan as ss
from scalarscan._compat import ScalarOp
from scalarscan.kernel.cache import fingerprint
from scalarscan.kernel.compile import Options, Target, compile_kernel, optimize
from tests.helpers import close, kernels

pytestmark = pytest.mark.float64

#: It builds kernels, and compiles none.
UNLOWERED = ss.mode("scan").excluding("scalarscan_scan")
x, y = pt.dvectors("x", "y")


def kernel_of(output):
    function = pytensor.function([x, y], output, UNLOWERED, on_unused_input="ignore")
    [node] = kernels(function)
    return node.op.kernel


def scaled(factor, start=x, steps=3):
    return ss.fori_loop(0, steps, lambda i, s: s * factor, start)


def test_equal_kernels_are_generated_once(uncached):
    generated = []
    target = Target("test", None, lambda kernel, options: generated.append(kernel))
    for start in (x, y):
        compile_kernel(kernel_of(scaled(2.0, start)), target, Options())
    assert len(generated) == 1
    compile_kernel(kernel_of(scaled(2.0)), target, Options(frozenset({"expand"})))
    assert len(generated) == 2


def test_the_passes_run_again_under_other_flags():
    kernel, passes = kernel_of(scaled(2.0)), frozenset({"expand"})
    parts = optimize(kernel, passes)
    assert optimize(kernel, passes) is parts
    with pytensor.config.change_flags(floatX="float32"):
        assert optimize(kernel, passes) is not parts


def test_every_difference_changes_the_fingerprint():
    def halted(message):
        def body(s):
            return s / 2

        body.__qualname__ = message
        return ss.while_loop(lambda s: s > 1, body, x, on_max_steps="raise")

    outputs = [
        *map(scaled, (2.0, np.nextafter(2, 3), 0.0, -0.0, y)),
        scaled(2.0, steps=4),
        scaled(2.0).sum(),
        scaled(2.0, x.astype("float32")),
        scaled(pt.specify_broadcastable(y, 0)),
        *(ss.fori_loop(0, 3, lambda i, s, f=f: f(s, y), x) for f in (pt.sub, lambda a, b: b - a)),
        *(pt.grad(scaled(y).sum(), var) for var in (x, y)),
        *(ss.accumulate(pt.sub, 0, x, reverse=flag) for flag in (False, True)),
        ss.accumulate(pt.add, 0, x),
        ss.cumsum(x),
        *map(halted, ("first", "second")),
        ss.special.gammainc(x, y),
        ss.special.gammaincc(x, y),
    ]
    found = [fingerprint(kernel_of(output)) for output in outputs]
    assert None not in found
    assert len(set(found)) == len(outputs)


def test_the_derivative_of_a_users_op_is_never_served_from_disk():
    """Its class may be edited between two processes, and keep its name."""

    def with_slope(slope):
        class Mine(ScalarOp):
            nin = 1

            def resolve_dtypes(self, dtypes):
                return dtypes, dtypes

            def impl(self, value):
                return value

            def pullback(self, inputs, outputs, grads):
                return [slope * grads[0]]

        op = Elemwise(Mine())
        return pt.grad(ss.cond(x > 0, lambda: op(x), lambda: x).sum(), x)

    assert fingerprint(kernel_of(with_slope(2.0))) is None
    for slope in (2.0, 3.0):
        close(pytensor.function([x], with_slope(slope))([1.0, -1.0]), [slope, 1])


def test_work_on_scalars_beside_a_kernel_becomes_kernels():
    a, b = pt.dscalars("a", "b")

    def mixed(z, m):
        for c in range(1, 6):
            z = m.sin(z + c) * c
        return z

    total = mixed(scaled(mixed(a, pt) + mixed(b, pt)).sum(), pt)
    modes = ss.mode("cpu"), ss.mode("cpu").excluding("scalarscan_scalars")
    fused, apart = (pytensor.function([a, b, x], total, mode) for mode in modes)
    assert (len(kernels(fused)), len(kernels(apart))) == (3, 1)
    expected = mixed((mixed(0.5, np) + mixed(2.0, np)) ** 3 * 0.003, np)
    for function in (fused, apart):
        close(function(0.5, 2.0, [0.001, 0.002]), expected, rtol=1e-9)


def test_arithmetic_on_integers_beside_a_kernel_stays_with_pytensor():
    total = n = pt.lscalar("n")
    for factor in range(2, 20):
        total = total * factor % 1009
    assert len(kernels(pytensor.function([n, x], [total, scaled(2.0)], ss.mode("cpu")))) == 1
