"""The tensor Op that holds a kernel."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.op import Op
from pytensor.tensor.extra_ops import broadcast_shape

from scalarscan._compat import Apply, FunctionGraph, Graph, HasMultipleInnerGraph, Variable, ps
from scalarscan.kernel.access import Read
from scalarscan.kernel.compile import Options, Part, optimize, run_parts
from scalarscan.kernel.description import Kernel
from scalarscan.kernel.format_1 import kernel_op_state
from scalarscan.kernel.interpreter import interpret_kernel
from scalarscan.ops.shapes import Origin, Shape, ShapeMismatch
from scalarscan.ops.tables import whole

_AS_WRITTEN = Options()


class KernelOp(Op, HasMultipleInnerGraph):
    """Applies a `Kernel` to tensors, in Python. Each target has a subclass that compiles it.

    `sources` names the Ops that were fused into the kernel, for `scalarscan.explain`.
    """

    __props__: tuple[str, ...] = ("kernel", "options")
    #: Whether `kernel` says how the inputs broadcast when it was built. The first release's do not.
    knows_its_reads = True

    def __init__(
        self, kernel: Kernel, sources: Sequence[str], options: Options = _AS_WRITTEN
    ) -> None:
        self.kernel, self.sources, self.options = kernel, tuple(sources), options

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state if "kernel" in state else kernel_op_state(state))

    @classmethod
    def lower(cls, node: Apply, **options: Any) -> list[Variable]:
        """The outputs of the kernel in `node`, from an Op of this class with further `options`."""
        op = cls(node.op.kernel, node.op.sources, replace(node.op.options, **options))
        return op.make_node(*node.inputs).outputs

    def replace(self, **attributes: Any) -> Self:
        op = copy.copy(self)
        op.__dict__.update(attributes)
        return op

    def kernel_for(self, inputs: Sequence[Variable]) -> Kernel:
        """The kernel as it reads `inputs`. A rewrite may have found a length to be 1."""
        access = self.kernel.access
        pairs = zip(access.reads, inputs, strict=True)
        reads = [read if read.table_ndim else Read.of(var, access.ndim) for read, var in pairs]
        return self.kernel.with_reads(reads)

    def operands(self, inputs: Sequence[Variable]) -> list[Variable]:
        """`inputs` as tensors that broadcast together, with one that stands for each table."""
        access = self.kernel.access
        pairs = zip(inputs, access.reads, strict=True)
        return [whole(var, access.ndim) if read.table_ndim else var for var, read in pairs]

    def optimized(self, node: Apply) -> list[Part[Kernel]]:
        return optimize(self.kernel_for(node.inputs), self.options.passes)

    def compiled(self, node: Apply) -> list[Part[Any]]:
        """The parts as this Op's target runs them."""
        return self.optimized(node)

    @property
    def inner_graphs(self) -> dict[str, Graph]:
        return {"": self.kernel.graph}

    def check_shapes(self, inputs: Sequence[Variable], shapes: Sequence[Shape]) -> None:
        """Raise unless `inputs` broadcast together, if they have these `shapes`."""
        access = self.kernel_for(inputs).access
        if not access.fits(shapes):
            shown = [i for i, read in enumerate(access.reads) if not read.is_uniform]
            lengths = [length for i in shown for length in shapes[i]]
            origins = [Origin.of(inputs[i]) for i in shown]
            raise ShapeMismatch(access.shape_rule, origins, lengths)

    def make_node(self, *inputs: Variable) -> Apply:
        op, shapes = self, [var.type.shape for var in inputs]
        self.check_shapes(inputs, shapes)
        if (kernel := self.kernel_for(inputs)) != self.kernel:
            op = self.replace(kernel=kernel)
        shapes = kernel.access.output_shapes(shapes, 1)
        return Apply(op, inputs, list(map(self.make_output, kernel.access.dtypes, shapes)))

    def make_output(self, dtype: str, shape: Shape) -> Variable:
        return pt.TensorType(dtype, shape)()

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        access = self.kernel_for(node.inputs).access
        pairs = list(zip(shapes, access.reads, strict=True))
        running = [shape for shape, read in pairs if not read.is_uniform]
        checked = broadcast_shape((1,) * access.ndim, *running, arrays_are_shapes=True)
        shapes = [s if read.is_uniform else [*map(pt.as_tensor, checked)] for s, read in pairs]
        found = access.output_shapes(shapes, pt.constant(1, dtype="int64"))
        return [each[: var.ndim] for each, var in zip(found, node.outputs, strict=True)]

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        self.check_shapes(node.inputs, list(map(np.shape, inputs)))
        access = self.kernel_for(node.inputs).access
        arrays = [
            np.reshape(x, (1,) * access.ndim) if read.is_uniform and not read.table_ndim else x
            for x, read in zip(inputs, access.reads, strict=True)
        ]
        parts = self.optimized(node)
        outputs = run_parts(parts, arrays, lambda part, xs: interpret_kernel(part.code, xs))
        for cell, output, var in zip(storage, outputs, node.outputs, strict=True):
            cell[0] = output.flat[0] if isinstance(var.type, ps.ScalarType) else output

    def describe(self, node: Apply) -> tuple[str, list[str]]:
        """Where the kernel runs, and what in it takes a slow path and why."""
        return "Python", ["all of it runs one element at a time: every lowering was excluded"]

    def __str__(self) -> str:
        return type(self).__name__
