"""The loop along an axis as users' graphs hold it. Its gradient is another, run backwards."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from pytensor.gradient import (
    DisconnectedType,
    grad_not_implemented,
    pushforward_through_pullback,
)
from pytensor.graph.null_type import NullType
from pytensor.graph.replace import _vectorize_node, graph_replace
from pytensor.tensor import atleast_Nd

from scalarscan._compat import Apply, Variable, ps
from scalarscan.autodiff.adjoints import adjoints
from scalarscan.autodiff.pullback import missing_derivative
from scalarscan.ops.affine import affine_summary
from scalarscan.ops.algebra import call, constant, is_constant
from scalarscan.ops.axis import AxisKernel
from scalarscan.ops.capacity import check_derivative_order
from scalarscan.ops.elemwise import integer_gradient, is_step_function
from scalarscan.ops.graph import captured, freeze, placeholders, substitute
from scalarscan.ops.primitives import chain, is_float
from scalarscan.ops.recurrence import Recurrence, Role, Summary
from scalarscan.ops.subgraph import Subgraph

#: The summary of a gradient holds a matrix of this order. With more it runs in order.
MAX_PARALLEL_STATE = 8


class AxisLoop(AxisKernel):
    """An `AxisKernel` that can be differentiated, whose results are all STEP or ROW.

    Its last outputs are the state before each step and the final state. The gradient reads them,
    and so shares the value's loop; a rewrite drops those that it does not.
    """

    #: How many gradients were taken to get it.
    order = 0

    @classmethod
    def of(cls, loop: Recurrence, axis: int, ndim: int, reverse: bool, name: str) -> Self:
        roles = [*loop.roles, *(role for role in (Role.STEP, Role.ROW) for _ in loop.state)]
        saving = replace(loop, results=[*loop.results, *loop.state, *loop.state], roles=roles)
        return cls(saving, axis, ndim, reverse, [name])

    def split_outputs[T](self, outputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The results that were asked for, the state before each step, and the final state."""
        saved = len(outputs) - 2 * self.n_state
        final = saved + self.n_state
        return list(outputs[:saved]), list(outputs[saved:final]), list(outputs[final:])

    def results(self, *inputs: Variable) -> list[Variable]:
        return self.split_outputs(self.make_node(*inputs).outputs)[0]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        check_derivative_order(self.sources[0].rpartition("gradient of ")[2], self.order + 1)
        given = {
            j: grad.astype(outputs[j].dtype)
            for j, grad in enumerate(grads)
            if is_float(outputs[j].dtype) and not isinstance(grad.type, DisconnectedType | NullType)
        }
        terms: dict[int, Variable] = {}
        for i, var in enumerate(inputs):
            if not is_float(var.dtype):
                terms[i] = integer_gradient(self, i, var)
            elif reason := _missing_derivative(self.recurrence, i):
                terms[i] = grad_not_implemented(self, i, var, f"In its body, {reason}.")

        wanted = [i for i in range(len(inputs)) if i not in terms]
        backward, owners = _adjoint(self.recurrence, list(given), wanted)
        name = f"gradient of {self.sources[0]}"
        op = AdjointLoop.of(backward, self.axis, self.ndim, not self.reverse, name)
        op.order = self.order + 1
        _, before, final = self.split_outputs(outputs)
        parts = op.results(*inputs, *before, *final, *given.values()) if owners else []
        for i, part in zip(owners, parts, strict=True):
            pairs = enumerate(
                zip(inputs[i].type.broadcastable, part.type.broadcastable, strict=True)
            )
            if axes := [axis for axis, (shared, single) in pairs if shared and not single]:
                part = part.sum(axes, keepdims=True)
            terms[i] = terms[i] + part if i in terms else part
        return [terms[i] if i in terms else var.zeros_like() for i, var in enumerate(inputs)]

    def pushforward(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Sequence[Variable]
    ) -> list[Variable]:
        fresh = [var.type() for var in inputs]
        results = self.make_node(*fresh).outputs
        moved = [
            i
            for i, (var, tangent) in enumerate(zip(inputs, tangents, strict=True))
            if not isinstance(tangent.type, DisconnectedType)
            and (is_float(var.dtype) or not is_step_function(var))
        ]
        found = pushforward_through_pullback(
            results, [fresh[i] for i in moved], [tangents[i] for i in moved], "ignore"
        )
        return graph_replace(found, dict(zip(fresh, inputs, strict=True)), strict=False)

    def __str__(self) -> str:
        return f"{self.sources[0]}{{axis={self.axis}{', reverse' * self.reverse}}}"


class AdjointLoop(AxisLoop):
    """The gradient of an `AxisLoop`. The shapes of its inputs are known to match."""


@_vectorize_node.register(AxisLoop)
def _vectorize(op: AxisLoop, node: Apply, *inputs: Variable) -> Apply:
    ndim = max(var.ndim for var in inputs)
    batched = type(op)(op.recurrence, op.axis + ndim - op.ndim, ndim, op.reverse, op.sources)
    batched.order = op.order
    return batched.make_node(*(atleast_Nd(var, n=ndim) for var in inputs))


def _adjoint(
    loop: Recurrence, seeded: list[int], wanted: list[int]
) -> tuple[Recurrence, list[int]]:
    """The reverse recurrence, and for each of its results the operand that it is a gradient in.

    Its operands are those of `loop`, the state before each step, the final state, and the
    cotangents of the results at `seeded`. Its state is the cotangent of the state that they reach.
    """
    final, seeds = placeholders(loop.state), placeholders(loop.results[j] for j in seeded)
    reached = _reached_state(loop, seeded)
    state, init, update = (
        [group[j] for j in reached] for group in (loop.state, loop.init, loop.update)
    )
    carried, operands = placeholders(state), [loop.operands[i] for i in wanted]

    def seeds_of(role: Role) -> list[tuple[Variable, Variable]]:
        pairs = zip(seeded, seeds, strict=True)
        return [(loop.results[j], seed) for j, seed in pairs if loop.roles[j] is role]

    def at_end(expressions: list[Variable]) -> list[Variable]:
        return substitute(expressions, dict(zip(loop.state, final, strict=True)))

    through_step = [*zip(update, carried, strict=True), *seeds_of(Role.STEP)]
    through_ends = zip(
        adjoints(zip(init, carried, strict=True), operands),
        at_end(adjoints(seeds_of(Role.ROW), operands)),
        strict=True,
    )
    results = [
        (i, role, term)
        for role, terms in (
            (Role.STEP, adjoints(through_step, operands)),
            (Role.ROW, [_sum(*pair) for pair in through_ends]),
        )
        for i, term in zip(wanted, terms, strict=True)
        if not is_constant(term, 0)
    ]
    is_parallel = loop.summary and len(state) <= MAX_PARALLEL_STATE
    backward = Recurrence(
        [*loop.operands, *loop.state, *final, *seeds],
        carried,
        at_end(adjoints(seeds_of(Role.ROW), state)),
        adjoints(through_step, state),
        [term for _, _, term in results],
        [role for _, role, _ in results],
        _summary(carried, state, update, seeds_of(Role.STEP)) if is_parallel else Summary(),
    )
    return backward, [i for i, _, _ in results]


def _reached_state(loop: Recurrence, results: list[int]) -> list[int]:
    """The floats of the state that `results` depend on. The others' cotangents stay zero."""
    reached: list[int] = []
    while True:
        roots = [*(loop.results[j] for j in results), *(loop.update[j] for j in reached)]
        read = set(captured(roots, ()))
        wider = [j for j, var in enumerate(loop.state) if var in read and is_float(var.dtype)]
        if wider == reached:
            return reached
        reached = wider


def _sum(a: Variable, b: Variable) -> Variable:
    return b if is_constant(a, 0) else a if is_constant(b, 0) else call(ps.add, a, b)


def _summary(
    carried: list[Variable],
    state: list[Variable],
    update: list[Variable],
    seeds: list[tuple[Variable, Variable]],
) -> Summary:
    """A reverse step is affine in its cotangents, so it can be reassociated if the forward can."""
    matrix = {
        (i, j): entry
        for j, var in enumerate(update)
        for i, entry in enumerate(adjoints([(var, constant(1, var.dtype))], state))
    }
    return affine_summary(carried, matrix, adjoints(seeds, state), chain)


def _missing_derivative(loop: Recurrence, operand: int) -> str | None:
    """Why there is no derivative in an operand or the state that it moves, or None if there is."""
    leaves, outputs = [*loop.operands, *loop.state], [*loop.init, *loop.update, *loop.results]
    op = Subgraph(freeze(leaves, outputs), "step")
    floats = frozenset(j for j, var in enumerate(outputs) if is_float(var.dtype))
    moved = {loop.operands[operand]}
    while joining := [
        var
        for var, *sources in zip(loop.state, loop.init, loop.update, strict=True)
        if var not in moved and not moved.isdisjoint(captured(sources, ()))
    ]:
        moved.update(joining)
    directions = [i for i, var in enumerate(leaves) if var in moved]
    reasons = (missing_derivative(op, i, floats) for i in directions if is_float(leaves[i].dtype))
    return next(filter(None, reasons), None) if floats else None
