"""Programs over whole tensors, as a likelihood is: gathers, scatters, short axes and checks."""

from dataclasses import dataclass

from hypothesis import strategies as st

from tests.differential.writer.expressions import FLOATS, ExpressionWriter

#: An axis is the name of a length, or the length of a short axis. Only a 1 broadcasts.
type Axes = tuple[str | int, ...]

INDEX_DTYPES = ("int64", "int64", "int32", "int16", "int8", "uint8", "uint32", "uint64")
#: In a template, {x} has all the axes, {y} broadcasts against it, and {b} is a boolean that does.
#: Each keeps its result moderate, and no comparison depends on rounding.
ELEMENTWISE = (
    "pt.tanh({x})", "pt.sin({x}) + {y}", "{x} * pt.cos({y})", "{x} + {y}", "{y} - {x}", "{x} * {y}",
    "{x} / (2 + pt.sin({y}))", "pt.switch({b}, {x}, {y})", "pt.switch({b}, pt.sin({x}), 0)",
    "pt.sin({x}) ** 3", "pt.exp(pt.sin({x})) * {b}", "pt.softplus({x} + {y})",
    "pt.second({x}, {y}) + pt.sin({x}).sum() / 300", "pt.gammaln(2 + pt.sin({x}))",
)  # fmt: skip
DENSITIES = (
    "-0.5 * (({x} - {y}) / pt.exp(pt.sin({z}))) ** 2 - pt.sin({z})",
    "pt.switch({b}, pt.log(pt.sigmoid({x})), pt.log1p(-pt.sigmoid({x})))",
    "{b} * {x} - pt.exp(pt.tanh({x} + {y}))",
    "-2.5 * pt.log1p(({x} - {y}) ** 2 / 4)",
)
LOOP = "pt.gammaincc(2 + pt.sin({y}), 2 + pt.cos({x}))"


@dataclass(frozen=True)
class Tensor:
    name: str
    axes: Axes
    dtype: str
    #: For an index, the axis that it picks from.
    into: str | int | None = None

    def __str__(self):
        return self.name


class RowWriter(ExpressionWriter):
    """Each statement takes the latest tensor of floats, or an earlier one, and makes another."""

    def __init__(self, draw):
        super().__init__(draw)
        self.dtype = self.choose("float64", "float64", "float64", "float32")
        self.short = self.choose(3, 2, 4)
        self.long = self.choose(("n",), ("n",), ("n",), ("n", "m"))
        self.inputs, self.made, self.others, self.features = [], [], [], set()
        self.choose(self.gather, self.gather, self.data)()

    def statement(self):
        write = self.choose(
            *[self.elementwise, self.density, self.reduce, self.gather, self.scatter] * 2,
            self.new_axis, self.transpose, self.specify_shape, self.alloc, self.softmax, self.dot,
            self.join, self.split, self.subtensor, self.inc_subtensor, self.take_along_axis,
            self.check, self.reduce_others, self.new_axis, self.look_up,
        )  # fmt: skip
        write(self.choose(*[self.made[-1]] * 3, self.choose(*self.made)))
        self.features.add(f"rows: {write.__name__}")

    def given(self, axes, dtype=None, into=None):
        """An input. One of the same kind is often used again."""
        kind = tuple(axes), dtype or self.dtype, into
        alike = [x for x in self.inputs if (x.axes, x.dtype, x.into) == kind]
        if alike and self.choose(True, False):
            return self.choose(*alike)
        self.inputs.append(Tensor(self.name("x" if into is None else "i"), *kind))
        return self.inputs[-1]

    def let(self, axes, expression):
        x = Tensor(self.name("v"), tuple(axes), self.dtype)
        self.lines.append(f"    {x} = {expression}")
        if set(axes) & set(self.long):
            self.made.append(x)
        else:  # The work on the rows goes on with this as a table.
            self.look_up(x)
        return x

    def operand(self, axes, dtype=None):
        """A tensor that broadcasts against `axes`."""
        earlier = [x for x in self.made if x.axes == tuple(axes)]
        if earlier and not dtype and self.choose(True, False):
            return self.choose(*earlier)
        own = [self.choose(axis, 1) for axis in axes]
        while own and own[0] == 1:
            own.pop(0)
        return self.given(own, dtype)

    def index(self, axes, into):
        form, dtype = (
            self.choose(*["given"] * 4, "gathered", "computed"),
            self.choose(*INDEX_DTYPES),
        )
        if form == "gathered":
            return f"{self.given(['h'], dtype, into)}[{self.index(axes, 'h')}]"
        if form == "computed":
            a, b = (self.given(axes, "int32", into) for _ in range(2))
            return self.choose(f"(-1 - {a})", f"pt.maximum({a}, {b})")
        return self.given(axes, dtype, into).name

    def with_short_axis(self, x):
        """`x`, or a tensor made of it that has a short axis, and the position of that axis."""
        if not (short := [i for i, n in enumerate(x.axes) if isinstance(n, int) and n > 1]):
            return self.with_short_axis(self.new_axis(x))
        return x, self.choose(*short)

    def data(self):
        axes = self.choose(self.long, (*self.long, self.short), (self.short, *self.long))
        self.let(axes, f"pt.sin({self.given(axes)}) * {self.operand(axes)}")

    def elementwise(self, x, templates=ELEMENTWISE):
        template = self.choose(*templates)
        dtypes = {"y": None, "z": None, "b": "bool"}
        used = {k: self.operand(x.axes, t) for k, t in dtypes.items() if f"{{{k}}}" in template}
        return self.let(x.axes, template.format(x=x, **used))

    def density(self, x):
        return self.elementwise(x, (*DENSITIES * 6, LOOP))

    def check(self, x):
        """Inputs are above -2 and below 2, so the first two bounds always hold."""
        bounded = self.choose(self.given(x.axes), self.operand(x.axes, self.dtype))
        bound = self.choose(-3, -3, -1.9, 0)
        is_valid = self.choose(
            f"pt.all({bounded} > {bound})",
            f"~pt.any({bounded} < {bound})",
            f"pt.all(pt.sin({x}) > -3) & pt.all({bounded} > {bound})",
            f"pt.all(pt.cos({x}) * 0.01 + pt.floor({bounded}) > {bound} - 0.55)",
        )
        self.let(x.axes, f"pt.switch({is_valid}, {x}, {self.choose('-np.inf', '-7', f'-{x}')})")

    def new_axis(self, x):
        at = self.choose(len(x.axes), self.between(0, len(x.axes)))
        axes = (*x.axes[:at], self.choose(self.short, 2), *x.axes[at:])
        scales = self.given([n if i == at else 1 for i, n in enumerate(axes)][at:])
        return self.let(axes, f"pt.expand_dims({x}, {at}) {self.choose(*'*-')} {scales}")

    def transpose(self, x):
        order = self.draw(st.permutations(range(len(x.axes))))
        self.let([x.axes[i] for i in order], f"{x}.transpose({order})")

    def specify_shape(self, x):
        shape = [self.choose(n, None) if isinstance(n, int) else None for n in x.axes]
        self.let(x.axes, f"pt.specify_shape({x}, {shape})")

    def alloc(self, x):
        lengths = [f"{x}.shape[{i}]" for i in range(len(x.axes))]
        if self.choose(True, False) and len(x.axes) < 3:
            shape = ", ".join([str(self.short), *lengths])
            self.let((self.short, *x.axes), f"pt.alloc({x}, {shape})")
        else:
            self.let(x.axes, f"pt.alloc({self.operand(x.axes)}, {', '.join(lengths)})")

    def _reduction(self, x, function, of, options=""):
        x, short = self.with_short_axis(x) if self.choose(True, True, False) else (x, 0)
        everything = range(len(x.axes))
        axes = self.choose([short], [short], {short, self.choose(*everything)}, everything)
        keeps = self.choose(False, False, True)
        rest = [1 if i in axes else n for i, n in enumerate(x.axes) if keeps or i not in axes]
        call = f"pt.{function}({of.format(x)}, axis={tuple(axes)}, keepdims={keeps}{options})"
        return rest, call

    def reduce(self, x):
        function = self.choose("sum", "sum", "mean", "max", "min", "logsumexp", "prod")
        of = {"prod": "1 + pt.sin({}) / 50", "sum": "{} / 8"}.get(function, "{}")
        options = self.choose("", "", ", dtype='float64'", ", acc_dtype='float64'")
        self.let(*self._reduction(x, function, of, options * (function in ("sum", "prod"))))

    def reduce_others(self, x):
        """A reduction of integers or booleans."""
        function = self.choose("sum", "prod", "max", "min", "all", "any")
        dtype = self.choose("bool", "int8", "uint8", "int64")
        x, _ = self.with_short_axis(x)
        of = f"(pt.sin({{}}) / 4 + {self.given(x.axes, 'uint8')} + 0.5).astype({dtype!r})"
        options = self.choose("", ", dtype='int32'") * (function in ("sum", "prod"))
        axes, call = self._reduction(x, function, of, options)
        self.others.append(call)
        self.let(axes, f"pt.sin(pt.minimum({call}, 9).astype({self.dtype!r})) + {self.given(())}")

    def softmax(self, x):
        x, axis = self.with_short_axis(x)
        function, axis = self.choose("softmax", "log_softmax"), self.choose(axis, axis, 0, None)
        self.let(x.axes, f"pt.special.{function}({x}, axis={axis})")

    def dot(self, x):
        if len(x.axes) > 2 or 1 in x.axes:
            return self.reduce(x)
        other = self.choose([], [2], [self.short])
        if self.choose(True, False):
            weights = self.given([x.axes[-1], *other], self.choose(None, None, "int8"))
            return self.let([*x.axes[:-1], *other], f"pt.dot({x}, {weights}) / 8")
        return self.let(
            [*other, *x.axes[1:]], f"pt.dot({self.given([*other, x.axes[0]])}, {x}) / 8"
        )

    def join(self, x):
        if self.choose(True, False) and len(x.axes) < 3:
            at, fill = self.between(0, len(x.axes)), self.choose("sin", "ones_like", "zeros_like")
            parts = f"[{x}, pt.{fill}({x}), {self.given(x.axes)}]"
            return self.let((*x.axes[:at], 3, *x.axes[at:]), f"pt.stack({parts}, axis={at})")
        (x, at), more = self.with_short_axis(x), self.choose(1, 2)
        other = self.given(_replaced(x.axes, at, more), self.choose(None, "float32", "int8"))
        axes = _replaced(x.axes, at, x.axes[at] + more)
        return self.let(axes, f"pt.concatenate([{other}, {x}], axis={at})")

    def split(self, x):
        x, at = self.with_short_axis(x)
        first, part = self.between(1, x.axes[at] - 1), self.choose(0, 1)
        sizes = [first, x.axes[at] - first]
        self._let_part(x, at, sizes[part], f"pt.split({x}, {sizes}, n_splits=2, axis={at})[{part}]")

    def _let_part(self, x, at, length, part):
        part = f"pt.specify_broadcastable({part}, {at})" if length == 1 else part
        self.let(_replaced(x.axes, at, length), part)

    def _key(self, x):
        """A basic index into a short axis, that axis, and its new length unless it is dropped."""
        x, at = self.with_short_axis(x)
        n = x.axes[at]
        entry = self.choose(0, -1, 1, "1:", ":-1", "::-1", "::2", "-2:", ":9")
        length = None if isinstance(entry, int) else len(eval(f"range({n})[{entry}]"))
        others = [self.choose(":", ":", ":", "::-1") for _ in range(at)]
        return x, f"{x}[{', '.join([*others, str(entry)])}]", at, length

    def subtensor(self, x):
        x, part, at, length = self._key(x)
        self._let_part(x, at, length, part)

    def inc_subtensor(self, x):
        x, part, at, length = self._key(x)
        terms = self.operand(_replaced(x.axes, at, length))
        self.let(x.axes, f"{part}.{self.choose('inc', 'set')}(pt.cos({terms}))")

    def take_along_axis(self, x):
        x, at = self.with_short_axis(x)
        if len(x.axes) == 2 and self.choose(True, False):
            key = [f"pt.arange({x}.shape[{1 - at}])"]
            key.insert(at, self.index([x.axes[1 - at]], x.axes[at]))
            return self.let([x.axes[1 - at]], f"{x}[{', '.join(key)}]")
        axes = _replaced(x.axes, at, self.choose(1, 1, 2))
        return self.let(axes, f"pt.take_along_axis({x}, {self.index(axes, x.axes[at])}, axis={at})")

    def _place(self, axes):
        """The axes of a table, and a key for which it gives entries with these `axes`."""
        start = self.choose(0, 0, self.between(0, len(axes) - 1))
        end = self.choose(len(axes), self.between(start + 1, len(axes)))
        inner = axes[start:end]
        indexed = self.choose(["g"], ["g"], ["g", "h"], [self.short, "g"], ["n"], [self.short])
        first, *others = indexed
        key = [self.index(inner, first)]
        key += [self.choose(self.index(inner[-1:], n), self.index(inner, n)) for n in others]
        return (*axes[:start], *indexed, *axes[end:]), ", ".join([":"] * start + key)

    def gather(self, x=None):
        axes = x.axes if x else self.choose(self.long, (*self.long, self.short))
        (shape, key), dtype = self._place(axes), self.choose(*[None] * 5, *FLOATS, "int8", "bool")
        table = self.given(shape, dtype)
        table = self.choose(table, f"pt.sin({table})") if table.dtype in FLOATS else table
        other = x or self.operand(axes, self.dtype)
        self.let(axes, f"pt.sin({table}[{key}] {self.choose(*'+*')} {other})")

    def look_up(self, x):
        """Gather from a tensor that the program has computed."""
        if not x.axes or set(x.axes) == {1}:
            return self.let(self.long, f"pt.cos({x}.sum()) * pt.sin({self.given(self.long)})")
        at = self.choose(*(i for i, n in enumerate(x.axes) if n != 1))
        key = ", ".join([":"] * at + [self.index(["n"], x.axes[at])])
        return self.let(_replaced(x.axes, at, "n"), f"pt.sin({x}[{key}])")

    def scatter(self, x):
        shape, key = self._place(x.axes)
        table = self.given(shape)
        table = self.choose(table, f"pt.zeros_like({table})")
        table = f"{table}[{key}].inc({x} / 8)"
        if self.choose(False, True):
            table = f"{table}[{key}].inc(pt.sin({self.operand(x.axes)}) / 8)"
        self.others.append(self.let(shape, table).name)


def _replaced(axes, at, axis):
    """`axes` with another at position `at`, or with none there."""
    return (*axes[:at], *[axis] * (axis is not None), *axes[at + 1 :])
