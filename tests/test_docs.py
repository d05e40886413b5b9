"""The examples in the manual and the notebooks run."""

import json
from pathlib import Path

import pytest

import scalarscan as ss
from notebooks.execute import NOTEBOOKS, execute
from tests.helpers import examples

pytestmark = pytest.mark.float64

ROOT = Path(__file__).parents[1]


def run_examples(path):
    try:
        exec(compile("\n".join(examples(path)), path.name, "exec"), {})
    finally:
        ss.disable()


GPU_PAGE = ROOT / "docs" / "gpu.md"
PAGES = sorted({ROOT / "README.md", *ROOT.glob("docs/*.md")} - {GPU_PAGE})


@pytest.mark.parametrize("path", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples(path):
    run_examples(path)


def test_gpu_examples(cupy):
    run_examples(GPU_PAGE)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebook_runs_and_is_stored_with_its_figures(path):
    def figures(notebook):
        outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", ())]
        return sum("image/png" in output.get("data", ()) for output in outputs)

    assert figures(execute(path)) == figures(json.loads(path.read_text())) > 0


def test_every_rewrite_is_documented():
    from scalarscan.pipeline import IN_OPTDB, rewrites

    page = (ROOT / "docs" / "architecture.md").read_text()
    assert [name for name in (*rewrites._names, *IN_OPTDB) if f"`{name}`" not in page] == []
