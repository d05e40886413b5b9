"""What a kernel computes, as scalar expressions that can be edited."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Self

from scalarscan._compat import Graph, Variable
from scalarscan.kernel.access import Write
from scalarscan.ops.algebra import constant
from scalarscan.ops.dataflow import live_variables, positions
from scalarscan.ops.graph import captured, freeze, substitute


@dataclass(frozen=True)
class Summary:
    """The effect of a run of steps on the state, which lets parts of a row run at once.

    `lifted` summarises one step, from its operands. `combined` summarises the run `earlier`
    followed by the run `later`, and is associative. `applied` is the state after the run `later`.
    No run is empty, so no identity is needed. A loop that must run in order has no members.
    """

    earlier: Sequence[Variable] = ()
    later: Sequence[Variable] = ()
    lifted: Sequence[Variable] = ()
    combined: Sequence[Variable] = ()
    applied: Sequence[Variable] = ()
    commutes: bool = False

    def __bool__(self) -> bool:
        return bool(self.lifted)

    def narrow(self, members: Sequence[int], state: Sequence[int]) -> "Summary":
        if not members:
            return Summary()
        return Summary(
            _pick(self.earlier, members),
            _pick(self.later, members),
            _pick(self.lifted, members),
            _pick(self.combined, members),
            _pick(self.applied, state),
            self.commutes,
        )


@dataclass(frozen=True)
class Body:
    """For each row::

        state = init(operands)
        for operands in row:
            yield results(state, operands)  # Those whose write is DENSE or TOTAL.
            state = update(state, operands)
        yield results(state, operands)      # The others.

    `init`, ROW results and the summary's `combined` and `applied` read only the operands that are
    the same all along the row. A kernel over independent elements has no state, and so no rows.
    """

    operands: Sequence[Variable]
    results: Sequence[Variable]
    writes: Sequence[Write]
    state: Sequence[Variable] = ()
    init: Sequence[Variable] = ()
    update: Sequence[Variable] = ()
    summary: Summary = field(default_factory=Summary)

    @property
    def leaves(self) -> list[Variable]:
        return [*self.operands, *self.state, *self.summary.earlier, *self.summary.later]

    @property
    def _groups(self) -> list[Sequence[Variable]]:
        summary = self.summary
        own = [self.results, self.init, self.update]
        return [*own, summary.lifted, summary.combined, summary.applied]

    @property
    def expressions(self) -> list[Variable]:
        return [var for group in self._groups for var in group]

    def results_of(self, *writes: Write) -> dict[int, Variable]:
        return {j: self.results[j] for j, write in enumerate(self.writes) if write in writes}

    def graph(self) -> Graph:
        """All the expressions as one graph, so that they share their work."""
        return freeze(self.leaves, self.expressions)

    def with_graph(self, graph: Graph) -> Self:
        """The body in the variables of a transformation of its `graph`."""
        groups = self.operands, self.state, self.summary.earlier, self.summary.later
        operands, state, earlier, later = _split_like(groups, graph.inputs)
        summary = replace(self.summary, earlier=earlier, later=later)
        renamed = replace(self, operands=operands, state=state, summary=summary)
        return renamed.with_expressions(graph.outputs)

    def substitute(
        self, replacements: Mapping[Variable, Variable], operands: Sequence[Variable]
    ) -> Self:
        """The body with some operands replaced by expressions of the new `operands`."""
        expressions = substitute(self.expressions, replacements)
        return replace(self.with_expressions(expressions), operands=operands)

    def with_expressions(self, expressions: Sequence[Variable]) -> Self:
        results, init, update, lifted, combined, applied = _split_like(self._groups, expressions)
        summary = replace(self.summary, lifted=lifted, combined=combined, applied=applied)
        return replace(self, results=results, init=init, update=update, summary=summary)

    def narrow(self, kept: Sequence[int]) -> Self:
        """Only the results at `kept`, and the members of the state and summary that they need."""
        graph = self.graph()
        own = self.with_graph(graph)
        results, init, update, lifted, combined, applied = _split_like(
            own._groups, range(len(graph.outputs))
        )
        wanted = frozenset(results[j] for j in kept)
        while True:
            live = live_variables(graph, wanted)
            state = sorted(positions(own.state, live))
            runs = sorted(positions(own.summary.earlier, live) | positions(own.summary.later, live))
            needed = wanted.union(
                (group[j] for group in (init, update, applied) if group for j in state),
                (group[j] for group in (lifted, combined) for j in runs),
            )
            if needed == wanted:
                break
            wanted = needed

        narrowed = replace(
            own,
            state=_pick(own.state, state),
            init=_pick(own.init, state),
            update=_pick(own.update, state),
            results=_pick(own.results, kept),
            writes=_pick(own.writes, kept),
            summary=own.summary.narrow(runs, state),
        )
        # A node with several outputs may still read what only its dead outputs need.
        dead = {var: constant(0, var.dtype) for var in own.leaves if var not in live}
        return narrowed.substitute(dead, own.operands)


def _pick[T](group: Sequence[T], indices: Sequence[int]) -> list[T]:
    return [group[j] for j in indices]


def _split_like[T](groups: Sequence[Sequence[object]], items: Sequence[T]) -> list[list[T]]:
    rest = iter(items)
    return [list(islice(rest, len(group))) for group in groups]


def graph_of(
    expressions: Sequence[Variable], known: Collection[Variable]
) -> tuple[Graph, list[Variable]]:
    """The graph that computes `expressions` from what is `known`, and which of that it reads."""
    reads = captured(expressions, known)
    return freeze(reads, expressions), reads
