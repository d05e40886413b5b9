"""Loops, branches and limits over elements."""

from tests.differential.writer.expressions import (
    DTYPES,
    FLOATS,
    INTEGERS,
    PARTIAL,
    ExpressionWriter,
    as_tuple,
)

NARROWER = {"float64": "float32", "int64": "int32", "int32": "int8"}
MAX_DEPTH = 3
#: The dtype, shape and entries of each table, from the scalar inputs {x} and {k}.
TABLES = (
    ("float64", (3,), "[pt.sin({x}), pt.cos({x}) * 0.7, {x} * {x} - 0.3]"),
    ("float32", (2,), "[pt.tanh({x}).astype('float32'), pt.erf(-{x}).astype('float32')]"),
    ("float64", (2, 2), "[[{x} * 0.5, pt.arctan({x})], [pt.sin({x} * 2), 1.7 - {x}]]"),
    ("int32", (3,), "[{k} % 3, {k}, {k} % 2]"),
)


class ConstructWriter(ExpressionWriter):
    """The method for each construct returns the names that it adds to the scope."""

    def __init__(self, draw):
        super().__init__(draw)
        #: The dtypes of the tensors that have the axis of an axis loop, which are not in scope.
        self.rows = {}
        #: The dtypes of the results that may be exhausted, on which nothing else can be built.
        self.answers = {}
        #: The scalar inputs that tables are made of, and the line that makes each table in use.
        self.scalars, self.tables = {}, {}

    def statement(self):
        """One step of the program itself."""
        self.construct()

    def block(self):
        """Nested constructs, whose results are left in scope."""
        for _ in range(self.choose(0, 1, 1, 1, 2) if self.depth == 1 else self.choose(0, 0, 1)):
            if self.depth < MAX_DEPTH:
                self.construct()

    def construct(self):
        loops = (self.fori_loop, self.while_loop, self.cond)
        others = (self.masked_function, self.masked_loop, self.limit, self.custom_derivative)
        guarded = (
            self.masked_check,
            self.masked_look_up,
            *[self.look_up] * (5 if self.depth else 0),
        )
        return self.choose(*loops, *loops, *loops, *others, *guarded)()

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
        if self.choose(False, False, False, True):
            self.look_up()
        members = []
        for name, dtype in state.items():
            text = self.result(dtype)
            if dtype in FLOATS:
                blend = ("{0} * 0.5 + pt.sin({1})", "pt.tanh({0} - {1})", "{0} * pt.cos({1})")
                text = self.choose("{1}", *blend).format(name, text)
            elif dtype in INTEGERS:
                text = self.choose("{1}", "{0} + {1}", "{0} * 3 - {1}").format(name, text)
            members.append(f"({text}).astype({dtype!r})")
        return members

    def finish_body(self, members, spare):
        """Return `members`, and after them any member of the state that nothing else reads."""
        unread = [self.choose("state[-1]", f"pt.zeros_like({w})") for w in spare]
        self.emit(f"return {as_tuple([*members, *unread])}")

    def declare(self, body, dtypes, spare):
        self.emit(f"{body}.dtypes = {(*dtypes, *spare.values())}")

    def fori_loop(self):
        dtypes, counter, spare = self.dtypes(), self.name("i"), self.spare()
        with self.function("body", counter, "state") as body:
            self.scope[counter] = "counter"
            self.finish_body(self.update(self.assign(dtypes, "state", "s", spare)), spare)
        self.declare(body, dtypes, spare)
        lower, upper = self.choose("0", "0", "-1", self.count(3)), self.count(5)
        init = as_tuple([*self.initial_state(dtypes), *spare])
        return self.assign(dtypes, f"ss.fori_loop({lower}, {upper}, {body}, {init})", spare=spare)

    def while_loop(self):
        """The first member counts down, so that most elements finish."""
        dtypes, spare = ["int32", *self.dtypes()], self.spare()
        with self.function("body", "state") as body:
            (left, _), *rest = self.assign(dtypes, "state", "s", spare).items()
            self.finish_body([f"{left} - 1", *self.update(dict(rest))], spare)
        self.declare(body, dtypes, spare)
        with self.function("test", "state") as test:
            left, *_ = self.assign(dtypes, "state", "s", spare)
            forms = ("{0} > 0", "({0} > 0) & {1}", "({0} > 2) | {1}", "{1}")
            form = self.choose(*forms)
            self.emit(f"return {form.format(left, self.result('bool'))}")
        may_be_nan = form in forms[:2] and any(dtype in FLOATS for dtype in dtypes)
        policy = self.choose("last", "nan") if may_be_nan else "last"
        start = f"({self.expression('int32', 1)} % 6)"
        init = as_tuple([start, *self.initial_state(dtypes[1:]), *spare])
        options = f"max_steps={4 if policy == 'nan' else self.count(5)}, on_max_steps={policy!r}"
        loop = f"ss.while_loop({test}, {body}, {init}, {options})"
        return self.assign(dtypes, loop, spare=spare)

    def cond(self):
        dtypes, arms = self.dtypes(), []
        for prefix in ("if_true", "if_false"):
            with self.function(prefix) as arm:
                self.block()
                self.emit(f"return {as_tuple(map(self.result, dtypes))}")
            arms.append(arm)
        pred = self.broadcast(self.expression("bool"), "bool")
        return self.assign(dtypes, f"ss.cond({pred}, {arms[0]}, {arms[1]})")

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
            self.emit(f"return {as_tuple([f'{left} - 1', *self.update(dict([member]))])}")
        self.declare(body, ["int32", dtype], {})
        init = as_tuple([n, self.leaf(dtype)])
        loop = (
            f"ss.while_loop(lambda s: s[0] > 0, {body}, {init}, max_steps=3, on_max_steps='raise')"
        )
        return self.assign(["int32", dtype], f"ss.cond({n} < 4, lambda: {loop}, lambda: {init})")

    def masked_check(self):
        """An arm whose check would fail for the elements that do not take it."""
        self.features.add("a check")
        dtype = self.choose(*DTYPES)
        holds = self.variable("bool")
        with self.function("if_true") as arm:
            value = f"pt.switch({holds}, {self.result(dtype)}, {self.expression(dtype)})"
            self.emit(f"return (check({value}, {holds}),)")
        return self.assign([dtype], f"ss.cond({holds}, {arm}, lambda: ({self.expression(dtype)},))")

    def table(self):
        """The name, dtype and shape of a table, which the program makes before all else."""
        self.features.add("a look-up")
        number = self.between(0, len(TABLES) - 1)
        dtype, shape, entries = TABLES[number]
        (x, k), name = self.scalars, f"table{number}"
        self.tables[name] = f"    {name} = table({entries.format(x=x, k=k)})"
        return name, dtype, shape

    def index(self, length):
        """An index in range, which may count from the end."""
        counter, dtype = self.recent(lambda found: found == "counter"), self.choose(*INTEGERS)
        if counter and self.choose(True, False):
            return f"{counter} % {2 * length} - {length}"
        text = self.expression(dtype, 1)
        return f"{text} % {length}" if dtype == "uint8" else f"{text} % {2 * length} - {length}"

    def look_up(self):
        name, dtype, shape = self.table()
        return self.assign([dtype], f"{name}[{', '.join(map(self.index, shape))}],")

    def masked_look_up(self):
        """An arm whose index is out of range for the elements that do not take it."""
        name, dtype, (length, *rest) = self.table()
        k = self.variable(self.choose("int64", "int32", "int8"))
        entry = f"{name}[{', '.join([k, *map(self.index, rest)])}]"
        arms = f"lambda: ({entry},), lambda: ({self.expression(dtype)},)"
        return self.assign([dtype], f"ss.cond(({k} >= {-length}) & ({k} < {length}), {arms})")

    def limit(self):
        """The fixed point of a contraction, found in one of four ways."""
        dtype = self.choose(*FLOATS)
        a, b = self.variable(dtype), self.variable(dtype)
        step, start = f"2 + 0.25 * pt.sin(x + pt.tanh({a})) * pt.cos({b})", f"2 + pt.sin({a}) / 4"
        step, start = self.broadcast(f"({step})", dtype), self.broadcast(f"({start})", dtype)
        other = next(iter(self.spare()), b)
        call = self.choose(
            f"ss.converge(lambda x: {step}, {start})",
            f"ss.converge(lambda s: ((lambda x: {step})(s[0]), s[1]), ({start}, {other}))[0]",
            f"ss.root(lambda x: x - {step}, {start})",
            f"ss.root(lambda x: x - {step}, {start}, bracket=(1, 3))",
        )
        return self.assign([dtype], f"{call},")

    def custom_derivative(self):
        dtype = self.choose(*FLOATS)
        a, b = self.variable(dtype), self.variable(dtype)
        slopes = ("(y * pt.cos(a) * pt.tanh(b))", "(y * pt.sin(a) * (1 - pt.tanh(b) ** 2))")
        partials = [
            self.choose(f"lambda y, a, b, *_: {self.broadcast(slope, dtype)}", "None")
            for slope in slopes
        ]
        value = self.broadcast("pt.exp(pt.sin(a) * pt.tanh(b))", dtype)
        f = f"ss.custom_derivative(lambda a, b, *_: {value}, {', '.join(partials)})"
        return self.assign([dtype], f"{f}{as_tuple([a, b, *self.spare()])},")
