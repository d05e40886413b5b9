"""A model's log-density and gradient are one pass over its rows, and mean what PyMC's mean."""

import pickle
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import clone_replace
from scipy import special, stats

import scalarscan as ss
from benchmarks import whole_models
from tests.helpers import close
from tests.rows.helpers import INTERPRETER, all_close, function_of, mode_of, passes, with_gradients

pm = pytest.importorskip("pymc")
rewrite_pregrad = pytest.importorskip("pymc.pytensorf").rewrite_pregrad
pytestmark = pytest.mark.float64

SIZE = 20_000


def log_density(model, mode=INTERPRETER, *, enable=True):
    """A function of the value and the gradients, built as a sampler's is."""
    with ss.enable() if enable else nullcontext():
        logp = rewrite_pregrad(clone_replace(model.logp()))
        outputs = with_gradients(logp, model.value_vars)
    mode = mode.including("local_check_parameter_to_ninf_switch")
    return function_of(model.value_vars, outputs, mode, enable=enable)


def compared_with_pymc(model, point, mode=INTERPRETER):
    ours, theirs = log_density(model, mode), log_density(model, enable=False)
    assert not passes(theirs)
    all_close(ours(*point), theirs(*point))
    return ours


def a_point(model, rng):
    lengths = {"b": 2, "u": 100, "v": 10}  # With `dims`, these are not static.
    return [rng.normal(0, 0.5, lengths.get(x.name, x.type.shape)) for x in model.value_vars]


def computed_with_length(function, size):
    nodes = (node for node in function.maker.fgraph.apply_nodes if not node.op.view_map)
    return [x for node in nodes for x in node.outputs if size in getattr(x.type, "shape", ())]


def passes_that_sum(function):
    return [x for x in passes(function) if any(w.is_sum for w in x.op.kernel.access.writes)]


@pytest.mark.parametrize("name", [*whole_models.LIKELIHOODS, "mixture"])
def test_constant_data_is_one_pass_with_no_temporary(name):
    is_mixture = name == "mixture"
    model, _ = whole_models.mixture(SIZE) if is_mixture else whole_models.regression(name, SIZE)
    [kernel] = passes_that_sum(function := log_density(model))
    assert all(write.is_sum for write in kernel.op.kernel.access.writes)
    assert computed_with_length(function, SIZE) == []


@pytest.mark.parametrize("name", ["counts", "ordered"])
def test_constant_data_gives_pymcs_results(name, rng):
    model, _ = whole_models.regression(name, 257)
    assert passes(compared_with_pymc(model, a_point(model, rng)))


@pytest.mark.parametrize("name", [x for x in whole_models.LIKELIHOODS if x != "normal"])
def test_data_with_dims_is_one_pass_between_two_products(name, rng):
    """`dims` hide the number of covariates, so the gradient of their product needs a column."""
    model, _ = whole_models.regression(name, 23, is_mutable=True)
    [kernel] = passes_that_sum(compared_with_pymc(model, a_point(model, rng)))
    assert sum(not write.is_sum for write in kernel.op.kernel.access.writes) <= 1


@pytest.mark.parametrize(("name", "is_mutable"), [("normal", True), ("ordered", False)])
def test_the_gpu_takes_a_regression_in_one_pass(cupy, name, is_mutable, rng):
    """A Normal regression on `pm.Data` has too little arithmetic for the CPU's kernels."""
    model, _ = whole_models.regression(name, 300, is_mutable=is_mutable)
    function = compared_with_pymc(model, a_point(model, rng), ss.mode("cuda"))
    [kernel] = (x for x in passes(function) if x.op.kernel.access.has_tables)
    assert len(kernel.op.kernel.access.scatters) == 2
    assert sum(not write.is_sum for write in kernel.op.kernel.access.writes) <= is_mutable
    assert computed_with_length(function, 300) == []


def test_a_mixture_of_data_is_one_pass(rng):
    with pm.Model() as model:
        y = pm.Data("y_data", rng.normal(size=23))
        w, mu = pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", [-3, 0, 3])
        pm.NormalMixture("y", w, mu, pm.HalfNormal("sigma", shape=3), observed=y)
    [kernel] = passes(compared_with_pymc(model, a_point(model, rng)))
    assert all(write.is_sum for write in kernel.op.kernel.access.writes)


@cache
def logistic(target):
    with pm.Model() as model:
        x, group = pm.Data("x", np.zeros((1, 2))), pm.Data("group", [0])
        eta = x @ pm.Flat("b", shape=2) + pm.Flat("u", shape=5)[group]
        pm.Bernoulli("y", logit_p=eta, observed=pm.Data("seen", [0]), shape=group.shape)
    return model, log_density(model, mode_of(target))


def set_and_expect(model, x, group, y, b, u):
    pm.set_data({"x": x, "group": group, "seen": y}, model)
    eta, sign = x @ b + u[group], 2 * y - 1
    slopes = sign * special.expit(-sign * eta)
    return special.log_expit(sign * eta).sum(), slopes @ x, np.bincount(group % 5, slopes, 5)


def test_data_is_one_pass_with_no_temporary(target):
    _, function = logistic(target)
    [kernel] = passes(function)
    assert all(write.is_sum for write in kernel.op.kernel.access.writes)
    assert computed_with_length(function, None) == []


@pytest.mark.parametrize("size", [0, 1, 255, 256, 257, 3000])
def test_set_data_with_other_indices_and_lengths(target, size, rng):
    (model, function), point = logistic(target), (rng.normal(size=2), rng.normal(size=5))
    data = rng.normal(size=(size, 2)), rng.integers(-5, 5, size), rng.integers(2, size=size)
    expected = set_and_expect(model, *data, *point)
    all_close(function(*point), expected)


@pytest.mark.parametrize(
    "shapes", [{"x": (9, 2)}, {"x": (8, 3)}, {"x": (8, 1)}, {"group": 9}, {"seen": 7}], ids=str
)
def test_data_that_does_not_fit_is_refused(target, shapes):
    model, function = logistic(target)
    shapes = {"x": (8, 2), "group": 8, "seen": 8} | shapes
    pm.set_data({name: np.zeros(shape, model[name].dtype) for name, shape in shapes.items()}, model)
    with pytest.raises(ValueError, match="match"):
        function(np.ones(2), np.ones(5))


@pytest.mark.parametrize("y", [0, 1])
@pytest.mark.parametrize("logit", [-800, -40, 40, 800])
def test_tails_are_stable(target, logit, y):
    (model, function), point = logistic(target), (np.zeros(2), np.full(5, float(logit)))
    data = np.ones((20, 2)), np.arange(20) % 5, np.full(20, y)
    expected = set_and_expect(model, *data, *point)
    for got, value in zip(function(*point), expected, strict=True):
        close(got, value, rtol=1e-12)


def test_a_compiled_function_can_be_pickled(target, rng):
    (model, function), point = logistic(target), (rng.normal(size=2), rng.normal(size=5))
    data = rng.normal(size=(40, 2)), rng.integers(5, size=40), rng.integers(2, size=40)
    expected = set_and_expect(model, *data, *point)
    copy = pickle.loads(pickle.dumps(function))
    assert len(passes(copy)) == 1
    all_close(copy(*point), expected)


@cache
def with_a_scale_for_each_row(target):
    with pm.Model() as model:
        scales, y, z = (pm.Data(name, np.ones(9)) for name in ("scales", "seen", "other"))
        pm.Gamma("y", 3, pm.Flat("rate") * scales, observed=y)
        pm.Logistic("z", 0, pm.Flat("spread") + pt.exp(scales), observed=z)
    return model, log_density(model, mode_of(target)), log_density(model, enable=False)


@pytest.mark.parametrize("target", ["interpreter", "cuda-on-host", "cuda"], indirect=True)
@pytest.mark.parametrize("name", ["scales", "seen"])
@pytest.mark.parametrize("value", [0.5, 0, -1, np.nan])
@pytest.mark.parametrize("spread", [0.5, -2])
def test_an_invalid_parameter_or_value_in_one_row_has_pymcs_effect(target, name, value, spread):
    model, ours, theirs = with_a_scale_for_each_row(target)
    for each in ("scales", "seen"):
        model[each].set_value(np.where((np.arange(9) == 4) & (each == name), value, 1.0))
    assert passes(ours)
    with np.errstate(all="ignore"):
        results = ours(2.0, spread)
        all_close(results, theirs(2.0, spread))
    if name == "scales" and not value > 0:
        assert results[0] == -np.inf


def test_equal_rows_are_computed_once_and_counted(target, rng):
    x, group, y = rng.choice([-1.0, 0.5], 5000), rng.integers(7, size=5000), rng.poisson(1, 5000)
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Flat("b") * x + pm.Flat("u", shape=7)[group]), observed=y)
    function, b, u = log_density(model, mode_of(target)), 0.3, rng.normal(size=7)
    [kernel] = passes(function)
    n_distinct = len({*zip(x, group, y, strict=True)})
    assert max(n for var in kernel.inputs for n in getattr(var.type, "shape", ())) == n_distinct
    mean = np.exp(b * x + u[group])
    expected = stats.poisson.logpmf(y, mean).sum(), (y - mean) @ x, np.bincount(group, y - mean)
    all_close(function(b, u), expected)
