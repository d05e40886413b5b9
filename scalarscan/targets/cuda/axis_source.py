"""The C++ of an axis kernel: a generated `Row`, between the hand-written headers that use it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.resources import files

import numpy as np

from scalarscan._compat import Apply, Variable
from scalarscan.ops.graph import captured
from scalarscan.ops.recurrence import Role, reading
from scalarscan.targets.cuda.axis_plan import SHARED_BYTES, WARP, Plan, Strategy, Traits
from scalarscan.targets.cuda.program import DEFINITIONS
from scalarscan.targets.cuda.source import C_TYPES, PRELUDE, Writer
from scalarscan.targets.stages import Stages, cost_of

type Names = Mapping[Variable, str]

#: The first fields of `Arguments`. All its fields take 8 bytes.
SCALAR_ARGUMENTS = ("length", "rows", "groups", "parts", "span")


class AxisSource:
    """The source of the kernel of `node`, for any `Plan`.

    The kernel takes one `Arguments`: the address of each input, of each output, of an int for the
    number of a failed check's message, and of a zeroed workspace; whether this is the second launch
    of a split reduction; `SCALAR_ARGUMENTS`; the lengths of the other axes; and for each input and
    output its strides in bytes, that along the rows first. A summed output is a float64 for each
    block.
    """

    def __init__(self, node: Apply) -> None:
        self._node, self._writer = node, Writer()
        self._stages = stages = Stages(node, DEFINITIONS)
        self._loop = stages.loop
        self._fixed = [*stages.shared, *stages.per_row]
        emitted, second_pass = [*stages.emitted.values()], [*stages.second_pass.values()]
        known = {*self._fixed, *stages.prepared, *stages.carried}
        extra = [x for x in captured(emitted, known) if x in stages.running and x not in known]
        self._prepared = [*stages.prepared, *extra]
        read = captured([*self._prepared, *second_pass], {*self._fixed, *stages.settled})
        self._elements = [x for x in stages.running if x in read]

        self._write_types()
        with self._writer.block("struct Row"):
            self._write_constructor()
            self._write_recurrence()
            self._write_transfers()
        self._writer.line(";")
        self.messages = tuple(self._writer.messages)
        self.traits = self._traits()

    def text(self, plan: Plan, packed: Sequence[bool]) -> str:
        """`packed` says, for each input and output, whether its steps move as vectors."""
        constants = asdict(plan) | {f"packed_{i}": flag for i, flag in enumerate(packed)}
        constants |= {
            "reverse": self._node.op.reverse,
            "commutes": self._loop.summary.commutes,
            "has_second_pass": self.traits.has_second_pass,
        }
        lines = [f"constexpr int {name.upper()} = {int(n)};" for name, n in constants.items()]
        threads, rows, strategy = (
            files(__package__).joinpath(f"axis_{name}.cuh").read_text()
            for name in ("threads", "rows", self.traits.strategy)
        )
        return "\n".join([PRELUDE, *lines, threads, *self._writer.lines, rows, strategy])

    def _traits(self) -> Traits:
        loop, stages = self._loop, self._stages
        stored = [*loop.results_of(Role.STEP, Role.ELEMENT).values(), *self._elements]
        state_bytes, summary_bytes = _bytes(loop.state), _bytes(loop.summary.lifted)
        fits = max(state_bytes, summary_bytes) * WARP <= SHARED_BYTES
        parallel = Strategy.SCAN if stages.emitted else Strategy.REDUCE
        return Traits(
            parallel if loop.summary and fits else Strategy.IN_ORDER,
            bool(stages.second_pass),
            max(cost_of([*loop.update, *loop.results], self._fixed), 1),
            max((_bytes([var]) for var in stored), default=1),
            max(_bytes(self._elements), _bytes(self._prepared)),
            state_bytes,
            summary_bytes,
        )

    def _write_types(self) -> None:
        loop, stages, line = self._loop, self._stages, self._writer.line
        for name, members in {
            "State": loop.state,
            "Summary": loop.summary.lifted,
            "Element": self._elements,
            "Prepared": self._prepared,
            "Emitted": loop.results_of(Role.STEP).values(),
            "Settled": stages.settled,
            "Finished": stages.second_pass.values(),
        }.items():
            fields = "".join(f"{C_TYPES[var.dtype]} m{i}; " for i, var in enumerate(members))
            line(f"struct {name} {{ {fields}}};")

        n_arrays, ndim = len(self._node.inputs) + len(self._node.outputs), self._node.op.ndim
        with self._writer.block("struct Arguments"):
            line(f"char* data[{n_arrays}]; int* failure; char* workspace;")
            line(f"long long is_second_launch, {', '.join(SCALAR_ARGUMENTS)};")
            line(f"long long {f'shape[{ndim - 1}], ' * (ndim > 1)}strides[{n_arrays}][{ndim}];")
        line(";")
        with self._writer.block("struct Totals"):
            sums = [self._output(j) for j in loop.results_of(Role.TOTAL)]
            for i in sums:
                line(f"double of{i};")
            with self._writer.block(
                "__device__ void store(const Arguments& arguments, long long at)"
            ):
                for i in sums:
                    line(f"store_block_sum<THREADS>(of{i}, (double*)arguments.data[{i}] + at);")
        line(";")

    def _output(self, j: int) -> int:
        """The number of an output among the arrays."""
        return len(self._node.inputs) + j

    def _write_constructor(self) -> None:
        writer, loop, ndim = self._writer, self._loop, self._node.op.ndim
        arrays = {i: var for i, var in enumerate(loop.operands) if var in self._elements}
        arrays |= {
            self._output(j): var
            for j, var in enumerate(loop.results)
            if not self._node.op.summed[j]
        }
        writer.line("int* failure; Totals& totals; bool exists; long long length;")
        for i, var in arrays.items():
            writer.line(f"Line<{C_TYPES[var.dtype]}, PACKED_{i}> line{i};")
        for i, var in enumerate(self._fixed):
            writer.line(f"{C_TYPES[var.dtype]} fixed{i};")

        def start_of(i: int) -> str:
            offsets = (f" + at{axis} * arguments.strides[{i}][{axis}]" for axis in range(1, ndim))
            return f"arguments.data[{i}]{''.join(offsets)}"

        head = "__device__ Row(const Arguments& arguments, long long index, Totals& totals)"
        with writer.block(f"{head} : failure(arguments.failure), totals(totals)"):
            # A thread beyond the last row takes part in the shuffles, as a copy that has no steps.
            writer.line("exists = index < arguments.rows;")
            writer.line("length = exists ? arguments.length : 0;")
            writer.line("if (!exists) index = 0;")
            for axis in range(ndim - 1, 1, -1):
                writer.line(f"const long long at{axis} = index % arguments.shape[{axis - 1}];")
                writer.line(f"index /= arguments.shape[{axis - 1}];")
            if ndim > 1:
                writer.line("const long long at1 = index;")
            for i in arrays:
                writer.line(f"line{i} = {{{start_of(i)}, arguments.strides[{i}][0]}};")
            operands = {
                var: f"(*(const {C_TYPES[var.dtype]}*)({start_of(i)}))"
                for i, var in enumerate(loop.operands)
            }
            values = self._evaluate(self._fixed, operands)
            writer.assign([f"fixed{i}" for i in range(len(values))], values)

    def _evaluate(self, expressions: Sequence[Variable], names: Names) -> list[str]:
        graph, reads = reading(expressions, names)
        return self._writer.run(graph, [names[var] for var in reads])

    @contextmanager
    def _method(self, head: str, **arguments: Sequence[Variable]) -> Iterator[Names]:
        """Open a method whose `arguments` are structs of variables; yield all that it can read."""
        names = {var: f"fixed{i}" for i, var in enumerate(self._fixed)}
        for argument, members in arguments.items():
            names |= {var: f"{argument}.m{i}" for i, var in enumerate(members)}
        with self._writer.block(f"__device__ {head} const"):
            yield names

    def _function(
        self, head: str, results: Sequence[Variable], **arguments: Sequence[Variable]
    ) -> None:
        with self._method(head, **arguments) as names:
            self._writer.line(f"return {{{', '.join(self._evaluate(results, names))}}};")

    def _write_recurrence(self) -> None:
        loop, summary, stages, write = self._loop, self._loop.summary, self._stages, self._function
        write("State init()", loop.init)
        write("Prepared prepare(Element x)", self._prepared, x=self._elements)
        write("Summary lift(Prepared x)", summary.lifted, x=self._prepared)
        write(
            "Summary combine(Summary a, Summary b)",
            summary.combined,
            a=summary.earlier,
            b=summary.later,
        )
        write("State apply(State s, Summary b)", summary.applied, s=loop.state, b=summary.later)
        write("Settled settle(State s)", stages.settled, s=loop.state)
        second_pass = [*stages.second_pass.values()]
        write(
            "Finished finish(Settled s, Element x)", second_pass, s=stages.settled, x=self._elements
        )

        line = self._writer.line
        kept, sums = loop.results_of(Role.STEP), loop.results_of(Role.TOTAL)
        head = "State step(State s, Prepared x, Emitted& y)"
        with self._method(head, s=loop.state, x=self._prepared) as names:
            values = iter(self._evaluate([*kept.values(), *sums.values(), *loop.update], names))
            line(f"y = {{{', '.join(next(values) for _ in kept)}}};")
            for j in sums:
                line(f"totals.of{self._output(j)} += {next(values)};")
            line(f"return {{{', '.join(values)}}};")
        with self._method("void store_final(State s)", s=loop.state) as names:
            line("if (!exists) return;")
            finals = loop.results_of(Role.ROW)
            targets = [
                f"*({C_TYPES[x.dtype]}*)line{self._output(j)}.first" for j, x in finals.items()
            ]
            self._writer.assign(targets, self._evaluate([*finals.values()], names))

    def _write_transfers(self) -> None:
        loop = self._loop
        for verb, kind, arrays in (
            ("load", "Element", map(loop.operands.index, self._elements)),
            ("store", "Emitted", map(self._output, loop.results_of(Role.STEP))),
            ("store", "Finished", map(self._output, self._stages.second_pass)),
        ):
            parameter, argument = (", bool is_last", ", is_last") if verb == "load" else ("", "")
            head = f"void {verb}(long long step, int count, {kind} (&items)[ITEMS]{parameter})"
            with self._method(head):
                for field, i in enumerate(arrays):
                    member = f"&{kind}::m{field}"
                    self._writer.line(f"line{i}.{verb}(step, count, items, {member}{argument});")


def _bytes(variables: Sequence[Variable]) -> int:
    """The size of a struct of `variables`, as C lays it out."""
    return max(np.dtype([("", var.dtype) for var in variables], align=True).itemsize, 1)
