"""The manual's promises name tests that exist, and its limits are the ones enforced."""

import re
from pathlib import Path

from scalarscan.ops import capacity

TESTS = Path(__file__).parents[1]
DOCS = TESTS.parent / "docs"
TEST_NAME = re.compile(r"`([\w/]+\.py)::(\w+)`")


def test_every_promise_names_a_test_that_exists():
    page = (DOCS / "promises.md").read_text()
    tables = re.findall(r"\| Promise \| Test \|\n.*\n((?:\|.*\n)+)", page)
    assert tables
    assert [row for row in "".join(tables).splitlines() if not TEST_NAME.search(row)] == []
    missing = [
        (path, name)
        for path, name in TEST_NAME.findall(page)
        if f"def {name}(" not in (TESTS / path).read_text()
    ]
    assert missing == []


def test_the_stated_limits_are_those_enforced():
    section = (DOCS / "loops.md").read_text().partition("| Limit | At most |")[2]
    stated = re.findall(r"^\| [^|]+ \| (\d+) \|$", section.partition("\n\n")[0], re.MULTILINE)
    enforced = capacity.MAX_STATE_SIZE, capacity.MAX_NESTING_DEPTH, capacity.MAX_DERIVATIVE_ORDER
    assert tuple(map(int, stated)) == enforced
