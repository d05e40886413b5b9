"""A failed check in a body does what the mode makes it do outside one."""

import math
import pickle

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError
from pytensor.compile.debug.debugmode import DebugMode
from pytensor.link.jax.linker import JAXLinker
from pytensor.raise_op import Assert, CheckAndRaise

import scalarscan as ss
from tests.helpers import close, compiled, mode_for, run, scans_left

pytestmark = pytest.mark.float64

x, scale = pt.dvectors("x", "scale")
a = pt.dscalar("a")


def normal(value, sigma):
    return -0.5 * (value / sigma) ** 2 - math.log(sigma) - 0.5 * math.log(2 * math.pi)


def logp(value, sigma):
    return pm.logp(pm.Normal.dist(0, sigma), value)


def compiled_by_pymc(inputs, outputs, mode):
    if isinstance(mode, DebugMode):
        pytest.skip("PyMC cannot compile in DebugMode")
    return pm.compile(inputs, outputs, mode=mode)


def shrinking_scales():
    """The scale is `scale`, and then `a` less in each of two more steps."""
    return ss.fori_loop(0, 3, lambda i, s: (s[0] + logp(x, s[1]), s[1] - a), (0.0, scale))[0]


def test_under_pymc_a_failed_check_gives_minus_infinity_for_its_element(mode):
    total = shrinking_scales()
    function = compiled_by_pymc([x, scale, a], [total, pt.grad(total.sum(), a)], mode)
    value, slope = function([1.0, 1.0], [4.0, 1.5], 1.0)
    close(value, [normal(1, 4) + normal(1, 3) + normal(1, 2), -np.inf])
    # The term that failed is a constant.
    close(slope, sum(k * (1 / s - 1 / s**3) for k, s in [(1, 3), (2, 2), (1, 0.5)]))


def test_elsewhere_it_raises_but_not_for_masked_elements(mode):
    n = pt.lvector("n")
    steps = ss.fori_loop(0, n, lambda i, s: s + logp(x, scale - i), 0.0)
    arm = ss.cond(scale > 0, lambda: logp(x, pt.sqrt(scale)), lambda: 0.0)
    function = compiled([x, scale, n], [steps, arm, pt.grad(arm.sum(), scale)], mode)
    steps, arm, slope = function([1.0, 1.0, 1.0], [4.0, 1.0, -1.0], [2, 1, 0])
    close(steps, [normal(1, 4) + normal(1, 3), normal(1, 1), 0])
    close(arm, [normal(1, 2), normal(1, 1), 0])
    close(slope, [1 / 32 - 1 / 8, 0, 0], atol=1e-16)
    if isinstance(mode.linker, JAXLinker):  # It skips checks outside loops too.
        assert np.isnan(function([1.0], [0.5], [2])[0])
    else:
        with pytest.raises(ParameterValueError, match="sigma > 0"):
            function([1.0], [0.5], [2])


@pytest.mark.parametrize(
    "distribution",
    [
        lambda s: pm.Weibull.dist(s, np.float64(2)),
        lambda s: pm.Censored.dist(pm.Normal.dist(0, s), -1, 1.5),
        lambda s: pm.Truncated.dist(pm.Exponential.dist(s), 0.5, 3),
    ],
)
def test_log_densities_that_pymc_resizes(distribution):
    in_loop = ss.fori_loop(0, 1, lambda i, s: pm.logp(distribution(s * scale), 1.0), 0.5)
    outside = pm.logp(distribution(0.5 * scale), 1.0)
    function = pm.compile([scale], [in_loop, outside], mode=ss.mode("scan"))
    close(*function([1.0, 3.0]))


def test_a_model_that_checks_no_bounds_has_no_check():
    with pm.Model(check_bounds=False):
        function = pm.compile([x, scale, a], shrinking_scales(), mode=ss.mode("scan"))
    with np.errstate(invalid="ignore"):
        assert np.isnan(function([1.0], [1.5], 1.0))


def test_checks_in_every_construct_are_settled():
    def check(value):
        return pm.distributions.dist_math.check_parameters(value, a > 0, value < 100)

    twice = ss.custom_derivative(lambda u: check(2 * u), lambda y, u: check(2 + 0 * u))
    results = [
        ss.while_loop(lambda s: (s > 0) & (s < 3), lambda s: check(2 * s), a**2),
        ss.converge(lambda s: check(s / 2 + 1), a, on_max_steps="last"),
        ss.fold(lambda s, e: ss.fori_loop(0, 2, lambda i, t: check(t + e), s), a, x),
        twice(a),
    ]
    slopes = [pt.grad(each, a) for each in results]
    results = pickle.loads(pickle.dumps(([x, a], results + slopes)))
    function = pm.compile(*results, mode=mode_for("interpreter"))
    close(function([1.0, 2.0], 1.0), [4, 2, 7, 2, 8, 0, 1, 2], atol=1e-14)
    close(function([1.0, 2.0], -1.0), [-np.inf] * 4 + [0, 0, 0, -np.inf])


def test_a_check_keeps_its_own_exception(mode):
    class Overdrawn(Exception):
        pass

    if isinstance(mode.linker, JAXLinker):
        pytest.skip("JAX skips checks")
    check = CheckAndRaise(Overdrawn, "the balance is negative")
    balances = ss.accumulate(lambda s, e: check(s - e, s >= e), a, x)
    function = compiled_by_pymc([x, a], balances, mode)
    close(function([1.0, 2.0], 3.0), [2, 0])
    with pytest.raises(Exception, match="the balance is negative") as raised:
        function([1.0, 2.0], 2.0)
    assert raised.type.__name__ == "Overdrawn"  # Numba raises a copy of a local class.


def test_a_check_of_another_array_does_not_take_its_shape():
    check = Assert("a scale is negative")
    doubled = ss.fori_loop(0, 2, lambda i, s: check(2 * s, (scale > 0).all()), x)
    close(run(doubled, {x: [1.0, 2.0], scale: [1.0] * 3}, ss.mode("scan")), [4, 8])
    with pytest.raises(AssertionError, match="a scale is negative"):
        run(doubled, {x: [1.0, 2.0], scale: [1.0, -1.0, 1.0]}, ss.mode("scan"))


def test_a_scan_that_checks_its_state_is_taken_over():
    with ss.enable():
        _, terms = pytensor.scan(
            lambda value, sigma, a: (sigma - a, logp(value, sigma)),
            x,
            [pt.constant(3.0, dtype="float64"), None],
            a,
            return_updates=False,
        )
        slope = pt.grad(terms[1], a)
    assert not scans_left([terms, slope])
    terms_at, slope_at = pm.compile([x, a], [terms, slope], mode=ss.mode("scan"))([1.0] * 4, 1.0)
    close(terms_at, [normal(1, 3), normal(1, 2), normal(1, 1), -np.inf])
    close(slope_at, 1 / 2 - 1 / 8)
    with pytest.raises(ParameterValueError, match="sigma > 0"):
        run(terms, {x: [1.0] * 4, a: 1.0}, ss.mode("scan"))


def test_a_scan_whose_check_joins_its_elements_is_no_elementwise_loop():
    with ss.enable():
        terms = pytensor.scan(logp, [x, pt.outer(x, scale)], return_updates=False)
    with pytensor.config.change_flags(cxx=""), np.errstate(invalid="ignore"):
        function = pm.compile([x, scale], terms, mode=ss.mode("scan"))
        close(function([1.0], [1.0, -1.0]), [[-np.inf, -np.inf]])
