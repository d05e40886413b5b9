"""The kernel of a routine, which one thread runs for each member of a batch.

The threads' scratch arrays are interleaved entry by entry, so that a warp's accesses coalesce. The
host allocates all memory before the launch, so every size must follow from the `numbers`: the
lengths of the inputs, and the values of those that are a few integers.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from scalarscan._compat import Apply, Graph, Variable
from scalarscan.arrays import integers
from scalarscan.arrays.array import MAX_AXES, POSITIONS, Array, Buffer, View
from scalarscan.arrays.builder import Unsupported
from scalarscan.arrays.integers import Int
from scalarscan.arrays.statements import Assign, For, Let, Reserve, Routine, Statement, nested
from scalarscan.ops.algebra import call, placeholder
from scalarscan.ops.graph import captured, freeze, substitute
from scalarscan.ops.primitives import RaiseIf
from scalarscan.targets.cuda.codegen.arguments import ENTRY
from scalarscan.targets.cuda.codegen.source import C_TYPES, DEFINITIONS, PRELUDE, Writer, literal
from scalarscan.targets.expressions import legal_expression

#: A buffer of at most this static size is a C array, which the compiler may keep in registers.
MAX_LOCAL_ENTRIES = 16
#: Sizes are clipped to this, which no device can allocate, so that their sum cannot overflow.
_MAX_ENTRIES = 2**46


class RoutineProgram:
    """The first `n_rows` inputs and all outputs have a leading axis, over the members."""

    def __init__(self, routine: Routine, n_rows: int) -> None:
        #: The placeholders for the entries of each input that is passed by value.
        self.by_value = {
            i: [placeholder("int64") for _ in range(x.shape[0] if x.ndim else 1)]
            for i, x in enumerate(routine.inputs)
            if i >= n_rows and x.dtype == "int64" and x.shape in [(), *zip(range(1, MAX_AXES + 1))]
        }
        self._routine, self._n_rows = routine, n_rows
        lengths = [n for x in routine.inputs for n in x.shape]
        self._numbers = [placeholder("int64") if isinstance(n, int) else n for n in lengths]
        self._numbers += [x for entries in self.by_value.values() for x in entries]
        self._known = self._known_names()

        self._sizes: dict[Buffer, Int] = {}
        for buffer, size in (x for x in nested(routine.statements) if isinstance(x, Reserve)):
            self._sizes[buffer] = integers.maximum(self._sizes.get(buffer, 0), self._size(size))
        offsets: dict[Buffer, Int] = {}
        words: Int = 0
        for buffer, size in self._sizes.items():
            if size not in range(MAX_LOCAL_ENTRIES + 1):
                offsets[buffer], words = words, integers.add(words, size)
        shapes = [self._size(n) for y in routine.outputs for n in y.shape]
        #: From the numbers to the 8-byte words of one thread's scratch, and the outputs' lengths.
        self.sizes = freeze(self._numbers, list(map(integers.as_scalar, [words, *shapes])))

        writer = _RoutineWriter()
        self._write(writer, offsets)
        self.source = "\n".join([PRELUDE, *writer.constants, *writer.lines])
        self.errors = tuple(writer.errors)

    def _known_names(self) -> dict[Variable, Variable]:
        """Each named scalar that follows from the numbers, as an expression of them."""
        known = {x: x for x in self._numbers}
        entries = {self._routine.inputs[i].views[0].buffer: x for i, x in self.by_value.items()}
        for name, source in (x for x in nested(self._routine.statements) if isinstance(x, Let)):
            views = source.views
            if all(x.buffer in entries and isinstance(x.start, int) and not x.table for x in views):
                value = source.element_of([entries[x.buffer][x.start] for x in views])
                if all(x in known for x in captured([value], ())):
                    [known[name]] = substitute([value], known)
        return known

    def _size(self, n: Int) -> Int:
        if isinstance(n, int):
            return n
        if not all(x in self._known for x in captured([n], ())):
            raise Unsupported(
                "has an array whose size depends on values, such as the states that the gradient "
                "of a while loop keeps"
            )
        return integers.minimum(integers.maximum(substitute([n], self._known)[0], 0), _MAX_ENTRIES)

    def _write(self, writer: "_RoutineWriter", offsets: dict[Buffer, Int]) -> None:
        routine = self._routine
        outputs = [
            Array.in_buffer(tuple(map(self._size, y.shape)), y.dtype) for y in routine.outputs
        ]
        with writer.braces("struct Arguments", ";"):
            writer.line(f"char* data[{len(routine.inputs) + len(outputs)}];")
            writer.line("int* failure; long long* scratch;")
            writer.line(f"long long n_members, numbers[{len(self._numbers) + 1}];")
        with writer.braces(f'extern "C" __global__ void {ENTRY}(const Arguments arguments)'):
            writer.line("int* failure = arguments.failure;")
            writer.line("const long long n_threads = (long long)gridDim.x * blockDim.x;")
            writer.line(
                "const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;"
            )
            for i, var in enumerate(self._numbers):
                writer.names[var] = writer.declare("int64", f"arguments.numbers[{i}]")
            for buffer, size in self._sizes.items():
                if buffer in offsets:
                    start = f"arguments.scratch + {writer.integer(offsets[buffer])} * n_threads"
                    writer.point(buffer, start, " + thread", " * n_threads")
                else:
                    writer.local(buffer, size)
            head = "long long member = thread; member < arguments.n_members; member += n_threads"
            with writer.braces(f"for ({head})"):
                for i, array in enumerate([*routine.inputs, *outputs]):
                    [buffer] = array.buffers
                    if i in self.by_value:
                        writer.local(
                            buffer, buffer.size, [writer.names[x] for x in self.by_value[i]]
                        )
                    elif self._n_rows <= i < len(routine.inputs):
                        writer.point(buffer, f"arguments.data[{i}]")
                    else:
                        shift = f" + member * {writer.integer(buffer.size)}"
                        writer.point(buffer, f"arguments.data[{i}]", shift)
                pairs = zip(outputs, routine.outputs, strict=True)
                writer.statements([*routine.statements, *(Assign(*pair) for pair in pairs)])


class _RoutineWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.names: dict[Variable, str] = {}
        self.constants: list[str] = []
        #: For each buffer, the format of its entry at a position.
        self._entries: dict[Buffer, str] = {POSITIONS: "({})"}
        self._graphs: dict[Variable, tuple[Graph, list[Variable]]] = {}

    def visit(self, node: Apply, operands: list[str]) -> list[str]:
        results = super().visit(node, operands)
        if isinstance(node.op, RaiseIf):  # What follows trusts the index or the shape.
            self.line(f"if ({operands[0]}) return;")
        return results

    def _name(self) -> str:
        return f"v{next(self._numbers)}"

    def point(self, buffer: Buffer, address: str, shift: str = "", spacing: str = "") -> None:
        kind = C_TYPES[buffer.dtype]
        self.line(f"{kind}* const {(name := self._name())} = ({kind}*)({address}){shift};")
        self._entries[buffer] = f"{name}[({{}}){spacing}]"

    def local(self, buffer: Buffer, size: Int, values: Sequence[str] = ()) -> None:
        name = self._name()
        self.line(f"{C_TYPES[buffer.dtype]} {name}[{size or 1}] = {{{', '.join(values)}}};")
        self._entries[buffer] = f"{name}[{{}}]"

    def _entry(self, buffer: Buffer) -> str:
        if buffer not in self._entries:
            assert buffer.data is not None
            content, name = buffer.data.tobytes(), self._name()
            words = np.frombuffer(content + bytes(8 - len(content) % 8), "uint64")
            listed = ", ".join(f"{word}ull" for word in words)
            self.constants.append(f"__device__ const unsigned long long {name}[] = {{{listed}}};")
            self._entries[buffer] = f"((const {C_TYPES[buffer.dtype]}*){name})[{{}}]"
        return self._entries[buffer]

    def _evaluate(self, expression: Variable, operands: dict[Variable, str]) -> str:
        if expression not in self._graphs:
            self._graphs[expression] = legal_expression(expression, DEFINITIONS)
        graph, leaves = self._graphs[expression]
        return self.run(graph, [operands.get(x) or self.names[x] for x in leaves])[0]

    def integer(self, n: Int) -> str:
        return f"{n}ll" if isinstance(n, int) else self._evaluate(n, {})

    def _place(self, view: View, counters: Sequence[str]) -> str:
        """The C++ for the entry of `view` at `counters`, which may be declared later."""
        pairs = zip(counters, view.strides, strict=False)
        terms = (f"{i} * {self.integer(stride)}" for i, stride in pairs if stride != 0)
        return self._entry(view.buffer).format(" + ".join([self.integer(view.start), *terms]))

    def _operand(self, view: View, place: str) -> str:
        if not view.table:
            return self.declare(view.buffer.dtype, place)
        first, second = (f"(const char*)&{self._entry(view.buffer).format(i)}" for i in (0, 1))
        lengths = ", ".join(self.integer(length) for length, _ in view.table)
        strides = ", ".join(f"{self.integer(n)} * ({second} - {first})" for _, n in view.table)
        kind, name = f"Table<{C_TYPES[view.buffer.dtype]}, {len(view.table)}>", self._name()
        self.line(f"const {kind} {name} = {{(const char*)&{place}, {{{lengths}}}, {{{strides}}}}};")
        return name

    def _element(self, array: Array, places: Sequence[str], total: dict[Variable, str]) -> str:
        loaded = dict(zip(array.operands, map(self._operand, array.views, places), strict=True))
        return self._evaluate(array.element, loaded | total)

    def _single(self, array: Array) -> str:
        return self._element(array, [self._place(view, ()) for view in array.views], {})

    def statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Let(name, source):
                    self.names[name] = self._single(source)
                case Assign():
                    with self.braces(""):
                        self._assign(statement)
                case For(counter, n_turns, body, stop):
                    self.names[counter] = i = self._name()
                    with self.braces(_counting(i, self.integer(n_turns))):
                        if stop is not None:
                            self.line(f"if ({self._single(stop)}) break;")
                        self.statements(body)

    def _assign(self, statement: Assign) -> None:
        target, source, reduction = statement
        counters = [self._name() for _ in source.shape]
        heads = list(map(_counting, counters, map(self.integer, source.shape)))
        entry, *places = (self._place(view, counters) for view in (*target.views, *source.views))
        with self._nest(heads[: target.ndim]):
            if reduction is None:
                value = self._element(source, places, {})
            else:
                value = self.declare(source.dtype, literal(reduction.identity), mutable=True)
                total = placeholder(source.dtype)
                added = replace(source, element=call(reduction.op, total, source.element))
                with self._nest(heads[target.ndim :]):
                    self.assign([value], [self._element(added, places, {total: value})])
            self.assign([entry], [value])

    def _nest(self, heads: Sequence[str]) -> ExitStack:
        stack = ExitStack()
        for head in heads:
            stack.enter_context(self.braces(head))
        return stack


def _counting(counter: str, count: str) -> str:
    """Left to itself, NVRTC unrolls whole factors and solves, which takes it a minute."""
    return f"#pragma unroll 1\nfor (long long {counter} = 0; {counter} < {count}; ++{counter})"
