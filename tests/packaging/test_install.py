"""What pip installs works outside the checkout. These tests download the dependencies."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version

import scalarscan as ss

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
#: For each extra, a module that it must bring.
BRINGS = {"pymc": "pymc", "jax": "jax", "dev": "hypothesis"}
#: These extras take gigabytes, so they are only resolved. Each is for one major version of CUDA.
CUDA_EXTRAS = {"cuda": 13, "cuda12": 12}
SAMPLE = """
import pymc as pm, scalarscan as ss
with ss.enable(), pm.Model():
    pm.Normal("x")
    pm.sample(10, tune=10, chains=1)
"""


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


class Environment:
    """A new virtual environment, used from a folder that holds nothing else."""

    def __init__(self, folder):
        self.folder = folder
        call(sys.executable, "-m", "venv", "venv", cwd=folder)

    def python(self, *arguments):
        return call(self.folder / "venv" / "bin" / "python", *arguments, cwd=self.folder)

    def install(self, *arguments):
        self.python("-m", "pip", "install", "--quiet", "--no-compile", *arguments)

    def resolve(self, *requirements):
        """The versions that pip would install, from the wheels' metadata alone."""
        self.install("pip>=25.3")  # Older ones download the wheels even in a dry run.
        options = ["--quiet", "--dry-run", "--use-feature=fast-deps", "--report=-"]
        report = json.loads(self.python("-m", "pip", "install", *options, *requirements))
        packages = [item["metadata"] for item in report["install"]]
        return {canonicalize_name(p["name"]): Version(p["version"]) for p in packages}

    def check_demo(self):
        location = self.python("-c", "import scalarscan; print(scalarscan.__file__)")
        assert Path(location.strip()).resolve().is_relative_to(self.folder.resolve())
        lines = self.python("-m", "scalarscan").splitlines()
        assert lines[0].startswith(f"scalarscan {ss.__version__}:")
        [row] = [line.split() for line in lines if line.startswith("scalarscan cpu ")]
        assert max(map(float, row[2:4])) < 2e-12


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's files, without what earlier builds left in it."""
    folder = tmp_path_factory.mktemp("source")
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.splitlines()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Snapshot"]):
        call(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    call(sys.executable, "-m", "build", cwd=source)  # By way of the source distribution.
    [path] = (source / "dist").glob("*.whl")
    return path


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")


def test_the_wheel_holds_the_whole_package_and_the_licence(source, wheel):
    names = zipfile.ZipFile(wheel).namelist()
    files = call("git", "ls-files", "scalarscan", cwd=source).splitlines()
    assert sorted(name for name in names if ".dist-info/" not in name) == sorted(files)
    assert "scalarscan/py.typed" in names
    assert f"scalarscan-{ss.__version__}.dist-info/licenses/LICENSE" in names


def test_the_wheel_runs_and_then_each_extra_installs(wheel, environment):
    environment.install(wheel)
    environment.check_demo()
    for extra in [name for name in EXTRAS if name not in CUDA_EXTRAS]:
        script = f"from importlib.util import find_spec; print(bool(find_spec({BRINGS[extra]!r})))"
        assert environment.python("-c", script).strip() == "False"
        environment.install(f"{wheel}[{extra}]")
        assert environment.python("-c", script).strip() == "True"
        if extra == "pymc":
            environment.python("-c", SAMPLE)
    assert "No broken requirements" in environment.python("-m", "pip", "check")


@pytest.mark.skipif(sys.platform == "darwin", reason="CUDA has no wheels for macOS")
@pytest.mark.parametrize(("extra", "major"), CUDA_EXTRAS.items())
def test_a_cuda_extra_resolves_to_every_library_of_one_cuda(wheel, environment, extra, major):
    resolved = environment.resolve(f"{wheel}[{extra}]")
    assert {name for name in resolved if name.startswith("cupy")} == {f"cupy-cuda{major}x"}
    assert "cuda-core" in resolved
    assert resolved["cuda-bindings"].major == major
    # NVRTC compiles every kernel, CuPy's own include the runtime's headers, and cuBLAS multiplies.
    for library in ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cublas"):
        majors = [version.major for name, version in resolved.items() if name.startswith(library)]
        assert majors == [major]


def test_it_resolves_beside_pymc_extras_and_pymc_marketing(wheel, environment):
    resolved = environment.resolve(f"{wheel}[pymc]", "pymc-extras>=0.15", "pymc-marketing>=1.3")
    assert {"scalarscan", "pymc", "pymc-extras", "pymc-marketing"} <= resolved.keys()


def test_a_git_url_runs(source, environment):
    environment.install(f"git+{source.as_uri()}")
    environment.check_demo()
