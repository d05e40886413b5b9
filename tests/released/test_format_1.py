"""What the first release pickled still loads, and gives the values that it gave then."""

import lzma
import pickle
from contextlib import nullcontext
from pathlib import Path

import pytensor
import pytest

from tests import cupy_on_host
from tests.helpers import close, mode_for

STORED = pickle.loads(lzma.decompress(Path(__file__).with_name("format_1.pickle.xz").read_bytes()))
EXAMPLES = STORED["examples"]

pytestmark = [
    pytest.mark.float64,
    pytest.mark.skipif(
        pytensor.__version__ != STORED["pytensor"], reason="pickles need the same PyTensor"
    ),
]


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_graph_compiles_and_can_be_differentiated(name):
    x, (y, slope) = pickle.loads(EXAMPLES[name]["graph"])
    function = pytensor.function([x], [y, slope, pytensor.grad(y.sum(), x)])
    value, slope = EXAMPLES[name]["values"]
    close(function(STORED["argument"]), [value, slope, slope], rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "compiled_for"),
    [(name, target) for name, example in EXAMPLES.items() for target in example["functions"]],
)
def test_a_compiled_function_runs(name, compiled_for):
    mode_for({"threads": "cpu", "cuda": "cuda-on-host"}.get(compiled_for, compiled_for))
    with cupy_on_host.installed() if compiled_for == "cuda" else nullcontext():
        function = pickle.loads(EXAMPLES[name]["functions"][compiled_for])
        close(function(STORED["argument"]), EXAMPLES[name]["values"], rtol=1e-12)


@pytest.mark.parametrize("name", ["over elements", "along an axis"])
def test_a_function_compiled_for_the_gpu_runs_there(name):
    mode_for("cuda")
    function = pickle.loads(EXAMPLES[name]["functions"]["cuda"])
    close(function(STORED["argument"]), EXAMPLES[name]["values"], rtol=1e-12)
