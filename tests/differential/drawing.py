"""Draw a case: its dimensions, its inputs, a program, and what to differentiate."""

import re

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from tests.differential.arrays import array_cases
from tests.differential.cases import Case, Input, Output
from tests.differential.graph import LAYOUTS
from tests.differential.rows import row_cases
from tests.differential.writer.axis import SHORT, AxisWriter
from tests.differential.writer.constructs import ConstructWriter
from tests.differential.writer.expressions import DTYPES, FLOATS, INTEGERS, ExpressionWriter
from tests.differential.writer.scans import ScanWriter
from tests.differential.writer.searches import SearchWriter

#: The kinds of program, in the order in which their numbers take turns.
KINDS = ("elements", "scan", "axis", "elements", "search", "axis", "elements", "scan", "search")
#: The kinds that are drawn only when they are asked for.
BY_NAME = {"rows": row_cases, "arrays": array_cases}
#: Lengths on both sides of a group of lanes, a block of threads and a tile.
LONG = (17, 67, 130, 300, 2100)


@st.composite
def cases(draw, kind):
    choose = ExpressionWriter(draw).choose
    shape, length = _dimensions(draw, kind)
    axis = draw(st.integers(0, len(shape))) if kind == "axis" else 0
    # The positions in `shape` of the axes that only one shape-only operand has.
    lone = []
    for _ in range(choose(0, 1, 0, 1, 2) if len(shape) < 3 else choose(0, 1)):
        at = choose(0, draw(st.integers(0, len(shape))))
        shape.insert(at, choose(2, 3))
        lone = [dimension + (dimension >= at) for dimension in lone] + [at]

    match kind:
        case "axis":
            writer = AxisWriter(draw, axis - choose(0, len(shape) + 1), length)
        case "scan":
            writer = ScanWriter(draw, length)
        case _:
            writer = (SearchWriter if kind == "search" else ConstructWriter)(draw)
    inputs = _inputs(writer, kind, shape, lone, axis)
    for _ in range(choose(1, 1, 2)):
        writer.statement()
    results = _results(writer, inputs)
    outputs = [Output(dtype, name in writer.rows) for name, dtype in results.items()]
    body = "\n".join(
        [*writer.tables.values(), *writer.lines, f"    return [{', '.join(results)}]\n"]
    )

    used = [i for i, each in enumerate(inputs) if re.search(rf"\b{each.name}\b", body)]
    floats = [i for i in used if inputs[i].dtype in FLOATS] or [0]
    derivatives, in_integers = [], []
    # An answer may be NaN, which would spoil the sum that is differentiated.
    if kind != "search" and any(output.dtype in FLOATS for output in outputs):
        first, second = choose(*floats[::-1]), choose(*floats)
        derivatives = choose([], [(first,)], *[[(first,), (second,)]] * 2, [(first, second)])
        derivatives = derivatives or [(first,)] * (kind == "scan")
        derivatives += [(i,) for i in used if inputs[i].role == "cached"]
    if kind == "scan":
        in_integers = [i for i in used if inputs[i].dtype in INTEGERS and choose(True, True, False)]
    return Case(
        f"def program({', '.join(each.name for each in inputs)}):\n{body}",
        tuple(inputs),
        tuple(outputs),
        tuple(shape),
        axis,
        length,
        tuple(dict.fromkeys(derivatives)),
        tuple(in_integers),
        kind,
        writer.lacks if kind == "scan" else None,
        _features(writer, body, [inputs[i] for i in used], derivatives, in_integers),
    )


def _features(writer, body, inputs, derivatives, in_integers):
    roles, is_scan = {each.role for each in inputs}, isinstance(writer, ScanWriter)
    others = {
        "a shape-only operand": "shape" in roles,
        "a tensor cached by a function": "cached" in roles,
        "a first derivative": any(len(positions) == 1 for positions in derivatives),
        "a second derivative": any(len(positions) == 2 for positions in derivatives),
        "scan": is_scan,
        "scan: a gradient in a float": is_scan and derivatives,
        "scan: a gradient in an integer": in_integers,
        "scan: a shape-only operand": is_scan and "shape" in roles,
        "scan: too few values, to be refused": is_scan and writer.lacks,
    }
    constructs = re.findall(r"ss\.\w+", body)
    return frozenset([*constructs, *writer.features, *filter(others.get, others)])


def _dimensions(draw, kind):
    """The shape of the elements, and the length of a row."""
    writer = ExpressionWriter(draw)
    choose, between = writer.choose, writer.between
    shape = [between(2, 4) for _ in range(choose(1, 1, 2, 2, 3, 0))]
    if kind == "scan":  # Upstream runs in Python, one element at a time.
        return choose(shape[:2], shape[:2], [17], [67]), choose(5, 3, 4, 7, 9, 2, 1)
    length = choose(3, 1, 2, 5, 9, 33, 70, 300, 1100) if kind == "axis" else 1
    if length > SHORT:
        shape = shape[: 1 if length < 300 else choose(0, 1)]
    if shape and length < 300 and choose(False, True):
        shape = shape[:2]
        shape[between(0, len(shape) - 1)] = choose(*LONG[: 3 if kind == "axis" else None])
    return shape, length


def _inputs(writer, kind, shape, lone, axis):
    """The inputs of the program, each made known to `writer`."""
    choose, between, inputs = writer.choose, writer.between, []
    common = [1 if dimension in lone else n for dimension, n in enumerate(shape)]

    def add(scope, dtype, role="value", *, own=None, is_row=False, may_omit=None):
        own = own or [n if choose(True, True, False) else 1 for n in common]
        leading_ones = next((i for i, n in enumerate(own) if n > 1), len(own))
        if may_omit is None:
            may_omit = len(own) if role in ("value", "small") else leading_ones
        own = own[min(choose(0, leading_ones, between(0, len(own))), may_omit) :]
        name = writer.name("w" if role == "shape" else "r" if is_row else "x")
        inputs.append(Input(name, dtype, tuple(own), choose(*LAYOUTS), is_row, role))
        scope[f"{name}()" if role == "cached" else name] = dtype
        return name

    def only(dimension):
        return [n if i == dimension else 1 for i, n in enumerate(shape)]

    add(writer.scope, "float64", own=common, may_omit=int(0 in lone))
    for dtype in ("int32", *(choose(*DTYPES) for _ in range(between(0, 3)))):
        add(writer.scope, dtype)
    for dimension in lone:
        add(writer.shape_only, choose(*DTYPES), "shape", own=only(dimension))
    # Upstream's scan copies a tensor into its step, and so loses that share of the gradient.
    if kind in ("elements", "axis") and choose(False, False, True):
        add(writer.cached, choose(*FLOATS), "cached")
    if kind == "scan":
        writer.small.append(add(writer.scope, choose("int64", "int32", "int8"), "small"))
        for dtype in ("float64", "int64"):
            add(writer.whole_rows, dtype, is_row=True, may_omit=0)
        writer.rows |= writer.whole_rows
        for dtype in ("float64", choose(*DTYPES)):
            add(writer.rows, dtype, is_row=True)
    if kind == "axis":
        # Rows broadcast against each other, so they can omit only what comes before the axis.
        may_omit = axis if writer.axis < 0 else 0
        for dtype in ("float64", "int64", choose(*DTYPES)):
            add(writer.rows, dtype, is_row=True, may_omit=may_omit)
    if kind in ("axis", "scan") and lone:
        may_omit = min(lone[0], may_omit) if kind == "axis" else None
        rows, own = writer.shape_only_rows, only(lone[0])
        add(rows, choose(*DTYPES), "shape", own=own, is_row=True, may_omit=may_omit)
    for dtype in ("float64", "int32"):
        inputs.append(Input(name := writer.name("x"), dtype, (), "C"))
        writer.scalars[name] = dtype
    return inputs


def _results(writer, inputs):
    """The dtypes of what the program returns. Some results are left out, to be pruned."""
    given, everything = {each.name for each in inputs}, writer.scope | writer.rows | writer.answers
    made = sorted(everything.keys() - given, key=lambda name: int(name[1:]))
    keeps_all = isinstance(writer, ScanWriter) and writer.lacks  # Or the fault could go too.
    names = [name for name in made[:-1] if keeps_all or writer.choose(False, True, True)]
    results = {name: everything[name] for name in [*names, made[-1]]} | writer.answers
    if writer.choose(False, True):  # Work that can join the last kernel.
        results[writer.expression("float64")] = "float64"
    return results | {f"pt.sin({call})": dtype for call, dtype in writer.cached.items()}


def examine(seed, number, test, *, kind=None, shrink=False):
    """Call `test` with the simplest case and with the one that `seed` and `number` name.

    One search for each case keeps them unrelated, and lets any of them be drawn by itself.
    """
    kind = kind or KINDS[number % len(KINDS)]

    @hypothesis.seed(f"{seed}/{number}")
    @hypothesis.settings(
        max_examples=2,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(BY_NAME[kind]() if kind in BY_NAME else cases(kind))
    def search(case):
        test(case)

    search()


def draw_case(seed, number, kind=None):
    drawn = []
    examine(seed, number, drawn.append, kind=kind)
    return drawn[-1]
