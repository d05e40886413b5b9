"""Compiled kernels on disk, under a hash of everything that went into them."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from pytensor import config


def digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()


def cached_binary(name: str, compile_binary: Callable[[], bytes]) -> bytes:
    """The binary stored as `name`; it is compiled and stored if it is missing or damaged."""
    if not config.numba__cache:
        return compile_binary()
    path = Path(config.base_compiledir) / "scalarscan" / name
    size = sha256().digest_size
    with suppress(OSError):
        stored = path.read_bytes()
        if sha256(stored[size:]).digest() == stored[:size]:
            return stored[size:]

    binary = compile_binary()
    with suppress(OSError):  # A cache that cannot be written only costs time.
        _write_at_once(path, sha256(binary).digest() + binary)
    return binary


def _write_at_once(path: Path, data: bytes) -> None:
    """No reader sees part of the file. Unlike one from `tempfile`, other users may read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(uuid.uuid4().hex)
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
