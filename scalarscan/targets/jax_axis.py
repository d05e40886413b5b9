"""Lower a loop along an axis to `lax.scan`, or to a tree of combinations if it has a summary."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.link.jax.dispatch import jax_funcify

from scalarscan._compat import Apply, FunctionGraph, Variable
from scalarscan.autodiff import Derivative
from scalarscan.ops.axis import AxisKernel
from scalarscan.ops.recurrence import Recurrence, Role, reading
from scalarscan.ops.subgraph import Subgraph
from scalarscan.targets.jax import Array, differentiable

type Arrays = list[Array]


class JaxAxisKernel(AxisKernel):
    def describe(self, node: Apply) -> tuple[str, list[str]]:
        return "JAX", []


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return JaxAxisKernel.like(node.op).make_node(*node.inputs).outputs


@jax_funcify.register(JaxAxisKernel)
def jax_funcify_JaxAxisKernel(op: JaxAxisKernel, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    loop = op.recurrence

    def in_order(array: Array) -> Array:
        return jnp.flip(array, 0) if op.reverse else array

    def as_output(result: Array, role: Role) -> Array:
        if role is Role.TOTAL:
            return result.sum()
        if role is Role.ROW:
            return jnp.expand_dims(result, op.axis)
        return jnp.moveaxis(in_order(result), 0, op.axis)

    def kernel(*inputs: Array) -> Any:
        arrays = [jnp.asarray(x, var.dtype) for x, var in zip(inputs, node.inputs, strict=True)]
        shape = list(op.runtime_shape(node, arrays))
        length = shape.pop(op.axis)
        running, fixed = {}, {}
        for x, array, var in zip(loop.operands, arrays, node.inputs, strict=True):
            if var.broadcastable[op.axis]:
                fixed[x] = array.squeeze(op.axis)
            else:
                running[x] = in_order(jnp.moveaxis(array, op.axis, 0))

        rows = _Rows(loop, running, fixed, length, tuple(shape))
        results = rows.by_summaries() if loop.summary and length else rows.step_by_step()
        outputs = [as_output(results[j], role) for j, role in enumerate(op.roles)]
        return outputs if len(outputs) > 1 else outputs[0]

    return kernel


class _Rows:
    """Runs a recurrence along the first axis of the `running` operands."""

    def __init__(
        self,
        loop: Recurrence,
        running: dict[Variable, Array],
        fixed: dict[Variable, Array],
        length: int,
        shape: tuple[int, ...],
    ) -> None:
        self.loop, self.running, self.fixed = loop, running, fixed
        self.length, self.shape = length, shape
        self.emitted = loop.results_of(Role.STEP, Role.TOTAL)
        self.init = self._evaluate(loop.init, ())

    def _evaluate(
        self, expressions: Sequence[Variable], leading: tuple[int, ...], *bindings: Any
    ) -> Arrays:
        """`expressions` at the shape ``leading + shape``, given ``(variables, arrays)`` pairs."""
        if not expressions:
            return []
        known = self.fixed | self.running
        for variables, arrays in bindings:
            known.update(zip(variables, arrays, strict=True))
        graph, reads = reading(expressions, ())
        function = differentiable(Derivative.of(Subgraph(graph, "step")))
        results = function(*(known[var] for var in reads))
        return [jnp.broadcast_to(y, leading + self.shape) for y in results]

    def step_by_step(self) -> dict[int, Array]:
        loop, n = self.loop, len(self.emitted)

        def step(state: Arrays, elements: Arrays) -> tuple[Arrays, Arrays]:
            bindings = (loop.state, state), (self.running, elements)
            outputs = self._evaluate([*self.emitted.values(), *loop.update], (), *bindings)
            return outputs[n:], outputs[:n]

        final, emitted = jax.lax.scan(step, self.init, [*self.running.values()], self.length)
        return self._results(emitted, final)

    def by_summaries(self) -> dict[int, Array]:
        loop, summary = self.loop, self.loop.summary
        runs = self._evaluate(summary.lifted, (self.length,))
        runs = jax.lax.associative_scan(self._combine, runs) if self.emitted else self._reduce(runs)
        bindings = (loop.state, self.init), (summary.later, runs)
        after = self._evaluate(summary.applied, runs[0].shape[:1], *bindings)
        emitted = []
        if self.emitted:
            pairs = zip(self.init, after, strict=True)
            before = [jnp.concatenate([first[None], rest[:-1]]) for first, rest in pairs]
            emitted = self._evaluate([*self.emitted.values()], (self.length,), (loop.state, before))
        return self._results(emitted, [states[-1] for states in after])

    def _combine(self, earlier: Arrays, later: Arrays) -> Arrays:
        summary = self.loop.summary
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
        for role, leading in ((Role.ROW, ()), (Role.ELEMENT, (self.length,))):
            wanted = self.loop.results_of(role)
            arrays = self._evaluate([*wanted.values()], leading, (self.loop.state, final))
            results.update(zip(wanted, arrays, strict=True))
        return results
