"""Run notebooks and store their outputs: ``python notebooks/execute.py [notebook ...]``.

It needs no Jupyter. A cell's output is what it prints, its last expression, and its figures.
"""

import ast
import base64
import io
import json
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import matplotlib.pyplot as plt
from PIL import Image

import scalarscan as ss

NOTEBOOKS = sorted(Path(__file__).resolve().parent.glob("*.ipynb"))
DPI = 90


def execute(path: Path) -> dict[str, Any]:
    """The notebook with fresh outputs. As in Jupyter, it runs in its own folder."""
    notebook, namespace = json.loads(path.read_text()), {"__name__": "__main__"}
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    plt.switch_backend("agg")
    with chdir(path.parent), patch.object(plt, "show", lambda: None), plt.rc_context():
        try:
            for count, cell in enumerate(cells, 1):
                source, label = "".join(cell["source"]), f"{path.name}, cell {count}"
                outputs = _run(source, label, namespace) + _take_figures()
                cell |= {"execution_count": count, "outputs": outputs}
        finally:
            ss.disable()
    return notebook


def _run(source: str, label: str, namespace: dict[str, Any]) -> list[dict[str, Any]]:
    module = ast.parse(source)
    is_shown = module.body and isinstance(module.body[-1], ast.Expr) and source.strip()[-1] != ";"
    last = ast.Expression(module.body.pop().value) if is_shown else None
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(module, label, "exec"), namespace)
        if last and (value := eval(compile(last, label, "eval"), namespace)) is not None:
            print(repr(value))
    lines = printed.getvalue().splitlines(keepends=True)
    return [{"output_type": "stream", "name": "stdout", "text": lines}] if lines else []


def _take_figures() -> list[dict[str, Any]]:
    outputs = []
    for number in plt.get_fignums():
        drawn, stored = io.BytesIO(), io.BytesIO()
        plt.figure(number).savefig(drawn, format="png", dpi=DPI, bbox_inches="tight")
        # A palette makes the file several times smaller.
        Image.open(drawn).convert("RGB").quantize(128).save(stored, "png", optimize=True)
        data = {"image/png": base64.b64encode(stored.getvalue()).decode()}
        outputs.append({"output_type": "display_data", "metadata": {}, "data": data})
    plt.close("all")
    return outputs


if __name__ == "__main__":
    for path in [Path(name).resolve() for name in sys.argv[1:]] or NOTEBOOKS:
        print(f"Running {path.name}", flush=True)
        path.write_text(json.dumps(execute(path), indent=1, ensure_ascii=False) + "\n")
