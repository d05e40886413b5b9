"""Each rewrite's graph, with and without it, and its values beside a plain Python loop."""

import math

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.scan.op import Scan
from pytensor.tensor.basic import TensorFromScalar

import scalarscan as ss
from scalarscan.ops.branch import Branch
from scalarscan.passes.lazy import Guard
from scalarscan.targets.cpu.kernel import CpuKernel
from tests.helpers import (
    TARGETS,
    close,
    derivatives,
    each,
    inner_ops,
    kernels,
    loops,
    mode_for,
    parts,
    run,
)

CPU = ss.mode("cpu")
k, x = pt.dvectors("k", "x")
K, X = np.linspace(0.2, 1.2, 37), np.linspace(-1, 2, 37)


def both(name, inputs, outputs):
    """The function with the named rewrite, and without."""
    return [pytensor.function(inputs, outputs, mode) for mode in (CPU, CPU.excluding(name))]


def cosines(k, s):
    return ss.fori_loop(0, 5, lambda i, s: k * pt.cos(s), s)


def cosines_in_python(k, s):
    """The value, and its derivatives in k and in the start."""
    in_k, in_s = 0, 1
    for _ in range(5):
        slope = -k * math.sin(s)
        s, in_k, in_s = k * math.cos(s), math.cos(s) + slope * in_k, slope * in_s
    return s, in_k, in_s


def tensor_ops(function, kind):
    return [node.op for node in function.maker.fgraph.toposort() if isinstance(node.op, kind)]


class TestMerge:
    def test_value_and_gradient_share_one_loop(self):
        y = cosines(k, x)
        merged, apart = both("scalarscan_merge", [k, x], [y, *pt.grad(y.sum(), [k, x])])
        assert [loop.n_state for loop in loops(merged)] == [3]
        assert sorted(loop.n_state for loop in loops(apart)) == [1, 2, 2]
        for function in (merged, apart):
            close(function(K, X), each(cosines_in_python, K, X))

    def test_only_the_wanted_tangents_are_carried(self):
        function = pytensor.function([k, x], derivatives(cosines(k, x), k))
        assert [loop.n_state for loop in loops(function)] == [2]
        close(function(K, X), each(cosines_in_python, K, X)[:2])

    def test_hessian_joins_them(self):
        y = ss.fori_loop(0, 3, lambda i, s: s * k, x)
        in_k, in_x = pt.grad(y.sum(), [k, x])
        function = pytensor.function([k, x], [y, in_k, in_x, *pt.grad(in_k.sum(), [k, x])])
        assert [loop.n_state for loop in loops(function)] == [5]
        close(function(K, X), [K**3 * X, 3 * K**2 * X, K**3, 6 * K * X, 3 * K**2])

    def test_loops_on_different_inputs_stay_apart(self):
        function = pytensor.function([k, x], [cosines(k, x), cosines(x, k)])
        assert len(loops(function)) == 2
        close(function(K, X), [each(cosines_in_python, *args)[0] for args in ((K, X), (X, K))])


class TestPrune:
    def test_unused_state_and_its_tangents_go(self):
        body = lambda i, s: (k * pt.cos(s[0]), pt.exp(s[0] + s[1]), s[2] + i)  # noqa: E731
        y = ss.fori_loop(0, 5, body, (x, x, 0))[0]
        pruned, whole = both("scalarscan_prune", [k, x], derivatives(y, k))
        assert [loop.n_state for loop in loops(pruned) + loops(whole)] == [2, 6]
        assert not inner_ops(parts(pruned)[0].graph, ps.Exp)
        for function in (pruned, whole):
            close(function(K, X), each(cosines_in_python, K, X)[:2])

    def test_state_that_a_result_or_the_condition_needs_stays(self):
        body = lambda s: (s[0] + s[1], s[1] * 2, s[2] + 1, s[3])  # noqa: E731
        y = ss.while_loop(lambda s: s[2] < s[3], body, (x, k, 0, 3))[0]
        function = pytensor.function([k, x], y)
        assert [loop.n_state for loop in loops(function)] == [3]
        close(function(K, X), X + 7 * K)

    def test_loop_behind_an_unused_result_of_a_branch_goes(self):
        y, _ = ss.cond(x > 0, lambda: (k, cosines(k, x)), lambda: (x, x))
        pruned, whole = both("scalarscan_prune", [k, x], y)
        assert (len(loops(pruned)), len(loops(whole))) == (0, 1)
        close(pruned(K, X), np.where(X > 0, K, X))


class TestHoist:
    def test_invariant_work_leaves_the_loop(self):
        y = ss.fori_loop(0, 3, lambda i, s: s * pt.exp(k), x)
        hoisted, inside = both("scalarscan_hoist", [k, x], y)
        assert not inner_ops(loops(hoisted)[0].fgraph, ps.Exp)
        assert inner_ops(loops(inside)[0].fgraph, ps.Exp)
        for function in (hoisted, inside):
            close(function(K, X), X * np.exp(3 * K))

    def test_invariant_loop_runs_only_if_the_outer_one_takes_a_step(self, mode):
        def body(i, s):
            return s + ss.while_loop(lambda t: t < 8, lambda t: 2 * t, k, on_max_steps="raise")

        n = pt.lvector("n")
        y = ss.fori_loop(0, n, body, 0.0)
        assert not any(
            inner_ops(op.fgraph, ss.ScalarLoop) for op in loops(pytensor.function([k, n], y))
        )
        close(run(y, {k: [3.0, 0.0], n: [2, 0]}, mode), [24, 0])


class TestBroadcast:
    def test_work_on_a_broadcast_input_is_done_at_its_own_shape(self):
        column, row = pt.dcol("column"), pt.drow("row")
        y = ss.cond(row > 0, lambda: cosines(pt.gammaln(column), row), lambda: row)
        split, whole = both("scalarscan_broadcast", [column, row], y)
        patterns = [
            each.access.pattern for each in parts(split) if inner_ops(each.graph, ps.GammaLn)
        ]
        assert (patterns, len(parts(whole))) == ([(False, True)], 1)
        inside = each(cosines_in_python, each(math.lgamma, K)[:, None], X)[0]
        for function in (split, whole):
            close(function(K[:, None], X[None]), np.where(X > 0, inside, X), rtol=1e-11)

    def test_work_on_a_scalar_leaves_the_branch_but_not_the_kernel(self):
        a = pt.dscalar("a")
        function = pytensor.function([a, x], ss.cond(x > 0, lambda: x * pt.gammaln(a), lambda: x))
        [kernel] = parts(function)
        [branch] = inner_ops(kernel.graph, Branch)
        assert not inner_ops(branch.if_true, ps.GammaLn)
        close(function(5.0, X), np.where(X > 0, X * math.log(24), X))


class TestFuse:
    def test_work_before_and_after_and_a_sum_join_the_kernel(self, mode):
        y = pt.log1p(cosines(pt.sqrt(k), x + 1) ** 2) * x
        fused, apart = both("scalarscan_fuse", [k, x], [y.sum(), y])
        # The total leaves the kernel as a scalar.
        ops = [type(node.op) for node in fused.maker.fgraph.toposort()]
        assert ops == [CpuKernel, TensorFromScalar]
        assert len(apart.maker.fgraph.apply_nodes) > 2
        expected = np.log1p(each(cosines_in_python, np.sqrt(K), X + 1)[0] ** 2) * X
        for total, elements in (apart(K, X), run([y.sum(), y], {k: K, x: X}, mode)):
            close(total, expected.sum())
            close(elements, expected)

    def test_a_path_through_a_reduction_is_not_fused_into_a_cycle(self):
        y = cosines(k, x)
        function = pytensor.function([k, x], cosines(k, y / y.sum()) + y)
        assert len(kernels(function)) == 2
        first = each(cosines_in_python, K, X)[0]
        close(function(K, X), each(cosines_in_python, K, first / first.sum())[0] + first)

    def test_smaller_producers_and_partial_sums_stay_outside(self):
        m = pt.dmatrix("m")
        function = pytensor.function([k, m], cosines(pt.exp(k), m).sum(axis=0))
        shapes = [node.outputs[0].type.shape for node in kernels(function)]
        assert shapes == [(1, None), (None, None)]
        ms = np.stack([X, -X / 2])
        close(function(-K, ms), each(cosines_in_python, np.exp(-K), ms)[0].sum(axis=0))

    def test_censored_likelihood_and_gradient_write_no_full_size_array(self):
        shape, rate, t = pt.dscalar("shape"), pt.dscalar("rate"), pt.dvector("t")
        cost = ss.special.log_gammaincc(shape, rate * t).sum()
        function = pytensor.function([shape, rate, t], [cost, *pt.grad(cost, [shape, rate])])
        assert len(kernels(function)) == 1
        outputs = [var for node in function.maker.fgraph.apply_nodes for var in node.outputs]
        assert all(set(var.type.shape) <= {1} for var in outputs)
        times = np.linspace(0.1, 9, 5000)  # Q(2, x) = (1 + x) exp(-x)
        value, _, in_rate = function(2.0, 1.5, times)
        close(value, np.sum(np.log1p(1.5 * times) - 1.5 * times))
        close(in_rate, np.sum(times / (1 + 1.5 * times) - times))


class TestLazySwitch:
    """The loop never ends for x <= 0, and raises if it runs there."""

    mask = pt.vector("mask", dtype="bool")
    xs = np.array([3.0, 0.0, 1.0, -1.0])

    def doubled(self, s=x):
        return ss.while_loop(lambda s: s < 8, lambda s: 2 * s, s, max_steps=9, on_max_steps="raise")

    def guards(self, function):
        return [op for kernel in parts(function) for op in inner_ops(kernel.graph, Guard)]

    def test_loop_runs_only_in_its_arm(self):
        lazy, eager = both("scalarscan_lazy_switch", [x], pt.switch(x > 0, self.doubled() + 1, -1))
        assert (len(self.guards(lazy)), len(self.guards(eager))) == (1, 0)
        close(lazy(self.xs), [13, -1, 9, -1])
        with pytest.raises(RuntimeError):
            eager(self.xs)

    @pytest.mark.parametrize("target", TARGETS)  # DebugMode also runs the graph as it was built.
    def test_in_the_gradient_graph_too(self, target):
        mode = mode_for(target)
        y = pt.switch(self.mask, 5 * x, pt.log(self.doubled()) * x)
        value, slope, curvature = derivatives(y, x, 2)
        values = {x: self.xs, self.mask: self.xs <= 0}
        expected = [3 * np.log(12), 0, np.log(8), -5], [np.log(12) + 1, 5, np.log(8) + 1, 5]
        close(run([value, slope], values, mode), expected)
        close(run(slope, values, mode), expected[1])
        close(run(curvature, values, mode), [1 / 3, 0, 1, 0])

    def test_nested_and_alternative_conditions(self):
        y = self.doubled()
        outputs = [pt.switch(x > 0, pt.switch(x < 2, y, 0), 0), pt.switch(x > 2, y, 0)]
        close(run(outputs, {x: self.xs}), [[0, 0, 8, 0], [12, 0, 0, 0]])

    def test_loop_that_is_needed_anyway_is_left_alone(self):
        y = cosines(k, x)
        expected = each(cosines_in_python, K, X)[0]
        for outputs, values in [
            ([pt.switch(x > 0, y, 0), y], [np.where(X > 0, expected, 0), expected]),
            ([pt.switch(x > 0, y, -y)], [np.where(X > 0, expected, -expected)]),
            ([pt.switch(y > 0.5, y, 0)], [np.where(expected > 0.5, expected, 0)]),
        ]:
            function = pytensor.function([k, x], outputs)
            assert not self.guards(function)
            close(function(K, X), values)

    def test_switch_inside_a_body(self):
        y = ss.fori_loop(0, 2, lambda i, s: pt.switch(s > 0, self.doubled(s) / 4, s), x)
        lazy, eager = both("scalarscan_lazy_bodies", [x], y)
        close(lazy(self.xs), [3, 0, 2, -1])
        with pytest.raises(RuntimeError):
            eager(self.xs)


class TestLowerings:
    def outputs(self):
        return derivatives(cosines(k, x), k)

    def test_default_mode_takes_the_cpu_kernel(self):
        function = pytensor.function([k, x], self.outputs())
        assert [type(node.op) for node in function.maker.fgraph.toposort()] == [CpuKernel]

    @pytest.mark.parametrize(
        "mode",
        [ss.mode("scan"), CPU.excluding("scalarscan_cpu"), "CVM", "FAST_COMPILE"],
        ids=["scan", "numba", "C", "fast_compile"],
    )
    def test_scan_keeps_no_trace(self, mode):
        function = pytensor.function([k, x], self.outputs(), mode)
        [scan] = tensor_ops(function, Scan)
        assert scan.info.n_untraced_sit_sot == scan.info.n_outer_outputs
        assert not kernels(function)
        close(function(K, X), each(cosines_in_python, K, X)[:2])

    @pytest.mark.parametrize("excluded", ["scalarscan_scan", "scalarscan"])
    def test_with_no_lowering_python_runs_it(self, excluded):
        function = pytensor.function([k, x], self.outputs(), ss.mode("scan").excluding(excluded))
        assert not tensor_ops(function, Scan)
        assert "slow" in ss.explain(function)
        close(function(K, X), each(cosines_in_python, K, X)[:2])

    @pytest.mark.parametrize("linker", ["py", "numba"])
    def test_without_an_optimiser(self, linker):
        mode = pytensor.compile.Mode(linker, optimizer=None)
        close(run(self.outputs(), {k: K, x: X}, mode), each(cosines_in_python, K, X)[:2])

    def test_graphs_without_our_ops_are_untouched(self):
        cost = pt.switch(x > 0, pt.exp(x) * k, 0).sum()
        with_ours, without = both("scalarscan", [k, x], [cost, pt.grad(cost, x)])
        assert pytensor.dprint(with_ours, file="str") == pytensor.dprint(without, file="str")
