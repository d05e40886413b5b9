"""From a graph of whole arrays to a target's code, through the caches."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

from scalarscan._compat import Graph, Variable
from scalarscan.arrays.array import POSITIONS, Array, Buffer
from scalarscan.arrays.reader import routine_of
from scalarscan.arrays.simplify import inlined
from scalarscan.arrays.statements import Routine
from scalarscan.kernel.body import graph_of
from scalarscan.kernel.cache import cached, digest, fingerprint
from scalarscan.kernel.compile import compile_flags


def compile_routine[T](
    graph: Graph, emit: Callable[[Routine, int], T], machine: Hashable, threads: int
) -> T:
    """The code of `graph`. `emit` must depend on nothing but its arguments and `machine`."""
    return _compile(graph, emit, threads, (machine, compile_flags()))


@lru_cache(maxsize=64)
def _compile[T](graph: Graph, emit: Callable[[Routine, int], T], threads: int, flags: object) -> T:
    routine = routine_of(inlined(graph))
    key = fingerprint(_numbered(routine), emit.__module__, threads, flags)
    code = partial(emit, routine, threads)
    return code() if key is None else cached(f"{key}.routine", code)


def _numbered(routine: Routine) -> tuple[object, Graph]:
    """`routine` with numbers for its buffers and its expressions, and the graph of the latter."""
    buffers: dict[Buffer, int] = {POSITIONS: 0}
    expressions: dict[Variable, int] = {}

    def plain(value: Any) -> object:
        match value:
            case Variable():
                return "expression", expressions.setdefault(value, len(expressions))
            case Buffer(dtype, size, data):
                content = None if data is None else digest(data.tobytes())
                return buffers.setdefault(value, len(buffers)), dtype, plain(size), content
            case Array(shape, element, views):
                return plain((shape, element, views, value.operands))
            case tuple() | list():
                return type(value).__name__, *map(plain, value)
        return plain(list(vars(value).values())) if dataclasses.is_dataclass(value) else value

    return plain(routine), graph_of(list(expressions), ())[0]
