"""A program together with the shapes, layouts and values of its inputs."""

import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np

from tests.differential.writer.expressions import FLOATS

#: A long dimension repeats this many elements in a random order, which spares the reference work.
DISTINCT = 7


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    #: Each entry is the case's own or 1. Leading ones may be left out.
    shape: tuple[int, ...]
    layout: str
    #: Whether it also has the axis that axis loops run along.
    is_row: bool = False
    #: "value"; "small" for integers with no extremes; "shape" if it holds one value throughout;
    #: or "cached" if the program gets a function that makes a tensor of it at the first call.
    role: str = "value"

    def argument(self, tensor):
        return cache(lambda: tensor + 0.25) if self.role == "cached" else tensor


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
    #: The integer inputs in which the gradient should be upstream's.
    in_integers: tuple[int, ...]
    kind: str
    #: What a scan has too few of, so that the program should be refused.
    lacks: str | None
    #: The constructs and options that the program has, for the summary of a run.
    features: frozenset[str]

    def __str__(self):
        inputs = "".join(f"# {each}\n" for each in self.inputs)
        return (
            f"{inputs}# shape={self.shape}, axis={self.axis}, length={self.length}, "
            f"derivatives={self.derivatives}, in_integers={self.in_integers}, "
            f"lacks={self.lacks}\n{self.source}"
        )

    def program(self, meanings):
        """The function, given what `ss`, `pt` and `scan` mean. It takes `arguments`."""
        namespace = {
            "np": np,
            "along": lambda f, *rows: f(*rows),
            "known": lambda search, *answer, **terms: search(),
            **meanings,
        }
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self, tensors):
        return [each.argument(x) for each, x in zip(self.inputs, tensors, strict=True)]

    @property
    def own_axis(self):
        """The position of the axis in a row, even one that leaves out leading dimensions."""
        return self.axis and self.axis - len(self.shape) - 1

    def shape_of(self, each):
        """The shape of an input as the program gets it."""
        at = self.own_axis % (len(each.shape) + 1)
        return (*each.shape[:at], *[self.length] * each.is_row, *each.shape[at:])

    def as_given(self, array, each):
        """An array from `sample`, in the shape of its input."""
        return np.moveaxis(array, -1, self.axis).reshape(self.shape_of(each))

    def axis_last(self, array, is_row):
        """An input or a result, with its dimensions as `sample` has them."""
        array = np.moveaxis(array, self.own_axis, -1) if is_row else array[..., None]
        return array.reshape((1,) * (len(self.shape) + 1 - array.ndim) + array.shape)

    def random(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.source}{purpose}".encode()))

    def sample(self, purpose, draw):
        """For each input, ``draw(rng, input, shape)``, with the axis last: of length 1 if none."""
        rng, arrays = self.random(purpose), []
        orders = [self.random(n).integers(DISTINCT, size=n) for n in self.shape]
        for each in self.inputs:
            shape = (1,) * (len(self.shape) - len(each.shape)) + each.shape
            distinct = (*(min(n, DISTINCT) for n in shape), self.length if each.is_row else 1)
            array = draw(rng, each, (1,) if each.role == "shape" else distinct)
            array = np.broadcast_to(array, distinct)
            for dimension, n in enumerate(shape):
                if n > DISTINCT:
                    array = array.take(orders[dimension], dimension)
            arrays.append(array)
        return arrays

    def values(self):
        return self.sample("values", _values)

    def directions(self):
        return self.sample("directions", lambda rng, each, shape: rng.choice([-1, 1, 2], shape))


def _values(rng, each, shape):
    dtype = each.dtype
    if dtype in FLOATS:
        return rng.uniform(-2, 2, shape).astype(dtype)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    limits = np.iinfo(dtype)
    small = rng.integers(max(limits.min, -4), 9, shape, dtype)
    extreme = rng.choice(np.array([limits.min, limits.max, limits.max // 3], dtype), shape)
    return np.where((rng.random(shape) < 0.1) & (each.role == "value"), extreme, small)
