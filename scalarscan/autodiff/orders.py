"""Multi-indices, which name partial derivatives."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

#: The inputs to differentiate in, sorted, with repeats: ``(0, 0, 2)``. The value is ``()``.
type Order = tuple[int, ...]
type Orders = tuple[Order, ...]


def plus(order: Order, direction: int) -> Order:
    return tuple(sorted((*order, direction)))


def minus(order: Order, direction: int) -> Order:
    at = order.index(direction)
    return order[:at] + order[at + 1 :]


def ascending(orders: Iterable[Order]) -> Orders:
    return tuple(sorted(set(orders), key=lambda order: (len(order), order)))


@cache
def splits(order: Order) -> tuple[tuple[int, Order, Order], ...]:
    """The terms of Leibniz's rule: a count, and the derivatives that it takes of two factors."""
    if not order:
        return ((1, (), ()),)
    counts: Counter[tuple[Order, Order]] = Counter()
    for count, left, right in splits(order[1:]):
        counts[order[:1] + left, right] += count
        counts[left, order[:1] + right] += count
    return tuple((count, left, right) for (left, right), count in counts.items())


def closure(orders: Iterable[Order]) -> Orders:
    """`orders` and every lower derivative that they need, without the value, lowest first."""
    return ascending(left for order in orders for _, left, _ in splits(order) if left)


def highest(*orders: Order) -> Orders:
    """Those of `orders` that no other one needs."""
    needed = {left for order in orders for _, left, right in splits(order) if right}
    return tuple(order for order in orders if order not in needed)
