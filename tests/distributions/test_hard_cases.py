"""Inputs that go wrong in PyMC alone, with values from mpmath at 60 digits or from closed forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from tests.helpers import close, derivatives, mode_for, run

pytestmark = pytest.mark.float64


def censored_above(dist, x):
    return pm.logp(pm.Censored.dist(dist, None, x), x)


def between(dist, below, upto):
    return pm.math.logdiffexp(pm.logcdf(dist, upto), pm.logcdf(dist, below))


def gammas(rate):
    return pm.Mixture.dist([0.5, 0.5], [pm.Gamma.dist(2, 1), pm.Gamma.dist(2, rate)])


#: A function of one parameter, that parameter, and the value and perhaps the derivative there.
CASES = {
    "censored Weibull": (
        lambda a: censored_above(pm.Weibull.dist(a, 2), 30),
        3,
        [-3375, -9139.66942871996],
    ),
    "truncated Weibull": (
        lambda a: pm.logp(pm.Truncated.dist(pm.Weibull.dist(a, 1), 30), 30.1),
        2,
        [-1.91232764768522],
    ),
    "truncated exponential": (
        lambda a: pm.logp(pm.Truncated.dist(pm.Exponential.dist(a), 400, 401), 400.5),
        2,
        [-0.161439361571196, -0.156517642749666],
    ),
    "censored truncated gamma": (
        lambda a: censored_above(pm.Truncated.dist(pm.Gamma.dist(a, 1), 1), 50),
        3,
        [-42.7454022533616, 2.89386808441119],
    ),
    "censored mixture": (lambda a: censored_above(gammas(a), 50), 2, [-46.7613215478356]),
    "gamma interval": (lambda a: between(pm.Gamma.dist(a, 1), 800, 801), 2, [-793.773541025074]),
    "binomial": (
        lambda a: pm.logcdf(pm.Binomial.dist(10, logit_p=a), 5),
        37,
        [-179.470570912489, -5],
    ),
    "negative binomial": (
        lambda a: pm.logccdf(pm.NegativeBinomial.dist(mu=a, alpha=2), 0),
        1e-17,
        [-39.1439465808988, 1e17],
    ),
    "hurdle": (
        lambda a: pm.logp(pm.HurdleNegativeBinomial.dist(psi=0.75, mu=a, alpha=2), 1),
        1e-17,
        [-0.287682072451781],
    ),
    "ordered": (
        lambda a: pm.logp(pm.OrderedLogistic.dist(a, [-1, 0.5, 2]), 2),
        -40,
        [-40.7524824589255, 1],
    ),
    "Moyal": (
        lambda a: pm.logcdf(pm.Moyal.dist(a, 0.5), -3),
        1,
        [-1494.70512005526, -2981.95731723904],
    ),
    "t median": (lambda a: pm.icdf(pm.StudentT.dist(5), a), 0.5, [0, 2.63430552414027]),
    "skew normal": (lambda a: pm.logcdf(pm.SkewNormal.dist(alpha=a), -2.5), 3, [-37.6756672406053]),
    "ExGaussian": (
        lambda a: pm.logp(pm.ExGaussian.dist(0, 1, nu=a), 2),
        0.04,
        [-2.83743843199491, 2.07213383657046],
    ),
    "Rice": (lambda a: pm.logp(pm.Rice.dist(nu=a, sigma=1), 45), 3, [-881.563984050601]),
}


def evaluated(outputs, values):
    return run(outputs, values, mode_for("interpreter"))


def test_each_case_with_its_derivative_in_one_compiled_function():
    values, outputs, expected = {}, [], []
    for build, at, results in CASES.values():
        values[a := pt.dscalar()] = at
        outputs += derivatives(build(a), a, len(results) - 1)
        expected += results
    close(run(outputs, values), expected, rtol=1e-10, atol=1e-15)


@pytest.mark.parametrize("name", CASES)
def test_each_case_with_a_constant_parameter(name):
    build, at, [expected, *_] = CASES[name]
    close(evaluated(build(at), {}), expected, rtol=1e-10, atol=1e-15)


def test_an_interval_of_any_width_from_either_kind_of_tail():
    rate, width = pt.dscalar("rate"), pt.dvector("width")
    start, widths = np.array([[1e-3], [1], [512]]), 2.0 ** np.array([-40, -20, -6, -4, 0, 10])
    # Two variables that are built alike have the same law.
    first, second = (pm.Exponential.dist(rate) for _ in range(2))
    intervals = [
        between(first, start, start + width),
        pm.math.logdiffexp(pm.logccdf(first, start), pm.logccdf(second, start + width)),
    ]
    results = evaluated(
        [y for x in intervals for y in derivatives(x, rate)], {rate: 0.5, width: widths}
    )
    widths = (start + widths) - start
    mass = np.log(-np.expm1(-widths / 2)) - start / 2
    slope = (widths / np.expm1(widths / 2) - start).sum()
    for got, expected in zip(results, [mass, slope] * 2, strict=True):
        close(got, expected, rtol=1e-11)


def test_a_narrow_interval_across_a_kink_and_of_a_mixture():
    half = pt.dvector("half")
    laplace, halves = pm.Laplace.dist(0, 1), np.array([1e-14, 1e-9, 1e-6, 1e-3, 0.01])
    mixture = pm.Mixture.dist([0.25, 0.75], [laplace, pm.Laplace.dist(0, 0.5)])
    results = evaluated([between(x, -half, half) for x in (laplace, mixture)], {half: halves})
    one, other = -np.expm1(-halves), -np.expm1(-2 * halves)
    close(results, np.log([one, 0.25 * one + 0.75 * other]), rtol=1e-9)


def test_tails_of_different_laws_are_not_taken_for_an_interval():
    x = pt.dscalar("x")
    larger, smaller = (pm.logcdf(pm.Exponential.dist(rate), x) for rate in (2.0, 1.0))
    close(evaluated(pm.math.logdiffexp(larger, smaller), {x: 1}), np.log(np.exp(-1) - np.exp(-2)))


def test_censoring_counts_a_mass_that_lies_on_the_bound():
    capped = pm.Censored.dist(pm.Exponential.dist(1.0), None, 2)
    mixture = pm.Mixture.dist([0.25, 0.75], [pm.DiracDelta.dist(np.float64(2)), capped])
    close(evaluated(censored_above(mixture, 2.0), {}), np.log(0.25 + 0.75 * np.exp(-2)))


def test_a_table_of_points_is_not_taken_for_the_components_of_a_mixture():
    parts = pm.Interpolated.dist(np.arange(4.0), np.array([1.0, 2, 2, 1]), size=2)
    close(evaluated(pm.logcdf(pm.Mixture.dist([0.5, 0.5], parts), 1), {}), np.log(0.3))


def test_the_upper_tail_of_a_function_of_a_variable():
    mu = pt.dscalar("mu")
    x, count = pm.Normal.dist(mu, 1), pm.Poisson.dist(mu + 1)
    with pm.Model():
        share = pm.LogitNormal("share", mu, 0.01)
    tails = [
        pm.logccdf(pt.exp(x), np.exp(50)),
        pm.logccdf(1 - 2 * x, 101),
        pm.logccdf(share, special.expit(0.5)),
        pm.logp(pt.clip(pt.exp(x), 0, np.exp(50)), np.exp(50)),
    ]
    value = special.log_ndtr(-50)
    slope = np.exp(stats.norm.logpdf(50) - value)
    results = evaluated([y for tail in tails for y in derivatives(tail, mu)], {mu: 0})
    close(results, [y for factor in (1, -1, 100, 1) for y in (value, factor * slope)], rtol=1e-10)
    others = [pm.logccdf(pt.exp(x), -1), pm.logccdf(-count, -2), pm.logccdf(count + 1, 1)]
    close(evaluated(others, {mu: 0}), [0, np.log(2) - 1, np.log1p(-np.exp(-1))])


def test_log_odds_are_found_behind_a_look_up_a_reshape_and_a_broadcast():
    with pm.Model() as model:
        a = pm.Flat("a")
        by_group = pt.sigmoid(a * np.array([1, 2]))
        shares = by_group[[0, 1, 1]], by_group[:, None].ravel(), pt.sigmoid(a * np.ones(2))
        for i, psi in enumerate(shares):
            pm.ZeroInflatedPoisson(f"y{i}", psi, 900, observed=np.zeros(psi.type.shape))
    [a] = model.value_vars
    close(evaluated(derivatives(model.logp(), a), {a: 50}), [-500, -10])


def test_the_slope_of_an_integrated_tail_may_be_tiny():
    b, alpha = pt.dscalars("b", "alpha")
    rice = pm.logccdf(pm.Rice.dist(b=b, sigma=1), 2)
    skewed = pm.logcdf(pm.SkewNormal.dist(alpha=alpha), np.float64(-35.918))
    slopes = evaluated([pt.grad(rice, b), pt.grad(skewed, alpha)], {b: 1e-10, alpha: -1.0669})
    close(slopes, [2e-10, 0], rtol=1e-9, atol=1e-300)  # The first is b * x**2 / 2.


def test_the_compositions_hold_in_a_model():
    with pm.Model() as model:
        a = pm.Flat("a")
        pm.OrderedLogistic("ordered", -40 * a, [-1, 0.5, 2], observed=[2, 2])
        pm.Censored("mixed", gammas(2 * a), None, 50, observed=[50])
        pm.Censored("counts", pm.Binomial.dist(10, logit_p=37 * a), 5, None, observed=[5])
        pm.HurdleNegativeBinomial("hurdle", 0.75, mu=1e-17 * a, alpha=2, observed=[1])
        pm.ZeroInflatedPoisson("inflated", pt.sigmoid(50 * a), 900, observed=[0])
        pm.Categorical("choice", logit_p=pt.stack([0 * a, 900 * a]), observed=[0])
    terms = [term.sum() for term in model.logp(model.observed_RVs, sum=False)]
    expected = [
        -2 * 40.7524824589255,
        -46.7613215478356,
        -179.470570912489,
        np.log(0.75),
        -50,
        -900,
    ]
    close(evaluated(terms, {model.value_vars[0]: 1}), expected, rtol=1e-10)
