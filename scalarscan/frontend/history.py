"""Remember the kinds that a nested loop's state reached when its outer body was last traced."""

from collections import defaultdict
from collections.abc import Hashable

from scalarscan.frontend.dtypes import Kind


class History:
    """The record of one construct, known by its place among those that a callable makes.

    A body is traced again when its state has widened, so a loop inside it can start from the kinds
    that it reached before. If it began afresh, the traces would double with each level of nesting.
    """

    def __init__(self) -> None:
        self.kinds: dict[Hashable, list[Kind]] = {}
        self._nested: defaultdict[tuple[str, int], History] = defaultdict(History)
        self._argument, self._count = "", 0

    def begin_call(self, argument: str) -> None:
        self._argument, self._count = argument, 0

    def forget_nested(self) -> None:
        self._nested.clear()

    def next_nested(self) -> "History":
        self._count += 1
        return self._nested[self._argument, self._count]
