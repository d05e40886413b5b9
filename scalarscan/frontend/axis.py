"""Loops along an axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scalarscan._compat import Variable, ps, toposort
from scalarscan.frontend import whole
from scalarscan.frontend.dtypes import Kind, join
from scalarscan.frontend.rows import Rows
from scalarscan.frontend.state import flatten, flatten_like, unflatten
from scalarscan.frontend.steps import trace_step
from scalarscan.frontend.trace import Trace
from scalarscan.kernel.access import Write
from scalarscan.kernel.affine import affine_summary
from scalarscan.kernel.axis_loop import AxisLoop
from scalarscan.kernel.body import Summary
from scalarscan.ops.algebra import call, cast, constant, placeholder
from scalarscan.ops.branch import Branch
from scalarscan.ops.capacity import check_state_size
from scalarscan.ops.cost import is_speculable
from scalarscan.ops.graph import placeholders, substitute

type Binary = Callable[[Any, Any], Any]


def fold(
    step: Binary,
    init: Any,
    xs: Any,
    *,
    axis: int = -1,
    reverse: bool = False,
    elementwise: bool = True,
) -> Any:
    """For each row of `xs` along `axis`::

        state = init
        for x in row:
            state = step(state, x)
        return state

    The steps run in order, exactly as written, and only the state is kept.

    Parameters
    ----------
    step
        A function, which is elementwise unless `elementwise` is False.
    init
        A tensor or number, or a tuple, named tuple, dataclass or dict of them. It broadcasts
        against one slice of `xs`, as do the tensors that `step` closes over.
    xs
        A structure of the same kinds, whose members broadcast together.
    axis
        One integer, counted on the broadcast `xs`.
    reverse
        Whether to run from the last element to the first.
    elementwise
        If False there is one loop, and `step` sees every tensor whole: the state, and the slice of
        each member of `xs` along its own `axis`. Nothing is broadcast, and members keep their
        shapes. For a batch, use `pt.vectorize`.
    """
    if not elementwise:
        return whole.along_axis("fold", step, init, xs, axis, reverse)
    with Trace("fold") as trace:
        rows = Rows(trace, xs, axis)
        body = trace_step(trace, "step", step, init, after=[rows.element])
        results = list(zip(body.state, body.kinds, strict=True))
        final = rows.run(body.state, body.init, body.update, results, Write.ROW, reverse=reverse)
        return unflatten(init, rows.without_axis(final))


def accumulate(
    step: Binary,
    init: Any,
    xs: Any,
    *,
    axis: int = -1,
    reverse: bool = False,
    elementwise: bool = True,
) -> Any:
    """As `fold`, but returns the state after each step, at the position of that step's element.

    With ``elementwise=False`` each member of the result has its steps at its own `axis`.
    """
    if not elementwise:
        return whole.along_axis("accumulate", step, init, xs, axis, reverse)
    with Trace("accumulate") as trace:
        rows = Rows(trace, xs, axis)
        body = trace_step(trace, "step", step, init, after=[rows.element])
        results = list(zip(body.update, body.kinds, strict=True))
        states = rows.run(body.state, body.init, body.update, results, Write.DENSE, reverse=reverse)
        return unflatten(init, states)


def associative_scan(combine: Binary, xs: Any, *, axis: int = -1, reverse: bool = False) -> Any:
    """``x[0], combine(x[0], x[1]), combine(combine(x[0], x[1]), x[2]), ...`` along `axis`.

    Parameters
    ----------
    combine
        An elementwise function of ``(earlier, later)``, both structured as `xs` is. It must be
        associative, since parts of a row run at once. It need not commute.
    xs, axis
        As in `fold`.
    reverse
        Whether to flip the rows, scan them and flip them back.
    """
    with Trace("associative_scan") as trace:
        rows = Rows(trace, xs, axis)
        traced = _trace_combine(rows, combine, rows.kinds)
        started, values = placeholder("bool"), placeholders(traced.earlier)

        def after(run: Sequence[Variable]) -> list[Variable]:
            return [constant(True, "bool"), *traced.only_if(started, values, run)]

        init = [constant(0, var.dtype) for var in (started, *values)]
        update = after(traced.element)
        results = list(zip(update[1:], traced.kinds, strict=True))
        summary = traced.summary(after(traced.later))
        state = [started, *values]
        return unflatten(
            xs, rows.run(state, init, update, results, Write.DENSE, summary, reverse=reverse)
        )


def associative_reduce(combine: Binary, identity: Any, xs: Any, *, axis: int = -1) -> Any:
    """``fold(combine, identity, xs)``, with parts of a row running at once.

    Parameters
    ----------
    combine
        As in `associative_scan`.
    identity
        The result for an empty row, structured as `xs` is.
    xs, axis
        As in `fold`.
    """
    with Trace("associative_reduce") as trace:
        rows = Rows(trace, xs, axis)
        return unflatten(xs, rows.without_axis(combine_from(identity, combine, rows, Write.ROW)))


def linear_recurrence(
    a: Any, b: Any, init: Any = 0, *, axis: int = -1, reverse: bool = False
) -> Variable:
    """``h[t] = a[t] * h[t - 1] + b[t]`` along `axis`, where `init` stands before the first.

    `a` and `b` broadcast together, and `init` against one slice of them. Parts of a row run at
    once, so a product of consecutive `a` should not overflow.
    """
    with Trace("linear_recurrence") as trace:
        a, b = trace.tensor(a, trace.role("a")), trace.tensor(b, trace.role("b"))
        trace.tensor(init, trace.role("init"))
        rows = Rows(trace, (a, b), axis)
        body = trace_step(trace, "step", lambda h, x: x[0] * h + x[1], init, after=[rows.element])
        [kind] = body.kinds
        gain, offset = (cast(var, kind.dtype) for var in rows.scalars)
        summary = affine_summary(body.state, {(0, 0): gain}, [offset])
        results = [(body.update[0], kind)]
        return rows.run(
            body.state, body.init, body.update, results, Write.DENSE, summary, reverse=reverse
        )[0]


def combine_from(
    init: Any,
    combine: Binary,
    rows: Rows,
    write: Write,
    *,
    commutes: bool = False,
    op: type[AxisLoop] = AxisLoop,
) -> list[Variable]:
    """The members of the reduction of `rows` (ROW) or of their scan (DENSE), from `init` on."""
    trace = rows.trace
    members = flatten_like(rows.element, init, trace.role("identity"), "identity")
    start = trace.tensors(members, "identity")
    kinds = [
        kind if _is_number_of(kind.dtype, value) else join(kind, trace.kind(var))
        for kind, value, var in zip(rows.kinds, members.values(), start, strict=True)
    ]
    traced = _trace_combine(rows, combine, kinds)
    state = placeholders(traced.earlier)
    update = traced(state, traced.element)
    results = list(zip(update if write is Write.DENSE else state, traced.kinds, strict=True))
    summary = traced.summary(traced(state, traced.later), commutes=commutes)
    first = trace.read_as(start, traced.kinds, "identity")
    return rows.run(state, first, update, results, write, summary, op=op)


def _is_number_of(dtype: str, value: Any) -> bool:
    """Whether `value` is a Python integer that the integer `dtype` holds, and so need not widen."""
    if type(value) is not int or np.dtype(dtype).kind not in "iu":
        return False
    return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


@dataclass
class _Combine:
    """A traced `combine`, as scalar variables."""

    kinds: list[Kind]
    earlier: list[Variable]
    later: list[Variable]
    combined: list[Variable]
    #: One element of the rows, in the dtypes that `combine` takes.
    element: list[Variable]

    def __call__(self, earlier: Sequence[Variable], later: Sequence[Variable]) -> list[Variable]:
        arguments = zip([*self.earlier, *self.later], [*earlier, *later], strict=True)
        return substitute(self.combined, dict(arguments))

    def only_if(
        self, started: Variable, earlier: Sequence[Variable], later: Sequence[Variable]
    ) -> list[Variable]:
        """The combination where `started`, and elsewhere `later` alone."""
        combined = self(earlier, later)
        if all(is_speculable(node.op) for node in toposort(combined)):
            return [call(ps.switch, started, *pair) for pair in zip(combined, later, strict=True)]
        return Branch.build(started, combined, later)

    def summary(self, applied: list[Variable], *, commutes: bool = False) -> Summary:
        return Summary(self.earlier, self.later, self.element, self.combined, applied, commutes)


def _trace_combine(rows: Rows, combine: Binary, kinds: Sequence[Kind]) -> _Combine:
    trace = rows.trace

    def both(pair: tuple[Any, Any]) -> tuple[Any, Any]:
        """The result may be passed again as either argument, so both must widen to hold it."""
        result = trace.call("combine", combine, *pair)
        flatten_like(rows.element, result, trace.role("combine"), "result")
        return result, result

    paths = flatten(rows.element)
    check_state_size(f"The pair of arguments of {trace.role('combine')}", 2 * len(paths))
    model = unflatten(rows.element, map(trace.stand_in, kinds, paths))
    step, n = trace_step(trace, "combine", both, (model, model)), len(kinds)
    element = [cast(x, kind.dtype) for x, kind in zip(rows.scalars, step.kinds, strict=False)]
    return _Combine(step.kinds[:n], step.state[:n], step.state[n:], step.update[:n], element)
