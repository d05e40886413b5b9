"""Refuse a PyTensor whose internals are not the ones that scalarscan was written for."""

import pytensor
from packaging.version import Version

OLDEST, TOO_NEW = "3.3.8", "3.5"

# A build of unreleased code counts as the release that it is named after.
_found = Version(Version(pytensor.__version__).base_version)

# A build from a repository without tags calls itself version 0, which says nothing of its age.
if Version("0") != _found and not Version(OLDEST) <= _found < Version(TOO_NEW):
    raise ImportError(
        f"scalarscan needs PyTensor {OLDEST} or later, before {TOO_NEW}, but found "
        f"{pytensor.__version__}. Run: pip install 'pytensor>={OLDEST},<{TOO_NEW}'"
    )
