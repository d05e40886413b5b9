"""The versions of PyTensor that are supported, and the message for any other."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from scalarscan._requirements import OLDEST, TOO_NEW


def test_the_supported_pytensor_is_the_one_that_pip_installs():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert f"pytensor>={OLDEST},<{TOO_NEW}" in project["dependencies"]


@pytest.mark.parametrize("version", ["2.38.2", "3.3.7", "3.5.0rc1", "3.10.0+2.g1234567"])
def test_another_pytensor_is_refused_before_its_internals_are_missed(version):
    script = f"""
import pytensor.graph.basic
pytensor.__version__ = {version!r}
del pytensor.graph.basic.FrozenApply
import scalarscan
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f"but found {version}. Run: pip install 'pytensor>={OLDEST}" in error
