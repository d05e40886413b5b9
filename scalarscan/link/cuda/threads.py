"""Let several threads call one function at once.

`Function.__call__` stores its arguments in cells, runs the linker's thunk, and empties the cells.
A linker cannot put a lock around all of that. So each thread sees its own value in a cell, and the
thunk keeps everything else in local variables.
"""

import threading
from operator import attrgetter
from typing import Any

from pytensor.link.basic import Container

from scalarscan._compat import Variable

#: A call holds this lock while it runs an Op on the host, reads and updates shared variables, or is
#: recorded. One lock serves all functions, since functions can have Ops and variables in common.
HOST_STATE = threading.RLock()


class ThreadCell(threading.local):
    """A storage cell that writes through to `common`, and remembers each thread's own value."""

    def __init__(self, common: list[Any]) -> None:
        self.common = common
        self.own: Any = None
        #: How often this thread's call has passed the argument.
        self.provided = 0

    def __getitem__(self, index: int) -> Any:
        return self.common[0] if self.own is None else self.own

    def __setitem__(self, index: int, value: Any) -> None:
        self.own = self.common[0] = value

    def take(self) -> Any:
        """Return this thread's value and forget it. A call that passes none gets `common`'s."""
        own, self.own = self.own, None
        return self.common[0] if own is None else own


class ArgumentContainer(Container):
    """The container of an argument, whose storage is a `ThreadCell`."""

    @classmethod
    def around(cls, var: Variable, cell: ThreadCell) -> Container:
        container = cls(var, cell.common)
        container.storage = cell
        return container

    def _count(self, times: int) -> None:
        self.storage.provided = times

    provided = property(attrgetter("storage.provided"), _count)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain `Container`. Linking the loaded function wraps it again."""
        return object.__new__, (Container,), vars(self) | {"storage": self.storage.common}

    #: Deep copies must go through `__reduce__`, since `Container`'s method would copy the cell.
    __deepcopy__ = None
