"""Tell when a tensor was made, and which stand-ins it depends on.

A stand-in is the tensor that a callable or a scan's step gets in place of an argument, so that the
graph that it builds can be read.
"""

import itertools
import secrets
from collections.abc import Callable, Container, Iterator, Sequence
from weakref import WeakKeyDictionary

from scalarscan._compat import Constant, Variable

#: Without this memory, each construct in a chain would search the whole chain before it.
_readers: WeakKeyDictionary[Variable, frozenset[int]] = WeakKeyDictionary()


def now() -> int:
    """The number that the next variable would get in its `auto_name`."""
    return next(Variable.__count__)


def made_since(var: Variable, start: int) -> bool:
    return start < int(var.auto_name.removeprefix("auto_")) < now()


def skip_ahead() -> None:
    """Move to numbers that no unpickled variable has: those keep another process's names."""
    Variable.__count__ = itertools.count(now() + secrets.randbits(48))


def is_literal(var: Variable, since: int) -> bool:
    """Whether `var` is a number written in a callable, which nobody can differentiate in."""
    return isinstance(var, Constant) and var.ndim == 0 and made_since(var, since)


def readers_behind(root: Variable) -> frozenset[int]:
    """The readers whose stand-ins `root` depends on, each known by the time at which it began."""
    for var in postorder([root], lambda var: var.owner.inputs if var.owner else (), _readers):
        own = [var.tag.stand_in_of] if hasattr(var.tag, "stand_in_of") else []
        inputs = var.owner.inputs if var.owner else ()
        _readers[var] = frozenset(own).union(*(_readers[x] for x in inputs))
    return _readers[root]


def depends_on_stand_in(var: Variable) -> bool:
    return bool(readers_behind(var))


def postorder(
    roots: Sequence[Variable],
    operands: Callable[[Variable], Sequence[Variable]],
    done: Container[Variable],
) -> Iterator[Variable]:
    """Yield variables after their `operands`. The caller adds each to `done`."""
    stack = [(var, False) for var in reversed(roots)]
    while stack:
        var, is_ready = stack.pop()
        if var in done:
            continue
        if is_ready:
            yield var
        else:
            stack.append((var, True))
            stack += [(x, False) for x in reversed(operands(var))]
