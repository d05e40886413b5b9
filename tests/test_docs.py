"""The examples in the manual and the notebooks run, and so does the demo."""

import json
import re
from pathlib import Path

import pytest

import scalarscan as ss
from scalarscan import demo

ROOT = Path(__file__).parents[1]


def examples(path):
    if path.suffix == ".md":
        return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
    cells = json.loads(path.read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")])


@pytest.mark.parametrize("path", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples(path):
    try:
        exec(compile("\n".join(examples(path)), path.name, "exec"), {})
    finally:
        ss.disable()


def test_every_rewrite_is_documented():
    from scalarscan.rewrites import rewrites

    page = (ROOT / "docs" / "architecture.md").read_text()
    assert [name for name in rewrites._names if f"`{name}`" not in page] == []


def test_demo_measures_each_target_that_is_available(capsys, monkeypatch):
    monkeypatch.setattr(demo, "SIZE", 100)
    demo.main()
    rows = {line[:24].strip(): line[24:].split() for line in capsys.readouterr().out.splitlines()}
    assert {"PyTensor (Numba)", "scalarscan cuda"} < rows.keys()
    for target in ("cpu", "scan"):
        assert all(float(error) < 2e-12 for error in rows[f"scalarscan {target}"][:2])
