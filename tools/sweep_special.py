"""Compare the special functions with ball arithmetic at extreme arguments, to second order.

Usage: ``python tools/sweep_special.py --seed S --cache DIR [FAMILY ...]``. It needs python-flint.
The exact values are kept in DIR, so that another version of scalarscan can be scored on them.

Every derivative is taken in both orders, and is judged relative to its own size. Exact values are
central differences, and a point is kept only if two precisions agree on them.
"""

import argparse
import functools
import itertools
import json
import math
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from flint import arb, ctx
from make_reference import Regions, beta_front, gamma_front, newton, step
from scipy import special

import scalarscan as ss

#: A value under (), and its derivatives under the sorted indices of their arguments.
type Jet = dict[tuple[int, ...], arb]

PRECISIONS = (256, 384, 768, 1536, 2304)
MAX_TERMS = 30_000
#: Exact results outside this range of sizes are not judged.
RANGE = 1e-280, 1e280
#: The relative error that counts as wrong, for values and for first and second derivatives.
BOUNDS = 1e-9, 1e-6, 1e-6


def keys(count: int) -> list[tuple[int, ...]]:
    return [key for order in range(3) for key in itertools.product(range(count), repeat=order)]


def jets(f: Callable[..., Sequence[arb]], point: Sequence[arb]) -> list[Jet]:
    """For each result of f."""
    steps = [step(t).mid() for t in point]

    @functools.cache
    def at(sign: int, *moved: int) -> Sequence[arb]:
        return f(*(t + sign * steps[i] * (i in moved) for i, t in enumerate(point)))

    def jet(n: int) -> Jet:
        def bend(*moved: int) -> arb:
            return at(1, *moved)[n] - 2 * at(0)[n] + at(-1, *moved)[n]

        result = {(): at(0)[n]}
        for i, h in enumerate(steps):
            result[i,] = (at(1, i)[n] - at(-1, i)[n]) / (2 * h)
            result[i, i] = bend(i) / h**2
            for j in range(i):
                result[j, i] = (bend(j, i) - bend(i) - bend(j)) / (2 * h * steps[j])
        return result

    return [jet(n) for n in range(len(at(0)))]


def fraction(first: arb, terms: Iterable[tuple[arb, arb]]) -> arb:
    """``first + a1 / (b1 + a2 / (b2 + ...))`` by Lentz's method, on the balls' midpoints."""
    value, c, d, tolerance = first, first, arb(0), arb(2) ** (20 - ctx.prec)
    was_small = False
    for a, b in itertools.islice(terms, MAX_TERMS):
        c, d = (b + a / c).mid(), (1 / (b + a * d)).mid()
        value = (value * c * d).mid()
        is_small = abs(c * d - 1) < tolerance
        if is_small and was_small:
            return value
        was_small = is_small
    raise ArithmeticError


def both_tails(log_tail: arb, is_upper: bool) -> list[arb]:
    """The lower and the upper tail, and their logarithms. A tail near 1 is given less 1."""
    tail = log_tail.exp()
    own, other = (tail, log_tail), (-tail, (-tail).log1p())
    lower, upper = (other, own) if is_upper else (own, other)
    return [lower[0], upper[0], lower[1], upper[1]]


def gamma_tails(k: arb, x: arb, is_upper: bool) -> list[arb]:
    """By DLMF 8.9.1 and 8.9.2."""
    count = itertools.count(1)
    if is_upper:
        divisor = fraction(x + 1 - k, ((n * (k - n), x + 2 * n + 1 - k) for n in count))
    else:
        divisor = fraction(k, ((x * (-k - n // 2 if n % 2 else n // 2), k + n) for n in count))
    return both_tails(gamma_front(k, x) - divisor.log(), is_upper)


def beta_tails(a: arb, b: arb, x: arb, is_upper: bool) -> list[arb]:
    """By DLMF 8.17.22."""
    front = beta_front(a, b, x)
    if is_upper:
        a, b, x = b, a, 1 - x

    def term(n: int) -> tuple[arb, arb]:
        m = n // 2
        upper = -(a + m) * (a + b + m) if n % 2 else m * (b - m)
        return upper * x / ((a + n - 1) * (a + n)), arb(1)

    return both_tails(front - (a * fraction(arb(1), map(term, itertools.count(1)))).log(), is_upper)


def tail_jets(*point: arb) -> list[Jet]:
    """Those of both tails and their logarithms, for one shape and x or for two."""
    *shapes, x = point
    if len(shapes) == 1:
        tails, is_upper = gamma_tails, x > shapes[0] and x > 40
    else:
        tails, is_upper = beta_tails, x > (shapes[0] + 1) / (sum(shapes) + 2)
    result = jets(functools.partial(tails, is_upper=is_upper), point)
    result[not is_upper][()] += 1
    return result


def quantile_jets(*point: arb, upper: bool = False) -> list[Jet]:
    """By the implicit function theorem."""
    *shapes, p = point
    n = len(shapes)
    inverse = special.betaincinv if n == 2 else (special.gammaincinv, special.gammainccinv)[upper]

    def correction(x: arb) -> arb:
        log_tail = tail_jets(*shapes, x)[2 + upper]
        return (log_tail[()] - p.log()) / log_tail[n,]

    start = float(inverse(*map(float, point)))
    if not RANGE[0] < start < (1 if n == 2 else RANGE[1]):
        raise ArithmeticError
    x = newton(correction, start)
    tail = tail_jets(*shapes, x)[upper]
    jet = {(): x} | {(i,): (1 if i == n else -tail[i,]) / tail[n,] for i in range(n + 1)}
    for i, j in itertools.combinations_with_replacement(range(n + 1), 2):
        total = tail[n, n] * jet[i,] * jet[j,]
        total += (i < n) * tail[i, n] * jet[j,] + (j < n) * (tail[j, n] * jet[i,] + tail[i, j])
        jet[i, j] = -total / tail[n,]
    return [jet]


def hyp2f1(a: arb, b: arb, c: arb, z: arb) -> list[arb]:
    """Arb's, or for a huge c the series up to a negligible term (DLMF 15.12.2)."""
    if c > 1e4:
        total = term = arb(1)
        for n in range(3000):
            term *= (a + n) * (b + n) * z / ((c + n) * (n + 1))
            total += term
            if abs(term) < abs(total) / 2 ** (ctx.prec + 20):
                return [total]
    return [z.hypgeom_2f1(a, b, c)]


def confirmed(exact: Callable[..., list[Jet]], point: Sequence[float]) -> list[list[float]] | None:
    """For each function its value and derivatives, with NaN for any that was not confirmed."""
    old: list[arb] = []
    order = [tuple(sorted(key)) for key in keys(len(point))]
    for ctx.prec in PRECISIONS:
        try:
            new = [jet[key] for jet in exact(*map(arb, point)) for key in order]
        except ArithmeticError:
            return None
        if old:
            pairs = zip(old, new, strict=True)
            found = [float(v) if abs(u - v) <= 1e-17 * abs(v) else math.nan for u, v in pairs]
            if not any(map(math.isnan, found)):
                break
        old = new
    return np.reshape(found, (-1, len(order))).tolist()


class Family(NamedTuple):
    functions: Sequence[str]
    arguments: str
    exact: Callable[..., list[Jet]]
    regions: Regions


def families(rng: random.Random) -> dict[str, Family]:
    uni = rng.uniform

    def log(low: float = 1e-15, high: float = 1e15) -> float:
        return math.exp(uni(math.log(low), math.log(high)))

    def signed(low: float, high: float) -> float:
        return rng.choice([-1, 1]) * log(low, high)

    def unit(least: float) -> float:
        return rng.choice([log(least, 0.5), 1 - log(1e-15, 0.5)])

    def gamma_at(k: float, deviations: float) -> tuple[float, ...]:
        return k, k * (1 + abs(deviations) / math.sqrt(k)) ** math.copysign(1, deviations)

    def beta_at(a: float, b: float, deviations: float) -> tuple[float, ...]:
        odds = a / b * gamma_at(a * b / (a + b), deviations)[1] / (a * b / (a + b))
        return a, b, min(odds / (1 + odds), 1 - 1e-15)

    def either_way(a: float, b: float) -> list[float]:
        return rng.sample([a, b], 2)

    def any_z() -> float:
        return rng.choice([uni(-1, 1), -log(1, 1e10), 1 - log(1e-10, 1)])

    def degree(highest: int) -> float:
        return -float(round(log(1, highest)))

    gamma: Regions = {
        "moderate": lambda: (log(1e-2, 1e3), log(1e-3, 1e3)),
        "tiny k": lambda: (log(1e-30, 1e-2), rng.choice([log(1e-30, 1), log(0.1, 500)])),
        "whole k": lambda: (float(rng.randint(1, 4)), log()),
        "centre": lambda: gamma_at(log(1, 1e7), uni(-4, 4)),
        "tails": lambda: gamma_at(log(1, 1e15), signed(3, 1e4)),
        "anywhere": lambda: (log(1e-30, 1e30), log(1e-30, 1e30)),
    }
    beta: Regions = {
        "moderate": lambda: (log(1e-2, 1e3), log(1e-2, 1e3), unit(1e-3)),
        "tiny shape": lambda: (*either_way(log(1e-15, 1e-2), log(1e-15, 1e3)), unit(1e-15)),
        "whole shape": lambda: (*either_way(float(rng.randint(1, 3)), log()), unit(1e-15)),
        "centre": lambda: beta_at(*either_way(log(1, 1e6), log(1, 1e15)), uni(-4, 4)),
        "tails": lambda: beta_at(log(1, 1e15), log(1, 1e15), signed(3, 1e4)),
        "anywhere": lambda: (log(), log(), unit(1e-30)),
    }
    gamma_inverse: Regions = {
        "moderate": lambda: (log(1e-2, 1e3), unit(1e-3)),
        "tiny k": lambda: (k := log(1e-15, 1e-2), min(0.5, k * log(1e-6, 300))),
        "tails": lambda: (rng.choice([1.0, log(0.1, 1e3), log(1, 1e15)]), unit(1e-100)),
    }
    beta_inverse: Regions = {
        "moderate": lambda: (log(1e-2, 1e3), log(1e-2, 1e3), unit(1e-3)),
        "tiny shape": lambda: (log(1e-3, 1e6), b := log(1e-15, 1e-2), b * log(1e-6, 20)),
        "whole shape": lambda: (*either_way(1.0, log(0.1, 1e12)), unit(1e-30)),
        "tails": lambda: (log(0.1, 1e12), log(0.1, 1e12), unit(1e-100)),
    }
    hypergeometric: Regions = {
        "moderate": lambda: (uni(-20, 20), uni(-20, 20), uni(-20, 20), any_z()),
        "large": lambda: (signed(1, 300), signed(1, 300), signed(1, 300), any_z()),
        "tiny": lambda: (signed(1e-15, 10), signed(1e-15, 10), signed(1e-15, 10), any_z()),
        "huge c": lambda: (uni(-30, 30), uni(-30, 30), log(1e4, 1e15), any_z()),
        "polynomial": lambda: (
            *either_way(degree(200), signed(0.1, 200)),
            signed(0.1, 200),
            any_z(),
        ),
        "wide polynomial": lambda: (degree(40), signed(1e-6, 1e15), signed(1e-6, 1e15), any_z()),
    }
    tails = "{0}inc", "{0}incc", "log_{0}inc", "log_{0}incc"
    upper_quantile = functools.partial(quantile_jets, upper=True)
    lower_regions = gamma_inverse | {
        "tiny k": lambda: (k := log(1e-12, 1e-3), 1 - k * log(0.01, 300))
    }
    return {
        "gamma": Family([name.format("gamma") for name in tails], "kx", tail_jets, gamma),
        "beta": Family([name.format("beta") for name in tails], "abx", tail_jets, beta),
        "gammaincinv": Family(["gammaincinv"], "kp", quantile_jets, lower_regions),
        "gammainccinv": Family(["gammainccinv"], "kq", upper_quantile, gamma_inverse),
        "betaincinv": Family(["betaincinv"], "abp", quantile_jets, beta_inverse),
        "hyp2f1": Family(["hyp2f1"], "abcz", lambda *point: jets(hyp2f1, point), hypergeometric),
    }


def computed(name: str, points: np.ndarray) -> np.ndarray:
    inputs = [pt.dvector() for _ in points.T]
    outputs = {(): getattr(ss.special, name)(*inputs)}
    for key in keys(len(inputs)):
        if len(key) < 2:
            slopes = pt.grad(outputs[key].sum(), inputs)
            outputs |= {(*key, i): slope for i, slope in enumerate(slopes)}
    return np.transpose(pytensor.function(inputs, list(outputs.values()))(*points.T))


def report(name: str, arguments: str, points: np.ndarray, exact: np.ndarray, shown: int) -> None:
    """Print a Markdown row for each order, and the `shown` worst points of each entry."""
    got, names = computed(name, points), keys(len(arguments))
    is_judged = (abs(exact) > RANGE[0]) & (abs(exact) < RANGE[1]) & (abs(exact[:, :1]) < RANGE[1])
    with np.errstate(all="ignore"):
        error = np.where(is_judged, abs(got / exact - 1), 0)
    for order, bound in enumerate(BOUNDS):
        columns = [i for i, key in enumerate(names) if len(key) == order]
        part = error[:, columns]
        counts = is_judged[:, columns].sum(), np.isnan(part).sum(), (part > bound).sum()
        print(f"| `{name}` | {order} |", *(f"{n:,} |" for n in counts), f"{np.nanmax(part):.0e} |")
        for i in columns:
            wrong = np.flatnonzero(~(error[:, i] <= bound))
            for row in wrong[np.argsort(-error[wrong, i])][:shown]:
                entry = "".join(arguments[j] for j in names[i])
                print(
                    f"    {entry} ({len(wrong)}) at {points[row].tolist()}:",
                    f"{got[row, i]:.8g}, not {exact[row, i]:.8g}",
                )


def main() -> None:
    rng = random.Random()
    known = families(rng)
    parser = argparse.ArgumentParser(description="Sweep the special functions to second order.")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--count", type=int, default=200, help="points in each region")
    parser.add_argument("--show", type=int, default=0, help="wrong points to list for each entry")
    parser.add_argument("names", nargs="*", choices=list(known), help="by default all")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    print("| Function | Order | Results | NaN | Wrong | Worst error |\n|---|---|---|---|---|---|")
    for name in args.names or known:
        family, path = known[name], args.cache / f"{name}-{args.seed}-{args.count}.json"
        if not path.exists():
            rng.seed(f"{args.seed}/{name}")
            drawn = [draw() for draw in family.regions.values() for _ in range(args.count)]
            rows = [(point, exact) for point in drawn if (exact := confirmed(family.exact, point))]
            path.write_text(json.dumps(rows))
        points, exact = map(np.array, zip(*json.loads(path.read_text()), strict=True))
        for i, function in enumerate(family.functions):
            report(function, family.arguments, points, exact[:, i], args.show)


if __name__ == "__main__":
    main()
