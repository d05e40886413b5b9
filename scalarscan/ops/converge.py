"""The scalar loop that stands for its own limit."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from scalarscan._compat import Graph
from scalarscan.ops.base import BodyOp
from scalarscan.ops.graph import dtypes_of, interpret
from scalarscan.ops.primitives import Dtypes, is_float


class ConvergeInputs[T](NamedTuple):
    max_steps: T
    rtol: T
    atol: T
    init: list[T]
    constant: list[T]


class Converge(BodyOp):
    """Repeat `step` until `watch` stops changing; the outputs are the state and whether it did.

    Both graphs take ``(*state, *constant)``. This is not a `ScalarLoop` until its derivatives are
    known, because they settle later than the value and so decide when the loop ends.
    """

    __props__ = ("step", "watch", "name")

    def __init__(self, step: Graph, watch: Graph, name: str) -> None:
        self.step, self.watch = step, watch
        self.n_state = len(step.outputs)
        [watched] = dtypes_of(watch.outputs)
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

        def watched() -> Any:
            return interpret(self.watch, [*state, *constant])[0].item()

        for _ in range(max_steps):
            before = watched()
            state = interpret(self.step, [*state, *constant])
            if not abs(watched() - before) > atol + rtol * abs(watched()):
                return [*state, True]
        return [*state, False]
