"""Find the law of a random variable."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.mixture import MixtureRV, _HurdleRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.censoring import MeasurableClip
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type import TensorType

from scalarscan._compat import Constant, Variable, ps
from scalarscan.integration.distributions import bounded, categories, counts, positive, real  # noqa: F401
from scalarscan.integration.distributions.compositions import (
    MAX_SEPARATED,
    Censored,
    Foreign,
    Hurdle,
    Mixture,
    Truncated,
)
from scalarscan.integration.distributions.law import FAMILIES, Bound, Family, Law
from scalarscan.integration.patterns import before_broadcasting, inside
from scalarscan.integration.widening import as_float64

COMPOSITIONS = (
    TruncatedRV, pm.TruncatedNormal.rv_type, CensoredRV, MeasurableClip, MixtureRV, _HurdleRV,
    CustomSymbolicDistRV,
)  # fmt: skip


def read(op: Any, inputs: Sequence[Variable]) -> tuple[Law, list[Variable | None]] | None:
    """The law that `op` draws from, and the sizes that its results are broadcast to.

    It is None for any other Op, even a subclass, which may mean something else by its parameters.
    """
    kind = type(op)
    if kind in FAMILIES or kind is pm.TruncatedNormal.rv_type:
        size, parameters = _size_and_parameters(op, inputs)
        if kind in FAMILIES:
            return FAMILIES[kind](*parameters), [size]
        mu, sigma, lower, upper = parameters
        normal = real.Normal(mu, sigma)
        return Truncated(normal, _bound(lower, -np.inf), _bound(upper, np.inf)), [size]
    if isinstance(op, CustomSymbolicDistRV):
        return _logit_normal(op, inputs)
    if kind in (MixtureRV, _HurdleRV):
        return _mixture(kind, inputs[1], inputs[2:])
    if kind not in COMPOSITIONS:
        return None
    *base_inputs, lower, upper = inputs
    [rv] = (
        [op.base_rv_op.make_node(*base_inputs).default_output()]
        if kind is TruncatedRV
        else base_inputs
    )
    base, sizes = _part(rv)
    if isinstance(base, Foreign) and kind is not TruncatedRV:
        return None
    lacks_only_zero = kind is TruncatedRV and _is_all(lower, 1) and _is_all(upper, np.inf)
    if lacks_only_zero and isinstance(base, counts.Events):
        return counts.ZeroTruncated(base), sizes
    # `MeasurableClip` marks a side that has no bound by the variable itself.
    bounds = (None if x is rv else _bound(x, end) for x, end in ((lower, -np.inf), (upper, np.inf)))
    return (Truncated if kind is TruncatedRV else Censored)(base, *bounds), sizes


def _logit_normal(op: Any, inputs: Sequence[Variable]) -> tuple[Law, list[Variable | None]] | None:
    """The law of a `CustomDist` that is only the sigmoid of a normal of its two parameters."""
    latent = inside(op.inner_outputs[0], (ps.Sigmoid, 0))
    node = latent.owner if latent is not None and op.inline_logprob else None
    if node is None or type(node.op) is not pm.Normal.rv_type:
        return None
    if [before_broadcasting(x) for x in node.op.dist_params(node)] != list(op.inner_inputs[1:3]):
        return None
    size, mu, sigma = inputs[:3]
    return bounded.LogitNormal(as_float64(mu), as_float64(sigma)), [size]


def _part(rv: Variable) -> tuple[Law, list[Variable | None]]:
    return read(rv.owner.op, rv.owner.inputs) or (Foreign(rv), [])


def _size_and_parameters(op: Any, inputs: Sequence[Variable]) -> tuple[Variable, list[Variable]]:
    if isinstance(op, RandomVariable):
        _, size, *parameters = inputs
    else:
        (_, size_at, positions), _ = op.get_input_output_type_idxs(op.extended_signature)
        size, parameters = inputs[size_at], [inputs[i] for i in positions]
    return size, [as_float64(var) for var in parameters]


def _is_all(x: Variable, number: float) -> bool:
    source = before_broadcasting(x)
    return isinstance(source, Constant) and bool(np.all(source.data == number))


def _bound(x: Variable, infinity: float) -> Bound:
    return None if _is_all(x, infinity) else as_float64(x)


def _mixture(
    kind: type, weights: Variable, components: Sequence[Variable]
) -> tuple[Law, list[Variable | None]] | None:
    first = components[0]
    if getattr(first.owner.op, "ndim_supp", 0):
        return None
    parts, sizes = zip(*map(_part, components), strict=True)
    sizes = [size for each in sizes for size in each]
    tables = [weights]
    if len(parts) == 1:
        tables += getattr(parts[0], "parameters", ())
        sizes = [size[:-1] for size in sizes if isinstance(size.type, TensorType)]
        parts = _separated(parts[0], first.type.shape[-1] or weights.type.shape[-1])
    # Parts take their entries by index, which would pass over any that are too many.
    lengths = [x.shape[-1] for x in tables if len(parts) > 1 and x.type.shape[-1:] == (None,)]
    # PyMC gives some truncated counts a float dtype, and a `DiracDelta` may be of either kind.
    kinds = {part.is_discrete for part in parts if not isinstance(part, counts.DiracDelta)}
    is_discrete = first.dtype.startswith("int") or kinds == {True}
    law = Mixture if kind is MixtureRV else Hurdle
    return law(as_float64(weights), parts, is_discrete, lengths), sizes


def _separated(part: Law, n: int | None) -> Sequence[Law]:
    """The `n` components that run along the last axis of `part`, if they are few and simple."""
    if n is None or not 1 < n <= MAX_SEPARATED or not isinstance(part, Family):
        return [part]
    if isinstance(part, categories.Categorical | bounded.Interpolated):  # These hold tables.
        return [part]

    def component(x: Variable, i: int) -> Variable:
        return x if x.ndim == 0 else x[..., 0 if x.broadcastable[-1] else i]

    return [type(part)(*(component(x, i) for x in part.parameters)) for i in range(n)]
