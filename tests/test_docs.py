"""The examples in the manual and the notebooks run, and the manual's links lead somewhere."""

import json
import re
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


def name_of(page):
    return page.relative_to(ROOT).as_posix()


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GPU_PAGES = [page for page in PAGES if page.stem == "gpu"]


@pytest.mark.parametrize(
    "path", [page for page in PAGES if examples(page) and page not in GPU_PAGES], ids=name_of
)
def test_examples(path):
    run_examples(path)


@pytest.mark.parametrize("path", GPU_PAGES, ids=name_of)
def test_gpu_examples(path, cupy):
    run_examples(path)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_lead_to_pages_and_headings_that_exist():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(
            r"(?<!!)\[[^][]+\]\(([\w./-]*)(?:#([\w-]+))?\)", prose(page)
        ):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {file}#{anchor}")
    assert broken == []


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
