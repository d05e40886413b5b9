"""Whether `scalarscan.enable` is on. Hooks that cannot be removed look here."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

enabled = False
_suspended = ContextVar("scalarscan_suspended", default=False)


def is_active() -> bool:
    return enabled and not _suspended.get()


@contextmanager
def suspended() -> Iterator[None]:
    """Build graphs, in this thread, as if scalarscan were not enabled."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)
