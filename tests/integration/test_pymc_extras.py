"""The scans that pymc-extras writes are taken over. `make test-oldest` installs that package."""

from functools import partial

import numpy as np
import pytensor
import pytest

pytest.importorskip("pymc_extras")

import scalarscan as ss
from benchmarks.extras_models import local_trend, markov_chain
from tests.helpers import close

pytestmark = pytest.mark.float64


@pytest.mark.parametrize(
    "describe", [partial(local_trend, missing=[3, 7, 8]), markov_chain], ids=["trend", "chain"]
)
@pytest.mark.filterwarnings("ignore:.*missing values")
def test_a_model_is_taken_over_and_agrees_with_pymc_alone(describe, rng):
    def compiled(mode):
        model, _ = describe(size=12)
        return model.logp_dlogp_function(ravel_inputs=True, mode=mode)._pytensor_function, model

    with pytensor.config.change_flags(cxx=""):  # A scan would take a minute to compile its step.
        alone, model = compiled("FAST_COMPILE")
    with ss.enable():
        ours, _ = compiled("NUMBA")
    assert "Scan" in ss.explain(alone) and "Scan" not in ss.explain(ours)

    point = rng.normal(size=sum(value.size for value in model.initial_point().values()))
    for got, expected in zip(ours(point), alone(point), strict=True):
        assert np.isfinite(expected).all()
        close(got, expected, 1e-8)
