"""PyMC models of data sets from posteriordb, which are not part of this project.

The environment variable `POSTERIORDB` names the folder of their JSON files. At any size but that of
the data set, its rows are cut short or repeated.
"""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from scipy import signal, special, stats

from benchmarks.whole_models import Data, Described


class MissingData(FileNotFoundError):
    """A data set that the user must supply."""


def _load(name: str, remedy: str) -> Any:
    folder = os.environ.get("POSTERIORDB")
    if not folder or not (path := Path(folder, f"{name}.json")).is_file():
        cause = f"it is not in {folder}" if folder else "POSTERIORDB is not set"
        raise MissingData(
            f"This model needs {name}.json, and {cause}. {remedy} github.com/stan-dev/posteriordb, "
            "and set POSTERIORDB to the folder that holds it."
        )
    return json.loads(path.read_text())


def read(name: str) -> Data:
    return {key: np.array(value) for key, value in _load(name, "Unzip it from").items()}


#: How many draws a reference posterior has. They are thinned until they are about independent.
REFERENCE_DRAWS = 10_000


def reference_posterior(name: str) -> dict[str, dict[str, float]]:
    """The "mean" and "sd" of each parameter, by its name in Stan, such as "mu[1]"."""
    form = '{"arma": {"mu": {"mean": ..., "sd": ...}, ...}, ...}'
    return _load("reference", f"Write it as {form} from the reference draws at")[name]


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


@cache
def series_data(name: str, size: int) -> Data:
    return {"y": np.resize(read(name)["y"], size)}


def hmm_example(data: Data) -> Described:
    """Two hidden states with ordered means. As in posteriordb, both start with a weight of one."""
    import pymc as pm

    y, positive_ordered = data["y"], pm.distributions.transforms.Ordered(positive=True)
    with pm.Model() as model:
        moves = pt.stack([pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")])
        mu = pm.Normal("mu", [3, 10], transform=positive_ordered)
        emitted = pm.logp(pm.Normal.dist(mu, 1), y[:, None])
        alphas = pytensor.scan(
            lambda emitted, alpha, moves: emitted + pt.logsumexp(alpha[:, None] + moves, axis=0),
            emitted[1:],
            emitted[0],
            pt.log(moves),
            return_updates=False,
        )
        pm.Potential("y", pt.logsumexp(alphas[-1]))

    def exact(theta1: Any, theta2: Any, mu: Any) -> float:
        total, prior = 0, np.ones(2)
        for value in y:
            joint = prior * stats.norm.pdf(value, mu)
            total, prior = total + np.log(joint.sum()), joint / joint.sum() @ [theta1, theta2]
        return total

    return model, exact


def arma(data: Data) -> Described:
    """ARMA(1,1), whose value before the first is `mu`, with no error."""
    import pymc as pm

    y = data["y"]
    with pm.Model() as model:
        mu, phi, theta = pm.Normal("mu", 0, 10), pm.Normal("phi", 0, 2), pm.Normal("theta", 0, 2)
        surprises = y - mu - phi * pt.concatenate([[mu], y[:-1]])
        errors = pytensor.scan(
            lambda surprise, error, theta: surprise - theta * error,
            surprises,
            pt.zeros(()),
            theta,
            return_updates=False,
        )
        pm.Normal("y", y - errors, pm.HalfCauchy("sigma", 2.5), observed=y)

    def exact(mu: Any, phi: Any, theta: Any, sigma: Any) -> float:
        errors = signal.lfilter([1], [1, theta], y - mu - phi * np.array([mu, *y[:-1]]))
        return stats.norm.logpdf(errors, 0, sigma).sum()

    return model, exact


@cache
def garch_data(size: int) -> Data:
    return series_data("garch", size) | {"first_sigma": float(read("garch")["sigma1"])}


def garch(data: Data) -> Described:
    """GARCH(1,1), with a flat prior on all that is stationary."""
    import pymc as pm

    y, first = data["y"], np.float64(data["first_sigma"] ** 2)

    def step(y: Any, variance: Any, mu: Any, alpha0: Any, alpha1: Any, beta1: Any) -> Any:
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance

    with pm.Model() as model:
        # The densities of `alpha1` and `beta1` multiply to a constant.
        mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Beta("alpha1", 1, 2)
        parameters = [mu, alpha0, alpha1, pm.Uniform("beta1", 0, 1 - alpha1)]
        start = pt.as_tensor(first)
        later = pytensor.scan(step, pt.as_tensor(y[:-1]), start, parameters, return_updates=False)
        pm.Normal("y", mu, pt.sqrt(pt.concatenate([[start], later])), observed=y)

    def exact(**at: Any) -> float:
        variances = [first]
        for value in y[:-1]:
            variances.append(step(value, variances[-1], **at))
        return stats.norm.logpdf(y, at["mu"], np.sqrt(variances)).sum()

    return model, exact
