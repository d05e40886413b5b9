"""The scalar loops: one that counts or tests, and one that stands for its own limit."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from scalarscan._compat import Constant, Graph, UpstreamLoop, Variable, ancestors, ps
from scalarscan.ops.algebra import apply
from scalarscan.ops.base import BodyOp
from scalarscan.ops.capacity import check_state_size
from scalarscan.ops.contract import contract
from scalarscan.ops.graph import captured, dtypes_of, freeze, interpret
from scalarscan.ops.primitives import Dtypes, is_float
from scalarscan.ops.scope import ControlFlow, Scope


class ScalarLoop(ControlFlow):
    """A loop over scalars, for use as ``Elemwise(op)(n_steps, *init, *constant)``.

    Each element runs::

        state, done = init, True
        for _ in range(n_steps):
            state, done = update(*state, *constant), until(*state, *constant)
            if done:
                break
        return *state, done

    Without `until` the loop takes all its steps and has no `done` output.

    Parameters
    ----------
    init
        Scalar variables that stand for the state at the start of a step.
    update
        The state at the end of the step, with the same dtypes.
    constant
        Scalar variables that stand for the other inputs.
    until
        A boolean of `init` and `constant`. The step in which it is true is the last.
    name
        How the Op is printed.
    """

    __props__ = ("fgraph", "is_while", "name")

    def __init__(
        self,
        init: Sequence[Variable],
        update: Sequence[Variable],
        constant: Sequence[Variable] | None = None,
        until: Variable | None = None,
        name: str = "ScalarLoop",
    ) -> None:
        inputs = [*init, *(constant or ())]
        outputs = [*update] if until is None else [*update, until]
        _validate(name, inputs, outputs, init, update, until)
        graph = freeze(inputs, outputs)
        self._define(freeze(graph.inputs, contract(graph.outputs)), len(init), name)

    def _define(self, body: Graph, n_state: int, name: str) -> Self:
        self.fgraph = body
        self.n_state = n_state
        self.is_while = len(body.outputs) > n_state
        super().__init__(("int64", *dtypes_of(body.inputs)), dtypes_of(body.outputs), name)
        return self

    @classmethod
    def build(
        cls,
        n_steps: Variable,
        init: Sequence[Variable],
        state: Sequence[Variable],
        update: Sequence[Variable],
        until: Variable | None,
        name: str,
    ) -> list[Variable]:
        """Apply a loop to traced expressions. Their leaves, other than `state`, are its inputs."""
        outputs = [*update] if until is None else [*update, until]
        constant = captured(outputs, (), state)
        op = cls.__new__(cls)._define(freeze([*state, *constant], outputs), len(state), name)
        return apply(op, n_steps, *init, *constant)

    @classmethod
    def from_scope(
        cls, n_steps: Variable, scope: Scope, outputs: Sequence[Variable], name: str
    ) -> list[Variable]:
        """Apply a loop whose `outputs`, the updates and any `until`, are written in `scope`."""
        [body], operands = scope.close(outputs)
        return apply(cls.__new__(cls)._define(body, len(scope.init), name), n_steps, *operands)

    def close(self, control: Variable, scope: Scope, *results: list[Variable]) -> list[Variable]:
        return self.from_scope(control, scope, results[0], self.name)

    @classmethod
    def from_upstream(cls, op: UpstreamLoop) -> "ScalarLoop":
        inputs, outputs = op.fgraph.inputs, op.fgraph.outputs
        n_state = len(outputs) - op.is_while
        until = outputs[-1] if op.is_while else None
        return cls(inputs[:n_state], outputs[:n_state], inputs[n_state:], until, op.name)

    @property
    def inner_graphs(self) -> dict[str, Graph]:
        return {"": self.fgraph}

    def split_outputs[T](self, outputs: Sequence[T]) -> tuple[list[T], T | None]:
        """The state, and the flag of a while loop: `until` of the body, `done` of the Op."""
        return list(outputs[: self.n_state]), outputs[-1] if self.is_while else None

    def evaluate(self, *inputs: Any) -> list[Any]:
        n_steps, state, constant = self.split_inputs(inputs)
        done: Any = True
        for _ in range(n_steps):
            state, done = self.split_outputs(interpret(self.fgraph, [*state, *constant]))
            if done:
                break
        return [*state, done] if self.is_while else state


def _validate(
    name: str,
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    init: Sequence[Variable],
    update: Sequence[Variable],
    until: Variable | None,
) -> None:
    if len(init) != len(update) or not outputs:
        raise ValueError(
            f"{name} needs one update for each of its one or more init variables, "
            f"got {len(init)} init and {len(update)} update."
        )
    check_state_size(f"`init` of {name}", len(init))
    for var in (*inputs, *outputs):
        if not isinstance(getattr(var, "type", None), ps.ScalarType):
            raise TypeError(
                f"{name} is built from pytensor.scalar variables, such as "
                f"pytensor.scalar.float64(), but got {var!r}. For tensors use fori_loop or "
                "while_loop."
            )
    for i, (before, after) in enumerate(zip(init, update, strict=True)):
        if before.dtype != after.dtype:
            raise TypeError(
                f"State {i} of {name} is {before.dtype} but its update is {after.dtype}. "
                f"Cast the update with .astype({before.dtype!r}), or widen the state."
            )
    if until is not None and until.dtype != "bool":
        raise TypeError(f"`until` of {name} must be boolean, got {until.dtype}. Use a comparison.")
    declared = set(inputs)
    if len(declared) < len(inputs):
        raise ValueError(f"A variable is listed twice among the init and constant of {name}.")
    for var in ancestors(outputs, blockers=declared):
        if var.owner is None and var not in declared and not isinstance(var, Constant):
            raise ValueError(f"The body of {name} uses {var}. Add it to `init` or `constant`.")


class ConvergeInputs[T](NamedTuple):
    max_steps: T
    rtol: T
    atol: T
    init: list[T]
    constant: list[T]


class Converge(BodyOp):
    """Repeat `step` until no result of `watch` changes. Gives the state, and whether it settled.

    Both graphs take ``(*state, *constant)``. This is not a `ScalarLoop` until its derivatives are
    known, because they settle later than the value and so decide when the loop ends.
    """

    __props__ = ("step", "watch", "name")

    def __init__(self, step: Graph, watch: Graph, name: str) -> None:
        self.step, self.watch = step, watch
        self.n_state = len(step.outputs)
        [watched] = set(dtypes_of(watch.outputs))
        tolerance = watched if is_float(watched) else "float64"
        inputs = ("int64", tolerance, tolerance, *dtypes_of(step.inputs))
        super().__init__(inputs, (*dtypes_of(step.outputs), "bool"), name)

    @property
    def inner_graphs(self) -> dict[str, Graph]:
        return {"step": self.step, "watch": self.watch}

    def split_inputs[T](self, inputs: Sequence[T]) -> ConvergeInputs[T]:
        max_steps, rtol, atol, *rest = inputs
        return ConvergeInputs(max_steps, rtol, atol, rest[: self.n_state], rest[self.n_state :])

    def signatures(self, inputs: Dtypes, outputs: Dtypes) -> Iterator[tuple[str, Dtypes, Dtypes]]:
        yield from super().signatures(inputs, outputs)
        yield "the updates", outputs[:-1], tuple(self.split_inputs(inputs).init)
        yield "a body's inputs", dtypes_of(self.watch.inputs), dtypes_of(self.step.inputs)

    def evaluate(self, *inputs: Any) -> list[Any]:
        max_steps, rtol, atol, state, constant = self.split_inputs(inputs)

        def watched() -> list[Any]:
            return [x.item() for x in interpret(self.watch, [*state, *constant])]

        for _ in range(max_steps):
            before = watched()
            state = interpret(self.step, [*state, *constant])
            pairs = zip(before, watched(), strict=True)
            if not any(abs(new - old) > atol + rtol * abs(new) for old, new in pairs):
                return [*state, True]
        return [*state, False]
