"""What integrals and series share: a sum of terms that is refined until it has settled.

The derivative of such a sum is the sum of the terms' derivatives, which may need other terms than
the value does, and more of them. So a method is written for a list of sums, each with an error test
of its own. Once the wanted derivatives are known, it is traced for the value and all of them, which
then share one loop and one evaluation of each term.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import config

from scalarscan._compat import Apply, Constant, Graph, Variable, float64_numbers, ps
from scalarscan.autodiff.orders import Order, Orders
from scalarscan.autodiff.tangents import Tangents, differentiate
from scalarscan.frontend.dtypes import Kind
from scalarscan.frontend.functions import custom_derivative
from scalarscan.frontend.options import tolerances
from scalarscan.frontend.state import pick
from scalarscan.frontend.trace import Trace
from scalarscan.ops.algebra import call, cast, constant, op_of, placeholder
from scalarscan.ops.base import BodyOp
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.graph import dtypes_of, freeze, inline, placeholders
from scalarscan.ops.primitives import Dtypes, MulAdd, is_float
from scalarscan.ops.subgraph import Subgraph

#: A term is negligible if it is smaller than the largest by this many epsilons.
NEGLIGIBLE_IN_EPS = 1 / 256
#: Terms that cancel leave this many epsilons of the sum of their sizes.
ROUNDING_IN_EPS = 64
#: A derivative is often near zero, so its tolerance is at least that of this share of its terms.
DERIVATIVE_FLOOR = 1 / 100
#: However large a logarithm is, its rounding may excuse no more than this relative error.
MAX_LOG_ROUNDING = 0.01

#: The sizes of their operands give or bound that of their result.
_SIZED_BY_OPERANDS = (
    ps.Mul, ps.TrueDiv, ps.Neg, ps.Abs, ps.Cast, ps.Switch, ps.Add, ps.Sub, MulAdd,
)  # fmt: skip

ZERO, INFINITY, UNKNOWN = np.float64(0), np.float64(np.inf), np.float64(np.nan)

#: Gives, at one place, the height of the term, and the term followed by its derivatives.
type Terms = Callable[[Variable], Sequence[Variable]]


class Outcome(NamedTuple):
    """The state of one sum. Once it `is_over`, it no longer changes."""

    value: Any = UNKNOWN
    is_over: Any = np.False_
    has_settled: Any = np.False_


class Summation(Subgraph):
    """A sum over the places `x` that a subclass chooses, from ``(*controls, *parameters)``.

    `summand` maps ``(x, *parameters)`` to a *height* and a term, both float64. The height is about
    the logarithm of the term's size, and guides the search where the term has underflowed. With
    `log`, the term is in units of ``exp(height)``, and the first result is the sum's logarithm.
    The second result is whether the sum has settled. `dtype` is the precision of the terms.
    """

    __props__ = ("summand", "log", "dtype", "name")
    control_dtypes: ClassVar[Dtypes]

    def __init__(self, summand: Graph, log: bool, dtype: str, name: str) -> None:
        self.summand, self.log, self.dtype = summand, log, dtype
        inputs = (*self.control_dtypes, *dtypes_of(summand.inputs[1:]))
        BodyOp.__init__(self, inputs, ("float64", "bool"), name)

    @property
    def fgraph(self) -> Graph:
        return _traced_method(self, self.summand)

    @property
    def inner_graphs(self) -> dict[str, Graph]:
        return {"summand": self.summand}

    @abstractmethod
    def add_up(self, terms: Terms, count: int, *controls: Variable) -> Sequence[Outcome]:
        """The outcomes of `count` sums. The first must not depend on the others."""

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    @property
    def least_height(self) -> float:
        """The height of a term that is zero in the result."""
        return -math.inf if self.log else math.log(np.finfo(self.dtype).tiny * self.eps)

    def in_units_of_peak(
        self, height: Variable, terms: Sequence[Variable], peak: Variable, is_peak: Variable
    ) -> tuple[list[Variable], Any]:
        """`terms` in the units of the sums, and the factor that takes earlier sums to those units.

        With `log` the unit is the exponential of the highest height, which `is_peak` if this one.
        """
        if not self.log:
            is_zero = pt.eq(height, -np.inf)
            slopes = [pt.switch(is_zero & pt.isnan(term), 0, term) for term in terms[1:]]
            return [terms[0], *slopes], 1
        ratio = pt.exp(pt.switch(is_peak, peak - height, height - peak))
        weight = pt.switch(is_peak, 1, ratio)
        is_zero = pt.eq(height, -np.inf) | pt.eq(weight, 0)
        scaled = [pt.switch(is_zero, 0, weight * term) for term in terms]
        return scaled, pt.switch(is_peak, ratio, 1)

    def change_of_units(self, old_peak: Variable, peak: Variable) -> Any:
        return pt.switch(peak > old_peak, pt.exp(old_peak - peak), 1) if self.log else 1

    def allowed_error(
        self, k: int, total: Variable, size: Variable, peak: Variable, rtol: Variable, atol: Any
    ) -> Variable:
        """The tolerance of sum `k`, whose terms add up to `total`, and their sizes to `size`.

        It is NaN, which no error meets, if `size` has overflowed.
        """
        if self.log:
            rtol, atol = rtol + atol + pt.minimum(4 * self.eps * abs(peak), MAX_LOG_ROUNDING), 0
        floor = ROUNDING_IN_EPS * self.eps + (DERIVATIVE_FLOOR * rtol if k else 0)
        scale = abs(total) + float(np.finfo(self.dtype).tiny)  # Smaller terms have fewer digits.
        return pt.switch(size < np.inf, atol + pt.maximum(rtol * scale, floor * size), np.nan)

    def outcomes(
        self,
        old: Sequence[Outcome],
        totals: Sequence[Variable],
        peak: Variable,
        settles: Sequence[Variable],
        gives_up: Sequence[Variable],
    ) -> tuple[Outcome, ...]:
        """The outcomes after a further refinement. A derivative waits for the value."""
        values = list(totals)
        if self.log:
            ratios = (pt.switch(pt.eq(x, 0), 0, x / totals[0]) for x in totals[1:])
            values = [peak + pt.log(totals[0]), *ratios]
        new: list[Outcome] = []
        for before, total, value, is_good, is_lost in zip(
            old, totals, values, settles, gives_up, strict=True
        ):
            is_finite = abs(total) < np.inf
            is_good &= is_finite
            is_over = is_good | is_lost | ~is_finite
            if new:
                is_good &= new[0].has_settled
                is_over = new[0].is_over & (is_over | ~new[0].has_settled)
            new.append(pick(before.is_over, before, Outcome(value, is_over, is_good)))
        return tuple(new)


@lru_cache(maxsize=128)
def _traced_method(op: Summation, summand: Graph) -> Graph:
    """The graph that gives the results of `op`, and a sum for each further output of `summand`."""
    at, n = Subgraph(summand, op.name), len(op.control_dtypes)

    def add_up(*args: Variable) -> list[Variable]:
        first, *others = op.add_up(lambda x: elemwise(at, x, *args[n:]), at.nout - 1, *args[:n])
        slopes = (pt.switch(each.has_settled, each.value, np.nan) for each in others)
        return [first.value, first.has_settled, *slopes]

    return graph_of(op.name, add_up, (*op.control_dtypes, *at.input_dtypes[1:]))


@differentiate.register
def _with_derivatives(
    op: Summation, node: Apply, inputs: list[Variable], d: Tangents, orders: Orders
) -> list[Variable]:
    parameters = inputs[len(op.control_dtypes) :]
    place, *stand_ins = placeholders(op.summand.inputs)
    inner, given = Tangents(), []
    for stand_in, parameter in zip(stand_ins, parameters, strict=True):
        for order in orders:
            if (tangent := d[parameter, order]) is not None:
                inner[stand_in, order] = own = placeholder(tangent.dtype)
                given.append((own, tangent))
    height, term = inner.propagate(op.summand, [place, *stand_ins], orders)
    moving = [order for order in orders if inner[term, order] is not None]
    summand = freeze(
        [place, *stand_ins, *(own for own, _ in given)],
        [height, term, *(inner[term, order] for order in moving)],
    )
    operands = [*inputs, *(tangent for _, tangent in given)]
    value, has_settled, *slopes = inline(_traced_method(op, summand), operands)
    found = dict(zip(moving, slopes, strict=True))
    for order, slope in (_of_logarithm(found, orders) if op.log else found).items():
        d[value, order] = slope
    return [value, has_settled]


def _of_logarithm(ratios: dict[Order, Variable], orders: Orders) -> dict[Order, Variable]:
    """The derivatives of a sum's logarithm, from the `ratios` of its own to its value."""
    d, one, stand_ins = Tangents(), placeholder("float64"), placeholders(ratios.values())
    for order, stand_in in zip(ratios, stand_ins, strict=True):
        d[one, order] = stand_in
    [logarithm] = d.propagate(freeze([one], [call(ps.log, one)]), [one], orders)
    moving = [order for order in orders if d[logarithm, order] is not None]
    graph = freeze([one, *stand_ins], [d.or_zero(logarithm, order) for order in moving])
    return dict(zip(moving, inline(graph, [constant(1, "float64"), *ratios.values()]), strict=True))


def graph_of(name: str, function: Callable[..., Sequence[Any]], dtypes: Dtypes) -> Graph:
    """The graph of a `function` of scalars of `dtypes`, which closes over no tensor."""

    def trace_it() -> Graph:
        with config.change_flags(traceback__limit=0), float64_numbers(), Trace(name) as trace:
            args = [trace.stand_in(Kind(dtype), "argument") for dtype in dtypes]
            results = [trace.tensor(result, name) for result in function(*args)]
            return freeze(trace.read(args), trace.read(results, name))

    return Context().run(trace_it)  # A new context hides any trace under way.


def height_and_term(function: Subgraph, log: bool) -> Callable[..., Sequence[Variable]]:
    """The user's `function`, of the same arguments, as the two results of a summand."""
    value = cast(function.fgraph.outputs[0], "float64")
    if not log:
        op = Subgraph(freeze(function.fgraph.inputs, [_log_size(value), value]), function.name)
        return lambda *args: elemwise(op, *args)

    def of_logarithm(*args: Variable) -> Sequence[Variable]:
        height = elemwise(function, *args)[0].astype("float64")
        return height, in_its_own_units(height)

    return of_logarithm


def in_its_own_units(height: Variable) -> Variable:
    """``exp(height - h)`` at the constant ``h = height``. It is 1, and is its own derivative."""
    return custom_derivative(pt.ones_like, lambda one, _: one)(height)


def _log_size(value: Variable) -> Variable:
    """``log(abs(value))``, taken from the exponents in `value` where those make it underflow."""

    def plain(var: Variable) -> Variable:
        return call(ps.log, call(ps.abs, cast(var, "float64")))

    @cache
    def from_exponents(var: Variable) -> Variable | None:
        op = op_of(var)
        if isinstance(op, ps.Exp):
            return cast(var.owner.inputs[0], "float64")
        if not (isinstance(op, _SIZED_BY_OPERANDS) and is_float(var.dtype)):
            return None
        known = {x: size for x in var.owner.inputs if (size := from_exponents(x)) is not None}
        if not known:
            return None
        sizes = [known[x] if x in known else plain(x) for x in var.owner.inputs]
        if isinstance(op, ps.Switch):
            return call(op, var.owner.inputs[0], *sizes[1:])
        if isinstance(op, MulAdd):
            sizes = [call(ps.add, *sizes[:2]), sizes[2]]
        elif not isinstance(op, ps.Add | ps.Sub):
            combine = ps.sub if isinstance(op, ps.TrueDiv) else ps.add
            return call(combine, *sizes) if len(sizes) > 1 else sizes[0]
        least = constant(math.log(np.finfo(var.dtype).tiny), "float64")
        bound = call(ps.minimum, call(ps.maximum, *sizes), least)
        return call(ps.switch, call(ps.lt, plain(var), least), bound, plain(var))

    size = from_exponents(value)
    return plain(value) if size is None else size


def checked_tolerances(trace: Trace, rtol: Any, atol: Any, dtype: str) -> list[Variable]:
    """`rtol` and `atol` in float64, if terms of `dtype` can meet them."""
    eps = np.finfo(dtype).eps
    given = [trace.tensor(x, trace.role(name)) for name, x in (("rtol", rtol), ("atol", atol))]
    checked = tolerances(trace, rtol, atol, "float64")
    is_known = all(isinstance(var, Constant) for var in given)
    if is_known and ((given[0].data < eps) & (given[1].data == 0)).any():
        raise ValueError(
            f"{trace.role('rtol')} is {rtol}, but {dtype} rounds by {eps:.2g}, so no result can "
            "meet it. Give a larger rtol."
        )
    return checked
