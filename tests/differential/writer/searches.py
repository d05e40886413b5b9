"""Problems that tempt `root` and `converge` to return what is no root and no limit.

Each has one answer or none, in closed form. A program states it as ``known(search, answer, ...)``,
where the targets call `search` and the reference calls `answer`.
"""

from math import inf, isfinite
from typing import NamedTuple

from tests.differential.writer.constructs import ConstructWriter
from tests.differential.writer.expressions import FLOATS

OFFSETS = {"float64": (3.0, 0.0, 2000.0, -1e6, 1.7e9, 1e12), "float32": (3.0, 0.0, -50.0, 2000.0)}
RTOLS, ATOLS = (None, None, 1e-3, 1e-5), (0, 0, 1e-8, 1e-3)


class Problem(NamedTuple):
    """The equation ``f = 0``, in x and a parameter ``-1 <= a <= 1``, or in t = x - offset - a."""

    f: str
    #: In t if `f` is, and otherwise in x.
    bracket: tuple[float, float]
    #: The only root less the offset, if there is one.
    root: str | None = "{a}"
    #: Whether the ends of the bracket differ in sign, with no pole between them.
    is_bracketed: bool = True
    is_multiple: bool = False
    has_roots_outside: bool = False


PROBLEMS = (
    # Newton's steps overshoot, cycle or creep.
    Problem("pt.arctan({t})", (-50, 30)),
    Problem("pt.arctan({t})", (-inf, inf)),
    Problem("pt.sign({t}) * pt.sqrt(abs({t}))", (-4, 9)),
    Problem("{t} ** 3", (-2, 5), is_multiple=True),
    Problem("pt.exp({t}) - 1", (-80, 80)),
    Problem("pt.expm1({t})", (-1000, 1000)),
    # The slope at an end is so great that the first step is tiny.
    Problem("pt.log(x) - {a}", (1e-12, 100), "pt.exp({a})"),
    Problem("1 / x - 2 - {a}", (1e-15, inf), "1 / (2 + {a})"),
    Problem("pt.tan(x) - 2 - {a}", (0, 1.5707962), "pt.arctan(2 + {a})", has_roots_outside=True),
    # The tails saturate or underflow.
    Problem("pt.tanh({t})", (-1000, 400)),
    Problem("pt.erf({t})", (-30, inf)),
    Problem("pt.sigmoid({t}) - 0.5", (-900, 900)),
    Problem("{t} * pt.exp(-{t})", (-1, 1000)),
    Problem("{t} * pt.exp(-({t} ** 2))", (-40, 50), is_bracketed=False),
    Problem("pt.exp(-{t})", (-1, 1000), None),
    Problem("1 - pt.tanh({t})", (-3, 50), None),
    Problem("1 / (1 + {t} ** 2)", (-2, inf), None),
    Problem("{t} ** 2 + 0.001", (-2, 3), None),
    # The sign changes at a pole.
    Problem("1 / {t}", (-2, 3), None),
    Problem("1e-9 / {t} ** 3", (-2, 3), None),
    Problem("1 / {t} - 1 / ({t} + 1)", (-1, 2), None),
    Problem("{t} + 0.01 / {t}", (-30, 20), None),
    Problem("{t} / (({t} - 1) * ({t} + 2))", (-3, 4), is_bracketed=False),
    Problem("1 / ({t} + 1) - 1", (-3, -0.5), None, has_roots_outside=True),
)
#: From 2 or more, each of these overflows.
OVERFLOWING = ("s * s + 1", "s * 1e10", "-(s**3)", "pt.exp(s)", "s * -1e10", "-abs(s) * 7")


class SearchWriter(ConstructWriter):
    def statement(self):
        for _ in range(2):
            dtype = self.choose(*FLOATS, "float64")
            call = self.choose(*[self.root] * 5, self.overflow)(dtype)
            if self.choose(False, False, False, True):
                pred, other = self.expression("bool"), self.variable(dtype)
                call = f"ss.cond({pred}, lambda: {call}, lambda: {other})"
            self.answers[name := self.name("v")] = dtype
            self.emit(f"{name} = {call}")

    def bounded(self, dtype):
        [name] = self.assign([dtype], f"pt.sin({self.expression(dtype, 1)}),")
        return name

    def root(self, dtype):
        problem, a, b = self.choose(*PROBLEMS), self.bounded(dtype), self.bounded(dtype)
        rtol, atol = self.choose(*RTOLS), self.choose(*ATOLS)
        self.features.add("ss.root: a hard problem")
        offset, centre = 0.0, ""
        if "{t}" in problem.f:
            # A multiple root at zero needs an `atol`: see docs/loops.md#roots.
            offsets = [x for x in OFFSETS[dtype] if x or atol or not problem.is_multiple]
            offset = self.choose(*offsets)
            centre = f"{offset} + {a} + "
        ends = {end: f"({centre}{end})".replace("inf", "np.inf") for end in problem.bracket}
        starts = [f"({centre or '1 + '}{scale} * {b})" for scale in (0.1, 2.5, 30)]
        finite = [text for end, text in ends.items() if isfinite(end)]
        starts += [f"pt.full_like({b}, {text}, dtype={dtype!r})" for text in finite]
        has_bracket = problem.has_roots_outside or self.choose(True, True, False)

        f = self.broadcast(f"({problem.f.format(t=f'(x - {offset} - {a})', a=a)})", dtype)
        bracket = f"({', '.join(ends.values())})" if has_bracket else None
        start, tolerances = self.broadcast(self.choose(*starts), dtype), f"{rtol=}, {atol=}"
        search = f"ss.root(lambda x: {f}, {start}, bracket={bracket}, {tolerances})"
        must_find = has_bracket and problem.is_bracketed
        answer = str(problem.root).format(a=a)
        terms = f"{offset=}, {tolerances}, {must_find=}"
        return f"known(lambda: {search}, lambda: {answer}, {a}, {terms})"

    def overflow(self, dtype):
        """Some elements overflow, while the others settle."""
        self.features.add("ss.converge: overflow")
        a, grows = self.bounded(dtype), self.variable("bool")
        step = f"pt.switch({grows}, {self.choose(*OVERFLOWING)}, s * 0.25 + 1.5)"
        rtol = self.choose(*RTOLS)
        search = f"ss.converge(lambda s: {self.broadcast(step, dtype)}, 3 + {a}, {rtol=})"
        return f"known(lambda: {search}, lambda: None if {grows} else 2 + 0 * {a}, {a}, {rtol=})"
