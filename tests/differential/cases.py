"""A program together with the shapes, layouts and values of its inputs."""

import zlib
from dataclasses import dataclass

import hypothesis
import numpy as np
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from tests.differential.writer import DTYPES, FLOATS, Writer

LAYOUTS = ("C", "F", "strided", "reversed")
#: Lengths on both sides of a group of lanes, a block of threads and a tile.
LONG = (17, 67, 130, 300, 2100)
#: A long dimension repeats this many elements in a random order, which spares the reference work.
DISTINCT = 7


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    #: Each entry is the case's own or 1. Leading ones may be left out, except in a row.
    shape: tuple[int, ...]
    layout: str
    #: Whether it also has the axis that axis loops run along.
    is_row: bool = False


@dataclass(frozen=True)
class Output:
    dtype: str
    is_row: bool = False


@dataclass(frozen=True)
class Case:
    source: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    #: The shape of the elements. Rows have a dimension of `length` more, at `axis`.
    shape: tuple[int, ...]
    axis: int
    length: int
    #: The derivatives to check, each as the positions of the inputs that it is taken in.
    derivatives: tuple[tuple[int, ...], ...]

    def __str__(self):
        inputs = "".join(f"# {each}\n" for each in self.inputs)
        return (
            f"{inputs}# shape={self.shape}, axis={self.axis}, length={self.length}, "
            f"derivatives={self.derivatives}\n{self.source}"
        )

    def program(self, ss, pt, along):
        namespace = {"ss": ss, "pt": pt, "np": np, "along": along}
        exec(self.source, namespace)
        return namespace["program"]

    def random(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.source}{purpose}".encode()))

    def sample(self, purpose, draw):
        """For each input, ``draw(rng, dtype, shape)``, with the axis last: of length 1 if none."""
        rng, arrays = self.random(purpose), []
        orders = [self.random(n).integers(DISTINCT, size=n) for n in self.shape]
        for each in self.inputs:
            shape = (1,) * (len(self.shape) - len(each.shape)) + each.shape
            distinct = [min(n, DISTINCT) for n in shape]
            array = draw(rng, each.dtype, (*distinct, self.length if each.is_row else 1))
            for dimension, n in enumerate(shape):
                if n > DISTINCT:
                    array = array.take(orders[dimension], dimension)
            arrays.append(array)
        return arrays

    def values(self):
        return self.sample("values", _values)

    def directions(self):
        return self.sample("directions", lambda rng, dtype, shape: rng.choice([-1, 1, 2], shape))


def _values(rng, dtype, shape):
    if dtype in FLOATS:
        return rng.uniform(-2, 2, shape).astype(dtype)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    limits = np.iinfo(dtype)
    small = rng.integers(max(limits.min, -4), 9, shape, dtype)
    extreme = rng.choice(np.array([limits.min, limits.max, limits.max // 3], dtype), shape)
    return np.where(rng.random(shape) < 0.1, extreme, small)


@st.composite
def cases(draw, along_axis):
    writer = Writer(draw)
    choose, between = writer.choose, writer.between
    shape = [between(2, 4) for _ in range(choose(1, 1, 2, 2, 3, 0))]
    length = choose(3, 1, 2, 5, 9, 33, 70, 300, 1100) if along_axis else 1
    is_long = length > 9
    if is_long:
        shape = shape[: 1 if length < 300 else choose(0, 1)]
    if shape and length < 300 and choose(False, True):
        shape = shape[:2]
        shape[between(0, len(shape) - 1)] = choose(*LONG[: 3 if along_axis else None])
    axis = between(0, len(shape))

    def new_input(dtype, *, is_row=False, is_full=False):
        own = [n if is_full or choose(True, True, False) else 1 for n in shape]
        if not (is_row or is_full):
            own = own[choose(0, 0, between(0, len(own))) :]
        name = writer.name("r" if is_row else "x")
        return Input(name, dtype, tuple(own), choose(*LAYOUTS), is_row)

    inputs = [new_input("float64", is_full=True), new_input("int32")]
    inputs += [new_input(choose(*DTYPES)) for _ in range(between(0, 3))]
    writer.scope = {each.name: each.dtype for each in inputs}
    if along_axis:
        inputs += [new_input(d, is_row=True) for d in ("float64", "int64", choose(*DTYPES))]
    rows = {each.name: each.dtype for each in inputs if each.is_row}

    for _ in range(choose(1, 1, 2)):
        if along_axis:
            rows |= writer.axis_loop(rows, axis - choose(0, len(shape) + 1), is_long)
        else:
            writer.construct()
    # The newest result, and some of the others: the rest is there to be pruned.
    given = {each.name for each in inputs}
    made = [name for name in (*writer.scope, *rows) if name not in given]
    results = {name: (writer.scope | rows)[name] for name in made[:-1] if choose(False, True, True)}
    results[made[-1]] = (writer.scope | rows)[made[-1]]
    outputs = [Output(dtype, name in rows) for name, dtype in results.items()]
    returned = list(results)
    if choose(False, True):  # Work that can join the last kernel.
        returned.append(writer.expression("float64"))
        outputs.append(Output("float64"))

    floats = [i for i, each in enumerate(inputs) if each.dtype in FLOATS]
    derivatives = []
    if any(output.dtype in FLOATS for output in outputs):
        first, second = choose(*floats[::-1]), choose(*floats)
        derivatives = choose([], [(first,)], *[[(first,), (second,)]] * 2, [(first, second)])
    header = f"def program({', '.join(each.name for each in inputs)}):"
    source = "\n".join([header, *writer.lines, f"    return [{', '.join(returned)}]\n"])
    derivatives = tuple(dict.fromkeys(derivatives))
    return Case(source, tuple(inputs), tuple(outputs), tuple(shape), axis, length, derivatives)


def examine(seed, number, test, *, shrink=False):
    """Call `test` with the simplest case and with the one that `seed` and `number` name.

    One search for each case keeps them unrelated, and lets any of them be drawn by itself. Every
    third has loops along an axis.
    """

    @hypothesis.seed(f"{seed}/{number}")
    @hypothesis.settings(
        max_examples=2,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(cases(along_axis=number % 3 == 2))
    def search(case):
        test(case)

    search()


def draw_case(seed, number):
    drawn = []
    examine(seed, number, drawn.append)
    return drawn[-1]
