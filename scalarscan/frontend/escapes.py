"""Find the tensors that a callable made and that something outside it still holds.

What a callable computes moves inside our Op, where `pt.grad` and `givens` cannot see it. That is
wrong for a tensor that the caller keeps too, as in a cache: it must be an input of the Op. Such a
tensor looks like any other. So the graph is copied and dropped, and what survives was kept.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from pytensor.graph.replace import graph_replace

from scalarscan._compat import Variable
from scalarscan.frontend.body_reader import BodyReader
from scalarscan.frontend.provenance import depends_on_stand_in, made_since, now, postorder
from scalarscan.frontend.state import flatten, unflatten


def noting_escapes(reader: BodyReader, call: Callable[[], Any]) -> Any:
    """The result of `call`. The tensors in it that are held elsewhere go in `reader.escaped`."""
    start, memories = now(), [(x.readings, len(x.readings)) for x in (*reader.around, reader)]
    result, originals = _copied(reader, call(), start)
    if not originals:
        return result
    # What nested constructs had the readers read meanwhile would keep the originals alive.
    for readings, size in memories:
        while len(readings) > size:
            readings.popitem()
    # A node and its outputs form a cycle. Most are young, and those are quick to collect.
    for generation in range(3):
        if any(original() is not None for original in originals.values()):
            gc.collect(generation)

    held = {copy: var for copy, original in originals.items() if (var := original()) is not None}
    if not held:
        return result
    reader.escaped.update(held.values())
    members = flatten(result).values()
    tensors = [var for var in members if isinstance(var, Variable)]
    restored = dict(zip(tensors, graph_replace(tensors, held), strict=True))
    return unflatten(result, [restored[x] if isinstance(x, Variable) else x for x in members])


def _copied(
    reader: BodyReader, result: Any, start: int
) -> tuple[Any, dict[Variable, weakref.ref[Variable]]]:
    """A copy of `result`, and for each tensor in it that could stand alone, its original."""

    def operands(var: Variable) -> Sequence[Variable]:
        return var.owner.inputs if reader.enters(var) and made_since(var, start) else ()

    members = flatten(result).values()
    inside: dict[Variable, bool] = {}
    on_stand_ins: set[Variable] = set()
    on_tensors: set[Variable] = set()
    for var in postorder([x for x in members if isinstance(x, Variable)], operands, inside):
        inside[var] = bool(inputs := operands(var))
        if not on_stand_ins.isdisjoint(inputs) if inputs else depends_on_stand_in(var):
            on_stand_ins.add(var)
        elif not on_tensors.isdisjoint(inputs) if inputs else not reader.is_literal(var):
            on_tensors.add(var)
    independent = [var for var in on_tensors if inside[var]]
    if not independent:
        return result, {}

    copies: dict[Variable, Variable] = {}
    for node in dict.fromkeys(var.owner for var in inside if inside[var]):
        copy = node.clone_with_new_inputs([copies.get(var, var) for var in node.inputs])
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    copied = [copies.get(x, x) if isinstance(x, Variable) else x for x in members]
    return unflatten(result, copied), {copies[var]: weakref.ref(var) for var in independent}
