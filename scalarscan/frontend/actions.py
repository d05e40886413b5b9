"""What an Op that is not elementwise does, in the words of the person who used it."""

from collections.abc import Iterable

from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from scalarscan._compat import Scan, ps
from scalarscan.kernel.axis_loop import AxisLoop

#: An error names the first that applies. PyTensor often adds the last ones to serve another Op.
_ACTIONS: dict[tuple[type, ...], str] = {
    (Scan, AxisLoop): "runs a loop along an axis",
    (RandomVariable,): "draws random numbers",
    (Dot,): "multiplies vectors or matrices",
    (IncSubtensor, AdvancedIncSubtensor): "sets part of an array",
    (CAReduce, Argmax): "reduces an array, as a sum or a maximum does",
    (CheckAndRaise,): "checks a value, as the log-densities of PyMC do",
    (): "applies {}",
    (Subtensor, AdvancedSubtensor): "indexes an array",
    (Join, MakeVector): "stacks or joins arrays",
    (Alloc, Shape, Shape_i, SpecifyShape): "uses the shape of an array",
    (Reshape, DimShuffle): "reshapes an array, or adds or moves an axis",
}


def action_of(ops: Iterable[Op]) -> str:
    """A phrase such as "indexes an array", for the most telling of `ops`."""
    kinds = list(_ACTIONS)

    def rank(op: Op) -> int:
        known = (i for i, kind in enumerate(kinds) if isinstance(op, kind))
        return next(known, kinds.index(()))

    cores = [getattr(op, "core_op", op) for op in ops]
    op = min([op for op in cores if not _is_glue(op)] or cores, key=rank)
    return _ACTIONS[kinds[rank(op)]].format(f"`{type(op).__name__}`")


def _is_glue(op: Op) -> bool:
    """Whether `op` only prepares an index or a condition for another."""
    return isinstance(op, ScalarFromTensor | TensorFromScalar | ps.ScalarOp)
