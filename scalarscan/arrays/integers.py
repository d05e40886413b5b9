"""Lengths, strides and positions: Python integers where they are known, else scalar expressions."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce

from scalarscan._compat import Constant, Variable, ps
from scalarscan.ops.algebra import call, cast, constant

type Int = int | Variable


def as_scalar(n: Int) -> Variable:
    return constant(n, "int64") if isinstance(n, int) else n


def as_int(var: Variable) -> Int:
    return int(var.data) if isinstance(var, Constant) else cast(var, "int64")


def _lifted(op: ps.ScalarOp, known: Callable[[int, int], int]) -> Callable[[Int, Int], Int]:
    def function(a: Int, b: Int) -> Int:
        if isinstance(a, int) and isinstance(b, int):
            return known(a, b)
        return call(op, as_scalar(a), as_scalar(b))

    return function


_add, _sub, _mul = map(
    _lifted, (ps.add, ps.sub, ps.mul), (operator.add, operator.sub, operator.mul)
)
_floor_div = _lifted(ps.int_div, operator.floordiv)
minimum, maximum = _lifted(ps.minimum, min), _lifted(ps.maximum, max)


def add(a: Int, b: Int) -> Int:
    return b if a == 0 else a if b == 0 else _add(a, b)


def sub(a: Int, b: Int) -> Int:
    return a if b == 0 else 0 if a == b else _sub(a, b)


def mul(a: Int, b: Int) -> Int:
    return 0 if a == 0 or b == 0 else _mul(a, b)


def floor_div(a: Int, b: Int) -> Int:
    return a if b == 1 else _floor_div(a, b)


def product(factors: Iterable[Int]) -> Int:
    return reduce(mul, factors, 1)


def compare(op: ps.ScalarOp, a: Int, b: Int) -> Variable:
    return call(op, as_scalar(a), as_scalar(b))


def if_negative(n: Int, negative: Int, otherwise: Int) -> Int:
    return as_int(call(ps.switch, compare(ps.lt, n, 0), *map(as_scalar, (negative, otherwise))))


def count_between(start: Int, stop: Int, step: int) -> Int:
    """``len(range(start, stop, step))``."""
    gap = sub(stop, start) if step > 0 else sub(start, stop)
    return maximum(gap if abs(step) == 1 else add(floor_div(sub(gap, 1), abs(step)), 1), 0)
