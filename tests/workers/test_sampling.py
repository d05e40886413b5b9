"""Chains in other processes and threads draw what they draw one after another."""

import os
import subprocess
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.workers

# A script, so that it forks a process that the tests have not filled with other threads.
SCRIPT = """
import sys
import numpy as np, pymc as pm, scalarscan as ss

def sample(threads=1, **options):
    trace = pm.sample(
        30, tune=30, chains=2, random_seed=1, quiet=True, compute_convergence_checks=False,
        compile_kwargs={"mode": ss.mode("cpu", threads=threads)}, **options
    )
    return trace.posterior["k"].values

if __name__ == "__main__":
    ss.enable()
    times = np.random.default_rng(0).gamma(3, size=6000)
    with pm.Model():
        k = pm.LogNormal("k")
        rate = ss.converge(lambda s: (s + k / s) / 2, 1.0) / np.sqrt(3)
        pm.Censored("y", pm.Gamma.dist(k, rate), None, 3, observed=np.minimum(times, 3))
        pm.Potential("smooth", -ss.linear_recurrence(0.5, k * np.ones(3))[-1])
        draws = {"pymc": sample(nuts_sampler="pymc", cores=1)}
        for method in ("fork", "spawn", "forkserver"):
            draws[method] = sample(nuts_sampler="pymc", cores=2, mp_ctx=method)
        draws["fork, kernel threads"] = sample(2, nuts_sampler="pymc", cores=2, mp_ctx="fork")
        draws["nutpie"] = sample(nuts_sampler="nutpie", cores=1)
        draws["threads"] = sample(nuts_sampler="nutpie", cores=2)
        draws["threads, kernel threads"] = sample(2, nuts_sampler="nutpie", cores=2)
    np.savez(sys.argv[1], **draws)
"""


@pytest.fixture(scope="module")
def draws(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")
    (folder / "sample.py").write_text(SCRIPT)
    command = [sys.executable, folder / "sample.py", folder / "draws.npz"]
    environment = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    subprocess.run(command, check=True, env=environment, timeout=900)
    return np.load(folder / "draws.npz")


@pytest.mark.parametrize(
    ("parallel", "serial"),
    [
        *((name, "pymc") for name in ("fork", "spawn", "forkserver", "fork, kernel threads")),
        *((name, "nutpie") for name in ("threads", "threads, kernel threads")),
    ],
)
def test_parallel_chains_equal_serial_ones(draws, parallel, serial):
    np.testing.assert_array_equal(draws[parallel], draws[serial])
    assert abs(np.median(draws[parallel]) - 3) < 0.3
    assert len(np.unique(draws[parallel])) > 10
