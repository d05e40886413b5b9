"""Programs over whole tensors. What they should give is what PyTensor gives without `enable`."""

import math
import re
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor
import pytensor.tensor as pt
from hypothesis import strategies as st
from pytensor.compile.mode import Mode

import scalarscan as ss
from scalarscan.link.cuda.linker import CudaLinker
from tests.differential.graph import LAYOUTS, in_layout, run_repeatedly, settings
from tests.differential.writer.expressions import FLOATS
from tests.differential.writer.rows import RowWriter, Tensor
from tests.helpers import kernels

#: Both are relative to the largest entry of a result, or to 1.
TOLERANCES = {"float64": 1e-9, "float32": 2e-3}
#: Axes are shortened until no tensor has more elements, as Python takes them one at a time.
MAX_ELEMENTS = 1600


@dataclass(frozen=True)
class Given:
    tensor: Tensor
    #: "input", "shared" or "constant".
    held_as: str
    static_shape: tuple[int | None, ...]
    layout: str


@dataclass(frozen=True)
class RowCase:
    source: str
    inputs: tuple[Given, ...]
    lengths: dict[str, int]
    #: "plain"; "repeated" if few rows are distinct; or "extreme" if some floats are not finite.
    data: str
    #: The inputs in which the first output is differentiated.
    parameters: tuple[int, ...]
    features: frozenset[str]
    kind = "rows"

    def __str__(self):
        inputs = "".join(
            f"# {x.tensor!r}, {x.held_as}, {x.static_shape}, {x.layout}\n" for x in self.inputs
        )
        return (
            f"{inputs}# {self.lengths}, {self.data}, gradients in {self.parameters}\n{self.source}"
        )

    def values(self):
        rng = np.random.default_rng(zlib.crc32(self.source.encode()))
        order = rng.integers(min(self.lengths["n"], 7) or 1, size=self.lengths["n"])
        for each in self.inputs:
            array = self._values(rng, each.tensor)
            for i, axis in enumerate(each.tensor.axes):
                array = array.take(order, i) if axis == "n" and self.data == "repeated" else array
            yield in_layout(array, each.layout)

    def _values(self, rng, x):
        shape = [self.lengths.get(axis, axis) for axis in x.axes]
        if x.into is not None:
            length, limits = self.lengths.get(x.into, x.into), np.iinfo(x.dtype)
            least = max(-length * int(rng.integers(2)), limits.min)
            return rng.integers(least, min(length, limits.max) or 1, shape, x.dtype)
        if x.dtype not in FLOATS:
            return rng.integers(2 if x.dtype == "bool" else 4, size=shape).astype(x.dtype)
        array = np.asarray(rng.uniform(-2, 2, shape), x.dtype)
        if self.data == "extreme" and array.size > 4 and rng.random() < 0.4:
            array.flat[rng.integers(array.size)] = rng.choice([np.nan, np.inf, -np.inf])
        return array

    def run(self, mode, *, enable):
        """The results, and the function that gave them."""
        feed, arguments = {}, []
        # With a C compiler, PyTensor would use it for inner graphs, which is slow.
        with settings(enable=enable), pytensor.config.change_flags(cxx=""):
            for each, array in zip(self.inputs, self.values(), strict=True):
                name, shape = each.tensor.name, each.static_shape
                if each.held_as == "constant":
                    arguments.append(pt.constant(array, name, dtype=array.dtype))
                elif each.held_as == "shared":
                    arguments.append(pytensor.shared(array, name, borrow=True, shape=shape))
                else:
                    arguments.append(pt.tensor(name, dtype=array.dtype, shape=shape))
                    feed[arguments[-1]] = array
            exec(self.source, namespace := {"np": np, "pt": pt})
            outputs = namespace["program"](*arguments)
            parameters = [arguments[i] for i in self.parameters]
            outputs += pt.grad(outputs[0], parameters, disconnected_inputs="ignore")
            function = pytensor.function(list(feed), outputs, mode, on_unused_input="ignore")
            return run_repeatedly(function, list(feed.values())), function


@st.composite
def row_cases(draw):
    writer = RowWriter(draw)
    choose = writer.choose
    for _ in range(choose(2, 1, 3, 4, 5)):
        writer.statement()
    summed = dict.fromkeys([writer.density(writer.made[-1]), choose(*writer.made)])
    others = [x for x in (*writer.others, *writer.made[-3:]) if choose(False, False, False, True)]
    results = [" + ".join(f"{x}.sum()" for x in summed), *map(str, others)]
    body = "\n".join([*writer.lines, f"    return [{', '.join(results)}]\n"])

    shapes = choose("static", "unknown", "partly known", "constant data")
    is_known = shapes in ("static", "constant data")
    n = choose(256, 257, 300, 513) if is_known else choose(13, 37, 13, 37, 255, 257, 1, 0)
    lengths = {"n": n, "m": choose(11, 12), "g": choose(12, 3, 1, 270), "h": choose(5, 14)}
    for name, less in (("g", 12), ("n", 256), ("n", 43), ("n", 24), ("n", 13)):
        sizes = (math.prod(lengths.get(axis, axis) for axis in x.axes) for x in writer.made)
        if max(sizes) > MAX_ELEMENTS:
            lengths[name] = min(lengths[name], less)
    if n == 0 and choose(False, True):
        lengths["g"] = 0

    inputs = []
    for x in (x for x in writer.inputs if re.search(rf"\b{x.name}\b", body)):
        held_as = choose("input", "input", "shared", *["constant"] * (shapes != "unknown"))
        if shapes == "constant data":
            held_as = "constant" if "n" in x.axes or x.into else "input"
        static_shape = tuple(
            lengths.get(axis, axis)
            if is_known or axis == 1 or choose(False, shapes != "unknown" or axis != "n")
            else None
            for axis in x.axes
        )
        inputs.append(Given(x, held_as, static_shape, choose(*LAYOUTS)))
    floats = [i for i, x in enumerate(inputs) if x.tensor.dtype in FLOATS]
    variables = [i for i in floats if inputs[i].held_as != "constant"]
    # At a NaN, PyTensor's gradient of `gammaincc` takes all of its 100,000 steps.
    extreme = ["extreme"] * ("gammaincc" not in body)
    data = choose(
        "plain", "plain", *extreme, *["repeated"] * (4 if shapes == "constant data" else 1)
    )
    return RowCase(
        f"def program({', '.join(each.tensor.name for each in inputs)}):\n{body}",
        tuple(inputs),
        lengths,
        data,
        tuple(i for i in variables if choose(True, "n" not in inputs[i].tensor.axes, False, True)),
        frozenset([*writer.features, f"rows: shapes {shapes}", f"rows: {data} values"]),
    )


class RowExpectation:
    def __init__(self, case):
        self.case, self.tally = case, Counter()

    @cached_property
    def as_written(self):
        """The results with no rewrites. There are none if PyTensor refuses the program."""
        return self._upstream(Mode("py", None))

    def _upstream(self, mode):
        if isinstance(mode.linker, CudaLinker):
            mode = ss.mode("scan")  # It has the same rewrites, and none of our code runs in it.
        with suppress(Exception):
            return self.case.run(mode, enable=False)[0]
        return None

    def check(self, mode):
        """PyTensor's own rewrites may fail too, or make or lose a NaN. That is no fault of ours."""
        if self.as_written is None:
            return
        try:
            results, function = self.case.run(mode, enable=True)
        except Exception:
            if self._upstream(mode) is None:
                return
            raise
        found = [node.op.kernel.access for node in kernels(function)]
        if isinstance(mode.linker, CudaLinker):  # There, all elementwise work is in kernels anyway.
            found = [access for access in found if access.has_tables]
        self.tally.update(row_programs=1, with_kernels=min(len(found), 1))
        if any(wrong.any() for wrong in self._differences(results, self.as_written)):
            rewritten = self._upstream(mode) or self.as_written
            both = (self._differences(results, each) for each in (self.as_written, rewritten))
            for j, wrong in enumerate(map(np.logical_and, *both)):
                got, expected = results[j], self.as_written[j]
                assert not wrong.any(), (
                    f"Output {j} is wrong in {wrong.sum()} of {got.size} places. It is "
                    f"{got[wrong][:3]}, and should be {expected[wrong][:3]}."
                )

    def _differences(self, results, expectations):
        tolerance = max(TOLERANCES.get(each.tensor.dtype, 0) for each in self.case.inputs)
        for j, (got, expected) in enumerate(zip(results, expectations, strict=True)):
            kinds = [(x.dtype, x.shape) for x in (got, expected)]
            assert kinds[0] == kinds[1], f"Output {j} is {kinds[0]}, and should be {kinds[1]}."
            if got.dtype.kind != "f":
                yield np.asarray(got != expected)
                continue
            scale = abs(expected[np.isfinite(expected)]).max(initial=1)
            yield ~np.isclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
