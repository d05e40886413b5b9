"""From the description of a kernel to a target's code, by named passes and through the caches."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from pytensor import config

from scalarscan._compat import Graph
from scalarscan.autodiff.expand import expand
from scalarscan.kernel.access import Access, Read, Write
from scalarscan.kernel.body import Body
from scalarscan.kernel.cache import cached, fingerprint
from scalarscan.kernel.description import Kernel
from scalarscan.kernel.products import plain_products
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.loop import ScalarLoop
from scalarscan.passes.broadcast import split_by_shape
from scalarscan.passes.hoist import hoist
from scalarscan.passes.lazy import lazy_bodies
from scalarscan.passes.prune import prune

type Pass = Callable[[Kernel], Kernel]


def _on_graph(transformation: Callable[[Graph], Graph]) -> Pass:
    return lambda kernel: kernel.with_graph(transformation(kernel.graph))


#: The passes in the order that they run. A mode excludes one as ``"scalarscan_" + name``.
PASSES: dict[str, Pass] = {
    "axis_products": plain_products,
    "expand": _on_graph(expand),
    "prune": _on_graph(prune),
    "lazy_bodies": _on_graph(lazy_bodies),
    "hoist": _on_graph(hoist),
}
#: This pass runs last, as it may make several kernels of one.
BROADCAST = "broadcast"


@dataclass(frozen=True)
class Options:
    #: The names of the passes to run.
    passes: frozenset[str] = frozenset()
    #: The most threads of the CPU that the kernel may use.
    threads: int = 1


@dataclass(frozen=True)
class Target[T]:
    """A generator of code. `emit` must depend on nothing but its arguments and `machine`."""

    name: str
    machine: Hashable
    emit: Callable[[Kernel, Options], T]


class Part[T](NamedTuple):
    """One of the launches that compute a kernel. The last gives the kernel's outputs."""

    code: T
    access: Access
    #: Positions among the inputs of the kernel, which the outputs of the earlier parts follow.
    inputs: tuple[int, ...]
    #: How often each class and name of Op occurs after the passes, for `scalarscan.explain`.
    ops: Counter[tuple[type, str]]
    #: The name of each loop, and the number of values that it carries.
    loops: list[tuple[str, int]]


def _part(kernel: Kernel, inputs: tuple[int, ...]) -> Part[Kernel]:
    ops = [node.op for node in nested_nodes(kernel.graph)]
    loops = [(op.name, op.n_state) for op in ops if isinstance(op, ScalarLoop)]
    return Part(kernel, kernel.access, inputs, Counter((type(op), str(op)) for op in ops), loops)


def compile_flags() -> Hashable:
    """The settings of PyTensor that passes and targets read, which are part of each cache's key."""
    return config.numba__fastmath, config.floatX, config.cast_policy


def compile_kernel[T](kernel: Kernel, target: Target[T], options: Options) -> list[Part[T]]:
    """The code of `kernel`. A process or an earlier one with the same cache generates it once."""
    return _compile(kernel, target, options, compile_flags())


@lru_cache(maxsize=256)
def _compile[T](
    kernel: Kernel, target: Target[T], options: Options, flags: object
) -> list[Part[T]]:
    @_without_collection()
    def generate() -> list[Part[T]]:
        parts = optimize(kernel, options.passes)
        return [Part(target.emit(part.code, options), *part[1:]) for part in parts]

    key = fingerprint(kernel, target.machine, options, flags)
    return generate() if key is None else cached(f"{key}.{target.name}", generate)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Passes make many nodes that soon die, and each full collection walks the whole process."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def optimize(kernel: Kernel, passes: frozenset[str]) -> list[Part[Kernel]]:
    """The kernels that `passes` make of `kernel`."""
    return _optimize(kernel, passes, compile_flags())


@lru_cache(maxsize=256)
def _optimize(kernel: Kernel, passes: frozenset[str], flags: object) -> list[Part[Kernel]]:
    for name, run in PASSES.items():
        if name in passes:
            kernel = run(kernel)
    reads, parts = list(kernel.access.reads), []
    if BROADCAST in passes and kernel.access.axis is None:
        smaller, graph = split_by_shape(kernel.graph, [read.pattern for read in reads])
        for part in smaller:
            results = part.graph.outputs
            body = Body(part.graph.inputs, results, [Write.DENSE] * len(results))
            first = kernel.with_body(body, [reads[i] for i in part.inputs])
            parts.append(_part(first, part.inputs))
            reads += [Read(var.dtype, part.pattern) for var in results]
        kernel = kernel.with_body(Body(graph.inputs, graph.outputs, kernel.body.writes), reads)
    return [*parts, _part(kernel, tuple(range(len(reads))))]


def run_parts[T, Array](
    parts: list[Part[T]], inputs: list[Array], run: Callable[[Part[T], list[Array]], list[Array]]
) -> list[Array]:
    """The outputs of a kernel, given a function that computes those of one part."""
    for part in parts:
        outputs = run(part, [inputs[i] for i in part.inputs])
        inputs = [*inputs, *outputs]
    return outputs
