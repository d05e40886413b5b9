"""`root` on 10,000 hard problems whose roots and poles are known in closed form.

Each is ``g((x - offset) / scale, a) = 0``, for one of the families `g` below.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import mpmath
import numpy as np
import pytensor.tensor as pt
import pytest

import scalarscan as ss
from tests.helpers import mode_for, run

pytestmark = pytest.mark.float64

N_PROBLEMS, EPS = 10_000, np.finfo(float).eps
mp = mpmath.mp.clone()
mp.dps = 40


@dataclass
class Family:
    """`m` is a module of functions, and `a` lies between 0.1 and 10."""

    g: Callable
    roots: Callable = lambda a: []
    #: Where the sign changes at a pole.
    poles: tuple = ()
    #: The ends of brackets and the starts are drawn from these, or from between them.
    landmarks: tuple = (-1000, -30, -3, 0, 3, 30, 1000)
    period: object = None

    def nearby(self, points, d):
        if self.period is None:
            return points
        below = [p + mp.floor((d - p) / self.period) * self.period for p in points]
        return [*below, *(p + self.period for p in below)]


FAMILIES = {
    "tan": Family(
        lambda m, d, a: m.tan(d) - a,
        lambda a: [mp.atan(a)],
        (mp.pi / 2,),
        (-np.pi / 2, 0, np.pi / 2, 3),
        mp.pi,
    ),
    "log": Family(lambda m, d, a: m.log(d) - a, lambda a: [mp.exp(a)], (), (0, 1e-12, 1, 1e5)),
    "wall": Family(lambda m, d, a: m.exp(d) - a, lambda a: [mp.log(a)]),
    "sigmoid": Family(lambda m, d, a: m.tanh(d) - a / 11, lambda a: [mp.atanh(a / 11)]),
    "slow sigmoid": Family(lambda m, d, a: m.arctan(d - a), lambda a: [a]),
    "two poles": Family(lambda m, d, a: a / (d - 1) - a / d, poles=(0, 1), landmarks=(-1, 0, 1, 3)),
    "pole and root": Family(lambda m, d, a: 1 / d - a, lambda a: [1 / a], (0,)),
    "even pole": Family(lambda m, d, a: 1 / d**2 - a, lambda a: [a**-0.5, -(a**-0.5)]),
    "pole on a slope": Family(lambda m, d, a: d + a / d, poles=(0,)),
    "one tail": Family(lambda m, d, a: (d - a) * m.exp(-d), lambda a: [a]),
    "two tails": Family(lambda m, d, a: a * d * m.exp(-(d**2)), lambda a: [0]),
    "only a tail": Family(lambda m, d, a: a * m.exp(-d)),
    "saturating": Family(lambda m, d, a: a * m.erf(d) - a),
    "trough": Family(lambda m, d, a: m.exp(-d - 900) + a * m.exp(d - 900)),
    "minimum": Family(lambda m, d, a: d**2 + a),
    "double": Family(lambda m, d, a: a * d**2, lambda a: [0]),
    "triple": Family(lambda m, d, a: (d - a) ** 3, lambda a: [a]),
    "ninth power": Family(lambda m, d, a: a * d**9, lambda a: [0]),
    "cusp": Family(lambda m, d, a: m.sign(d - a) * m.sqrt(abs(d - a)), lambda a: [a]),
}
mp.arctan = mp.atan


@cache
def problems(seed=0):
    rng, n = np.random.default_rng(seed), N_PROBLEMS
    family = np.arange(n) % len(FAMILIES)
    offset = rng.choice([0, -1, 1, 1], n) * 10 ** rng.uniform(-2, 12, n)
    scale = 2.0 ** rng.integers(-4, 10, n)

    def position():
        marks = [list(FAMILIES.values())[k].landmarks for k in family]
        first, second = np.array([rng.choice(each, 2) for each in marks]).T
        return offset + scale * (first + (second - first) * rng.random(n) * (rng.random(n) < 0.5))

    lo, hi = np.sort([position(), position()], axis=0)
    return {
        "family": family,
        "a": 10 ** rng.uniform(-1, 1, n),
        "offset": offset,
        "scale": scale,
        "lo": lo,
        "hi": hi,
        "x0": np.choose(
            rng.integers(4, size=n), [lo, hi, lo + (hi - lo) * rng.random(n), position()]
        ),
        "rtol": rng.choice([4 * EPS, 4 * EPS, 0, 1e-12, 1e-8, 1e-3], n),
        "atol": rng.choice([0, 0, 1e-12, 1e-8, 1e-2], n),
    }


def solve(given, bracketed, mode=None):
    p = {name: pt.vector(name, dtype=array.dtype) for name, array in given.items()}

    def f(x):
        d, value = (x - p["offset"]) / p["scale"], np.nan
        for k, family in enumerate(FAMILIES.values()):
            value = pt.switch(pt.eq(p["family"], k), family.g(pt, d, p["a"]), value)
        return value

    bracket = (p["lo"], p["hi"]) if bracketed else None
    x = ss.root(f, p["x0"], bracket=bracket, rtol=p["rtol"], atol=p["atol"])
    return run(x, dict(zip(p.values(), given.values(), strict=True)), mode)


def verdict(problem, x, bracketed):
    family = list(FAMILIES.values())[problem["family"]]
    a, offset, scale = (mp.mpf(problem[name]) for name in ("a", "offset", "scale"))
    d, lo, hi = ((mp.mpf(at) - offset) / scale for at in (x, problem["lo"], problem["hi"]))
    if not np.isnan(x):
        # No float need be nearer than their spacing, and `g` itself is rounded.
        allowed = (problem["atol"] + max(problem["rtol"], EPS) * abs(x)) / scale
        allowed += 32 * EPS * (1 + abs(d))
        is_near = any(abs(d - root) <= allowed for root in family.nearby(family.roots(a), d))
        return "root" if is_near and (lo <= d <= hi or not bracketed) else "false"
    try:
        changes_sign = family.g(mp, lo, a) * family.g(mp, hi, a) < 0
    except (ZeroDivisionError, TypeError):  # An end is a pole, or outside the domain.
        changes_sign = False
    has_root, has_pole = (
        any(lo <= point <= hi for point in family.nearby(points, lo))
        for points in (family.roots(a), family.poles)
    )
    if not (bracketed and changes_sign and has_root):
        return "exhausted"
    return "ended at a pole" if has_pole else "missed"


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("bracketed", [True, False])
def test_no_false_root_and_no_bracketed_root_is_missed(bracketed, target):
    given = problems()
    results = solve(given, bracketed, mode_for(target))
    rows = [dict(zip(given, values, strict=True)) for values in zip(*given.values(), strict=True)]
    verdicts = [verdict(row, x, bracketed) for row, x in zip(rows, results, strict=True)]
    tally = Counter(verdicts)
    print(tally)
    wrong = [
        (found, list(FAMILIES)[row["family"]], x, row)
        for found, row, x in zip(verdicts, rows, results, strict=True)
        if found in ("false", "missed")
    ]
    assert wrong[:5] == []
    assert tally["root"] > N_PROBLEMS / 5
