"""Branches for rare cases."""

from scalarscan._compat import Variable
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import known_with


class Unlikely(Branch):
    """A `Branch` whose true arm is so rare that elements are not worth sorting by it."""


def unless(rare: Variable, exceptional: Variable, usual: Variable) -> Variable:
    """`usual`, except where `rare`; `exceptional` is computed only if some lane needs it."""
    return Unlikely.build(rare, [exceptional], [usual], known_with([rare, usual]))[0]
