"""Compiled functions run on a `distributed` cluster, here one of two processes on loopback."""

from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special
import scipy.stats
import xarray as xr
from distributed import Client, LocalCluster

import scalarscan as ss
from tests.helpers import close, examples

pytestmark = [pytest.mark.workers, pytest.mark.usefixtures("cluster")]

X = np.random.default_rng(0).uniform(0.5, 9, (40, 30))


@pytest.fixture(scope="module")
def cluster():
    # Without a dashboard the scheduler still serves HTTP, on a port that may be taken.
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=quiet,
        ) as local,
        Client(local) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def manual(request):
    """What the examples in docs/dask.md define."""
    page = request.config.rootpath / "docs" / "dask.md"
    names = {"__name__": "manual"}  # Not "__main__": the cluster is the fixture's.
    exec("\n".join(examples(page)), names)
    return SimpleNamespace(**names)


def test_map_blocks(manual):
    k = np.linspace(1, 9, 40_000)
    results = da.compute(manual.with_dask, manual.with_xarray.data)
    close(results, [scipy.special.gammaincc(k, k / 2)] * 2, rtol=1e-12)


def test_apply_ufunc_with_a_loop_along_an_axis(manual):
    x = pt.dmatrix("x")
    function = pytensor.function([x], ss.cumsum(ss.converge(lambda s: (s + x / s) / 2, 1.0)))
    result = xr.apply_ufunc(
        manual.on_blocks(function),
        xr.DataArray(X, dims=["time", "site"]).chunk(site=10),
        input_core_dims=[["time"]],
        output_core_dims=[["time"]],
        dask="parallelized",
        output_dtypes=[float],
    )
    close(result.values, np.sqrt(X).cumsum(0).T)


def test_a_sharded_log_likelihood(manual, cluster):
    manual.main(cluster)
    times, is_censored = X.ravel(), X.ravel() > 6
    data = [da.from_array(array, chunks=250).persist() for array in (times, is_censored)]

    def expected(theta):
        gamma = scipy.stats.gamma(np.exp(theta[0]), scale=np.exp(-theta[1]))
        return np.where(is_censored, gamma.logsf(times), gamma.logpdf(times)).sum()

    for theta in np.log([[2.0, 1.5], [4.0, 0.5]]):
        logp, gradient = manual.logp_and_gradient(theta, *data)
        close(logp, expected(theta), rtol=1e-12)
        slopes = [(expected(theta + h) - expected(theta - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
        close(gradient, slopes, rtol=1e-7)
