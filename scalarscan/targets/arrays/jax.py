"""Lower a kernel to JAX. An axis becomes a `lax.scan`, or a tree if the body has a summary."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.link.jax.dispatch import jax_funcify

from scalarscan._compat import Apply, FunctionGraph, Graph, Variable
from scalarscan.autodiff import Derivative
from scalarscan.kernel.access import Write
from scalarscan.kernel.body import graph_of
from scalarscan.kernel.description import Kernel
from scalarscan.kernel.op import KernelOp
from scalarscan.ops.graph import freeze
from scalarscan.ops.subgraph import Subgraph
from scalarscan.ops.tables import Lookup
from scalarscan.targets.arrays.jax_loops import Array, Table, differentiable
from scalarscan.targets.phases import bind

type Arrays = list[Array]
type Shape = tuple[int, ...]

#: XLA compiles each level of a tree apart, so a level combines about this many runs, in a loop.
RADIX = 16


class JaxKernel(KernelOp):
    """A kernel whose passes run while JAX traces, once for each derivative that JAX asks for."""

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        return "JAX", []


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return JaxKernel.lower(node)


@jax_funcify.register(JaxKernel)
def jax_funcify_JaxKernel(op: JaxKernel, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    kernel = op.kernel_for(node.inputs)

    def function(*inputs: Array) -> Any:
        arrays = [jnp.asarray(x, var.dtype) for x, var in zip(inputs, node.inputs, strict=True)]
        op.check_shapes(node.inputs, shapes := [array.shape for array in arrays])
        shape = kernel.access.shape(shapes, 1)
        pairs = zip(arrays, kernel.access.reads, strict=True)
        arrays = [Table(array) if read.table_ndim else array for array, read in pairs]
        if kernel.access.axis is None:
            outputs = _evaluate(kernel.graph, op.options.passes, arrays, shape)
        else:
            outputs = _Rows(kernel, op.options.passes, arrays, shape).outputs()
        for j in kernel.access.totals:
            outputs[j] = outputs[j].sum()
        return outputs if len(outputs) > 1 else outputs[0]

    return function


def _evaluate(graph: Graph, passes: frozenset[str], arrays: Arrays, shape: Shape) -> Arrays:
    # JAX can differentiate a look-up that is in no loop, and far more cheaply than our rule.
    while node := next((each for each in graph.toposort() if isinstance(each.op, Lookup)), None):
        *indices, table = node.inputs
        at = _evaluate(freeze(graph.inputs, indices), passes, arrays, shape)
        arrays = [*arrays, arrays[graph.inputs.index(table)].at(at)]
        graph = freeze([*graph.inputs, *node.outputs], graph.outputs)
    function = differentiable(Derivative.of(Subgraph(graph, "kernel")), passes)
    return [jnp.broadcast_to(y, shape) for y in function(*arrays)]


class _Rows:
    """Runs a kernel along an axis. The `running` operands have it first; the `fixed` lack it."""

    def __init__(
        self, kernel: Kernel, passes: frozenset[str], arrays: Arrays, shape: Shape
    ) -> None:
        body, access, axis = kernel.body, kernel.access, kernel.access.axis
        assert axis is not None
        self.body, self.passes, self.axis, self.reverse = body, passes, axis, access.reverse
        self.length, self.row_shape = shape[axis], shape[:axis] + shape[axis + 1 :]
        self.running, self.fixed = {}, {}
        for x, array, read in zip(body.operands, arrays, access.reads, strict=True):
            if access.runs_along_axis(read):
                self.running[x] = self._oriented(jnp.moveaxis(array, axis, 0))
            else:
                self.fixed[x] = array if read.table_ndim else array.squeeze(axis)
        self.emitted = body.results_of(Write.DENSE, Write.TOTAL)
        self.init = self._evaluate(body.init, (), {})

    def outputs(self) -> Arrays:
        body = self.body
        emitted, final = self._by_summaries() if body.summary and self.length else self._in_order()
        results = dict(zip(self.emitted, emitted, strict=True))
        for write, leading in ((Write.ROW, ()), (Write.SECOND_PASS, (self.length,))):
            wanted = body.results_of(write)
            arrays = self._evaluate([*wanted.values()], leading, bind(body.state, final))
            results.update(zip(wanted, arrays, strict=True))
        axis_first = (
            results[j][None] if write is Write.ROW else self._oriented(results[j])
            for j, write in enumerate(body.writes)
        )
        return [jnp.moveaxis(array, 0, self.axis) for array in axis_first]

    def _oriented(self, array: Array) -> Array:
        return jnp.flip(array, 0) if self.reverse else array

    def _evaluate(
        self, expressions: Sequence[Variable], leading: Shape, bound: dict[Variable, Array]
    ) -> Arrays:
        """Compute `expressions` at the shape ``leading + row_shape``."""
        if not expressions:
            return []
        graph, reads = graph_of(expressions, ())
        known = self.fixed | self.running | bound
        return _evaluate(graph, self.passes, [known[x] for x in reads], leading + self.row_shape)

    def _in_order(self) -> tuple[Arrays, Arrays]:
        """Take the steps one by one. Return what they emit, and the final state."""
        body, n = self.body, len(self.emitted)

        def step(state: Arrays, elements: Arrays) -> tuple[Arrays, Arrays]:
            bound = bind(body.state, state) | bind(self.running, elements)
            outputs = self._evaluate([*self.emitted.values(), *body.update], (), bound)
            return outputs[n:], outputs[:n]

        final, emitted = jax.lax.scan(step, self.init, [*self.running.values()], self.length)
        return emitted, final

    def _by_summaries(self) -> tuple[Arrays, Arrays]:
        """Give the same results as `_in_order`, by combining summaries in a tree."""
        body, summary = self.body, self.body.summary
        runs = self._evaluate(summary.lifted, (self.length,), {})
        runs = self._prefixes(runs) if self.emitted else self._reduce(runs)
        bound = bind(body.state, self.init) | bind(summary.later, runs)
        after = self._evaluate(summary.applied, runs[0].shape[:1], bound)
        emitted = []
        if self.emitted:
            pairs = zip(self.init, after, strict=True)
            before = bind(body.state, [jnp.concatenate([x[None], rest[:-1]]) for x, rest in pairs])
            emitted = self._evaluate([*self.emitted.values()], (self.length,), before)
        return emitted, [states[-1] for states in after]

    def _combine(self, earlier: Arrays, later: Arrays) -> Arrays:
        summary = self.body.summary
        bound = bind(summary.earlier, earlier) | bind(summary.later, later)
        leading = later[0].shape[: later[0].ndim - len(self.row_shape)]
        return self._evaluate(summary.combined, leading, bound)

    def _reduce(self, runs: Arrays) -> Arrays:
        """Combine neighbours until one run is left; `lax.reduce` would assume that they commute."""
        while len(runs[0]) > 1:
            _, runs = self._level(runs)
        return runs

    def _prefixes(self, runs: Arrays) -> Arrays:
        """Combine each run with all those before it."""
        if len(runs[0]) <= RADIX // 2:  # For so few, a binary tree is small and runs faster.
            return jax.lax.associative_scan(self._combine, runs)
        within, fewer = self._level(runs)
        across, (n_groups, size) = self._prefixes(fewer), within[0].shape[:2]
        parts = [[x[0] for x in within], [x[n_groups:] for x in across]]
        if n_groups > 1:
            rest = self._combine([x[: n_groups - 1, None] for x in across], [x[1:] for x in within])
            parts.insert(1, [x.reshape((n_groups - 1) * size, *self.row_shape) for x in rest])
        return list(map(jnp.concatenate, zip(*parts, strict=True)))

    def _level(self, runs: Arrays) -> tuple[Arrays, Arrays]:
        """The prefixes within each group of neighbours, and the runs of the tree's next level.

        Those are the total of each group, then the runs that were too few to fill a last group.
        """
        n_groups = max(len(runs[0]) // RADIX, 1)
        size = len(runs[0]) // n_groups
        end, shape = n_groups * size, (n_groups, size, *self.row_shape)
        members = [x[:end].reshape(shape).swapaxes(0, 1) for x in runs]
        totals, before = jax.lax.scan(
            lambda total, member: (self._combine(total, member), total),
            [x[0] for x in members],
            [x[1:] for x in members],
        )
        pairs = zip(before, totals, strict=True)
        within = [jnp.concatenate([x, y[None]]).swapaxes(0, 1) for x, y in pairs]
        return within, [jnp.concatenate([y, x[end:]]) for x, y in zip(runs, totals, strict=True)]
