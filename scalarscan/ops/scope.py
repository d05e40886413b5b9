"""The boundary between a body and the graph that encloses it.

A body is written in variables of its own, and a `Scope` records what each stands for outside. So a
body reads exactly what it was given, and work enters or leaves it only where a pass moves it.

Every graph numbers its inputs from zero, so the same variable means different things inside and
outside. A table that is keyed by variables must serve one scope only. In return, a node that a pass
leaves alone stays the same object, and costs almost nothing.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from scalarscan._compat import Apply, Constant, Graph, Variable, ancestors
from scalarscan.ops.algebra import rebuild
from scalarscan.ops.base import BodyOp
from scalarscan.ops.graph import Visit, dtypes_of, freeze, inline, nominal
from scalarscan.ops.primitives import Dtypes

#: Offers to compute a node on given operands elsewhere. It gives the results, or None to decline.
type Move = Callable[[Apply, list[Variable]], list[Variable] | None]


class Scope:
    """The inputs of a body under construction: its state, and its parameters."""

    def __init__(self) -> None:
        #: The outer value that each member of the state starts from.
        self.init: dict[Variable, Variable] = {}
        #: The outer value that each parameter stands for.
        self.arguments: dict[Variable, Variable] = {}
        self._parameters: dict[Variable, Variable] = {}

    def _new_input(self, dtype: str) -> Variable:
        return nominal(len(self.init) + len(self.arguments), dtype)

    def carry(self, init: Variable) -> Variable:
        """A new member of the state, which starts from the outer value `init`."""
        member = self._new_input(init.dtype)
        self.init[member] = init
        return member

    def capture(self, value: Variable) -> Variable:
        """What stands for the outer `value` in the body: a parameter, or the constant itself."""
        if isinstance(value, Constant):
            return value
        if value not in self._parameters:
            parameter = self._parameters[value] = self._new_input(value.dtype)
            self.arguments[parameter] = value
        return self._parameters[value]

    def inside(self, move: Move) -> Move:
        """Offer to `move`, which works outside, the body's nodes that read only parameters."""

        def move_out(node: Apply, operands: list[Variable]) -> list[Variable] | None:
            if not all(var in self.arguments or isinstance(var, Constant) for var in operands):
                return None
            results = move(node, [self.arguments.get(var, var) for var in operands])
            return results and list(map(self.capture, results))

        return move_out

    def close(self, *results: Sequence[Variable]) -> tuple[list[Graph], list[Variable]]:
        """A body for each list of `results`, and the outer values to apply the bodies to.

        Parameters that no body reads are dropped.
        """
        used = set(ancestors(var for each in results for var in each))
        inputs = self.init | {var: value for var, value in self.arguments.items() if var in used}
        return [freeze(list(inputs), each) for each in results], list(inputs.values())


class ControlFlow(BodyOp):
    """An Op that decides how often its bodies run, and so is still there for a target to emit.

    Its inputs are ``(control, *init, *arguments)``. Each body takes ``(*state, *parameters)`` and
    has the Op's outputs, of which the first `n_state` are the next state.
    """

    n_state = 0
    #: Whether the last output of a body says that the Op should stop.
    is_while = False

    @property
    def bodies(self) -> list[Graph]:
        return list(self.inner_graphs.values())

    @abstractmethod
    def close(self, control: Variable, scope: Scope, *results: list[Variable]) -> list[Variable]:
        """Apply an Op like this one, whose bodies give `results`, which are written in `scope`."""

    def rewrite(
        self,
        inputs: Sequence[Variable],
        write: Callable[[Graph, list[Variable], Scope], list[Variable]],
    ) -> list[Variable]:
        """Apply this Op with each body's outputs replaced by ``write(body, its inputs, scope)``.

        Constant arguments move into the bodies, and repeated and unused ones are dropped.
        """
        control, init, arguments = self.split_inputs(inputs)
        scope = Scope()
        inner = [*map(scope.carry, init), *map(scope.capture, arguments)]
        return self.close(control, scope, *(write(body, inner, scope) for body in self.bodies))

    def split_inputs[T](self, inputs: Iterable[T]) -> tuple[T, list[T], list[T]]:
        control, *rest = inputs
        return control, rest[: self.n_state], rest[self.n_state :]

    def signatures(self, inputs: Dtypes, outputs: Dtypes) -> Iterator[tuple[str, Dtypes, Dtypes]]:
        yield from super().signatures(inputs, outputs)
        yield "the updates", outputs[: self.n_state], inputs[1 : 1 + self.n_state]
        if self.is_while:
            yield "the outputs after the state", outputs[self.n_state :], ("bool",)
        for body in self.bodies:
            yield "a body's inputs", dtypes_of(body.inputs), inputs[1:]
            yield "a body's outputs", dtypes_of(body.outputs), outputs


def rebuild_nested(
    node: Apply,
    inputs: list[Variable],
    visit: Visit,
    prepare: Callable[[Graph], Graph] = lambda body: body,
) -> list[Variable]:
    """`node` on other inputs, with `visit` applied to each node of its bodies, after `prepare`."""
    if not isinstance(node.op, ControlFlow):
        return rebuild(node, inputs)
    return node.op.rewrite(inputs, lambda body, inner, _: inline(prepare(body), inner, visit))
