"""Every univariate distribution of PyMC, with every method, against mpmath."""

import numpy as np
import pymc as pm
import pytest

from tests.distributions.cases import CASES, METHODS
from tests.distributions.crossed import faults, references

pytestmark = pytest.mark.float64

#: The distributions that stay PyMC's, with the reason.
LEFT_ALONE = {
    "Flat": "It is improper.",
    "HalfFlat": "It is improper.",
    "PolyaGamma": "Its methods call the optional package polyagamma, and have no derivatives.",
}

#: Where derivatives miss their bounds: the case, the least order that does, and the points, each a
#: value and the parameters. The manual lists them.
EXCEPTIONS = [
    # A bound is within 1e-10 of the value. A curvature in it is what remains of terms that are over
    # 1e10 times as large.
    ("Truncated", 2, [(2e-30, 2, 1e-30, 3e-30), (400 + 1e-10, 2, 400, 401)]),
    ("TruncatedNormal", 2, [(x, 0.5, 1.5, -1, 4) for x in (-1 + 1e-12, 4 - 1e-12)]),
    # The tails of the base are near -1e4, so their ratio has 12 digits, of which 8 then cancel.
    ("TruncatedNormal", 2, [(-140.001, 0, 1, -141, -140)]),
]


def univariate_distributions():
    modules = [getattr(pm.distributions, name) for name in ("continuous", "discrete", "mixture")]
    homes = {module.__name__ for module in modules}
    found = {name for name, x in vars(pm).items() if getattr(x, "__module__", None) in homes}
    return {name for name in found if hasattr(getattr(pm, name), "dist")} - {"Lognormal"}


def test_every_distribution_of_pymc_has_a_case_or_a_reason():
    elsewhere = {"Censored", "DiracDelta", "Truncated"}
    covered = {name for name in CASES if name.isidentifier()}
    assert univariate_distributions() | elsewhere == covered | LEFT_ALONE.keys()


def test_the_table_is_that_of_the_cases():
    for name, case in CASES.items():
        points = [[x, *parameters] for parameters, values in case.groups for x in values]
        table = np.array(references()[name]["logp"])
        assert table[:, : len(points[0])].tolist() == points, name


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_in_the_bulk_and_both_tails(name, method):
    for order, found in enumerate(faults(name, method)):
        known = [x for case, least, xs in EXCEPTIONS if case == name and order >= least for x in xs]
        assert {point: fault for point, fault in found.items() if point not in known} == {}
