"""Compiled kernels on disk, under a hash of everything that went into them."""

import dataclasses
import pickle
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache, lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import numpy
import pytensor
import scipy
from pytensor import config
from pytensor.raise_op import CheckAndRaise

from scalarscan._compat import Constant, Graph, ps

#: Their rules for derivatives, their constant folding and their printing of IR shape our code.
_LIBRARIES = (pytensor, numpy, scipy, llvmlite)


def digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()


def _source_digest() -> str:
    package = Path(__file__).parents[1]
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cuh"))
    return sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


_SOURCE_AT_IMPORT = _source_digest()


@cache
def generator_digest() -> str:
    """A hash of scalarscan's own source and of the versions of what it generates code with.

    A target is imported at its first use, and the package may have been upgraded by then.
    """
    versions = (module.__version__ for module in _LIBRARIES)
    return digest(_SOURCE_AT_IMPORT, _source_digest(), *versions)


class _UnknownOp(Exception):
    pass


def fingerprint(*values: object) -> str | None:
    """A hash of `values` and of the generator, which is the same in every process.

    It is None if they hold an Op from elsewhere, whose derivative may be edited at any time.
    """
    try:
        return digest(_structure(values), generator_digest())
    except _UnknownOp:
        return None


def _structure(value: Any) -> object:
    """`value` in tuples, strings and numbers, whose `repr` is complete and has no addresses."""
    match value:
        case None | str() | int() | float() | Enum():
            return value
        case tuple():
            return tuple(map(_structure, value))
        case frozenset():
            return sorted(value)
        case ps.ScalarType():
            return value.dtype
        case Graph():
            return _graph_digest(value)
        case CheckAndRaise():
            error = value.exc_type
            if "<locals>" in error.__qualname__ or error.__module__ == "__main__":
                raise _UnknownOp  # Another process could not find the class by its name.
            return error.__module__, error.__qualname__, value.msg
        case ps.ScalarOp():
            kind = type(value)
            if not kind.__module__.startswith(("scalarscan.", "pytensor.scalar.")):
                raise _UnknownOp
            props = [getattr(value, name) for name in getattr(value, "__props__", ())]
            bodies = getattr(value, "inner_graphs", {}).values()
            return kind.__module__, kind.__name__, _structure((*props, *bodies))
    if not dataclasses.is_dataclass(value):
        raise _UnknownOp
    fields = (field for field in dataclasses.fields(value) if field.compare)
    return tuple(_structure(getattr(value, field.name)) for field in fields)


@lru_cache(maxsize=1024)
def _graph_digest(graph: Graph) -> str:
    nodes = graph.toposort()
    variables = [*graph.inputs, *(var for node in nodes for var in node.outputs)]
    numbers = {var: i for i, var in enumerate(variables)}

    def name(var: Any) -> object:
        return (var.dtype, var.data.tobytes()) if isinstance(var, Constant) else numbers[var]

    return digest(
        [var.dtype for var in variables],
        [(_structure(node.op), len(node.outputs), *map(name, node.inputs)) for node in nodes],
        list(map(name, graph.outputs)),
    )


def cached[T](name: str, build: Callable[[], T]) -> T:
    """The value stored as `name`. It is built and stored if it is missing or damaged."""
    if not config.numba__cache:
        return build()
    path = Path(config.base_compiledir) / "scalarscan" / name
    with suppress(OSError, zlib.error):  # The compressed stream ends in a checksum.
        return pickle.loads(zlib.decompress(path.read_bytes()))
    value = build()
    with suppress(OSError):  # A cache that cannot be written only costs time.
        _write_at_once(path, zlib.compress(pickle.dumps(value), level=1))
    return value


def _write_at_once(path: Path, data: bytes) -> None:
    """Write so that no reader sees part of the file. `tempfile` would hide it from other users."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(uuid.uuid4().hex)
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
