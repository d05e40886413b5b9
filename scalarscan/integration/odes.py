"""Run PyMC's `DifferentialEquation` on `solve_ode`. This module does not import PyMC.

SciPy's `odeint`, which that Op calls, turns to a stiff method when it needs one, and so does ours.
"""

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Apply, Variable
from scalarscan.integration import state
from scalarscan.integration.widening import as_float64
from scalarscan.solvers.ode import solve_ode

#: The relative and the absolute tolerance. Those of `odeint` are 1.49e-8, but bound only the errors
#: of single steps, so ours leave a margin.
TOLERANCE = 1e-9


def taking_over(upstream: Callable[..., Any]) -> Callable[..., Any]:
    """`DifferentialEquation.__call__` in place of `upstream`, which still checks the arguments."""

    @wraps(upstream)
    def call(op: Any, y0: Any, theta: Any, return_sens: bool = False, **kwargs: Any) -> Any:
        result = upstream(op, y0, theta, return_sens, **kwargs)
        if not state.is_active():
            return result
        if return_sens:
            reason = "it is asked for its sensitivities; drop return_sens=True, and use pt.grad"
        else:
            try:
                return _solution(op, *result.owner.inputs).astype(result.dtype)
            except (TypeError, ValueError) as error:
                reason = f"ss.solve_ode refuses it. {error}"
        # The first reason stays, since PyMC's own gradient asks for the sensitivities.
        vars(op).setdefault("why_left_alone", reason)
        return result

    return call


def _solution(op: Any, y0: Variable, theta: Variable) -> Variable:
    times, t0 = np.array(op.times, "float64"), np.float64(op.t0)
    sign = -1 if (times < t0).any() else 1  # `odeint` also runs back in time.
    parameters = pt.specify_shape(as_float64(theta), op.n_theta)

    def slope(t: Variable, y: Variable) -> Variable:
        result = op.func(y, sign * t, parameters)
        return sign * pt.atleast_1d(result if isinstance(result, Variable) else pt.stack(result))

    return solve_ode(
        slope,
        pt.specify_shape(as_float64(y0), op.n_states),
        sign * times,
        t0=sign * t0,
        method="auto",
        rtol=TOLERANCE,
        atol=TOLERANCE,
        axis=0,
        elementwise=False,
    )


def describe_left_alone(nodes: Iterable[Apply]) -> list[str]:
    """Lines that say why each `DifferentialEquation` among `nodes` still calls SciPy."""
    kind = getattr(sys.modules.get("pymc.ode"), "DifferentialEquation", ())
    lines = []
    for op in dict.fromkeys(node.op for node in nodes if isinstance(node.op, kind)):
        unseen = "it was not called under ss.enable(); call that before you build the graph"
        lines.append("DifferentialEquation: run by SciPy, from Python")
        lines.append(f"  slow: {getattr(op, 'why_left_alone', unseen)}")
    return lines
