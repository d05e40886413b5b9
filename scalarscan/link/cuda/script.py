"""Write a graph as one Python function: its nodes in order, and the transfers between them."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import TensorType

from scalarscan._compat import Apply, Constant, FunctionGraph, Variable
from scalarscan.link.cuda.arrays import ANYWHERE
from scalarscan.link.cuda.placement import place
from scalarscan.link.cuda.resident import SharedCopy, resident_constant
from scalarscan.link.cuda.threads import HOST_STATE
from scalarscan.targets.cuda.dispatch import Place, device_function, operand_places

type Storage = dict[Variable, list[Any]]


def write_function(
    fgraph: FunctionGraph, arguments: Sequence[Variable], storage: Storage
) -> Callable[..., list[Any]]:
    """``function(leave_on_device, *arguments)``, which finds the other inputs in `storage`."""
    script, placements = _Script(arguments, storage), place(fgraph)
    last_user = {var: node for node, _, _ in placements for var in (*node.outputs, *node.inputs)}
    for node, on_device, places in placements:
        script.run(node, on_device, places)
        for var in dict.fromkeys([*node.inputs, *node.outputs]):
            if last_user[var] is node and var not in fgraph.outputs:
                script.release(var)
    updates = fgraph.update_mapping or {}
    return script.finish(
        [
            script.update(var, fgraph.inputs[updates[j]]) if j in updates else script.result(var)
            for j, var in enumerate(fgraph.outputs)
        ]
    )


class _Script:
    """Collects Python statements. `names` holds each value's name on the host and on the device."""

    def __init__(self, arguments: Sequence[Variable], storage: Storage) -> None:
        import cupy

        self.storage = storage
        self.parameters = {var: f"a{i}" for i, var in enumerate(arguments)}
        self.lines: list[str] = []
        self.names: dict[Variable, dict[Place, str]] = {}
        self.scope = {"device_array": cupy.ndarray, "upload": cupy.asarray}
        self._numbers = count()

    def bind(self, value: Any) -> str:
        name = f"g{next(self._numbers)}"
        self.scope[name] = value
        return name

    def assign(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def value(self, var: Variable, wanted: Place) -> str:
        names = self.names.setdefault(var, {})
        if wanted is Place.EITHER and names:
            return next(iter(names.values()))
        if wanted not in names:
            names[wanted] = self.assign(self._fetch(var, wanted))
        return names[wanted]

    def _fetch(self, var: Variable, wanted: Place) -> str:
        if wanted is Place.DEVICE and isinstance(var, Constant):
            return f"{self.bind(resident_constant(var.data))}()"
        if wanted is Place.DEVICE and (copy := self._shared_copy(var)):
            return f"{self.bind(copy.fetch)}()"
        if isinstance(var, Constant):
            return self.bind(var.data)
        if var.owner:
            x = self.value(var, Place.EITHER)
        else:
            # A shared variable's array gets no name, since `SharedCopy` would see a holder.
            x = self.parameters.get(var) or f"{self.bind(self.storage[var])}[0]"
        if wanted is Place.HOST:
            return _on_host(x)
        if wanted is Place.DEVICE:
            return f"{x} if type({x}) is device_array else upload({x}, {var.dtype!r})"
        return x

    def _shared_copy(self, var: Variable) -> SharedCopy | None:
        is_shared = isinstance(var, SharedVariable) and var.container.storage is self.storage[var]
        return SharedCopy.of(var) if is_shared and isinstance(var.type, TensorType) else None

    def run(self, node: Apply, on_device: bool, places: Sequence[Place]) -> None:
        function = device_function(node.op, node) if on_device else _host_function(node)
        operands = [self._operand(*pair) for pair in zip(node.inputs, places, strict=True)]
        results = [f"v{next(self._numbers)}" for _ in node.outputs]
        self.lines.append(f"[{', '.join(results)}] = {self.bind(function)}({', '.join(operands)})")
        for var, name in zip(node.outputs, results, strict=True):
            self.names[var] = {Place.DEVICE if on_device else Place.EITHER: name}

    def _operand(self, var: Variable, wanted: Place) -> str:
        if isinstance(var, SharedVariable) and wanted is not Place.DEVICE:
            return self._fetch(var, wanted)
        return self.value(var, wanted)

    def release(self, var: Variable) -> None:
        """Give the memory back to the pool, for the next node to use."""
        if var.owner:
            self.lines.append(f"del {', '.join(self.names.pop(var).values())}")

    def result(self, var: Variable) -> str:
        x = self.value(var, Place.EITHER)
        if not isinstance(var.type, TensorType):
            return _on_host(x)
        return f"({x} if type({x}) is device_array else upload({x})) if leave else ({_on_host(x)})"

    def update(self, var: Variable, target: Variable) -> str:
        """The new value of `target`, which goes to the host, where PyTensor keeps it."""
        if Place.DEVICE in self.names.get(var, ()) and (copy := self._shared_copy(target)):
            return f"{self.bind(copy.update)}({self.value(var, Place.DEVICE)})"
        return self.value(var, Place.HOST)

    def finish(self, results: list[str]) -> Callable[..., list[Any]]:
        head = f"def run({', '.join(['leave', *self.parameters.values()])}):"
        body = "\n    ".join([*self.lines, f"return [{', '.join(results)}]"])
        exec(compile(f"{head}\n    {body}", "<ss.mode('cuda')>", "exec"), self.scope)
        return self.scope.pop("run")


def _on_host(x: str) -> str:
    return f"{x}.get() if type({x}) is device_array else {x}"


def _host_function(node: Apply) -> Callable[..., list[Any]]:
    op = node.op
    if isinstance(op, Shape):
        return lambda x: [np.array(x.shape, "int64")]
    if isinstance(op, Shape_i):
        return lambda x: [np.array(x.shape[op.i], "int64")]
    if isinstance(op, ANYWHERE) and operand_places(op, node):
        return device_function(op, node)

    storage: Storage = {var: [None] for var in (*node.inputs, *node.outputs)}
    thunk = op.make_thunk(node, storage, {var: [True] for var in storage}, [], "py")
    inputs, outputs = ([storage[var] for var in side] for side in (node.inputs, node.outputs))

    def run(*values: Any) -> list[Any]:
        with HOST_STATE:
            for cell, value in zip(inputs, values, strict=True):
                cell[0] = value
            try:
                thunk()
                return [cell[0] for cell in outputs]
            finally:
                for cell in storage.values():
                    cell[0] = None

    return run
