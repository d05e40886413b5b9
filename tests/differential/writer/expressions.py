"""Names, scopes and elementwise expressions."""

import itertools
import re
from contextlib import contextmanager

import numpy as np
from hypothesis import strategies as st

FLOATS = ("float64", "float32")
INTEGERS = ("int64", "int32", "int8", "uint8")
DTYPES = (*FLOATS, "float64", "float64", "int64", *INTEGERS, "bool")

# In a template, {x} is an expression of the dtype wanted, and {narrow} one that NumPy promotes to
# it. {b} is a boolean, {c} a Python number, and {k} a loop counter if there is one.
EITHER = (
    "({x} + {narrow})", "({narrow} - {x})", "({x} * {c})", "({c} - {x})", "({x} + {k})",
    "({x} * {narrow} + {x})", "pt.switch({b}, {x}, {narrow})", "pt.switch({b}, {c}, {x})",
    "pt.maximum({x}, {narrow})", "pt.minimum({x}, {c})",
)  # fmt: skip
BOUNDED = ("pt.sin({x})", "pt.tanh({x})", "pt.cos({x})", "pt.arctan({x})", "pt.erf({x})")
FLOAT = (
    *EITHER, *BOUNDED, "({x} * {x})", "({x} - {x} * {x})", "(-{x})", "abs({x})", "({x} / {c})",
    "({x} / (1.5 + pt.cos({x})))", "(pt.sin({x}) ** 3)", "pt.sqrt(0.5 + {x} ** 2)",
    "pt.log(1 + {x} ** 2)", "pt.log1p(abs({x}))", "pt.exp(-abs({x}))", "pt.expm1(pt.sin({x}))",
    "pt.log(1 + pt.exp(pt.sin({x})))", "(1 - pt.sigmoid({x}))", "pt.softplus({x})",
    "pt.gammaln(2 + pt.sin({x}))", "pt.clip({x}, -0.7, 1.1)", "pt.floor({x} + 0.3)",
)  # fmt: skip
INTEGER = (
    *EITHER, "({x} * {x})", "({x} // {narrow})", "({x} % {narrow})", "({x} // {c})", "({x} % {c})",
    "({x} & {narrow})", "({x} | {c})", "({x} ^ {x})", "(~{x})", "(-{x})", "abs({x})", "({x} ** 3)",
)  # fmt: skip
#: Outside a body the arithmetic is PyTensor's, which may skip a wrap-around, and under Numba traps
#: on ``a % 0`` and on the least integer modulo -1.
INTEGER_OUTSIDE = ("pt.switch({b}, {x}, {narrow})", "pt.maximum({x}, {narrow})", "({x} % abs({c}))")
BOOL = ("({b} & {b})", "({b} | {b})", "({b} ^ {b})", "(~{b})")
COMPARISON = ("({x} > {c})", "({x} < {c})", "({x} <= {other})", "({x} >= {other})")
EQUALITY = ("pt.eq({x} % 2, 0)", "pt.neq({x}, {other})")
#: Functions that are NaN or infinite, as are their derivatives, unless the argument is positive.
PARTIAL = ("pt.sqrt({})", "pt.log({})", "pt.gammaln({})", "(1 / pt.sqrt({}))")
#: Each has the value of {x}, and is broadcast against {w} only because that is mentioned.
SHAPE_ONLY = (
    "pt.second({w}, {x})", "pt.full_like({w}, {x}, dtype={dtype!r})",
    "pt.switch(np.True_, {x}, {converted})", "pt.switch(np.False_, {converted}, {x})",
)  # fmt: skip
SHAPE_ONLY_NUMBER = (
    "({x} * pt.ones_like({w}, dtype={dtype!r}))", "({x} + pt.zeros_like({converted}))",
    "({x} + {converted} * 0)", "({x} + ({converted} - {converted}))", "({x} * {converted} ** 0)",
)  # fmt: skip
SHAPE_ONLY_BOOL = (
    "({x} & pt.ones_like({converted}))", "({x} | pt.zeros_like({w}, dtype='bool'))",
    "({x} & pt.eq({w}, {w}))", "({x} | ({converted} ^ {converted}))",
)  # fmt: skip


class ExpressionWriter:
    def __init__(self, draw):
        self.draw = draw
        self.lines = []
        self.depth = 0
        #: Whether the arithmetic here is scalarscan's, and not PyTensor's.
        self.is_in_body = False
        #: The dtypes of the names in scope, oldest first. A loop counter's is "counter".
        self.scope = {}
        #: The dtypes of the names that give only their shape, and so are not in scope.
        self.shape_only = {}
        #: The integers that are known to be small enough to stand among floats.
        self.small = []
        #: The dtypes of the calls that make a tensor the first time, and return it ever after.
        self.cached = {}
        #: What the program has, beyond what the names of its constructs tell.
        self.features = set()
        self._numbers = itertools.count()
        self._has_float64_counter = False

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def between(self, low, high):
        return self.draw(st.integers(low, high))

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def names(self, prefix, dtypes):
        return {self.name(prefix): dtype for dtype in dtypes}

    def emit(self, line):
        self.lines.append("    " * (self.depth + 1) + line)

    def assign(self, dtypes, value, prefix="v", spare=()):
        """Unpack `value` into the scope, but for its last members, which are `spare`."""
        names = self.names(prefix, dtypes)
        self.emit(f"{as_tuple([*names, *'_' * len(spare)])} = {value}")
        self.scope |= names
        return names

    def variable(self, dtype):
        name = self.name("v")
        self.emit(f"{name} = {self.expression(dtype)}")
        self.scope[name] = dtype
        return name

    @contextmanager
    def function(self, prefix, *parameters, is_body=True):
        name, outer = self.name(prefix), (dict(self.scope), self.shape_only, self.is_in_body)
        self.emit(f"def {name}({', '.join(parameters)}):")
        self.depth, self.is_in_body = self.depth + 1, is_body
        yield name
        self.depth -= 1
        self.scope, self.shape_only, self.is_in_body = outer

    # Expressions.

    def recent(self, accepts):
        """A name in scope, or None. The newer it is, the likelier, so that results get used."""
        names = [name for name in reversed(self.scope) if accepts(self.scope[name])]
        return self.choose(*names[:2], *names[:4], *names) if names else None

    def leaf(self, dtype):
        if self.between(0, 5) < 5 and (name := self.recent(lambda found: found == dtype)):
            return name
        name = self.recent(lambda found: found != "counter" or dtype != "int64")
        return self.converted(name, self.scope[name], dtype)

    def converted(self, name, found, dtype):
        if dtype == "bool" and found != "bool":
            return f"({name} > 1)"
        if found in FLOATS and dtype in INTEGERS:
            return f"({name} + 0.3).astype('int32').astype({dtype!r})"
        if found in INTEGERS and dtype in FLOATS and name not in self.small:
            return f"({name} % 3).astype({dtype!r})"
        return name if found == dtype else f"{name}.astype({dtype!r})"

    def literal(self, dtype):
        if dtype in FLOATS:
            return self.choose("0.5", "0.3", "(-0.9)", "1.7", "2", "(-1)")
        return self.choose("2", "1", "3", "4", "7", *(() if dtype == "uint8" else ("(-3)", "(-1)")))

    def fill(self, template, dtype, size):
        def part(match):
            match match[1]:
                case "x":
                    return self.expression(dtype, size)
                case "other":  # Two equal floats would leave the comparison to rounding.
                    other = self.expression(dtype, size)
                    return f"({other} * 0.7 + 0.1)" if dtype in FLOATS else other
                case "narrow":
                    fits = [d for d in DTYPES if d != "bool" and np.result_type(d, dtype) == dtype]
                    narrow = self.choose(dtype, dtype, *dict.fromkeys(fits))
                    text = self.expression(narrow, size)
                    return f"({text} % 3)" if dtype in FLOATS and narrow in INTEGERS else text
                case "b":
                    return self.expression("bool", size)
                case "k" if dtype in ("float64", "int64"):
                    counter = self.recent(lambda found: found == "counter")
                    self._has_float64_counter |= bool(counter) and dtype == "float64"
                    return counter or self.literal(dtype)
            return self.literal(dtype)

        return re.sub(r"{(\w+)}", part, template)

    def expression(self, dtype, size=None):
        """An expression of `dtype` with at most `size` levels of operations."""
        size = self.between(0, 2 if size is None else size)
        if dtype == "bool" and self.between(0, 3) < 3:
            compared = self.scope[self.recent(lambda found: found != "counter")]
            compared = "int64" if compared == "bool" else compared
            templates = COMPARISON if compared in FLOATS else COMPARISON + EQUALITY
            return self.fill(self.choose(*templates), compared, max(size - 1, 0))
        if not size:
            return self.leaf(dtype)
        integer = INTEGER if self.is_in_body else INTEGER_OUTSIDE
        templates = BOOL if dtype == "bool" else FLOAT if dtype in FLOATS else integer
        return self.fill(self.choose(*templates), dtype, size - 1)

    def spare(self):
        """Sometimes one shape-only operand with its dtype, as a dict that is otherwise empty."""
        if self.shape_only and self.choose(False, False, False, True):
            return dict([self.choose(*self.shape_only.items())])
        return {}

    def broadcast(self, text, dtype):
        """The value of `text`, sometimes with the axis of a shape-only operand."""
        for w, found in self.spare().items():
            typed = SHAPE_ONLY_BOOL if dtype == "bool" else SHAPE_ONLY_NUMBER
            converted = self.converted(w, found, dtype)
            text = self.choose(*SHAPE_ONLY, *typed).format(
                x=text, w=w, dtype=dtype, converted=converted
            )
        return text

    def result(self, dtype, size=None):
        """An expression for a callable to return."""
        text = self.expression(dtype, size)
        for call, found in self.cached.items():
            if dtype in FLOATS and self.is_in_body and self.choose(True, True, False):
                text = f"({text} + pt.sin({self.converted(call, found, dtype)}))"
        return self.broadcast(text, dtype)

    def count(self, limit):
        """A number below `limit`, the same for all elements or not."""
        if self.choose(False, True):
            dtype = self.choose(*INTEGERS)
            return f"({self.broadcast(self.expression(dtype, 1), dtype)} % {limit})"
        return str(limit - 1 - self.between(0, limit - 1))

    def dtypes(self):
        return [self.choose(*DTYPES) for _ in range(self.between(1, 3))]


def as_tuple(members):
    members = list(members)
    return f"({members[0]},)" if len(members) == 1 else f"({', '.join(members)})"
