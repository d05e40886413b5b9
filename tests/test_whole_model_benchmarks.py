"""Stan's programs are the PyMC models, and the whole models' commands judge rightly."""

import json

import numpy as np
import pytest

pytest.importorskip("pymc")

import scalarscan as ss
from benchmarks import gains, never_worse, published_models, sampling, stan, table
from benchmarks.harness import Workload
from benchmarks.never_worse import OURS, PYMC, STAN

pytestmark = pytest.mark.float64

needs_stan = pytest.mark.skipif(not stan.is_installed(), reason="needs stanli")


@pytest.fixture
def posteriordb(tmp_path, monkeypatch):
    """Made-up files with the fields of posteriordb's."""
    rng = np.random.default_rng(0)

    def integers(low, high, shape=20):
        return rng.integers(low, high + 1, shape).tolist()

    files = {
        "radon_mn": {"J": 3, "county_idx": integers(1, 3), "floor_measure": integers(0, 1)}
        | {name: rng.normal(size=20).tolist() for name in ("log_uppm", "log_radon")},
        "election88": {name: integers(0, 1) for name in ("black", "female", "y")}
        | {name: integers(1, 3) for name in published_models.FACTORS}
        | {f"n_{name}": 3 for name in published_models.FACTORS}
        | {"v_prev_full": rng.uniform(size=20).tolist()},
        "irt_2pl": {"y": integers(0, 1, (4, 3))},
        **{name: {"y": rng.normal(6, 3, 20).tolist()} for name in ("hmm_example", "arma")},
        "garch": {"y": rng.normal(size=20).tolist(), "sigma1": 0.5},
    }
    for name, fields in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(fields))
    monkeypatch.setenv("POSTERIORDB", str(tmp_path))


@needs_stan
@pytest.mark.parametrize(
    "name", {program: name for name, (program, _) in reversed(never_worse.IN_STAN.items())}.values()
)
def test_each_stan_program_has_its_models_density_and_gradient(name, posteriordb):
    workload = never_worse.workload(name, "", size=30)
    contender = workload.contenders[STAN]
    workload.check(STAN, contender.bind(contender.build())())


@pytest.mark.parametrize("name", ["arma", "garch"])
def test_a_published_series_has_its_density_and_gradient(name, posteriordb):
    workload = never_worse.workload(name, "", size=30)
    contender = workload.contenders[OURS]
    workload.check(OURS, contender.bind(contender.build())())


@needs_stan
def test_a_stan_program_of_other_data_is_refused(monkeypatch):
    program, data = never_worse.IN_STAN["small"]
    changed = (program, lambda size: data(size) | {"y": np.zeros(size)})
    monkeypatch.setitem(never_worse.IN_STAN, "small", changed)
    with pytest.raises(AssertionError, match="Stan's log-density is wrong"):
        never_worse.workload("small", "").contenders[STAN].build()


def test_the_regression_on_the_gpu_passes_its_check(cupy):
    workload = never_worse.GPU_WORKLOADS["regression-logistic-data"](size=30)
    ours = workload.contenders[OURS]
    function = ours.build()
    assert "scatters, which sum for each index: 2" in ss.explain(function)
    workload.check(OURS, ours.bind(function)())


def test_a_missing_data_set_is_named_with_the_remedy(posteriordb, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"radon_all\.json, and it is not in .*set POSTERI"):
        published_models.read("radon_all")
    monkeypatch.delenv("POSTERIORDB")
    with pytest.raises(FileNotFoundError, match="POSTERIORDB is not set"):
        published_models.read("election88")


@pytest.mark.parametrize(
    ("ours", "ratios"), [(10, ["4.00", "5.00"]), (20, ["2.00", "2.00"]), (4.5, ["8.89", "-"])]
)
def test_empty_calls_are_taken_off_only_a_short_calls_ratio_to_stan(ours, ratios):
    times = {OURS: ours, PYMC: 40, STAN: 40, "our empty call": 4, "Stan's empty call": 10}
    line = table.describe("model", 8, {name: time / 1e6 for name, time in times.items()})
    assert line.split()[5:7] == ratios


def test_the_plot_shows_each_stored_gain_and_loss(tmp_path):
    path = tmp_path / "models.json"
    runs = {"loses": {OURS: 4, PYMC: 2, STAN: 0.4}, "wins": {OURS: 1, PYMC: 50}}
    for name, seconds in runs.items():
        table.store(path, name, Workload(name, 1000, {}, []), seconds)
    found = {}
    for axes in gains.draw(list(json.loads(path.read_text()).values())).axes:
        [label], (low, high) = axes.get_yticklabels(), axes.get_xlim()
        ratios = [line.get_xdata()[0] for line in axes.lines if line.get_marker() != "None"]
        found[label.get_text()] = [ratio for ratio in ratios if low < ratio < high]
    assert found == {"wins (1,000)": [50], "loses (1,000)": [0.5, 0.1]}


def test_samples_disagree_if_one_mean_of_many_is_shifted():
    first, second = np.random.default_rng(0).normal(size=(2, 4, 500, 20))
    largest, allowed = sampling.disagreement(first, second)
    assert largest < allowed
    largest, allowed = sampling.disagreement(first, second + 0.3 * np.eye(20)[-1])
    assert largest > allowed


@pytest.mark.parametrize(("mean", "sd", "agrees"), [(0, 1, True), (0.2, 1, False), (0, 1.2, False)])
def test_a_sample_is_held_to_the_references_means_and_spreads(mean, sd, agrees):
    draws = np.random.default_rng(0).normal(size=(4, 500, 2))
    means, sds = np.array([0, mean]), np.array([1, sd])
    largest, allowed = sampling.disagreement_with_reference(draws, means, sds)
    assert (largest < allowed) == agrees
