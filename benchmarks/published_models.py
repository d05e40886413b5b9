"""PyMC models of three data sets from posteriordb, which are not part of this project.

The environment variable `POSTERIORDB` names the folder of their JSON files. At any size but that of
the data set, its rows are cut short or repeated.
"""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special, stats

from benchmarks.whole_models import Data, Described


class MissingData(FileNotFoundError):
    """A data set that the user must supply."""


def read(name: str) -> Data:
    folder = os.environ.get("POSTERIORDB")
    if not folder or not (path := Path(folder, f"{name}.json")).is_file():
        cause = f"it is not in {folder}" if folder else "POSTERIORDB is not set"
        raise MissingData(
            f"This model needs posteriordb's {name}.json, and {cause}. Unzip it from "
            "github.com/stan-dev/posteriordb, and set POSTERIORDB to the folder that holds it."
        )
    return {key: np.array(value) for key, value in json.loads(path.read_text()).items()}


@cache
def radon_data(name: str, size: int) -> Data:
    data = read(name)
    return {
        "counties": int(data["J"]),
        "county": np.resize(data["county_idx"] - 1, size),
        "floor_level": np.resize(data["floor_measure"], size).astype(float),
        "uranium": np.resize(data["log_uppm"], size),
        "y": np.resize(data["log_radon"], size),
    }


@cache
def simulated_radon_data(size: int, counties: int = 386) -> Data:
    """Houses in the order of their counties, some of which are far larger than others."""
    rng = np.random.default_rng(0)
    county = np.sort(rng.choice(counties, size, p=special.softmax(rng.normal(size=counties))))
    floor_level, uranium = rng.binomial(1, 0.3, size) * 1.0, rng.normal(0, 0.4, counties)[county]
    mean = rng.normal(1, 0.3, counties)[county] - 0.6 * floor_level + 0.7 * uranium
    return {
        "counties": counties,
        "county": county,
        "floor_level": floor_level,
        "uranium": uranium,
        "y": rng.normal(mean, 0.8),
    }


def radon(data: Data) -> Described:
    """The log of a house's radon level, with an intercept for each county."""
    import pymc as pm

    def mean(a: Any, b: Any, scale: Any, z: Any) -> Any:
        intercept = a + scale * z
        return intercept[data["county"]] + b[0] * data["floor_level"] + b[1] * data["uranium"]

    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 10), pm.Normal("b", 0, 10, shape=2)
        scale, z = pm.HalfNormal("scale"), pm.Normal("z", shape=data["counties"])
        pm.Normal("y", mean(a, b, scale, z), pm.HalfNormal("sigma"), observed=data["y"])

    return model, lambda sigma, **others: stats.norm.logpdf(data["y"], mean(**others), sigma).sum()


FACTORS = ("age", "edu", "age_edu", "state", "region_full")


@cache
def election88_data(size: int) -> Data:
    data = read("election88")
    return {
        **{name: np.resize(data[name], size) for name in ("black", "female", "v_prev_full", "y")},
        **{name: np.resize(data[name] - 1, size) for name in FACTORS},
        **{f"n_{name}": int(data[f"n_{name}"]) for name in FACTORS},
    }


def election88(data: Data) -> Described:
    """Votes in the polls of 1988, with an effect for each level of five factors."""
    import pymc as pm

    black, female, previous = data["black"], data["female"], data["v_prev_full"]

    def logit(b: Any, scale: Any, **z: Any) -> Any:
        eta = b[0] + b[1] * black + b[2] * female + b[3] * female * black + b[4] * previous
        for i, name in enumerate(FACTORS):
            eta = eta + (scale[i] * z[f"z_{name}"])[data[name]]
        return eta

    with pm.Model() as model:
        b, scale = pm.Normal("b", 0, 5, shape=5), pm.HalfNormal("scale", shape=len(FACTORS))
        z = {f"z_{name}": pm.Normal(f"z_{name}", shape=data[f"n_{name}"]) for name in FACTORS}
        pm.Bernoulli("y", logit_p=logit(b, scale, **z), observed=data["y"])

    return model, lambda **at: stats.bernoulli.logpmf(data["y"], special.expit(logit(**at))).sum()


@cache
def irt_2pl_data(size: int) -> Data:
    y = read("irt_2pl")["y"]
    items, people = len(y), max(size // len(y), 1)
    return {"items": items, "people": people, "y": y.take(range(people), axis=1, mode="wrap")}


def irt_2pl(data: Data) -> Described:
    """Whether each person answers each item, which has a difficulty and a discrimination."""
    import pymc as pm

    y, items = data["y"], data["items"]
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfCauchy("theta_scale", 2), shape=data["people"])
        a = pm.LogNormal("a", 0, pm.HalfCauchy("a_scale", 2), shape=items)
        b = pm.Normal("b", pm.Normal("b_mean", 0, 5), pm.HalfCauchy("b_scale", 2), shape=items)
        pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=y)

    def exact(theta: Any, a: Any, b: Any, **_: Any) -> float:
        return stats.bernoulli.logpmf(y, special.expit(a[:, None] * (theta - b[:, None]))).sum()

    return model, exact
