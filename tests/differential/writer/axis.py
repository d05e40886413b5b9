"""Loops along an axis."""

from tests.differential.writer.constructs import ConstructWriter
from tests.differential.writer.expressions import FLOATS, INTEGERS, as_tuple

#: The longest row that a step of any kind runs along. Rounding would swamp a longer one.
SHORT = 9
#: Associative functions that do not commute: the dtypes they suit, ``a, b`` combined with a later
#: ``c, d``, and the identity.
COMBINES = (
    ((*INTEGERS, *FLOATS), "a * c, b * c + d", "1, 0"),
    (INTEGERS, "a | c, pt.switch(pt.neq(c, 0), d, b + d)", "0, 0"),
    (INTEGERS, "*ss.cond(pt.neq(c | d, 0), lambda: (c, d), lambda: (a, b))", "0, 0"),
    ((*INTEGERS, *FLOATS), "pt.maximum(a, c), pt.switch(c > a, d, b)", None),
)


class AxisWriter(ConstructWriter):
    def __init__(self, draw, axis, length):
        super().__init__(draw)
        self.axis, self.length = axis, length
        #: The dtypes of the rows that give only their shape.
        self.shape_only_rows = {}

    def statement(self):
        options = f"axis={self.axis}, reverse={self.choose(False, True)}"
        loops = (self.associative, self.associative, self.linear_recurrence, self.softmax)
        self.choose(*loops, *[self.sequential] * (3 if self.length <= SHORT else 0))(options)

    def along(self, dtypes, form="{}"):
        """New rows, elementwise in those so far. Floats are put through `form`."""
        members = self.names("e", self.rows.values())
        shape_only = self.names("e", self.shape_only_rows.values())
        with self.function("prepare", *members, *shape_only, is_body=False) as prepare:
            self.scope, self.shape_only = members, shape_only
            texts = [(form if d in FLOATS else "{}").format(self.result(d, 1)) for d in dtypes]
            self.emit(f"return {as_tuple(texts)}")
        rows = ", ".join([*self.rows, *self.shape_only_rows])
        return self.unpack_rows(dtypes, f"along({prepare}, {rows})")

    def unpack_rows(self, dtypes, value, spare=()):
        names = self.names("r", dtypes)
        self.emit(f"{as_tuple([*names, *'_' * len(spare)])} = {value}")
        return names

    def spare_row(self):
        return self.shape_only_rows if self.choose(False, False, False, True) else {}

    def sequential(self, options):
        dtypes, xs = self.dtypes(), self.along(self.dtypes())
        spare, spare_row = self.spare(), self.spare_row()
        with self.function("step", "state", "x") as step:
            state = self.assign(dtypes, "state", "s", spare)
            self.assign(xs.values(), "x", "e", spare_row)
            self.finish_body(self.update(state), spare)
        self.declare(step, dtypes, spare)
        init = as_tuple([*self.initial_state(dtypes), *spare])
        arguments = f"{step}, {init}, {as_tuple([*xs, *spare_row])}, {options}"
        if self.choose(True, False):
            self.rows |= self.unpack_rows(dtypes, f"ss.accumulate({arguments})", spare)
        else:
            self.assign(dtypes, f"ss.fold({arguments})", spare=spare)

    def associative(self, options):
        suits, result, identity = self.choose(*COMBINES)
        dtype, spare = self.choose(*suits), self.spare_row()
        dtypes = [dtype] * 2
        xs = as_tuple([*self.along(dtypes, "pt.tanh({}) * 0.9"), *spare])
        with self.function("combine", "earlier", "later") as combine:
            self.emit("(a, b, *_), (c, d, *rest) = earlier, later")
            self.emit(f"d = {self.broadcast('d', dtype)}")
            self.emit(f"return ({result}, *rest)")
        if identity is None or self.choose(True, True, False):
            scan = f"ss.associative_scan({combine}, {xs}, {options})"
            self.rows |= self.unpack_rows(dtypes, scan, spare)
            return
        identity = [f"np.{dtype}({identity[0]})", f"np.{dtype}({identity[-1]})", *"0" * len(spare)]
        reduce = f"ss.associative_reduce({combine}, {as_tuple(identity)}, {xs}, axis={self.axis})"
        self.assign(dtypes, reduce, spare=spare)

    def linear_recurrence(self, options):
        dtype = self.choose(*FLOATS)
        a, b = self.along([dtype] * 2, "pt.tanh({}) * 0.9")
        init = self.broadcast(self.expression(dtype, 1), dtype)
        recurrence = f"ss.linear_recurrence({a}, {b}, {init}, {options}),"
        self.rows |= self.unpack_rows([dtype], recurrence)

    def softmax(self, options):
        dtype, function = self.choose(*FLOATS), self.choose("softmax", "log_softmax")
        [x] = self.along([dtype], "pt.tanh({}) * 3")  # A short row often has a dominant element.
        self.rows |= self.unpack_rows([dtype], f"ss.special.{function}({x}, axis={self.axis}),")
