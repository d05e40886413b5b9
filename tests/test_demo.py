"""``python -m scalarscan``."""

import pytest

from scalarscan import demo

pytestmark = pytest.mark.float64


def test_demo_measures_each_target_that_is_available(capsys, monkeypatch):
    monkeypatch.setattr(demo, "SIZE", 100)
    demo.main()
    rows = {line[:24].strip(): line[24:].split() for line in capsys.readouterr().out.splitlines()}
    assert {"PyTensor (Numba)", "scalarscan cuda"} < rows.keys()
    for target in ("cpu", "scan"):
        assert all(float(error) < 2e-12 for error in rows[f"scalarscan {target}"][:2])
