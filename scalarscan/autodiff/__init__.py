"""Derivatives of the dummy Ops, of any order, made of the same Ops.

`pt.grad` only records which derivative is wanted, as a `Derivative` node. Once rewrites have
gathered all that are wanted of one Op, `expand` computes them together, in forward mode.
"""

from scalarscan.autodiff import pullback as _pullback  # noqa: F401  Registers the hook.
from scalarscan.autodiff.derivative import Derivative, group_derivatives
from scalarscan.autodiff.expand import expand

__all__ = ["Derivative", "expand", "group_derivatives"]
