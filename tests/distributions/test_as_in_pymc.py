"""Where PyMC is right, or defines what happens, our methods behave as its own do."""

import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError

import scalarscan as ss
from scalarscan.integration import state
from tests.distributions.cases import CASES
from tests.distributions.crossed import Distributions
from tests.helpers import close, compiled, mode_for

pytestmark = pytest.mark.float64

#: A family has the very checks of PyMC's density. These are some such, and all that have their own.
CHECKED = (
    "Bernoulli", "Censored", "DiscreteWeibull", "HurdleLogNormal", "Kumaraswamy", "LogitNormal",
    "NormalMixture", "OrderedLogistic", "Pareto", "Triangular", "Truncated", "Wald", "Weibull",
)  # fmt: skip


def in_python(inputs, outputs):
    return compiled(inputs, outputs, mode_for("interpreter"))


def outcome(function, *args):
    try:
        with np.errstate(all="ignore"):
            return function(*args)
    except ParameterValueError:
        return None


@pytest.mark.parametrize("name", CHECKED)
def test_invalid_parameters_and_values_outside_the_support(name):
    build, [(valid, _), *_] = CASES[name]
    parameters = [pt.dscalar() for _ in valid]
    rv = build(Distributions(), *parameters)
    x, inside = pt.vector(dtype=rv.dtype), np.array([-9, 10**15], rv.dtype)
    with state.suspended():
        theirs = in_python([x, *parameters], pm.logp(build(Distributions(), *parameters), x))
    ours = in_python([x, *parameters], [method(rv, x) for method in (pm.logp, pm.logcdf)])
    expected, (logp, logcdf) = outcome(theirs, inside, *valid), outcome(ours, inside, *valid)
    if np.isneginf(expected[0]):
        assert logp[0] == logcdf[0] == -np.inf
    assert not np.isnan([logp, logcdf]).any() and logcdf[0] < -1e-3 and logcdf[1] > -1e-3
    for i in range(len(valid)):
        changed = [-7.0 if j == i else a for j, a in enumerate(valid)]
        assert (outcome(ours, inside, *changed) is None) == (
            outcome(theirs, inside, *changed) is None
        )


def test_quantiles_at_the_ends_and_beyond_and_with_invalid_parameters():
    a, p = pt.dscalar("a"), pt.dvector("p")
    dists = {
        pm.StudentT.dist(a): (-np.inf, np.inf),
        pm.Cauchy.dist(0, a): (-np.inf, np.inf),
        pm.InverseGamma.dist(a, 1): (0, np.inf),
        pm.HalfStudentT.dist(a, 1): (0, np.inf),
        pm.Kumaraswamy.dist(a, 1): (0, 1),
        pm.Wald.dist(a, 1): (0, np.inf),
        pm.Poisson.dist(a): (0, np.inf),
        pm.Truncated.dist(pm.Exponential.dist(a), 1, 2): (1, 2),
    }
    function = in_python([a, p], [pm.icdf(dist, p) for dist in dists])
    expected = [[np.nan, *ends, np.nan] for ends in dists.values()]
    close(outcome(function, 2, [-0.1, 0, 1, 1.1]), expected)
    assert outcome(function, -2, [0.5]) is None


def test_a_count_whose_cdf_equals_the_probability_is_its_quantile():
    p = pt.dvector("p")
    function = in_python([p], pm.icdf(pm.Binomial.dist(3, 0.5), p))
    close(function(np.array([1, 1.001, 4, 7, 7.001]) / 8), [0, 1, 1, 2, 3])


@pytest.mark.parametrize("floatX", ["float32", "float64"])
def test_dtypes_and_shapes(floatX):
    def types():
        scale, x = pt.vector(shape=(3,)), pt.scalar()
        dists = [
            pm.Weibull.dist(scale, scale, size=(2, 3)),
            pm.Truncated.dist(pm.Logistic.dist(scale, scale), 0, 1, size=(2, 3)),
            pm.Censored.dist(pm.Gumbel.dist(scale, scale), 0, None, size=(2, 3)),
            pm.NormalMixture.dist(scale / scale.sum(), scale, scale, size=(2, 4)),
            pm.OrderedProbit.dist(x, scale.cumsum(), size=2),
        ]
        results = [method(dist, 1) for dist in dists for method in (pm.logp, pm.logcdf)]
        shapes = in_python([scale, x], [y.shape for y in results])(np.ones(3, floatX), 1)
        return [(y.dtype, tuple(shape)) for y, shape in zip(results, shapes, strict=True)]

    with pytensor.config.change_flags(floatX=floatX):
        ours = types()
        with state.suspended():
            assert ours == types()


@pytest.mark.parametrize("name", ["Censored", "OrderedProbit", "Truncated", "Weibull"])
def test_the_gradient_in_a_float32_parameter_is_float32(name):
    build, [(valid, _), *_] = CASES[name]
    parameters = [pt.fscalar() for _ in valid]
    with pytensor.config.change_flags(floatX="float32"):
        rv = build(Distributions(), *parameters)
        slopes = pt.grad(pm.logcdf(rv, 1), parameters, disconnected_inputs="ignore")
    assert {slope.dtype for slope in slopes} == {"float32"}


def test_ordered_and_categorical_densities_can_be_in_a_loop_body():
    eta = pt.dvector("eta")

    def step(i, x):
        ordered = pm.logp(pm.OrderedLogistic.dist(x, [-1, 0.5, 2]), 2)
        return ordered + pm.logp(pm.Categorical.dist(logit_p=pt.stack([x, -x], -1)), 0)

    close(in_python([eta], ss.fori_loop(0, 1, step, eta))([-40]), [-120.7524824589255])


def test_nan_is_not_taken_for_an_end_of_the_support():
    x = pt.dscalar("x")
    dists = pm.StudentT.dist(3), pm.Weibull.dist(2, 1)
    results = [method(dist, x) for dist in dists for method in (pm.logp, pm.logcdf)]
    assert np.isnan(outcome(in_python([x], results), np.nan)).all()


def test_a_probability_or_a_mean_of_exactly_zero_leaves_the_gradient_finite():
    a = pt.dscalar("a")
    logs = [
        pm.logcdf(pm.Categorical.dist(pt.stack([a, 0.25, 0.75 - a])), 1),
        pm.logp(pm.HurdleGamma.dist(1 - a, 1, 1), 2),
        pm.logp(pm.ZeroInflatedNegativeBinomial.dist(0.5, mu=0 * a, alpha=2), 0),
        pm.logp(pm.OrderedLogistic.dist(0, pt.stack([a, a])), 0),
    ]
    close(outcome(in_python([a], [pt.grad(y, a) for y in logs]), 0), [4, -1, 0, 0.5])


def test_draws_of_a_truncated_variable_do_not_change():
    def draws():
        return pm.draw(
            pm.Truncated.dist(pm.Poisson.dist(3), 2, size=9), random_seed=1, mode="FAST_COMPILE"
        )

    ours = draws()
    with state.suspended():
        assert ours.tolist() == draws().tolist()


def test_a_custom_distribution_is_truncated_and_mixed_by_its_own_methods():
    x = pt.dscalar("x")

    def doubled():
        return pm.CustomDist.dist(1.0, dist=lambda a, size: 2 * pm.Exponential.dist(a, size=size))

    truncated = pm.logp(pm.Truncated.dist(doubled(), 1, 3), x)
    mixed = pm.logccdf(pm.Mixture.dist([0.5, 0.5], [doubled(), pm.Exponential.dist(1.0)]), x)
    expected = np.log([0.5 / np.e / (np.e**-0.5 - np.e**-1.5), 0.5 / np.e + 0.5 / np.e**2])
    close(in_python([x], [truncated, mixed])(2), expected)


def test_enabling_and_a_plain_model_trace_no_function():
    program = """
import gc, pymc as pm, scalarscan as ss
from scalarscan.frontend.floats import TracedFunction
with ss.enable(), pm.Model() as model:
    pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[1, 2])
    model.dlogp()
print([f.name for f in gc.get_objects() if type(f) is TracedFunction and f._op is not None])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_rice_with_no_scale_has_no_density_at_zero():
    sigma = pt.dscalar("sigma")
    assert outcome(in_python([sigma], pm.logp(pm.Rice.dist(b=1, sigma=sigma), 0)), 0) == -np.inf


def test_whole_numbers_among_sigmoids_are_probabilities():
    w = pt.dvector("w")
    logp = pm.logp(pm.Bernoulli.dist(pt.concatenate([[0], pt.sigmoid(w), [1]])), 1)
    close(outcome(in_python([w], logp), [0]), [-np.inf, np.log(0.5), 0])


@pytest.mark.parametrize(
    "build",
    [
        lambda mu: pm.Poisson.dist(mu),
        lambda mu: pm.ZeroInflatedPoisson.dist(0.5, mu),
        lambda mu: pm.Truncated.dist(pm.Poisson.dist(mu), None, 3),
    ],
)
def test_a_potential_depends_on_the_variables_of_its_model_and_not_on_copies(build):
    def potential():
        with pm.Model() as model:
            x = pm.Normal("x", pt.log(pt.sigmoid(pm.Flat("a"))))
            pm.Potential("p", pm.logp(build(pt.exp(x)), 2))
        return in_python(model.value_vars, model.potentiallogp)(0, 1)

    ours = potential()
    with state.suspended():
        close(ours, potential(), rtol=1e-7)


def test_a_part_whose_inferred_graph_copies_a_variable_warns():
    part = pm.CustomDist.dist(
        pm.Normal.dist(), dist=lambda a, size: pt.exp(pm.Normal.dist(a, size=size))
    )
    with pytest.warns(UserWarning, match="RandomVariables .* were found in the derived graph"):
        pm.logcdf(pm.Mixture.dist([0.5, 0.5], [part, pm.Normal.dist()]), 1)
