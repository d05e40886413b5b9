"""Bad input is refused while the graph is built, with its cause and its remedy."""

import math
from collections import namedtuple

import numpy as np
import pytensor.tensor as pt
import pytest
import scipy.special
from pytensor.compile.builders import OpFromGraph
from pytensor.raise_op import Assert
from pytensor.xtensor.type import xtensor

import scalarscan as ss

x, table = pt.dvectors("x", "table")
three = pt.vector("three", shape=(3,))
named = xtensor("named", dims=("row",), shape=(None,))
Pair = namedtuple("Pair", "a b")
own_gradient = OpFromGraph([a := pt.dscalar()], [a * a], pullback=lambda i, o, g: g)


def fori(body, init=x):
    return lambda: ss.fori_loop(0, 3, body, init)


def until(cond, **options):
    return lambda: ss.while_loop(cond, lambda s: s / 2, x, **options)


TYPE_ERRORS = [
    (fori(lambda i, s: (s, s)), r"`body` of fori_loop.*state should be a single value.*tuple of 2"),
    (fori(lambda i, s: s[0], (x, x)), r"should be a tuple of 2 but is a single value"),
    (fori(lambda i, s: (s.a, s.b), Pair(x, x)), r"a Pair with 'a', 'b' but is a tuple of 2"),
    (fori(lambda i, s: ({"b": 1},), ({"a": x},)), r"state\[0\] should be a dict with 'a'"),
    (fori(lambda i, s: [s[0], s[1]], (x, x)), r"tuple of 2 but is a list of 2"),
    (fori(lambda i, s: s, [x, x]), r"list of tensors. A list is one array: use a tuple"),
    (fori(lambda i, s: s[0], [0, 1]), r"`init` of fori_loop, which is a list. A list is one array"),
    (lambda: ss.fold(lambda s, e: s + e[0], 0, [[1], [2]]), r"`xs` of fold, which is a list"),
    (fori(lambda i, s: np.eye(2) @ s), r"with `@`. A body sees one element.*elementwise=False"),
    (fori(lambda i, s: np.eye(2) @ (s * x)), r"multiplies vectors or matrices.*sees one element"),
    (fori(lambda i, s: scipy.special.erf(s)), r"to NumPy or SciPy.*A body sees.*pt\.erf"),
    (fori(lambda i, s: np.dot(np.eye(2), s)), r"NumPy array of tensors"),
    (fori(lambda i, s: s, named), r"`init` of fori_loop has named dimensions.*`\.values`"),
    (fori(lambda i, s: s * named), r"`body` of fori_loop has named dimensions.*`\.values`"),
    (fori(lambda i, s: s * pt.exp(named)), r"with named dimensions.*`\.values`"),
    (lambda: ss.special.gammainc(1, named), r"argument 2 .* named dimensions.*`\.values`"),
    (fori(lambda i, s: s, 10**20), r"more than 64 bits. Write it as a float"),
    (lambda: ss.root(pt.sin, x, bracket=(None, 1)), r"is None. For no bound, use -np\.inf"),
    (lambda: ss.root(pt.sin, x, bracket=np.ones(3)), r"must be a pair"),
    (fori(lambda i, s: [*s], [0, 1]), r"use a tuple"),
    (fori(lambda i, s: None), r"got None. Is a `return` missing"),
    (fori(lambda i, s: s, ()), r"`init` of fori_loop has no values"),
    (fori(lambda i, s: s - s.mean()), r"reduces an array.*one element at a time.*before or after"),
    (fori(lambda i, s: (s * x).max()), r"reduces an array"),
    (fori(lambda i, s: s / s.size), r"not an elementwise operation"),
    (fori(lambda i, s: s[0]), r"indexes a scalar"),
    (fori(lambda i, s: s.sum(axis=1)), r"indexes a scalar, or uses its axes"),
    (fori(lambda i, s: (s * table)[i]), r"indexes an array.*that all elements share"),
    (fori(lambda i, s: pt.stack([s, -s])[i]), r"indexes an array"),
    (fori(lambda i, s: table[:i].sum()), r"reduces an array"),
    (fori(lambda i, s: s + table[i:]), r"not an elementwise operation"),
    (fori(lambda i, s: table[s > x]), r"indexes an array"),
    (fori(lambda i, s: Assert()(s, s > x)), r"Pass `condition.all\(\)` to a check"),
    (fori(lambda i, s: table[s]), r"an index that is not an integer.*astype"),
    (fori(lambda i, s: table[s * x]), r"an index that is not an integer.*astype"),
    (fori(lambda i, s: (s * x)[:, None]), r"not an elementwise operation"),
    (fori(lambda i, s: ss.cond(s > 0, lambda: s.sum(), lambda: s)), r"reduces an array"),
    (fori(lambda i, s: own_gradient(s)), r"Use ss.custom_derivative"),
    (fori(lambda i, s: s if s > 0 else -s), r"truth of a symbolic value.*ss.cond"),
    (fori(lambda i, s: max(s, 0)), r"pt.maximum"),
    (fori(lambda i, s: math.exp(s)), r"as a Python number.*pytensor.tensor function"),
    (fori(lambda i, s: np.where(s > 0, s, 0)), r"pt\.where for np\.where"),
    (fori(lambda i, s: sum(range(i))), r"nested ss.fori_loop"),
    (fori(lambda i, s: s == 0, False), r"Python value False as state.*pt.eq"),
    (fori(lambda i, s: s, pt.zvector()), r"complex128.*real and imaginary parts"),
    (fori(lambda i, s: s, 1j), r"complex128"),
    (fori(lambda i, s: abs(s * 1j)), r"real and imaginary parts"),
    (fori(lambda i, s: s, pt.vector(dtype="float16")), r"Cast it to float32"),
    (fori(lambda i, s: s + np.arange(3.0)[i]), r"NumPy array with a tensor.*pt.as_tensor"),
    (fori(lambda i, s: s * (s != 1)), r"mixes a Python bool"),
    (fori(lambda s: s), r"called with 2 arguments, but takes \(s\)"),
    (fori(x), r"`body` of fori_loop must be a function"),
    (lambda: ss.fori_loop(0, 2.5, lambda i, s: s, x), r"`upper` of fori_loop must be an integer"),
    (until(lambda s: s != 0), r"`cond` of while_loop is the Python value True.*pt.neq"),
    (until(lambda s: (s != 0) & (s > 1)), r"mixes a Python bool.*pt.neq"),
    (until(lambda s: s), r"must be a boolean tensor, got float64"),
    (until(lambda s: (s > 1).any()), r"`cond` of while_loop reduces an array"),
    (until(lambda s: s > 1 and s < 5), r"&, \| and ~"),
    (until(lambda s: s > 1, max_steps=1e3), r"Write 1_000 for 1e3"),
    (until(lambda s: s > 1, max_steps=None), r"sys\.maxsize"),
    (lambda: ss.cond(x == 0, lambda: x, lambda: x), r"`pred` of cond is the Python value False"),
    (lambda: ss.cond(x, lambda: x, lambda: x), r"must be a boolean tensor"),
    (lambda: ss.cond(x > 0, x, -x), r"`if_true` of cond must be a function.*lambda"),
    (lambda: ss.cond(x > 0, lambda: x, lambda: (x, x)), r"`if_false` of cond changes the struct"),
    (lambda: ss.converge(lambda s: s, (x, x), watch=lambda s: s), r"returns 2 values"),
    (lambda: ss.custom_derivative(pt.exp, None, None)(x), r"2 partial derivatives.*1 arguments"),
    (lambda: ss.custom_derivative(pt.exp, lambda y, x: (y, y))(x), r"`partials\[0\]`"),
    (lambda: ss.root(pt.sin, x, bracket=3), r"must be a pair"),
    (lambda: ss.root(pt.sin, x, max_steps=2.5), r"`max_steps` of root must be an integer"),
    (lambda: ss.root(lambda x: x > 0, x), r"`f` of root must return a float"),
    (lambda: ss.special.gammainc(1j, x), r"complex128"),
    (lambda: ss.explain(x), r"what pytensor.function returns"),
]
VALUE_ERRORS = [
    (until(lambda s: s > 1, on_max_steps="warn"), r"one of \('nan', 'raise', 'last'\)"),
    (until(lambda s: s > 1, max_steps=-1), r"cannot be negative"),
    (lambda: ss.converge(pt.cos, x, rtol=-1.0), r"`rtol` of converge must be zero or positive"),
    (until(lambda s: s > 1, max_steps=10**20), r"`max_steps` .* largest count, 2\*\*63 - 1"),
    (lambda: ss.fori_loop(0, 2**63, lambda i, s: s, x), r"`upper` .* largest count"),
    (fori(lambda i, s: s + three, np.ones(4)), r"`init` .* \(4,\); .*`body`.*`three`.* \(3,\)"),
    (lambda: ss.root(lambda r: r - three, np.ones(4)), r"`x0` of root .* \(4,\); .*`f`.* \(3,\)"),
    (lambda: ss.special.betainc(three, 1, np.ones(4)), r"argument 1 .*\(3,\); argument 3 .*\(4,\)"),
    (lambda: ss.fold(pt.add, three, np.ones((4, 5))), r"`xs` .* \(4, 5\); .*`init`.* \(3,\)"),
    (lambda: ss.mode("gpu"), r"Choose 'cpu', 'cuda' or 'scan'"),
]


@pytest.mark.parametrize(("build", "message"), TYPE_ERRORS)
def test_type_errors(build, message):
    with pytest.raises(TypeError, match=message):
        build()


@pytest.mark.parametrize(("build", "message"), VALUE_ERRORS)
def test_value_errors(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_other_errors_of_a_body_pass_unchanged_and_leave_no_trace():
    with pytest.raises(ZeroDivisionError):
        ss.fori_loop(0, 3, lambda i, s: 1 / 0, x)
    constant = pt.constant(2.0, dtype="float64")
    y = ss.fori_loop(0, 3, lambda i, s: s * constant, pt.fvector())
    assert y.dtype == "float64"
