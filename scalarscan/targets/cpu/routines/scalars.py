"""The values that the statements of a routine share: its named scalars and its addresses."""

from collections.abc import Callable, Mapping

from numba.core import cgutils

from scalarscan._compat import Graph, Variable
from scalarscan.arrays.array import Buffer, View
from scalarscan.arrays.integers import Int
from scalarscan.targets.cpu.schedule.columns import Column
from scalarscan.targets.cpu.simd.frame import Frame
from scalarscan.targets.cpu.simd.group import Group
from scalarscan.targets.cpu.simd.lanes import EVERY_LANE
from scalarscan.targets.cpu.simd.llvm_ir import Value, int64, itemsize
from scalarscan.targets.cpu.simd.machine import host
from scalarscan.targets.expressions import legal_expression


class Scalars:
    def __init__(self, frame: Frame, address: Callable[[Buffer], Value]) -> None:
        self.frame, self.builder, self.address = frame, frame.builder, address
        self.names: dict[Variable, Value] = {}
        self._graphs: dict[Variable, tuple[Graph, list[Variable]]] = {}

    def integer(self, n: Int) -> Value:
        if isinstance(n, int):
            return int64(n)
        return self.names[n] if n in self.names else self.evaluate(n, {}, Group(self.frame))

    def table(self, view: View) -> Value:
        """The table of `view`, as a look-up takes it."""
        builder, dtype = self.builder, view.buffer.dtype
        address = Column(self.address(view.buffer), dtype).at(builder, self.integer(view.start))
        strides = [builder.mul(self.integer(stride), itemsize(dtype)) for _, stride in view.table]
        lengths = [self.integer(length) for length, _ in view.table]
        return cgutils.make_anonymous_struct(builder, [address, *strides, *lengths])

    def evaluate(
        self,
        expression: Variable,
        operands: Mapping[Variable, Value],
        lanes: Group,
        mask: Value = EVERY_LANE,
    ) -> Value:
        if expression not in self._graphs:
            self._graphs[expression] = legal_expression(expression, host().definitions)
        graph, leaves = self._graphs[expression]
        inputs = [operands[x] if x in operands else self.names[x] for x in leaves]
        return lanes.run(graph, inputs, mask)[0]
