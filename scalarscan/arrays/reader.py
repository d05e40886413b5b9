"""Read a graph of whole tensors as statements, with a rule for each Op.

To allow another Op in the step of a loop over arrays, register a rule with `read_arrays`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from functools import lru_cache, singledispatch

import numpy as np
from pytensor.graph.op import Op
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor
from pytensor.tensor.type import TensorType
from pytensor.tensor.type_other import NoneTypeT

from scalarscan._compat import Apply, Constant, Graph, Variable, ps
from scalarscan.arrays.array import Array, Buffer
from scalarscan.arrays.builder import Builder, Unsupported, converted
from scalarscan.arrays.statements import Routine
from scalarscan.ops.algebra import placeholder
from scalarscan.ops.primitives import is_supported

#: The rules for these Ops write to their first operand, which is theirs to overwrite.
WRITES = (IncSubtensor, AdvancedIncSubtensor)


class NoRule(Unsupported):
    def __init__(self, op: Op) -> None:
        super().__init__(f"applies `{type(op).__name__}`")
        self.op = op


@singledispatch
def read_arrays(op: Op, node: Apply, builder: Builder, *operands: Array) -> Sequence[Array]:
    """Emit the work of `node`, and give its outputs."""
    raise NoRule(op)


def _check_type(var: Variable) -> None:
    if isinstance(var.type, RandomType):
        raise Unsupported("draws random numbers")
    is_dense = type(var.type) is TensorType or isinstance(var.type, ps.ScalarType)
    if not (is_supported(var.dtype) if is_dense else isinstance(var.type, NoneTypeT)):
        raise Unsupported(f"holds {var.dtype if is_dense else var.type} values")


def static_shape(var: Variable) -> tuple[int | None, ...]:
    return var.type.shape if isinstance(var.type, TensorType) else ()


class _Reader:
    def __init__(self, builder: Builder, graph: Graph) -> None:
        self.builder = builder
        self._arrays: dict[Variable, Array] = {}
        reads = (var for node in graph.toposort() for var in _entries_read(node))
        #: How often the entries of each variable are still to be read.
        self._uses = Counter([*graph.outputs, *reads])

    def bind(self, variables: Sequence[Variable], arrays: Sequence[Array]) -> None:
        for var, array in zip(variables, arrays, strict=True):
            pairs = zip(array.shape, static_shape(var), strict=True)
            shape = [n if known is None else self.builder.same(n, known) for n, known in pairs]
            array = converted(array.with_shape(shape), var.dtype)
            self._arrays[var] = self.builder.computed(array) if self._uses[var] > 1 else array

    def __getitem__(self, var: Variable) -> Array:
        if var not in self._arrays and isinstance(var, Constant):
            data = np.zeros(0) if var.data is None else np.asarray(var.data, var.dtype)
            self._arrays[var] = Array.of_data(data)
        return self._arrays[var]

    def read(self, node: Apply, protected: Set[Buffer]) -> None:
        for var in (*node.inputs, *node.outputs):
            _check_type(var)
        is_write = isinstance(node.op, WRITES)
        first = [self._to_overwrite(node.inputs[0], protected)] if is_write else []
        operands = [*first, *map(self.__getitem__, node.inputs[is_write:])]
        results = read_arrays(node.op, node, self.builder, *operands)
        self._uses.subtract(_entries_read(node))
        self.bind(node.outputs, results)

    def _to_overwrite(self, var: Variable, protected: Set[Buffer]) -> Array:
        """The entries of `var` in their own buffer, if nothing else needs it, or else in a copy."""
        array = self[var]
        is_free = array.fills_its_buffer and protected.isdisjoint(array.buffers)
        if self._uses[var] > 1 or not is_free or array.views[0].buffer.data is not None:
            return self.builder.copy(array)
        others = {
            x: other
            for x, other in self._arrays.items()
            if self._uses[x] and x is not var and other.buffers & array.buffers
        }
        if any(other.ndim >= array.ndim and not other.is_single for other in others.values()):
            return self.builder.copy(array)
        self._arrays |= {x: self.builder.detached(other) for x, other in others.items()}
        return array


def _entries_read(node: Apply) -> Sequence[Variable]:
    return () if isinstance(node.op, Shape | Shape_i) else node.inputs


def _writes_last(nodes: Sequence[Apply]) -> Iterator[Apply]:
    """`nodes`, with each write as late as can be, when its array is least likely to be needed."""
    while nodes:
        waiting: dict[Apply, None] = {}
        for node in nodes:
            if isinstance(node.op, WRITES) or any(var.owner in waiting for var in node.inputs):
                waiting[node] = None
            else:
                yield node
        nodes = list(waiting)
        yield from nodes[:1]
        nodes = nodes[1:]


def read_graph(
    graph: Graph, builder: Builder, inputs: Sequence[Array], n_writable: int = 0
) -> list[Array]:
    """Emit the work of `graph`, which may overwrite the first `n_writable` of its `inputs`."""
    reader = _Reader(builder, graph)
    reader.bind(graph.inputs, inputs)
    protected = {buffer for array in inputs[n_writable:] for buffer in array.buffers}
    for node in _writes_last(graph.toposort()):
        reader.read(node, protected)
    return [reader[var] for var in graph.outputs]


@lru_cache(maxsize=64)
def routine_of(graph: Graph) -> Routine:
    """The routine that gives each output of `graph` a buffer of its own, unless it is a scalar."""
    builder, inputs = Builder(), []
    for var in graph.inputs:
        _check_type(var)
        shape = (placeholder("int64") if n is None else n for n in static_shape(var))
        inputs.append(Array.in_buffer(tuple(shape), var.dtype))
    results = read_graph(graph, builder, inputs)
    outputs, unused = [], set(builder.scope.buffers)
    for var, array in zip(graph.outputs, results, strict=True):
        if isinstance(var.type, ps.ScalarType):
            outputs.append(Array((), builder.scalar(array)))
        elif array.is_dense and array.views[0].start == 0 and array.buffers <= unused:
            outputs.append(array)
            unused -= array.buffers
        else:
            outputs.append(builder.copy(array))
    return Routine(inputs, builder.scope.statements, outputs, builder.order)
