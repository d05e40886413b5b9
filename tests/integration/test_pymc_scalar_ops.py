"""Every scalar Op in PyMC's univariate distributions and their gradients has a vector form."""

import inspect
from contextlib import suppress
from itertools import combinations

import mpmath
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile import optdb
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

from scalarscan._compat import FunctionGraph, ps
from scalarscan.ops.elemwise import is_dummy
from scalarscan.ops.primitives import ELEMENTARY
from scalarscan.targets.maths import IN_C_LIBRARY, PORTABLE, VECTOR
from tests.helpers import close, run

pytestmark = pytest.mark.usefixtures("enabled")

EXCEPTIONS = {
    "Interpolated": "Its density is a spline of SciPy's, which is no scalar Op.",
    "PolyaGamma": "Its density is a call to the package polyagamma, and has no gradient.",
}
FAMILIES = {*pm.distributions.continuous.__all__, *pm.distributions.discrete.__all__}
VECTORISED = ELEMENTARY - {op for op in IN_C_LIBRARY if VECTOR[op] is PORTABLE[op]}
#: The rewrites that run before scalarscan builds its kernels.
REWRITES = RewriteDatabaseQuery(["fast_run"], exclude=["cxx_only"], position_cutoff=47)


def with_most_parameters(family):
    """The distribution with a variable for as many of its parameters as it accepts together."""
    signature = inspect.signature(family.dist).parameters.values()
    names = [p.name for p in signature if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    for count in range(len(names), -1, -1):
        for chosen in combinations(names, count):
            parameters = {name: pt.dscalar(name) for name in chosen}
            parameters |= {name: pt.dvector(name) for name in chosen if name in ("p", "cutpoints")}
            with suppress(TypeError, ValueError):
                return family.dist(**parameters), list(parameters.values())
    raise AssertionError(f"{family.__name__} accepts none of its parameters")


def scalar_ops(graph):
    """The kinds of scalar Op at any depth, apart from the loops of scalarscan's own functions."""
    for node in graph.toposort():
        op = getattr(node.op, "scalar_op", node.op)
        if is_dummy(node):
            continue
        if hasattr(op, "fgraph"):
            yield from scalar_ops(op.fgraph)
        elif isinstance(op, ps.ScalarOp):
            yield type(op)


@pytest.mark.parametrize("name", sorted(FAMILIES - set(EXCEPTIONS)))
def test_every_scalar_op_has_a_vector_form(name):
    dist, parameters = with_most_parameters(getattr(pm, name))
    value = pt.scalar(dtype=dist.dtype)
    outputs = [pm.logp(dist, value)]
    with suppress(NotImplementedError):
        outputs += [pm.logcdf(dist, value), pm.logccdf(dist, value)]
    inputs = [var for var in (value, *parameters) if var.dtype == "float64"]
    slopes = pt.grad(pt.add(*outputs).sum(), inputs, disconnected_inputs="ignore")
    graph = FunctionGraph(outputs=outputs + slopes)
    optdb.query(REWRITES).rewrite(graph)
    assert set(scalar_ops(graph)) <= VECTORISED


@pytest.mark.float64
@pytest.mark.filterwarnings("ignore:Skipping Check")  # JAX drops the checks on parameters.
def test_rice_and_von_mises_with_their_gradients(mode):
    def exact(k):
        rice = mpmath.log(2 * mpmath.besseli(0, 2 * k)) - (4 + k**2) / 2
        return rice + k * mpmath.cos(2) - mpmath.log(2 * mpmath.pi * mpmath.besseli(0, k))

    k, ks = pt.dvector("k"), [1e-3, 0.7, 3.9, 4.1, 9, 30]
    logp = pm.logp(pm.Rice.dist(k, 1), 2.0) + pm.logp(pm.VonMises.dist(0, k), np.float64(2))
    expected = [[float(mpmath.diff(exact, at, order)) for at in ks] for order in (0, 1)]
    close(run([logp, pt.grad(logp.sum(), k)], {k: ks}, mode), expected, rtol=1e-12)
