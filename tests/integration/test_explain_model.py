"""`explain` of a PyMC model, which rewrites it but compiles nothing."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from scalarscan.kernel.op import KernelOp
from scalarscan.report import terms
from tests.helpers import kernels

pm = pytest.importorskip("pymc")
pytestmark = pytest.mark.float64

ROWS = 2000
X = np.random.default_rng(0).normal(size=ROWS)
GROUP, Y = np.arange(ROWS) % 7, np.arange(ROWS) % 2


def explained(describe):
    with ss.enable(), pm.Model() as model, pytensor.config.change_flags(mode="NUMBA"):
        describe(pm.Normal("a"))
        return ss.explain(model)


def logistic(logit, observed=Y, name="y"):
    return pm.Bernoulli(name, logit_p=logit, observed=observed)


def wide(a, columns):
    return np.sin(np.outer(X, np.arange(columns))) @ pm.Normal("b", a, shape=columns)


def repeated(a, columns):
    visits = pm.Data("visits", np.c_[X, -X], shape=(None, columns))
    pm.Categorical("y", logit_p=visits * (a * X)[:, None], observed=Y)


def bumps(a):
    heights, centres = pm.Normal("heights", a, shape=12), pm.Normal("centres", shape=12)
    return (heights * pt.exp(-((X[:, None] - centres) ** 2))).sum(1)


def steps(step, size):
    def describe(a):
        xs, start = pt.as_tensor(X), a + np.arange(size)
        pm.Potential("y", pytensor.scan(step, xs, start, return_updates=False)[-1])

    return describe


CASES = {
    "look-up": (lambda a: logistic(a * X + pm.Normal("u", shape=7)[GROUP]), "in a kernel"),
    "merged": (
        lambda a: logistic(pm.Normal("u", a, shape=7)[GROUP]),
        "in a kernel",
        "merged, which leaves 14",
    ),
    "short loop": (
        lambda a: pm.Censored("y", pm.Gamma.dist(pt.exp(a), 1), None, 2, observed=[1, 2]),
        "in a kernel",
    ),
    "few rows": (lambda a: logistic(a * X[:20], Y[:20]), "not in a kernel", "too few rows"),
    "cheap": (lambda a: pm.Potential("y", -((X - a) ** 2)), "not in a kernel", "so little arith"),
    "constant": (lambda a: pm.Normal("y", observed=X), "a constant, which needs no kernel"),
    "product": (lambda a: logistic(wide(a, 50)), "partly in a kernel", "BLAS"),
    "foreign": (
        lambda a: logistic(pt.cumsum(a * X)),
        "partly in",
        "no kernel form: Cum",
    ),
    "integers": (
        lambda a: logistic(a * (pm.Data("p", GROUP) // pm.Data("q", Y + 1))),
        "not in a kernel",
        "//, % and ** of integers",
    ),
    "cells": (
        lambda a: pm.Potential(
            "y", pt.logsumexp(pt.sin(X[:, None, None] * pm.Normal("b", shape=(5, 5))), (1, 2))
        ),
        "partly in",
        "each row has 25 entries",
    ),
    "long axis": (
        lambda a: pm.Categorical("y", logit_p=X[:, None] * pm.Normal("b", shape=30), observed=Y),
        "not in a kernel",
        "on shape (2000, 30)",
    ),
    "a wide sum beside a kernel": (
        lambda a: logistic(bumps(a)),
        "partly in",
        "on shape (2000, 12)",
    ),
    "sum of each row": (
        lambda a: pm.Potential("y", pt.sin(a * np.outer(X, np.arange(40))).sum(1) ** 2),
        "partly in",
        "so little arith",
    ),
    "unknown columns": (lambda a: repeated(a, None), "not in a kernel", "shape=(None, 4)"),
    "declared columns": (lambda a: repeated(a, 2), "in a kernel"),
    "batched product": (
        lambda a: logistic(
            (pm.Data("w", np.ones((ROWS, 20, 12))) @ pm.Normal("b", a, shape=12))[:, 0]
        ),
        "partly in",
        "BLAS",
    ),
    "unrolled": (steps(lambda x, s: pt.outer(s, s) @ s + x, 2), "in "),
    "whole arrays": (steps(lambda x, s: pt.outer(s, s) @ s + x, 40), "in "),
    "scan": (
        steps(lambda x, s: pt.sort(s * x), 2),
        "not in a",
        "runs a scan: its step applies `So",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict_and_its_only_reason(case):
    describe, verdict, *reasons = CASES[case]
    first, *rest = explained(describe).splitlines()
    assert first.startswith(f"y: {verdict}")
    assert len(rest) == len(reasons) and all(map(str.__contains__, rest, reasons)), rest


def test_a_sum_over_all_rows_makes_a_second_pass():
    assert "second pass" in explained(lambda a: logistic(pt.exp(a * X) - pt.exp(a * X).mean()))


def test_variables_that_share_a_parameter_are_told_apart():
    def describe(a):
        u, visit = pm.Normal("u", a, shape=300), np.arange(ROWS) % 300
        logistic(u[visit] * X, name="visits")
        logistic(u[visit[:900]] + wide(a, 50)[:900], Y[:900], "surveys")
        pm.Potential("penalty", -(u[:5] ** 2))

    assert [line for line in explained(describe).splitlines() if line[0] != " "] == [
        "visits: in a kernel",
        "surveys: partly in a kernel",
        "penalty: not in a kernel",
    ]


def test_what_keeps_a_whole_model_out_of_kernels():
    with pm.Model() as model:
        a = pm.Normal("a")
        assert "no observed variable" in ss.explain(model)
        logistic(a * X)
    assert "not in a kernel\n  ss.enable() is off" in ss.explain(model)
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        assert "not your default mode" in ss.explain(model)


@pytest.mark.parametrize("check_bounds", [True, False])
def test_it_sees_the_kernels_that_the_sampler_gets(check_bounds, monkeypatch):
    seen = []

    def record(fgraph):
        seen.extend(node for node in fgraph.toposort() if isinstance(node.op, KernelOp))
        return worth_kernels(fgraph)

    worth_kernels = terms.worth_kernels
    monkeypatch.setattr(terms, "worth_kernels", record)
    with ss.enable(), pm.Model(check_bounds=check_bounds) as model:
        model.add_coord("level", range(7))
        u = pm.Normal("u", pm.Poisson("n", 3), dims="level")
        logistic(u[pm.Data("group", GROUP)] * X, pm.Data("seen", Y))
        assert ss.explain(model).startswith("y: in a kernel")
        sampled = model.logp_dlogp_function(ravel_inputs=True, mode="NUMBA")._pytensor_function
    over_rows = [node for node in kernels(sampled) if not all(node.op.kernel.access.pattern)]
    assert [sorted(n.op.sources) for n in seen] == [sorted(n.op.sources) for n in over_rows]


def test_a_model_with_no_gradient_is_explained_without_it():
    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def black_box(a):
        return a

    lines = explained(lambda a: logistic(black_box(a) * X)).splitlines()
    assert lines[0] == "y: in a kernel"
    assert "no gradient" in lines[-1]
