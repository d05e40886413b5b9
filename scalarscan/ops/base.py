"""What the scalar Ops with a body have in common."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import singledispatch
from typing import Any, Self

import numpy as np

from scalarscan._compat import Apply, Graph, HasMultipleInnerGraph, ScalarOp, Variable, ps
from scalarscan.ops.primitives import Dtypes, is_float, is_supported


class BodyOp(ScalarOp, HasMultipleInnerGraph):
    """An immutable scalar Op defined by inner graphs, which rewrites replace before it runs."""

    def __init__(self, input_dtypes: Sequence[str], output_dtypes: Sequence[str], name: str):
        self.input_dtypes = tuple(input_dtypes)
        self.output_dtypes = tuple(output_dtypes)
        self.nin, self.nout = len(input_dtypes), len(output_dtypes)
        self.name = name
        for dtype in (*input_dtypes, *output_dtypes):
            if not is_supported(dtype):
                raise TypeError(
                    f"{name} cannot hold {dtype} values. Use bool, integers, float32 or float64, "
                    "and carry a complex number as its real and imaginary parts."
                )
        super().__init__()

    def __init_subclass__(cls) -> None:
        # `__props__` would have it print whole graphs.
        cls.__str__ = ps.ScalarOp.__str__  # type: ignore[method-assign]

    @abstractmethod
    def evaluate(self, *inputs: Any) -> Sequence[Any]:
        """The Op's meaning, in plain Python on one element."""

    def signatures(self, inputs: Dtypes, outputs: Dtypes) -> Iterator[tuple[str, Dtypes, Dtypes]]:
        """For `verify`, each part of a node with the dtypes that it has and those it must have."""
        yield "the operands", inputs, self.input_dtypes
        yield "the results", outputs, self.output_dtypes

    def with_graphs(self, change: Callable[[Graph], Graph], added: Sequence[str] = ()) -> Self:
        """This Op with each inner graph changed. All gain last inputs of the dtypes `added`."""

        def changed(prop: Any) -> Any:
            if isinstance(prop, tuple):
                return tuple(map(changed, prop))
            if isinstance(prop, BodyOp):
                return prop.with_graphs(change, added)
            return change(prop) if isinstance(prop, Graph) else prop

        op = copy.copy(self)
        op.__dict__.update((name, changed(getattr(self, name))) for name in self.__props__)
        op.input_dtypes, op.nin = (*self.input_dtypes, *added), self.nin + len(added)
        return op

    def impl(self, *inputs: Any) -> Any:
        outputs = self.evaluate(*inputs)
        return tuple(outputs) if self.nout > 1 else outputs[0]

    def resolve_dtypes(self, input_dtypes: Sequence[str | type]) -> tuple[Dtypes, Dtypes]:
        resolved = []
        for i, (given, declared) in enumerate(zip(input_dtypes, self.input_dtypes, strict=True)):
            if not isinstance(given, str):  # A Python number, typed by its class.
                fits = given is int or is_float(declared)
                given = declared if fits else np.dtype(given).name
            if not np.can_cast(given, declared):
                raise TypeError(
                    f"Input {i} of {self} is {given}, which does not fit the {declared} that the "
                    f"Op was built for. Cast the input, or build the Op from {given} variables."
                )
            resolved.append(given)
        return tuple(resolved), self.output_dtypes

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[is_float(dtype)] * self.nout for dtype in self.input_dtypes]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        return scalar_pullback(self, inputs, grads)


@singledispatch
def scalar_pullback(
    op: ps.ScalarOp, inputs: Sequence[Variable], grads: Sequence[Variable]
) -> list[Variable]:
    """The hook through which `scalarscan.autodiff`, a later layer, differentiates these Ops."""
    raise NotImplementedError(f"No derivative is registered for {op}")


def nested_nodes(graph: Graph) -> Iterator[Apply]:
    """The nodes of `graph` and of every body inside it."""
    for node in graph.toposort():
        yield node
        if isinstance(node.op, HasMultipleInnerGraph):
            for body in node.op.inner_graphs.values():
                yield from nested_nodes(body)
