"""Put our distributions, Bessel Ops and ODE solver in the place of PyMC's.

A `singledispatch` registration cannot be undone, so each method here defers to the one that it
displaced while scalarscan is not enabled.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import pymc as pm
from pymc.distributions.dist_math import I0e, I1e
from pymc.logprob.abstract import _icdf, _logccdf, _logcdf, _logprob
from pymc.logprob.transforms import MeasurableTransform
from pymc.ode import DifferentialEquation
from pytensor.tensor.elemwise import Elemwise

from scalarscan._compat import Variable, ps
from scalarscan.integration import counterparts, odes, state
from scalarscan.integration.distributions import categories, methods, transformed
from scalarscan.integration.distributions.law import FAMILIES
from scalarscan.integration.distributions.reading import COMPOSITIONS
from scalarscan.ops import primitives


def _displace(generic: Any, op_type: type, method: Callable[..., Variable]) -> None:
    """While enabled, `method` serves `op_type`. Its first argument is the method it displaced."""
    upstream = generic.dispatch(op_type)

    @generic.register(op_type)
    def dispatch(op: Any, *args: Any, **keywords: Any) -> Variable:
        serving = partial(method, upstream) if state.is_active() else upstream
        return serving(op, *args, **keywords)


def _with_our_logcdf(build: Callable[..., Variable]) -> Any:
    """`build` of a `CustomDist`. Each has a new type of Op, whose own `logcdf` would hide ours."""

    @wraps(build)
    def building(*args: Any, **keywords: Any) -> Variable:
        rv = build(*args, **keywords)
        _displace(_logcdf, type(rv.owner.op), partial(methods.log_tail, upper=False))
        return rv

    return staticmethod(building)


counterparts.FUNCTIONS[I0e] = Elemwise(primitives.i0e)
counterparts.FUNCTIONS[I1e] = Elemwise(primitives.i1e)
counterparts.FUNCTIONS[ps.Log1mexp] = methods.log_share_between
for rv_type in (*FAMILIES, *COMPOSITIONS):
    _displace(_logprob, rv_type, methods.logp)
    _displace(_logcdf, rv_type, partial(methods.log_tail, upper=False))
    _displace(_logccdf, rv_type, partial(methods.log_tail, upper=True))
    _displace(_icdf, rv_type, methods.icdf)
_displace(_logccdf, MeasurableTransform, transformed.logccdf)
for ordered, marker in (
    (pm.OrderedLogistic, categories.OrderedLogisticProbabilities),
    (pm.OrderedProbit, categories.OrderedProbitProbabilities),
):
    ordered.compute_p = categories.marking(ordered.compute_p, marker)
pm.LogitNormal.dist = _with_our_logcdf(pm.LogitNormal.dist)
# PyMC draws a truncated variable by its quantiles if it has any, so ours would change the draws.
pm.Truncated.rv_op = staticmethod(state.suspended()(pm.Truncated.rv_op))
DifferentialEquation.__call__ = odes.taking_over(DifferentialEquation.__call__)
