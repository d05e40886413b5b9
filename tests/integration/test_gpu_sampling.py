"""`pm.sample` in ``ss.mode("cuda")``, against a posterior in closed form."""

import warnings

import numpy as np
import pymc as pm
import pytest

import scalarscan as ss
from scalarscan.link.cuda import replay
from tests import cupy_on_host

pytestmark = pytest.mark.float64

GROUPS = np.arange(300) % 2
COUNTS = np.random.default_rng(0).poisson(2 + 3 * GROUPS)


def rates():
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        rate = pm.Gamma("rate", 2, 1, dims="group")
        pm.Deterministic("wait", 1 / rate, dims="group")
        pm.Poisson("y", rate[pm.Data("groups", GROUPS)], observed=COUNTS)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_nutpie_runs_its_chains_in_the_mode(cupy, monkeypatch):
    replays, upstream = [], replay._Recording.replay
    monkeypatch.setattr(replay._Recording, "replay", lambda *x: replays.append(1) or upstream(*x))
    with ss.enable():
        options = {"nuts_sampler": "nutpie", "compile_kwargs": {"mode": ss.mode("cuda")}}
        found = pm.sample(100, tune=60, chains=2, model=rates(), random_seed=1, **options).posterior
    assert len(replays) > 1000
    assert set(found.data_vars) == {"rate", "wait"}
    assert found["rate"].sizes == {"chain": 2, "draw": 100, "group": 2}
    assert list(found["group"].values) == ["a", "b"]
    np.testing.assert_allclose(found["wait"], 1 / found["rate"])
    # The posterior is Gamma, and the tolerance is over five standard errors.
    shape = 2 + np.bincount(GROUPS, COUNTS)
    errors = (found["rate"].mean(["chain", "draw"]) - shape / 151) / (np.sqrt(shape) / 151)
    assert (abs(errors) < 0.6).all()


def test_a_model_compiled_for_nutpie_follows_its_data(cupy):
    nutpie, model = pytest.importorskip("nutpie"), rates()
    options = {
        "var_names": ["rate"],
        "jitter_rvs": set(),
        "initial_points": {"rate": np.full(2, 3.0)},
    }
    with ss.enable():
        compiled = nutpie.compile_pymc_model(model, backend=ss.mode("cuda"), **options)
    for groups in (GROUPS, 1 - GROUPS):
        pm.set_data({"groups": groups}, model=model)
        found = nutpie.sample(compiled, draws=20, tune=40, chains=2, seed=1, progress_bar=False)
        assert set(found.posterior.data_vars) == {"rate"}
        mean = (2 + np.bincount(groups, COUNTS)) / 151
        np.testing.assert_allclose(found.posterior["rate"].mean(["chain", "draw"]), mean, rtol=0.1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pymc_runs_its_own_chains_in_spawned_processes(cupy):
    if cupy is cupy_on_host.cupy:
        pytest.skip("A new process would not have the stand-in.")
    options = {"cores": 2, "mp_ctx": "spawn", "compile_kwargs": {"mode": ss.mode("cuda")}}
    with ss.enable():
        found = pm.sample(20, tune=40, chains=2, model=rates(), random_seed=1, **options).posterior
    mean = (2 + np.bincount(GROUPS, COUNTS)) / 151
    np.testing.assert_allclose(found["rate"].mean(["chain", "draw"]), mean, rtol=0.1)


def test_a_sampler_for_jax_is_refused(cupy):
    with pytest.raises(ValueError, match="'numpyro' runs on JAX"):
        pm.sample(model=rates(), nuts_sampler="numpyro", compile_kwargs={"mode": ss.mode("cuda")})


def test_discrete_variables_are_refused_by_name(cupy):
    nutpie = pytest.importorskip("nutpie")
    with ss.enable(), rates() as model, pytest.raises(ValueError, match=r"discrete .*\['extra'\]"):
        pm.Poisson("extra", model["rate"])
        nutpie.compile_pymc_model(model, backend=ss.mode("cuda"))


def test_threads_that_a_sampler_would_drop_are_warned_of():
    options = {"nuts_sampler": "nutpie", "compile_kwargs": {"mode": ss.mode("cpu", threads=2)}}
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="threads=2 has"):
        pm.sample(model=rates(), **options)
