import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.stats
from pymc.logprob.utils import ParameterValueError
from pytensor.compile import get_mode
from pytensor.graph import FunctionGraph

import scalarscan as ss
from scalarscan._compat import ps
from scalarscan.ops.primitives import TRANSCENDENTAL
from scalarscan.passes.lazy import Guard
from tests.helpers import close, derivatives, inner_ops, parts, run

pytestmark = pytest.mark.usefixtures("enabled")
a, b, value = pt.dscalar("a"), pt.dscalar("b"), pt.dvector("value")
INF = np.inf


def censored(dist, upper):
    return pm.logp(pm.Censored.dist(dist, None, upper), upper)


def truncated(dist, value, **bounds):
    return pm.logp(pm.Truncated.dist(dist, **bounds), value)


CASES = {
    "censored gamma": (
        lambda: censored(pm.Gamma.dist(a, 1), np.array([45.0, 900])),
        3,
        [[-38.0353919094251, -887.086135433515], 2.90657229637901 + 5.88072277116139],
    ),
    "truncated gamma": (
        lambda: truncated(pm.Gamma.dist(a, 1), 51, lower=50),
        3,
        [-1.0003843936238],
    ),
    "gamma logcdf": (
        lambda: pm.logcdf(pm.Gamma.dist(a, 1), 20),
        400,
        [-822.156633360409, -2.99711260606495],
    ),
    "t logcdf": (
        lambda: pm.logcdf(pm.StudentT.dist(a), -5e9),
        4,
        [-88.2322027088539, -21.2493704160472],
    ),
    "censored counts": (
        lambda: censored(pm.NegativeBinomial.dist(mu=np.float64(2), alpha=a), 60),
        5,
        [-63.1233025256856, -6.01740076031571],
    ),
    "truncated poisson": (
        lambda: truncated(pm.Poisson.dist(a), 30, lower=30),
        3,
        [-0.101428815775391],
    ),
    "gamma icdf": (
        lambda: pm.icdf(pm.Gamma.dist(a, 1), 0.3),
        2.5,
        [scipy.stats.gamma(2.5).ppf(0.3), 0.817780011776016],
    ),
    "beta icdf": (
        lambda: pm.icdf(pm.Beta.dist(a, 4), 0.3),
        2.5,
        [scipy.stats.beta(2.5, 4).ppf(0.3), 0.105018357550337],
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.float64
def test_cases_that_go_wrong_without_us(name):
    build, shape, expected = CASES[name]
    results = run(derivatives(build(), a, len(expected) - 1), {a: shape})
    for got, exact in zip(results, expected, strict=True):
        close(got, exact, rtol=1e-10)


DISTRIBUTIONS = {
    "gamma": (pm.Gamma, (2.5, 3), lambda a, b: scipy.stats.gamma(a, scale=1 / b), [1e-50, 1, 150]),
    "chi2": (
        lambda a, b: pm.ChiSquared.dist(a),
        (3, 1),
        lambda a, b: scipy.stats.chi2(a),
        [1e-9, 700],
    ),
    "invgamma": (
        pm.InverseGamma,
        (2.5, 3),
        lambda a, b: scipy.stats.invgamma(a, scale=b),
        [0.01, 1e30],
    ),
    "beta": (pm.Beta, (2.5, 40), scipy.stats.beta, [1e-40, 0.05, 0.9999, 1, 2]),
    "t": (
        lambda a, b: pm.StudentT.dist(a, mu=1, sigma=b),
        (3.5, 2),
        lambda a, b: scipy.stats.t(a, 1, b),
        [-1e20, 1, 1 + 1e-9, 4, 1e20],
    ),
    "weibull": (
        pm.Weibull,
        (2.5, 3),
        lambda a, b: scipy.stats.weibull_min(a, scale=b),
        [1e-50, 1e-6, 2, 35],
    ),
    "poisson": (
        lambda a, b: pm.Poisson.dist(a),
        (300, 1),
        lambda a, b: scipy.stats.poisson(a),
        [5.5, 300, 900],
    ),
    "binomial": (pm.Binomial, (200, 0.4), scipy.stats.binom, [3, 80.5, 199, 200]),
    "nbinom": (
        lambda a, b: pm.NegativeBinomial.dist(n=a, p=b),
        (80.5, 0.3),
        scipy.stats.nbinom,
        [2, 190, 1500],
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_both_tails_the_ends_of_the_support_and_invalid_parameters(name):
    family, parameters, reference, points = DISTRIBUTIONS[name]
    dist = getattr(family, "dist", family)(a, b)
    outputs = [pm.logcdf(dist, value), pm.logccdf(dist, value)]
    function = pytensor.function([a, b, value], outputs, on_unused_input="ignore")
    points = np.array([-INF, -1, 0, *points, INF])
    cdf, survival = reference(*parameters).cdf(points), reference(*parameters).sf(points)
    with np.errstate(divide="ignore"):
        expected = [
            np.where(p < q, np.log(p), np.log1p(-q)) for p, q in ((cdf, survival), (survival, cdf))
        ]
    close(function(*parameters, points), expected, rtol=1e-11)
    with pytest.raises(ParameterValueError):
        function(-1, parameters[1], points)


def test_in_a_model_invalid_parameters_give_minus_infinity():
    function = pm.compile([a, value], pm.logccdf(pm.Gamma.dist(a, 1), value))
    close(function(-1, [0.0, 2.0]), [-INF, -INF])


def test_two_sided_truncation_far_in_either_tail():
    def exact(shape, lower, upper, x):
        mass = mpmath.gammainc(shape, lower, upper)
        return (shape - 1) * mpmath.log(x) - x - mpmath.log(mass)

    lower, upper = np.array([[1e-30, 1, 800, 800], [2e-30, 4, 802, INF]])
    points = np.array([1.5e-30, 2, 801, 801])
    dist = pm.Truncated.dist(pm.Gamma.dist(a, 1), lower, upper)
    logp, slope, logcdf = run(
        [*derivatives(pm.logp(dist, points), a), pm.logcdf(dist, points)], {a: 3}
    )
    rows = list(zip(lower, upper, points, strict=True))
    with mpmath.workdps(400):
        close(logp, [float(exact(3, *row)) for row in rows], rtol=1e-11)
        shares = [
            mpmath.gammainc(3, low, x) / mpmath.gammainc(3, low, high) for low, high, x in rows
        ]
        close(logcdf, [float(mpmath.log(share)) for share in shares], rtol=1e-11)
        steps = [sum(exact(3 + mpmath.mpf(h), *row) for row in rows) for h in (-1e-20, 1e-20)]
        close(slope, float((steps[1] - steps[0]) / 2e-20), atol=1e-11)


def test_censored_and_truncated_weibull_far_in_either_tail():
    def exact(shape, scale):
        def hazard(x):
            return (x / scale) ** shape

        def density(x):
            return mpmath.log(shape * hazard(x) / x) - hazard(x)

        return [
            -hazard(900),
            mpmath.log(-mpmath.expm1(-hazard(1e-200))),
            density(901) + hazard(900),
            density(901) + hazard(900) - mpmath.log(-mpmath.expm1(hazard(900) - hazard(902))),
        ]

    dist = pm.Weibull.dist(a, b)
    logps = [
        censored(dist, 900),
        pm.logp(pm.Censored.dist(dist, 1e-200, None), 1e-200),
        truncated(dist, 901, lower=900),
        truncated(dist, 901, lower=900, upper=902),
    ]
    results = run([y for logp in logps for y in (logp, *pt.grad(logp, [a, b]))], {a: 2, b: 3})
    with mpmath.workdps(50):
        expected = [
            float(mpmath.diff(lambda *at, i=i: exact(*at)[i], (2, 3), order))
            for i in range(len(logps))
            for order in ((0, 0), (1, 0), (0, 1))
        ]
    close(results, expected, rtol=1e-10)


def test_a_weibull_bound_that_cuts_nothing_off_leaves_the_gradient_finite():
    dist, lower, upper = pm.Weibull.dist(a, b), np.array([0, 0, 1e-9]), np.array([INF, 5, 1e300])
    logps = [
        truncated(dist, 1e-3, lower=lower, upper=upper).mean(),
        pm.logp(dist, 1e-3) + pm.logp(pm.Censored.dist(dist, 5.0, None), 5.0),
    ]
    results = run([y for logp in logps for y in (logp, *pt.grad(logp, [a, b]))], {a: 200, b: 1e-3})
    # At the scale, the log-density is log(a / b) - 1.
    close(results, [np.log(200 / 1e-3) - 1, 1 / 200, 0] * 2, atol=1e-9)


def test_the_weibull_density_at_the_ends_of_its_support_and_with_invalid_parameters():
    function = pm.compile([a, b, value], pm.logp(pm.Weibull.dist(a, b), value))
    points = np.array([-1, 0, 1e-300, 2, 1e30])
    for shape in (0.5, 1, 2):
        with np.errstate(divide="ignore"):
            close(function(shape, 3, points), scipy.stats.weibull_min.logpdf(points, shape, 0, 3))
    for parameters in ((0, 1), (1, 0), (1, -1), (np.nan, 1), (1, np.nan)):
        close(function(*parameters, points), np.full(5, -INF))


def test_a_censored_weibull_regression_takes_one_exponential_for_each_row():
    lifetime = pm.Weibull.dist(a, pt.exp(value))
    logp = pm.logp(pm.Censored.dist(lifetime, None, 2.0), np.array([0.5, 2.0, 1.0])).sum()
    mode = get_mode("FAST_RUN").excluding("fusion", "inplace", "scalarscan")
    graph = FunctionGraph(outputs=[logp, *pt.grad(logp, [a, value])])
    mode.optimizer.rewrite(graph)
    of_rows = [
        node.op for node in graph.apply_nodes if node.outputs[0].type == pt.tensor(shape=(3,)).type
    ]
    scalar_ops = [type(getattr(op, "scalar_op", None)) for op in of_rows]
    assert [op for op in scalar_ops if op in TRANSCENDENTAL] == [ps.Exp]


def test_counts_censored_at_a_fraction_or_at_an_unsigned_zero():
    counts = pt.vector("counts", dtype="uint8")
    outputs = [
        censored(pm.Poisson.dist(a), 2.5),
        pm.logp(pm.Censored.dist(pm.Poisson.dist(a), None, np.uint8([0, 3])), counts),
    ]
    at_fraction, unsigned = run(outputs, {a: 2, counts: [0, 3]})
    close([at_fraction, *unsigned], scipy.stats.poisson(2).logsf([2, -1, 2]))


def test_two_sided_censoring_and_truncation_of_counts():
    poisson, counts = scipy.stats.poisson(3), np.array([39, 40, 41, 42, 43])
    outputs = [
        pm.logp(kind.dist(pm.Poisson.dist(a), 40, 42), counts)
        for kind in (pm.Censored, pm.Truncated)
    ]
    in_range = poisson.logpmf([40, 41, 42])
    expected = [
        [-INF, np.log1p(-poisson.sf(40)), in_range[1], poisson.logsf(41), -INF],
        [-INF, *(in_range - scipy.special.logsumexp(in_range)), -INF],
    ]
    close(run(outputs, {a: 3}), expected, rtol=1e-11)


@pytest.mark.parametrize("family", [pm.Gamma, pm.NegativeBinomial])
def test_the_cdf_is_evaluated_only_for_censored_rows(family):
    z = np.linspace(-1, 1, 50)
    with pm.Model() as model:
        dist = family.dist(pm.HalfNormal("shape"), pm.math.exp(pm.Normal("slope") * z))
        pm.Censored("y", dist, None, 3, observed=1 + np.arange(50) % 3)
    function = model.logp_dlogp_function(ravel_inputs=True)._pytensor_function
    [graph] = [each.graph for each in parts(function) if inner_ops(each.graph, ss.ScalarLoop)]
    [guard] = [op for op in inner_ops(graph, Guard) if inner_ops(op.if_true, ss.ScalarLoop)]
    assert len(inner_ops(guard.if_true, ss.ScalarLoop)) == len(inner_ops(graph, ss.ScalarLoop))


def test_a_log_cdf_with_its_parameter_check_can_be_a_loop_body():
    quantile = ss.root(lambda x: pm.logcdf(pm.Normal.dist(0, a), x) - pt.log(value), 0.0)
    function = pytensor.function([a, value], quantile)
    close(function(2, [0.1, 0.7]), scipy.stats.norm(0, 2).ppf([0.1, 0.7]))
    with pytest.raises(ParameterValueError):
        function(-2, [0.1])
