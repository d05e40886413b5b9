"""Write the source of a random, well-typed program. Hypothesis makes every choice.

The first alternative of each choice is the simplest, so that a failing program shrinks well.
"""

import itertools
import re
from contextlib import contextmanager

import numpy as np
from hypothesis import strategies as st

FLOATS = ("float64", "float32")
INTEGERS = ("int64", "int32", "int8", "uint8")
DTYPES = (*FLOATS, "float64", "float64", "int64", *INTEGERS, "bool")
NARROWER = {"float64": "float32", "int64": "int32", "int32": "int8"}
MAX_DEPTH = 3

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

#: Associative functions that do not commute: the dtypes they suit, ``a, b`` combined with a later
#: ``c, d``, and the identity.
COMBINES = (
    ((*INTEGERS, *FLOATS), "a * c, b * c + d", "1, 0"),
    (INTEGERS, "a | c, pt.switch(pt.neq(c, 0), d, b + d)", "0, 0"),
    (INTEGERS, "*ss.cond(pt.neq(c | d, 0), lambda: (c, d), lambda: (a, b)),", "0, 0"),
    ((*INTEGERS, *FLOATS), "pt.maximum(a, c), pt.switch(c > a, d, b)", None),
)


class Writer:
    def __init__(self, draw):
        self.draw = draw
        self.lines = []
        self.depth = 0
        #: The dtypes of the names in scope, oldest first. A loop counter's is "counter".
        self.scope = {}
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

    def assign(self, dtypes, value, prefix="v"):
        names = self.names(prefix, dtypes)
        self.emit(f"{_tuple(names)} = {value}")
        self.scope |= names
        return names

    def variable(self, dtype):
        name = self.name("v")
        self.emit(f"{name} = {self.expression(dtype)}")
        self.scope[name] = dtype
        return name

    @contextmanager
    def function(self, prefix, *parameters):
        name, outer = self.name(prefix), dict(self.scope)
        self.emit(f"def {name}({', '.join(parameters)}):")
        self.depth += 1
        yield name
        self.depth -= 1
        self.scope = outer

    # Expressions.

    def recent(self, accepts):
        """A name in scope, or None. The newer it is, the likelier, so that results get used."""
        names = [name for name in reversed(self.scope) if accepts(self.scope[name])]
        return self.choose(*names[:2], *names[:4], *names) if names else None

    def leaf(self, dtype):
        if self.between(0, 5) < 5 and (name := self.recent(lambda found: found == dtype)):
            return name
        name = self.recent(lambda found: found != "counter" or dtype != "int64")
        found = self.scope[name]
        if dtype == "bool" and found != "bool":
            return f"({name} > 1)"
        if found in FLOATS and dtype in INTEGERS:
            return f"({name} + 0.3).astype('int32').astype({dtype!r})"
        if found in INTEGERS and dtype in FLOATS:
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
        integer = INTEGER if self.depth else INTEGER_OUTSIDE
        templates = BOOL if dtype == "bool" else FLOAT if dtype in FLOATS else integer
        return self.fill(self.choose(*templates), dtype, size - 1)

    def count(self, limit):
        """A number below `limit`, the same for all elements or not."""
        if self.choose(False, True):
            return f"({self.expression(self.choose(*INTEGERS), 1)} % {limit})"
        return str(limit - 1 - self.between(0, limit - 1))

    def dtypes(self):
        return [self.choose(*DTYPES) for _ in range(self.between(1, 3))]

    # Statements. Each returns the names that it adds to the scope.

    def block(self):
        """Nested constructs, whose results are left in scope."""
        for _ in range(self.choose(0, 1, 1, 1, 2) if self.depth == 1 else self.choose(0, 0, 1)):
            if self.depth < MAX_DEPTH:
                self.construct()

    def construct(self):
        loops = (self.fori_loop, self.while_loop, self.cond)
        others = (self.masked_function, self.masked_loop, self.limit, self.custom_derivative)
        return self.choose(*loops, *loops, *loops, *others)()

    def initial_state(self, dtypes):
        """Some members start narrower than the body makes them, or as Python numbers."""
        members = []
        for dtype in dtypes:
            # PyTensor drops a cast to float64 of float32 plus a counter: see docs/loops.md#dtypes.
            may_not_widen = dtype == "float64" and self._has_float64_counter
            if self.between(0, 3) < 3 or may_not_widen:
                members.append(self.expression(dtype, 1))
            elif dtype == "float32" and members:
                members.append("0.75")
            else:
                members.append(self.expression(NARROWER.get(dtype, dtype), 1))
        return members

    def update(self, state):
        """Expressions for the next `state`. Most floats are kept from growing."""
        self.block()
        members = []
        for name, dtype in state.items():
            text = self.expression(dtype)
            if dtype in FLOATS:
                blend = ("{0} * 0.5 + pt.sin({1})", "pt.tanh({0} - {1})", "{0} * pt.cos({1})")
                text = self.choose("{1}", *blend).format(name, text)
            elif dtype in INTEGERS:
                text = self.choose("{1}", "{0} + {1}", "{0} * 3 - {1}").format(name, text)
            members.append(f"({text}).astype({dtype!r})")
        return members

    def declare(self, body, dtypes):
        self.emit(f"{body}.dtypes = {tuple(dtypes)}")

    def fori_loop(self):
        dtypes, counter = self.dtypes(), self.name("i")
        with self.function("body", counter, "state") as body:
            self.scope[counter] = "counter"
            self.emit(f"return {_tuple(self.update(self.assign(dtypes, 'state', 's')))}")
        self.declare(body, dtypes)
        lower, upper = self.choose("0", "0", "-1", self.count(3)), self.count(5)
        init = _tuple(self.initial_state(dtypes))
        return self.assign(dtypes, f"ss.fori_loop({lower}, {upper}, {body}, {init})")

    def while_loop(self):
        """The first member counts down, so that most elements finish."""
        dtypes = ["int32", *self.dtypes()]
        with self.function("body", "state") as body:
            (left, _), *rest = self.assign(dtypes, "state", "s").items()
            self.emit(f"return {_tuple([f'{left} - 1', *self.update(dict(rest))])}")
        self.declare(body, dtypes)
        with self.function("test", "state") as test:
            left, *_ = self.assign(dtypes, "state", "s")
            forms = ("{0} > 0", "({0} > 0) & {1}", "({0} > 2) | {1}", "{1}")
            form = self.choose(*forms)
            self.emit(f"return {form.format(left, self.expression('bool'))}")
        may_be_nan = form in forms[:2] and any(dtype in FLOATS for dtype in dtypes)
        policy = self.choose("last", "nan") if may_be_nan else "last"
        start = f"({self.expression('int32', 1)} % 6)"
        init = _tuple([start, *self.initial_state(dtypes[1:])])
        options = f"max_steps={4 if policy == 'nan' else self.count(5)}, on_max_steps={policy!r}"
        return self.assign(dtypes, f"ss.while_loop({test}, {body}, {init}, {options})")

    def cond(self):
        dtypes, arms = self.dtypes(), []
        for prefix in ("if_true", "if_false"):
            with self.function(prefix) as arm:
                self.block()
                self.emit(f"return {_tuple(map(self.expression, dtypes))}")
            arms.append(arm)
        return self.assign(dtypes, f"ss.cond({self.expression('bool')}, {arms[0]}, {arms[1]})")

    def masked_function(self):
        """An arm that is NaN for the elements that do not take it."""
        dtype = self.choose(*FLOATS)
        x = self.variable(dtype)
        arms = f"lambda: ({self.choose(*PARTIAL).format(x)},), lambda: ({self.expression(dtype)},)"
        return self.assign([dtype], f"ss.cond({x} > 0.1, {arms})")

    def masked_loop(self):
        """An arm that would raise for the elements that do not take it."""
        n, dtype = f"({self.variable('int32')} % 7)", self.choose(*DTYPES)
        with self.function("body", "state") as body:
            (left, _), member = self.assign(["int32", dtype], "state", "s").items()
            self.emit(f"return {_tuple([f'{left} - 1', *self.update(dict([member]))])}")
        self.declare(body, ["int32", dtype])
        init = _tuple([n, self.leaf(dtype)])
        loop = (
            f"ss.while_loop(lambda s: s[0] > 0, {body}, {init}, max_steps=3, on_max_steps='raise')"
        )
        return self.assign(["int32", dtype], f"ss.cond({n} < 4, lambda: {loop}, lambda: {init})")

    def limit(self):
        """The fixed point of a contraction, found in one of three ways."""
        dtype = self.choose(*FLOATS)
        a, b = self.variable(dtype), self.variable(dtype)
        step, start = f"2 + 0.25 * pt.sin(x + pt.tanh({a})) * pt.cos({b})", f"2 + pt.sin({a}) / 4"
        call = self.choose(
            f"ss.converge(lambda x: {step}, {start})",
            f"ss.root(lambda x: x - ({step}), {start})",
            f"ss.root(lambda x: x - ({step}), {start}, bracket=(1, 3))",
        )
        return self.assign([dtype], f"{call},")

    def custom_derivative(self):
        dtype = self.choose(*FLOATS)
        a, b = self.variable(dtype), self.variable(dtype)
        in_a = self.choose("lambda y, a, b: y * pt.cos(a) * pt.tanh(b)", "None")
        in_b = self.choose("lambda y, a, b: y * pt.sin(a) * (1 - pt.tanh(b) ** 2)", "None")
        f = f"ss.custom_derivative(lambda a, b: pt.exp(pt.sin(a) * pt.tanh(b)), {in_a}, {in_b})"
        return self.assign([dtype], f"{f}({a}, {b}),")

    # Loops along an axis. `rows` are the names of the tensors that have it, which are not in scope.

    def along(self, rows, dtypes, form="{}"):
        """New rows, elementwise in `rows`. Floats are put through `form`."""
        members, outer = self.names("e", rows.values()), self.scope
        with self.function("prepare", *members) as prepare:
            self.scope, self.depth = members, self.depth - 1  # This is outside any body.
            texts = [(form if d in FLOATS else "{}").format(self.expression(d, 1)) for d in dtypes]
            self.depth += 1
            self.emit(f"return {_tuple(texts)}")
        self.scope = outer
        return self.assign_rows(dtypes, f"along({prepare}, {', '.join(rows)})")

    def assign_rows(self, dtypes, value):
        names = self.names("r", dtypes)
        self.emit(f"{_tuple(names)} = {value}")
        return names

    def axis_loop(self, rows, axis, is_long):
        """The rows that a loop along the axis gives; any other results go in scope."""
        options = f"axis={axis}, reverse={self.choose(False, True)}"
        loops = (self.associative, self.associative, self.linear_recurrence)
        return self.choose(*loops, *[self.sequential] * (0 if is_long else 3))(rows, options)

    def sequential(self, rows, options):
        dtypes, xs = self.dtypes(), self.along(rows, self.dtypes())
        with self.function("step", "state", "x") as step:
            state = self.assign(dtypes, "state", "s")
            self.assign(xs.values(), "x", "e")
            self.emit(f"return {_tuple(self.update(state))}")
        self.declare(step, dtypes)
        arguments = f"{step}, {_tuple(self.initial_state(dtypes))}, {_tuple(xs)}, {options}"
        if self.choose(True, False):
            return self.assign_rows(dtypes, f"ss.accumulate({arguments})")
        self.assign(dtypes, f"ss.fold({arguments})")
        return {}

    def associative(self, rows, options):
        suits, result, identity = self.choose(*COMBINES)
        dtypes = [self.choose(*suits)] * 2
        xs = _tuple(self.along(rows, dtypes, "pt.tanh({}) * 0.9"))
        with self.function("combine", "earlier", "later") as combine:
            self.emit("(a, b), (c, d) = earlier, later")
            self.emit(f"return ({result})")
        if identity is None or self.choose(True, True, False):
            return self.assign_rows(dtypes, f"ss.associative_scan({combine}, {xs}, {options})")
        identity = f"np.{dtypes[0]}({identity[0]}), np.{dtypes[0]}({identity[-1]})"
        axis = options.partition(",")[0]
        self.assign(dtypes, f"ss.associative_reduce({combine}, ({identity}), {xs}, {axis})")
        return {}

    def linear_recurrence(self, rows, options):
        dtype = self.choose(*FLOATS)
        a, b = self.along(rows, [dtype] * 2, "pt.tanh({}) * 0.9")
        init = self.expression(dtype, 1)
        return self.assign_rows([dtype], f"ss.linear_recurrence({a}, {b}, {init}, {options}),")


def _tuple(members):
    members = list(members)
    return f"({members[0]},)" if len(members) == 1 else f"({', '.join(members)})"
