"""The one description of a kernel, which rewrites fuse, passes optimise and targets compile."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from scalarscan._compat import Graph
from scalarscan.kernel.access import Access, Read, Write
from scalarscan.kernel.body import Body
from scalarscan.ops.graph import dtypes_of, freeze


@dataclass(frozen=True)
class Kernel:
    """A body, how each input is read, and how each output is written.

    A kernel refers to no tensor. Equal kernels compute the same, and so are compiled once.
    """

    #: All the expressions of `body`. Its nodes are interned, so it is quick to compare.
    graph: Graph
    access: Access
    #: The members of the state and of the summary, which say how `graph` divides into a body.
    sizes: tuple[int, int]
    commutes: bool
    body: Body = field(compare=False)

    @classmethod
    def of(
        cls,
        body: Body,
        reads: Sequence[Read],
        ndim: int,
        axis: int | None = None,
        reverse: bool = False,
    ) -> Self:
        graph, dtypes = body.graph(), dtypes_of(body.results)
        body = body.with_graph(graph)
        scatters = tuple(
            (j, body.operands.index(result.owner.inputs[1]))
            for j, result in body.results_of(Write.SCATTER).items()
        )
        access = Access(tuple(reads), tuple(body.writes), dtypes, ndim, axis, reverse, scatters)
        sizes = len(body.state), len(body.summary.lifted)
        return cls(graph, access, sizes, body.summary.commutes, body)

    def terms_and_positions(self) -> Graph:
        """The graph of the results, where a scatter gives its term, and then of their positions."""
        outputs = list(self.graph.outputs)
        for j, _ in self.access.scatters:
            position, _, outputs[j] = outputs[j].owner.inputs
            outputs.append(position)
        return freeze(self.graph.inputs, outputs)

    def with_graph(self, graph: Graph) -> Self:
        """The kernel whose graph is a transformation of this one's."""
        return replace(self, graph=graph, body=self.body.with_graph(graph))

    def with_body(self, body: Body, reads: Sequence[Read]) -> Self:
        """A kernel that takes its elements in the same order, and computes something else."""
        return self.of(body, reads, self.access.ndim, self.access.axis, self.access.reverse)

    def with_reads(self, reads: Sequence[Read]) -> Self:
        return replace(self, access=replace(self.access, reads=tuple(reads)))
