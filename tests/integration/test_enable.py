import subprocess
import sys

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
import scipy.special
from pytensor.compile.mode import get_mode
from pytensor.graph.fg import FunctionGraph
from pytensor.scalar.loop import ScalarLoop as UpstreamLoop
from pytensor.tensor.elemwise import Elemwise

import scalarscan as ss
from tests.helpers import close, derivatives, kernels, loops, run

k, x = pt.dvectors("k", "x")


def is_ours():
    return not isinstance(pt.gammainc(k, x).owner.op.scalar_op, ps.GammaInc)


def test_repeating_and_nesting():
    assert not is_ours()
    with ss.enable():
        with ss.enable():
            assert is_ours()
        assert is_ours()
    assert not is_ours()
    ss.enable()
    ss.enable()
    assert is_ours()
    ss.disable()
    ss.disable()
    assert not is_ours()
    with pytest.raises(KeyError), ss.enable():
        raise KeyError
    assert not is_ours()


def test_after_a_bare_import_and_after_disable_graphs_compile_as_without_us():
    script = """
import pymc as pm, pytensor, pytensor.tensor as pt
def compiled():
    k, x = pt.dvectors("k", "x")
    cost = pm.logp(pm.Censored.dist(pm.Gamma.dist(k, 1.0), None, 3.0), x).sum()
    outputs = [cost, pt.grad(cost, k), pt.tri_gamma(k), pt.log(pt.betainc(k, k, x))]
    fgraph = pytensor.graph.FunctionGraph([k, x], outputs)
    pytensor.compile.aliasing.add_supervisor_to_fgraph(fgraph, map(pytensor.In, fgraph.inputs))
    pytensor.compile.get_mode("NUMBA").optimizer.rewrite(fgraph)
    return pytensor.dprint(fgraph, file="str")
before = compiled()
import scalarscan as ss
assert compiled() == before
with ss.enable():
    assert "CpuKernel" in compiled()
assert compiled() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_pymc_may_be_imported_afterwards():
    script = """
import importlib.util, sys, scalarscan as ss
ss.enable()
assert importlib.util.find_spec("pymc") and "pymc" not in sys.modules
import pymc as pm
print(pm.logccdf(pm.Gamma.dist(3, 1), 45.0).eval(mode=ss.mode("scan")))
import nutpie  # A call looks this function up before it evaluates `backend=ss.mode("cuda")`.
assert hasattr(nutpie.compile_pymc_model, "__wrapped__")
"""
    output = subprocess.check_output([sys.executable, "-c", script])
    close(float(output), -38.0353919094251, rtol=1e-10)


def test_what_was_built_while_enabled_works_afterwards():
    with ss.enable():
        outputs = derivatives(pt.gammaincc(k, 1.75), k, 2)[1:]
    close(run(outputs, {k: [2.5]}), [[0.268941112825706], [-0.102814511154674]], rtol=1e-10)


def test_what_was_built_before_is_replaced_when_compiled():
    y = pt.log(pt.gammaincc(k, x))
    with ss.enable():
        close(run(y, {k: [3.0], x: [900.0]}), [-887.086135433515], rtol=1e-10)


@pytest.mark.usefixtures("enabled")
class TestEnabled:
    @pytest.mark.parametrize(
        ("build", "name"),
        [
            (lambda: pt.gammainc(k, x), "gammainc"),
            (lambda: pt.gammaincinv(k, x), "gammaincinv"),
            (lambda: pt.gammainccinv(k, x), "gammainccinv"),
            (lambda: pt.betaincinv(k, 2, x), "betaincinv"),
            (lambda: pt.hyp2f1(k, 1, 2, x), "hyp2f1_or_polynomial"),
            (lambda: pt.log(pt.gammainc(k, x)), "log_gammainc"),
            (lambda: pt.log(pt.gammainc(k, x).copy()), "log_gammainc"),
            (lambda: pt.log(1 - pt.gammainc(k, x)), "log_gammaincc"),
            (lambda: pt.log1p(-pt.gammaincc(k, x)), "log_gammainc"),
            (lambda: pt.log(pt.betainc(k, 2, x)), "log_betainc"),
            (lambda: pt.log1mexp(pt.log(pt.betainc(k, 2, x))), "log_betaincc"),
            (lambda: pt.log1mexp(pt.log(pt.gammaincc(k, x))), "log_gammainc"),
        ],
    )
    def test_which_function_is_used(self, build, name):
        fgraph = FunctionGraph([k, x], [build()])
        get_mode("NUMBA").excluding("scalarscan", "inplace").optimizer.rewrite(fgraph)
        assert str(fgraph.outputs[0].owner.op) == name

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_gradients_of_logarithms_in_the_far_tail(self, dtype):
        a = pt.vector("a", dtype=dtype)
        p, q = pt.gammainc(a, 900), pt.gammaincc(a, 900)
        forms = [pt.log(q), pt.log(1 - p), pt.log1p(-p), pt.log1mexp(pt.log(p))]
        results = run([var for y in forms for var in derivatives(y, a)], {a: [3.0]})
        rtol = 1e-10 if dtype == "float64" else 1e-6
        close(results, [[-887.086135433515], [5.88072277116139]] * 4, rtol)

    def test_the_probability_under_a_logarithm_stays_in_the_graph(self):
        q = pt.gammaincc(k, x)  # Q(2, 1) = 2 / e, and its slope in x is -1 / e.
        cost = (q + pt.log(q)).sum()
        outputs = [*pt.grad(cost, [q, x]), pt.grad(cost + x.sum(), x, consider_constant=[q])]
        close(run(outputs, {k: [2.0], x: [1.0]}), [[1 + np.e / 2], [-1 / np.e - 0.5], [1]])
        close(run(pt.log(1 - q), {q: [0.5]}), [np.log(0.5)])

    def test_infinite_density_at_a_point_that_does_not_move(self):
        r = pt.dscalar("r")
        cost = pt.log(pt.diff(pt.gammainc(0.7, r * np.array([0.0, 1, 2])))).sum()
        close(run(pt.grad(cost, r), {r: 1.0}), -0.329186935715388, rtol=1e-10)

    @pytest.mark.parametrize("dtype", ["int8", "int64", "float16", "float32", "complex128"])
    @pytest.mark.parametrize("other", [2, 2.5, np.float32(2), np.int16(2)], ids=repr)
    def test_dtypes_and_shapes_are_unchanged(self, dtype, other):
        def types():
            a = pt.tensor(dtype=dtype, shape=(3, None))
            return [y.type for y in (pt.gammainc(a, other), pt.log(pt.gammaincc(other, a)))]

        ours = types()
        ss.disable()
        assert ours == types()

    @pytest.mark.parametrize("name", ["gammaincc", "gammaincinv", "iv", "kv", "owens_t"])
    @pytest.mark.parametrize("outer", [pt.log, pt.sin])
    def test_a_gradient_can_update_a_float32_parameter(self, name, outer):
        a, b = pt.fvectors("a", "b")
        slopes = pt.grad(outer(getattr(pt, name)(a, b)).sum(), [a, b])
        assert [slope.dtype for slope in slopes] == ["float32"] * 2

    def test_upstreams_loop_gets_derivatives_and_every_target(self, mode):
        s, c = ps.float64("s"), ps.float64("c")
        following = (s + c / s) / 2
        op = UpstreamLoop([s], [following], [c], until=abs(following - s) < 1e-14 * s)
        y, done = Elemwise(op)(100, np.float64(2), k)
        *results, done = run([*derivatives(y, k), done], {k: [9.0, 16.0]}, mode)
        close(results, [[3, 4], [1 / 6, 1 / 8]])
        assert done.all()

    def test_upstreams_loop_adapts_to_float32_and_is_fused(self):
        s, x32 = ps.float64("s"), pt.fvector("x32")
        y = pt.exp(Elemwise(UpstreamLoop([s], [s * s]))(2, x32 + 1))
        function = pytensor.function([x32], y)
        assert len(function.maker.fgraph.apply_nodes) == len(loops(function)) == 1
        assert y.dtype == "float32"
        close(function([0.125]), [np.exp(1.125**4)], rtol=1e-6)

    def test_upstreams_complex_loop_is_left_alone(self):
        z = ps.complex128("z")
        y = Elemwise(UpstreamLoop([z], [z * z]))(2, x + 1j)
        close(run(y, {x: [1.0]}), [-4])

    def test_hyp2f1_keeps_its_polynomials_beyond_one(self):
        got = run(pt.hyp2f1(k, 3, 4, x), {k: [-2.0, -2, 0, 0.5], x: [0.5, 3, 9, 3]})
        close(got, [0.4, 1.9, 1, np.nan])

    @pytest.mark.parametrize("backend", ["PYTORCH", "MLX"])
    def test_backends_without_loops_get_pytensors_ops_back(self, backend):
        fgraph = FunctionGraph([k, x], [pt.log(pt.gammaincc(k, x))])
        get_mode(backend).optimizer.rewrite(fgraph)
        assert [node.op.scalar_op for node in fgraph.toposort()] == [ps.gammaincc, ps.log]

    def test_trigamma_leaves_object_mode(self):
        function = pytensor.function([k], derivatives(pt.psi(k), k, 2)[1:])
        assert len(kernels(function)) == 2
        ks = np.array([0.1, 3.0, 50.0])
        close(function(ks), [scipy.special.polygamma(n, ks) for n in (1, 2)])
