"""Refuse a PyTensor whose internals are not the ones that scalarscan was written for."""

import re

import pytensor

OLDEST, TOO_NEW = "3.4.1", "3.5"


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version.partition("+")[0])[:3]))


# A build from a repository without tags calls itself version 0, which says nothing of its age.
if (_found := _release(pytensor.__version__)) != (0,) and not (
    _release(OLDEST) <= _found < _release(TOO_NEW)
):
    raise ImportError(
        f"scalarscan needs PyTensor {OLDEST} or later, before {TOO_NEW}, but found "
        f"{pytensor.__version__}. Run: pip install 'pytensor>={OLDEST},<{TOO_NEW}'"
    )
