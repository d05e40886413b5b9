"""States: values nested in tuples, named tuples, dataclasses and dicts."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import pytensor.tensor as pt


def _children(value: Any) -> dict[Any, Any] | None:
    """The members of a container by key, or None for a value. A list is a value: an array."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _step(container: Any, key: Any) -> str:
    return f"[{key!r}]" if isinstance(container, dict) or isinstance(key, int) else f".{key}"


def _describe(value: Any) -> str:
    children = _children(value)
    if children is None:
        return f"a list of {len(value)}" if isinstance(value, list) else "a single value"
    if type(value) is tuple:
        return f"a tuple of {len(value)}"
    return f"a {type(value).__name__} with {', '.join(map(repr, children)) or 'no members'}"


def flatten(state: Any, path: str = "state") -> dict[str, Any]:
    """The values in `state`, by the expression that reaches each."""
    children = _children(state)
    if children is None:
        return {path: state}
    return {
        where: value
        for key, child in children.items()
        for where, value in flatten(child, path + _step(state, key)).items()
    }


def flatten_like(template: Any, state: Any, role: str, path: str = "state") -> dict[str, Any]:
    """The values in `state`, in the order of `template`, whose structure `role` must keep."""
    expected, found = _children(template), _children(state)
    if expected is None and found is None:
        return {path: state}
    if (
        expected is None
        or found is None
        or type(state) is not type(template)
        or expected.keys() != found.keys()
    ):
        raise TypeError(
            f"{role} changes the structure of its result: {path} should be {_describe(template)} "
            f"but is {_describe(state)}. Return every member, in the same kind of container."
        )
    return {
        where: value
        for key, child in expected.items()
        for where, value in flatten_like(
            child, found[key], role, path + _step(template, key)
        ).items()
    }


def unflatten(template: Any, values: Iterable[Any]) -> Any:
    """A state with the structure of `template` that holds `values`."""
    return _fill(template, iter(values))


def pick(test: Any, if_true: Any, if_false: Any) -> Any:
    """`pt.switch` between two states of one structure."""
    pairs = zip(flatten(if_true).values(), flatten(if_false).values(), strict=True)
    return unflatten(if_true, [a if a is b else pt.switch(test, a, b) for a, b in pairs])


def _fill(template: Any, values: Iterator[Any]) -> Any:
    children = _children(template)
    if children is None:
        return next(values)
    filled = {key: _fill(child, values) for key, child in children.items()}
    if isinstance(template, tuple):
        return getattr(template, "_make", type(template))(filled.values())
    state = copy.copy(template)
    for key, value in filled.items():
        if isinstance(state, dict):
            state[key] = value
        else:
            object.__setattr__(state, key, value)  # The dataclass may be frozen.
    return state


def watched_member(role: str, result: Any) -> dict[str, Any]:
    """The `result` of the callable `watch`, flattened, which must be one value."""
    if len(picked := flatten(result, "result")) != 1:
        raise TypeError(
            f"{role} returns {len(picked)} values. Pick one, or combine them into one that changes "
            "while any of them does."
        )
    return picked
