"""A missing part of CUDA is named, with the extra that brings it."""

import os
import pickle
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests import cupy_on_host

EITHER_EXTRA = r"'scalarscan\[cuda\]' if .* CUDA 13, or 'scalarscan\[cuda12\]' if .* CUDA 12"
EACH_EXTRA = pytest.mark.parametrize(("version", "extra"), [(13020, "cuda"), (12090, "cuda12")])


class CUDARuntimeError(RuntimeError):
    pass


def raising(error):
    def fail(*args):
        raise error

    return fail


@pytest.fixture
def install(monkeypatch):
    """Stand in for a machine with these versions, on which nothing is missing yet."""

    def install(driver=13000, built_for=13020):
        runtime = SimpleNamespace(
            driverGetVersion=lambda: driver,
            getDeviceCount=lambda: 1,
            CUDARuntimeError=CUDARuntimeError,
        )
        build = SimpleNamespace(get_build_version=lambda: built_for)
        modules = {
            "cupy": SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, driver=build)),
            "cuda.core": SimpleNamespace(),
            "cuda.bindings.nvrtc": SimpleNamespace(nvrtcVersion=lambda: (0, 13, 0)),
            "cuda.pathfinder": SimpleNamespace(find_nvidia_header_directory=lambda name: "include"),
        }
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        return modules

    return install


@pytest.mark.parametrize(("driver", "built_for"), [(13000, 13020), (13000, 12090), (12020, 12090)])
def test_a_driver_serves_its_major_version_and_earlier_ones(install, driver, built_for):
    install(driver, built_for)
    ss.mode("cuda")


@pytest.mark.parametrize(
    ("module", "package"),
    [("cupy", "CuPy"), ("cuda.core", "cuda-core"), ("cuda.bindings.nvrtc", "cuda-bindings")],
)
def test_a_missing_package(install, monkeypatch, module, package):
    install()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"{package}, which is not installed.*{EITHER_EXTRA}"):
        ss.mode("cuda")


def test_a_cupy_that_fails_to_import(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart.so.12')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(ImportError, match=f"CuPy, which fails to import.*{EITHER_EXTRA}") as caught:
        ss.mode("cuda")
    assert "libcudart" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        (0, f"no driver.*{EITHER_EXTRA}"),
        (12080, r"only CUDA 12.*uninstall cupy-cuda13x.*'scalarscan\[cuda12\]'"),
        (11080, r"only CUDA 11\. Update the driver\.$"),
    ],
)
def test_a_missing_or_old_driver(install, driver, message):
    install(driver)
    with pytest.raises(RuntimeError, match=message):
        ss.mode("cuda")


def test_a_driver_without_a_device(install):
    runtime = install()["cupy"].cuda.runtime
    runtime.getDeviceCount = raising(CUDARuntimeError("cudaErrorNoDevice"))
    with pytest.raises(RuntimeError, match=r"cudaErrorNoDevice.*CUDA_VISIBLE_DEVICES"):
        ss.mode("cuda")


@EACH_EXTRA
def test_missing_nvrtc(install, version, extra):
    install(built_for=version)["cuda.bindings.nvrtc"].nvrtcVersion = raising(RuntimeError())
    with pytest.raises(ImportError, match=rf"NVRTC.*'scalarscan\[{extra}\]'"):
        ss.mode("cuda")


@EACH_EXTRA
def test_missing_headers(install, version, extra):
    install(built_for=version)["cuda.pathfinder"].find_nvidia_header_directory = lambda name: None
    with pytest.raises(ImportError, match=rf"headers.*'scalarscan\[{extra}\]'"):
        ss.mode("cuda")


@EACH_EXTRA
def test_only_a_matrix_product_needs_cublas(monkeypatch, version, extra):
    class WithoutCublas(SimpleNamespace):
        cublas = property(raising(ImportError("libcublas")))

    x = pt.dmatrix("x")
    with cupy_on_host.installed() as cupy:
        cuda = WithoutCublas(**vars(cupy.cuda))
        cuda.driver = SimpleNamespace(get_build_version=lambda: version)
        monkeypatch.setattr(cupy, "cuda", cuda)
        assert pytensor.function([x], x.max(), ss.mode("cuda"))([[1.0, 2.0]]) == 2
        with pytest.raises(ImportError, match=rf"cuBLAS.*'scalarscan\[{extra}\]'"):
            pytensor.function([x], x @ x, ss.mode("cuda"))


def test_a_function_that_is_unpickled_without_cupy(monkeypatch):
    x = pt.dvector("x")
    with cupy_on_host.installed():
        stored = pickle.dumps(pytensor.function([x], x.max(), ss.mode("cuda")))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=f"needs CuPy.*{EITHER_EXTRA}"):
        pickle.loads(stored)


@pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")
def test_cupy_itself_without_a_gpu():
    command = [sys.executable, "-c", "import scalarscan; scalarscan.mode('cuda')"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "needs an NVIDIA GPU" in done.stderr
