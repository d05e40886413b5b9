"""The open registry of Ops that run on the device."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import singledispatch
from typing import Any

from scalarscan._compat import Apply
from scalarscan.targets.cuda.runtime import DeviceFunction


class Place(Enum):
    """Where a function needs an operand to be."""

    DEVICE = auto()
    #: Lengths, slice bounds and conditions are needed on the host, as they decide what is launched.
    HOST = auto()
    EITHER = auto()


@singledispatch
def device_function(op: Any, node: Apply) -> DeviceFunction:
    """The function that runs `node` on CuPy's current device and stream.

    The linker asks for the function once. The function gets CuPy arrays of the inputs' dtypes, with
    any strides, and returns a list of CuPy arrays. It must not write to its inputs, nor return a
    view that the Op's `view_map` does not declare. Register one for each class of Op::

        @device_function.register(MyKernel)
        def _(op, node):
            return planned(make_plan)
    """
    raise NotImplementedError(f"{op} has no implementation on the device.")


@singledispatch
def operand_places(op: Any, node: Apply) -> Sequence[Place] | None:
    """Where the `device_function` of `node` takes each input, or None if there is no such function.

    Register one only if an Op wants some operand on the host, or cannot run some of its nodes.
    """
    is_registered = device_function.dispatch(type(op)) is not device_function.dispatch(object)
    return [Place.DEVICE] * len(node.inputs) if is_registered else None
