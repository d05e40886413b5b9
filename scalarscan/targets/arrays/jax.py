"""Lower a kernel to JAX. An axis becomes a `lax.scan`, or a tree if the body has a summary."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.link.jax.dispatch import jax_funcify

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.autodiff import Derivative
from scalarscan.kernel.access import Write
from scalarscan.kernel.body import Body, graph_of
from scalarscan.kernel.description import Kernel
from scalarscan.kernel.op import KernelOp
from scalarscan.ops.subgraph import Subgraph
from scalarscan.targets.arrays.jax_loops import Array, differentiable

type Arrays = list[Array]
type Shape = tuple[int, ...]


class JaxKernel(KernelOp):
    """Its passes run while JAX traces, once for each derivative that JAX asks for."""

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        return "JAX", []


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return JaxKernel.lower(node)


@jax_funcify.register(JaxKernel)
def jax_funcify_JaxKernel(op: JaxKernel, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    kernel = op.kernel_for(node.inputs)
    run = _over_elements if kernel.access.axis is None else _along_axis

    def function(*inputs: Array) -> Any:
        arrays = [jnp.asarray(x, var.dtype) for x, var in zip(inputs, node.inputs, strict=True)]
        shape = op.shape(node.inputs, [array.shape for array in arrays])
        outputs = run(kernel, op.options.passes, arrays, shape)
        for j in kernel.access.totals:
            outputs[j] = outputs[j].sum()
        return outputs if len(outputs) > 1 else outputs[0]

    return function


def _over_elements(kernel: Kernel, passes: frozenset[str], arrays: Arrays, shape: Shape) -> Arrays:
    function = differentiable(Derivative.of(Subgraph(kernel.graph, "kernel")), passes)
    return [jnp.broadcast_to(y, shape) for y in function(*arrays)]


def _along_axis(kernel: Kernel, passes: frozenset[str], arrays: Arrays, shape: Shape) -> Arrays:
    body, access, axis = kernel.body, kernel.access, kernel.access.axis
    assert axis is not None

    def in_order(array: Array) -> Array:
        return jnp.flip(array, 0) if access.reverse else array

    running, fixed = {}, {}
    for x, array, read in zip(body.operands, arrays, access.reads, strict=True):
        if access.runs_along_axis(read):
            running[x] = in_order(jnp.moveaxis(array, axis, 0))
        else:
            fixed[x] = array.squeeze(axis)
    rows = _Rows(body, passes, running, fixed, shape[axis], shape[:axis] + shape[axis + 1 :])
    results = rows.by_summaries() if body.summary and shape[axis] else rows.step_by_step()
    return [
        jnp.moveaxis(results[j][None] if write is Write.ROW else in_order(results[j]), 0, axis)
        for j, write in enumerate(access.writes)
    ]


class _Rows:
    """Runs a body along the first axis of the `running` operands."""

    def __init__(
        self,
        body: Body,
        passes: frozenset[str],
        running: dict[Variable, Array],
        fixed: dict[Variable, Array],
        length: int,
        shape: tuple[int, ...],
    ) -> None:
        self.body, self.passes, self.running, self.fixed = body, passes, running, fixed
        self.length, self.shape = length, shape
        self.emitted = body.results_of(Write.DENSE, Write.TOTAL)
        self.init = self._evaluate(body.init, ())

    def _evaluate(
        self, expressions: Sequence[Variable], leading: tuple[int, ...], *bindings: Any
    ) -> Arrays:
        """`expressions` at the shape ``leading + shape``, given ``(variables, arrays)`` pairs."""
        if not expressions:
            return []
        known = self.fixed | self.running
        for variables, arrays in bindings:
            known.update(zip(variables, arrays, strict=True))
        graph, reads = graph_of(expressions, ())
        function = differentiable(Derivative.of(Subgraph(graph, "step")), self.passes)
        results = function(*(known[var] for var in reads))
        return [jnp.broadcast_to(y, leading + self.shape) for y in results]

    def step_by_step(self) -> dict[int, Array]:
        body, n = self.body, len(self.emitted)

        def step(state: Arrays, elements: Arrays) -> tuple[Arrays, Arrays]:
            bindings = (body.state, state), (self.running, elements)
            outputs = self._evaluate([*self.emitted.values(), *body.update], (), *bindings)
            return outputs[n:], outputs[:n]

        final, emitted = jax.lax.scan(step, self.init, [*self.running.values()], self.length)
        return self._results(emitted, final)

    def by_summaries(self) -> dict[int, Array]:
        body, summary = self.body, self.body.summary
        runs = self._evaluate(summary.lifted, (self.length,))
        runs = jax.lax.associative_scan(self._combine, runs) if self.emitted else self._reduce(runs)
        bindings = (body.state, self.init), (summary.later, runs)
        after = self._evaluate(summary.applied, runs[0].shape[:1], *bindings)
        emitted = []
        if self.emitted:
            pairs = zip(self.init, after, strict=True)
            before = [jnp.concatenate([first[None], rest[:-1]]) for first, rest in pairs]
            emitted = self._evaluate([*self.emitted.values()], (self.length,), (body.state, before))
        return self._results(emitted, [states[-1] for states in after])

    def _combine(self, earlier: Arrays, later: Arrays) -> Arrays:
        summary = self.body.summary
        bindings = (summary.earlier, earlier), (summary.later, later)
        return self._evaluate(summary.combined, earlier[0].shape[:1], *bindings)

    def _reduce(self, runs: Arrays) -> Arrays:
        """Combine neighbours until one run is left; `lax.reduce` would assume that they commute."""
        while (n := len(runs[0])) > 1:
            pairs = self._combine([x[: n - 1 : 2] for x in runs], [x[1::2] for x in runs])
            runs = [jnp.concatenate([y, x[n - n % 2 :]]) for x, y in zip(runs, pairs, strict=True)]
        return runs

    def _results(self, emitted: Arrays, final: Arrays) -> dict[int, Array]:
        results = dict(zip(self.emitted, emitted, strict=True))
        for write, leading in ((Write.ROW, ()), (Write.SECOND_PASS, (self.length,))):
            wanted = self.body.results_of(write)
            arrays = self._evaluate([*wanted.values()], leading, (self.body.state, final))
            results.update(zip(wanted, arrays, strict=True))
        return results
