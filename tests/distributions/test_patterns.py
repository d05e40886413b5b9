"""Graphs that resemble a pattern that we read, but mean something else. PyMC is the oracle."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError
from pytensor.graph import FunctionGraph
from scipy import special, stats

from scalarscan.integration import state
from tests.helpers import close, mode_for, run

pytestmark = pytest.mark.float64


def evaluated(outputs, values=None):
    with np.errstate(all="ignore"):
        return run(outputs, values or {}, mode_for("interpreter"))


def tabulated():
    """Its methods index by the value, so that must be a finite integer."""
    table = pt.constant(np.array([0.1, 0.2, 0.3, 0.4]))
    return pm.CustomDist.dist(
        logp=lambda k: pt.log(table[k]), logcdf=lambda k: pt.log(table.cumsum()[k]), dtype="int64"
    )


def tabulated_or_poisson():
    return pm.Mixture.dist([0.5, 0.5], [tabulated(), pm.Poisson.dist(2.0)])


def random_composition(seed):
    """A method of a mixed, truncated or censored law, with parameters of any shape and dtype."""
    rng = np.random.default_rng(seed)

    def choose(*options):
        return options[rng.integers(len(options))]

    def parameter(low):
        values = rng.uniform(low, low + 1, choose((), (1,), (2, 1)))
        return pt.constant(values.astype(choose("float64", "float32", "int32")))

    def family():
        return choose(pm.Normal, pm.Logistic, pm.Weibull).dist(parameter(1), parameter(1))

    psi = pt.sigmoid(pytensor.shared(rng.normal(size=3)))
    rv = choose(
        lambda: pm.HurdleLogNormal.dist(psi, parameter(0), parameter(1)),
        lambda: pm.Mixture.dist(pt.stack([psi, 1 - psi], -1), [family(), family()]),
        lambda: pm.Truncated.dist(family(), psi, psi + 3),
        lambda: pm.Censored.dist(family(), parameter(0), None),
    )()
    return choose(pm.logp, pm.logcdf, pm.logccdf)(rv, 2)


HALVES = pt.constant(np.array([0.5, 1.5]))
GRAPHS = {
    "indexed density": lambda: pm.logp(pm.Censored.dist(tabulated_or_poisson(), 0, 3), [0, 1, 2]),
    "indexed tail": lambda: pm.logcdf(pm.Censored.dist(tabulated_or_poisson(), 1, 2), [0, 1, 2]),
    "fractional category": lambda: pm.logp(pm.Categorical.dist(logit_p=[0.0, 1, 2]), HALVES),
    "fractional rank": lambda: pm.logp(pm.OrderedLogistic.dist(0.3, [0.0, 1]), HALVES),
    "padded ranks": lambda: pm.logp(
        pm.Categorical.dist(pm.OrderedLogistic.compute_p(0.3, np.arange(2.0))[None]), 1
    ),
    "weights that broadcast": lambda: pm.logp(
        pm.HurdleLogNormal.dist(pytensor.shared(np.array([0.2, 0.3])), np.ones(1), 1), 2
    ),
    **{f"random {seed}": partial(random_composition, seed) for seed in range(8)},
}


@pytest.mark.parametrize("name", GRAPHS)
def test_value_shape_and_dtype_are_those_of_pymc(name):
    ours = evaluated(GRAPHS[name]())
    with state.suspended():
        np.testing.assert_allclose(ours, evaluated(GRAPHS[name]()), rtol=1e-5, strict=True)


def test_von_mises_holds_the_pi_of_float32():
    x = pt.fvector("x")
    logp = pm.logp(pm.VonMises.dist(0, 1), x)
    expected = [*[stats.vonmises.logpdf(np.pi, 1)] * 2, -np.inf]
    close(evaluated(logp, {x: np.float32([-np.pi, np.pi, 3.1416])}), expected, rtol=1e-6)


def test_a_sigmoid_that_is_a_variable_of_the_model_is_not_bypassed():
    with pm.Model() as model:
        p = model.register_rv(pt.sigmoid(pm.Normal.dist(size=2)), "p")
        pm.Potential("first", pm.logp(pm.Bernoulli.dist(p[0]), 1))
    close(evaluated(model.potentiallogp, {model.value_vars[0]: [0.3, 0.6]}), np.log(0.3))


def test_an_interval_follows_tails_that_were_changed_in_place():
    old, new = pt.dscalars("old", "new")
    tails = [pm.logcdf(pm.Normal.dist(old), x) for x in (2, 1)]
    FunctionGraph(outputs=tails, clone=False).replace(old, new, import_missing=True)
    interval = evaluated(pm.math.logdiffexp(*tails), {old: 0, new: 1})
    close(interval, np.log(special.ndtr(1) - 0.5))


def test_a_mixture_refuses_more_weights_or_components_than_the_other():
    three = pytensor.shared(np.array([0.2, 0.3, 0.5]))
    for mixture in (
        pm.NormalMixture.dist([0.5, 0.5], three, 1),
        pm.Mixture.dist(three, [pm.Normal.dist(), pm.Normal.dist(1)]),
    ):
        with pytest.raises(ParameterValueError, match="one weight for each component"):
            evaluated(pm.logcdf(mixture, 0))


def test_a_mixture_of_a_count_and_a_continuous_law_has_continuous_quantiles():
    count = pm.Censored.dist(pm.DiscreteUniform.dist(20, 40), 25.0, 35.0)
    mixture = pm.Mixture.dist([0.5, 0.5], [count, pm.Normal.dist()])
    close(evaluated(pm.icdf(mixture, 0.25 + 0.125)), special.ndtri(0.75))


def test_a_mixture_within_a_mixture_says_why_it_has_no_quantiles():
    many = pm.NormalMixture.dist(np.ones(16) / 16, np.arange(16), 1)
    with pytest.raises(NotImplementedError, match="Pass the components as a list"):
        pm.icdf(pm.Mixture.dist([0.5, 0.5], [many, pm.Normal.dist()]), 0.3)


def test_a_bessel_function_whose_order_is_its_own_exponent():
    x = pt.dscalar("x")
    size = abs(x)
    slope = evaluated(pt.grad(pt.ive(size, x) * pt.exp(size), x), {x: 1.3})
    below, above = (special.iv(x, x) for x in (1.3 - 1e-5, 1.3 + 1e-5))
    close(slope, (above - below) / 2e-5, rtol=1e-7)


@pytest.mark.parametrize("function", [pt.i1, partial(pt.iv, 1)])
def test_a_quotient_by_a_negative_bessel_function_is_no_logarithm(function):
    x = pt.dscalar("x")
    p = function(x)
    slope, log = evaluated([pt.grad((p + 1) / p, x), pt.log(p)], {x: -1.3})
    close([slope, log], [-special.ivp(1, -1.3) / special.i1(-1.3) ** 2, np.nan])
