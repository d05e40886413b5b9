"""Convert the Ops in which the first release pickled its kernels."""

from enum import Enum
from typing import Any

from scalarscan.kernel.access import Read, Write
from scalarscan.kernel.body import Body
from scalarscan.kernel.compile import Options
from scalarscan.kernel.description import Kernel


class Recurrence:
    """Receives the fields of what is now a `Body`."""


class Role(Enum):
    """The members of `Write`, with the values that they were pickled by."""

    DENSE, TOTAL, ROW, SECOND_PASS = "step", "total", "row", "element"


def kernel_op_state(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a `KernelOp`, from those of any of the Ops that held a kernel."""
    if "recurrence" in state:
        fields = dict(vars(state["recurrence"]))
        writes = [Write[role.name] for role in fields.pop("roles")]
        body = Body(writes=writes, **fields)
    else:
        writes = [Write.TOTAL if summed else Write.DENSE for summed in state["summed"]]
        body = Body(state["fgraph"].inputs, state["fgraph"].outputs, writes)
    # The Op did not know how its inputs broadcast. `kernel_for` reads that from the node.
    reads = [Read(var.dtype, (False,) * state["ndim"]) for var in body.operands]
    kernel = Kernel.of(body, reads, state["ndim"], state.get("axis"), state.get("reverse", False))
    # A compiled graph was optimised already, except under JAX, which ran these passes itself.
    options = Options(frozenset({"expand", "prune", "hoist"}), state.get("threads", 1))
    kept: dict[str, Any] = {name: state[name] for name in ("sources", "order") if name in state}
    return {"kernel": kernel, "options": options, "knows_its_reads": False, **kept}
