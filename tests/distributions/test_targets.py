"""Models that PyMC alone gets right keep their log-density and gradient on the array targets."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from scalarscan.integration import state
from tests.helpers import close, mode_for

pytestmark = pytest.mark.float64

TIMES, COUNTS = np.array([0.5, 1.2, 3, 0.1]), np.array([0, 1, 3, 2])
POINT = [np.array(0.4), np.array(0.2), np.array([0.3, -0.1])]


def build():
    """Its `dims` leave the number of categories unknown to the graph."""
    with pm.Model(coords={"level": range(3)}) as model:
        eta = pm.Normal("slope") * pm.Data("x", np.linspace(-1, 1, 4))
        scale, shares = pm.LogNormal("scale"), pm.Dirichlet("shares", np.ones(3), dims="level")
        pm.Censored("survival", pm.Weibull.dist(scale, pt.exp(eta)), 0.1, 3, observed=TIMES)
        pm.TruncatedNormal("truncated", eta, scale, lower=0, upper=4, observed=TIMES)
        pm.HurdlePoisson("hurdle", shares[0], pt.exp(eta), observed=COUNTS)
        pm.OrderedLogistic("ordered", eta, shares.cumsum(), observed=COUNTS)
        pm.Censored("choice", pm.Categorical.dist(shares), None, 1, observed=COUNTS % 2)
    return model


def with_gradient(model, target):
    logp = model.logp()
    outputs = [logp, *pt.grad(logp, model.value_vars)]
    return pm.compile(model.value_vars, outputs, mode=mode_for(target))


@pytest.fixture(scope="module")
def expected():
    with state.suspended():
        return with_gradient(build(), "interpreter")(*POINT)


@pytest.mark.parametrize("target", ["scan", "jax", "jax.grad"])
def test_a_model_agrees_with_pymc_alone(target, expected):
    if target == "jax.grad":
        jax = pytest.importorskip("jax")
        from pymc.sampling.jax import get_jaxified_logp

        value, gradient = jax.jit(jax.value_and_grad(get_jaxified_logp(build())))(POINT)
        results = [value, *gradient]
    else:
        results = with_gradient(build(), target)(*POINT)
    close(np.hstack(results), np.hstack(expected), rtol=1e-7)
