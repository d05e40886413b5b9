"""Models whose scans pymc-extras writes. It needs the oldest PyMC: use `.venv-oldest`."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import pytensor.tensor as pt

from benchmarks.whole_models import Described


def is_installed() -> bool:
    return find_spec("pymc_extras") is not None


def _daily_series(size: int, missing: Sequence[int] = ()) -> Any:
    import pandas as pd

    y = np.random.default_rng(0).normal(size=size).cumsum()
    y[list(missing)] = np.nan
    return pd.DataFrame({"y": y}, index=pd.date_range("2000-01-01", periods=size, freq="D"))


def local_trend(size: int, missing: Sequence[int] = ()) -> Described:
    """A level and a slope, seen with noise at all steps but the `missing` ones."""
    import pymc as pm
    from pymc_extras.statespace import structural

    trend = structural.LevelTrend(order=2, innovations_order=2)
    system = (trend + structural.MeasurementError(name="obs")).build(verbose=False)
    with pm.Model(coords=system.coords) as model:
        pm.Deterministic("P0", 10 * pt.eye(2))
        pm.Normal("initial_level_trend", shape=2)
        pm.HalfNormal("sigma_level_trend", shape=2)
        pm.HalfNormal("sigma_obs")
        system.build_statespace_graph(_daily_series(size, missing))
    return model, None


def seasonal_arima(size: int) -> Described:
    """ARIMA(1,0,1)(1,0,1) with a period of 12, which has 14 states."""
    import pymc as pm
    from pymc_extras.statespace import BayesianSARIMAX

    system = BayesianSARIMAX(order=(1, 0, 1), seasonal_order=(1, 0, 1, 12), verbose=False)
    with pm.Model(coords=system.coords) as model:
        for name in ("ar_params", "ma_params", "seasonal_ar_params", "seasonal_ma_params"):
            pm.Normal(name, 0, 0.2, shape=1)
        pm.HalfNormal("sigma_state")
        system.build_statespace_graph(_daily_series(size))
    return model, None


def markov_chain(size: int) -> Described:
    """A chain of three hidden states, which `marginalize` sums out."""
    import pymc as pm
    import pymc_extras as pmx

    rng = np.random.default_rng(0)
    y = rng.normal(rng.integers(3, size=size))
    with pm.Model() as model:
        moves, mu = pm.Dirichlet("moves", np.ones((3, 3))), pm.Normal("mu", np.arange(3))
        first = pm.Categorical.dist(np.ones(3) / 3)
        z = pmx.distributions.DiscreteMarkovChain("z", P=moves, init_dist=first, steps=size - 1)
        pm.Normal("y", mu[z], 1, observed=y)
    return pmx.marginalize(model, ["z"]), None


MODELS = {
    "extras-trend": (local_trend, 200),
    "extras-sarima": (seasonal_arima, 200),
    "extras-chain": (markov_chain, 500),
}
