"""PyMC's four methods from a law: with its checks, its sizes and the dtype that PyMC would give."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_icdf_value, check_parameters
from pymc.distributions.shape_utils import maybe_resize
from pymc.logprob.abstract import _icdf, _logcdf, _logprob
from pytensor import config
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import graph_inputs

from scalarscan._compat import Constant, Variable, float64_numbers, ps, toposort
from scalarscan.integration import state
from scalarscan.integration.distributions.categories import Categorical
from scalarscan.integration.distributions.law import Checks, Family, Law
from scalarscan.integration.distributions.probabilities import with_exact_logs
from scalarscan.integration.distributions.reading import read
from scalarscan.integration.patterns import operands
from scalarscan.integration.widening import as_float64
from scalarscan.ops.elemwise import is_dummy


class _Tail(NamedTuple):
    law: Law
    sizes: Sequence[Variable | None]
    x: Variable
    upper: bool

    def graph(self, dtype: str) -> Variable:
        with float64_numbers():
            tail = _checked_beside(self.law.log_tail(self.x, self.upper), self.law.checks())
            return _resized(tail, self.sizes).astype(dtype)


#: What each tail that we have returned is of. A tag would pass to copies with other inputs.
_TAILS: WeakKeyDictionary[Variable, _Tail] = WeakKeyDictionary()


def logp(
    upstream: Callable[..., Any], op: Any, values: Sequence[Variable], *inputs: Any, **keywords: Any
) -> Any:
    found = read(op, inputs)
    if found is None:
        return upstream(op, values, *inputs, **keywords)
    (law, sizes), [value] = found, values
    # Only a model passes this keyword. It stabilises its graph before it takes the gradient, which
    # makes the logarithm of a sigmoid or a softmax exact, so there the graph can stay PyMC's own.
    if "use_jacobian" in keywords and (type(law) is Categorical or _is_plain(law)):
        return upstream(op, values, *inputs, **keywords)
    if not law.mends("logp"):
        result = upstream(op, values, *inputs, **keywords)
        if not (isinstance(law, Family) and _rounds_to_float32(result, [value, *inputs])):
            return with_exact_logs(result, value, *inputs)
    with float64_numbers():
        result = _resized(_checked(law.logp(as_float64(value)), law.checks()), sizes)
    return result.astype(_dtype(_logprob, op, values, inputs))


def _rounds_to_float32(result: Variable, inputs: Sequence[Variable]) -> bool:
    """Whether a float64 formula has a constant logarithm in float32, as with PyTensor 3.3."""
    logs = [
        var
        for node in toposort([result], blockers=inputs)
        if operands(var := node.outputs[0], ps.Log) and var.dtype == "float32"
    ]
    return result.dtype == "float64" and any(
        all(isinstance(x, Constant) for x in graph_inputs([log])) for log in logs
    )


def _is_plain(law: Law) -> bool:
    return isinstance(law, Family) and not law.mends("logp")


def log_tail(
    upstream: Callable[..., Any], op: Any, value: Any, *inputs: Any, upper: bool
) -> Variable:
    found = read(op, inputs)
    if found is None:
        return upstream(op, value, *inputs)
    value = pt.as_tensor_variable(value)
    tail = _Tail(*found, as_float64(value), upper)
    result = tail.graph(_dtype(_logcdf, op, value, inputs))
    _TAILS[result] = tail
    return result


def icdf(upstream: Callable[..., Any], op: Any, value: Variable, *inputs: Any) -> Variable:
    found = read(op, inputs)
    if found is None or not found[0].mends("icdf"):
        return upstream(op, value, *inputs)
    law, sizes = found
    with float64_numbers():
        result = check_icdf_value(law.icdf(as_float64(value)), value)
        result = _checked(result, law.checks(), can_be_replaced_by_ninf=False)
    return _resized(result, sizes).astype(_dtype(_icdf, op, value, inputs))


def log_share_between(log_ratio: Variable) -> Variable | None:
    """``log1mexp(b - a)``, as `logdiffexp` has it, if `a` and `b` are like tails of one law."""
    terms = operands(log_ratio, ps.Sub)
    if not (terms and all(term in _TAILS for term in terms)):
        return None
    smaller, larger = terms
    tail, first, second = _TAILS[larger], _TAILS[smaller].x, _TAILS[larger].x
    # Both are built anew from one law, which also shows if a graph was since changed in place.
    expected = [tail._replace(x=_TAILS[term].x).graph(term.dtype) for term in terms]
    if not equal_computations(expected, terms):
        return None
    with float64_numbers():
        below, upto = (second, first) if tail.upper else (first, second)
        share = _less(tail.law.log_between(below, upto), larger.astype("float64"))
        return pt.second(log_ratio, pt.switch(below > upto, np.nan, share))


def _less(a: Variable, b: Variable) -> Variable:
    return pt.switch(pt.eq(b, -np.inf), 0, a - b)


def _checked(result: Variable, checks: Checks, **options: bool) -> Variable:
    for message, is_valid in checks:
        result = check_parameters(result, is_valid, msg=message, **options)
    return result


def _checked_beside(tail: Variable, checks: Checks) -> Variable:
    """As `_checked`, but with the checks beside a tail that has one of our Ops.

    Around it, they would part its loop from a caller's `Switch` that makes the loop lazy.
    """
    if not any(map(is_dummy, toposort([tail]))):
        return _checked(tail, checks)
    return pt.switch(_checked(pt.zeros((), tail.dtype), checks) < 0, -np.inf, tail)


def _resized(result: Variable, sizes: Sequence[Variable | None]) -> Variable:
    for size in sizes:
        # A mixture's weights may broadcast its components along an axis of length 1.
        frame = maybe_resize(pt.zeros((), result.dtype), size)
        result = (
            pt.second(frame, result) if any(frame.broadcastable) else maybe_resize(result, size)
        )
    return result


def _dtype(generic: Any, op: Any, value: Any, inputs: Sequence[Variable]) -> str:
    """The dtype of PyMC's own result, or if it has none, the widest float that is involved."""
    # Two of PyMC's discrete log-CDFs raise TypeError for any value but a scalar.
    with state.suspended(), suppress(NotImplementedError, TypeError):
        return generic(op, value, *inputs).dtype
    given = [*(value if isinstance(value, Sequence) else [value]), *inputs]
    return "float64" if any(getattr(x, "dtype", "") == "float64" for x in given) else config.floatX
