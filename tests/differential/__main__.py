"""Worker processes cannot import this module, so the work is in `runner`."""

import sys

from tests.differential.runner import main

sys.exit(main())
