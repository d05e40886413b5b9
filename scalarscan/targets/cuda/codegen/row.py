"""The C++ of one row of a kernel along an axis. The headers beside this file run it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from scalarscan._compat import Variable
from scalarscan.kernel.access import Write
from scalarscan.kernel.body import graph_of
from scalarscan.kernel.description import Kernel
from scalarscan.ops.graph import captured
from scalarscan.targets.cuda.codegen.arguments import (
    block_sums,
    declare_arguments,
    tables,
    uniform_type,
    uniform_value,
)
from scalarscan.targets.cuda.codegen.source import C_TYPES, DEFINITIONS, Writer
from scalarscan.targets.cuda.codegen.tuning import SHARED_BYTES, WARP, Strategy, Traits
from scalarscan.targets.phases import Phases, cost_of

type Names = Mapping[Variable, str]

#: The fields of `Arguments` that say how the rows are shared out. `Grid` explains them.
GRID_FIELDS = ("rows", "bands", "pieces", "span")


class RowWriter:
    """Writes the types and the `Row` of a kernel, which serve any `Tuning`."""

    def __init__(self, kernel: Kernel) -> None:
        self._access, self.writer = kernel.access, Writer()
        self._phases = phases = Phases(kernel, DEFINITIONS)
        self._body = phases.body
        self._table_types = {
            self._body.operands[i]: uniform_type(self._access, i) for i in tables(self._access)
        }
        self._fixed = [*dict.fromkeys([*phases.shared, *phases.per_row, *self._table_types])]
        emitted, second_pass = [*phases.emitted.values()], [*phases.second_pass.values()]
        known = {*self._fixed, *phases.prepared, *phases.carried}
        extra = [x for x in captured(emitted, known) if x in phases.running and x not in known]
        self._prepared = [*phases.prepared, *extra]
        read = captured([*self._prepared, *second_pass], {*self._fixed, *phases.settled})
        self._elements = [x for x in phases.running if x in read]

        self._write_types()
        with self.writer.braces("struct Row", ";"):
            self._write_constructor()
            self._write_steps()
            self._write_transfers()

    def traits(self) -> Traits:
        body, phases = self._body, self._phases
        stored = [*body.results_of(Write.DENSE, Write.SECOND_PASS).values(), *self._elements]
        state_bytes, summary_bytes = _bytes(body.state), _bytes(body.summary.lifted)
        fits = max(state_bytes, summary_bytes) * WARP <= SHARED_BYTES
        parallel = Strategy.SCAN if phases.emitted else Strategy.REDUCE
        return Traits(
            parallel if body.summary and fits else Strategy.IN_ORDER,
            bool(phases.second_pass),
            max(cost_of([*body.update, *body.results], self._fixed), 1),
            max((_bytes([var]) for var in stored), default=1),
            max(_bytes(self._elements), _bytes(self._prepared)),
            state_bytes,
            summary_bytes,
        )

    def _write_types(self) -> None:
        body, phases, line = self._body, self._phases, self.writer.line
        for name, members in {
            "State": body.state,
            "Summary": body.summary.lifted,
            "Element": self._elements,
            "Prepared": self._prepared,
            "Emitted": body.results_of(Write.DENSE).values(),
            "Settled": phases.settled,
            "Finished": phases.second_pass.values(),
        }.items():
            fields = "".join(f"{C_TYPES[var.dtype]} m{i}; " for i, var in enumerate(members))
            line(f"struct {name} {{ {fields}}};")

        declare_arguments(self.writer, self._access, GRID_FIELDS)
        with self.writer.braces("struct Totals", ";"):
            for j in self._access.totals:
                line(f"double of{j};")
            head = "__device__ void store(const Arguments& arguments, long long at)"
            with self.writer.braces(head):
                for j in self._access.totals:
                    line(f"store_block_sum<THREADS>(of{j}, {block_sums(self._access, j)} + at);")

    def _output(self, j: int) -> int:
        """The number of an output among the arrays."""
        return len(self._access.reads) + j

    def _write_constructor(self) -> None:
        writer, body, ndim = self.writer, self._body, self._access.ndim
        arrays = {i: var for i, var in enumerate(body.operands) if var in self._elements}
        arrays |= {
            self._output(j): var
            for j, var in enumerate(body.results)
            if j not in self._access.totals
        }
        writer.line("int* failure; Totals& totals; bool exists; long long length;")
        for i, var in arrays.items():
            writer.line(f"Line<{C_TYPES[var.dtype]}, PACKED_{i}> line{i};")
        for i, var in enumerate(self._fixed):
            writer.line(f"{self._table_types.get(var) or C_TYPES[var.dtype]} fixed{i};")

        def start_of(i: int) -> str:
            offsets = (f" + at{axis} * arguments.strides{i}[{axis}]" for axis in range(1, ndim))
            return f"arguments.data[{i}]{''.join(offsets)}"

        head = "__device__ Row(const Arguments& arguments, long long index, Totals& totals)"
        with writer.braces(f"{head} : failure(arguments.failure), totals(totals)"):
            # A thread beyond the last row must still join the shuffles. If the steps write nothing
            # it repeats the first row, so that its warp takes one path, and otherwise it has none.
            is_harmless = set(self._access.writes) == {Write.ROW}
            writer.line("exists = index < arguments.rows;")
            writer.line(f"length = exists || {int(is_harmless)} ? arguments.shape[0] : 0;")
            writer.line("if (!exists) index = 0;")
            for axis in range(ndim - 1, 1, -1):
                writer.line(f"const long long at{axis} = index % arguments.shape[{axis}];")
                writer.line(f"index /= arguments.shape[{axis}];")
            if ndim > 1:
                writer.line("const long long at1 = index;")
            for i in arrays:
                writer.line(f"line{i} = {{{start_of(i)}, arguments.strides{i}[0]}};")
            operands = {
                var: uniform_value(self._access, i)
                if self._access.reads[i].is_uniform
                else f"(*(const {C_TYPES[var.dtype]}*)({start_of(i)}))"
                for i, var in enumerate(body.operands)
            }
            values = self._evaluate(self._fixed, operands)
            writer.assign([f"fixed{i}" for i in range(len(values))], values)

    def _evaluate(self, expressions: Sequence[Variable], names: Names) -> list[str]:
        graph, reads = graph_of(expressions, names)
        return self.writer.run(graph, [names[var] for var in reads])

    @contextmanager
    def _method(self, head: str, **arguments: Sequence[Variable]) -> Iterator[Names]:
        """Open a method that takes structs of `arguments`. Yield the C++ names in its scope."""
        names = {var: f"fixed{i}" for i, var in enumerate(self._fixed)}
        for argument, members in arguments.items():
            names |= {var: f"{argument}.m{i}" for i, var in enumerate(members)}
        with self.writer.braces(f"__device__ {head} const"):
            yield names

    def _function(
        self, head: str, results: Sequence[Variable], **arguments: Sequence[Variable]
    ) -> None:
        with self._method(head, **arguments) as names:
            self.writer.line(f"return {{{', '.join(self._evaluate(results, names))}}};")

    def _write_steps(self) -> None:
        body, summary, phases, write = self._body, self._body.summary, self._phases, self._function
        state, earlier, later, elements = body.state, summary.earlier, summary.later, self._elements
        second_pass = [*phases.second_pass.values()]
        write("State init()", body.init)
        write("Prepared prepare(Element x)", self._prepared, x=elements)
        write("Summary lift(Prepared x)", summary.lifted, x=self._prepared)
        write("Summary combine(Summary a, Summary b)", summary.combined, a=earlier, b=later)
        write("State apply(State s, Summary b)", summary.applied, s=state, b=later)
        write("Settled settle(State s)", phases.settled, s=state)
        write("Finished finish(Settled s, Element x)", second_pass, s=phases.settled, x=elements)

        line = self.writer.line
        kept, sums = body.results_of(Write.DENSE), body.results_of(Write.TOTAL)
        head = "State step(State s, Prepared x, Emitted& y)"
        with self._method(head, s=body.state, x=self._prepared) as names:
            values = iter(self._evaluate([*kept.values(), *sums.values(), *body.update], names))
            line(f"y = {{{', '.join(next(values) for _ in kept)}}};")
            for j in sums:
                line(f"totals.of{j} += {next(values)};")
            line(f"return {{{', '.join(values)}}};")
        with self._method("void store_final(State s)", s=body.state) as names:
            line("if (!exists) return;")
            finals = body.results_of(Write.ROW)
            targets = [
                f"*({C_TYPES[x.dtype]}*)line{self._output(j)}.first" for j, x in finals.items()
            ]
            self.writer.assign(targets, self._evaluate([*finals.values()], names))

    def _write_transfers(self) -> None:
        body = self._body
        for verb, kind, arrays in (
            ("load", "Element", map(body.operands.index, self._elements)),
            ("store", "Emitted", map(self._output, body.results_of(Write.DENSE))),
            ("store", "Finished", map(self._output, self._phases.second_pass)),
        ):
            parameter, argument = (", bool is_last", ", is_last") if verb == "load" else ("", "")
            head = f"void {verb}(long long step, int count, {kind} (&items)[ITEMS]{parameter})"
            with self._method(head):
                for field, i in enumerate(arrays):
                    member = f"&{kind}::m{field}"
                    self.writer.line(f"line{i}.{verb}(step, count, items, {member}{argument});")


def _bytes(variables: Sequence[Variable]) -> int:
    """The size of a struct of `variables`, as C lays it out."""
    return max(np.dtype([("", var.dtype) for var in variables], align=True).itemsize, 1)
