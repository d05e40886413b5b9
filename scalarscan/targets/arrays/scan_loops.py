"""Scalar graphs in PyTensor's own Ops: each loop is a `Scan` that keeps only its last state."""

from collections.abc import Iterable, Sequence

import pytensor.tensor as pt
from pytensor.compile.mode import FAST_COMPILE, Mode
from pytensor.graph.rewriting.basic import get_active_mode
from pytensor.raise_op import CheckAndRaise

from scalarscan._compat import Constant, FunctionGraph, Scan, ScanInfo, Variable, ps
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.primitives import RaiseIf
from scalarscan.ops.tables import flat_position, table_of, unwrapped, whole, with_spare_entry
from scalarscan.ops.tensors import tensor_constant
from scalarscan.targets.arrays.masked import MaskedArrays, Step

_PREFIX = "ss."
#: These rewrites would rearrange a body's arithmetic, so they do not run in it.
_NOT_IN_BODIES = ("canonicalize", "stabilize", "specialize", "uncanonicalize", "add_mul_fusion")
#: The C linkers count the steps of a `Scan` in 32 bits, and refuse a higher limit outright.
MAX_STEPS = 2**32 - 1

_check_ended = CheckAndRaise(
    RuntimeError,
    f"A loop that runs as a Scan must take under {MAX_STEPS} steps. Use ss.mode('cpu').",
)


def is_lowered_loop(op: object) -> bool:
    return isinstance(op, Scan) and str(op.name).startswith(_PREFIX)


def like(operands: Iterable[Variable]) -> list[Variable]:
    """New tensors of the same types. One that stands for a table gets a new table."""
    return [
        var.type() if (table := table_of(var)) is None else whole(table.type(), var.ndim)
        for var in operands
    ]


class Tensors(MaskedArrays[Variable]):
    def __init__(self, fgraph: FunctionGraph, ndim: int) -> None:
        mode = get_active_mode(fgraph)
        if type(mode) is not Mode:  # A subclass such as `DebugMode` cannot link a `Scan`'s body.
            mode = FAST_COMPILE
        self.ndim = ndim
        self.body_mode = mode.excluding(*_NOT_IN_BODIES)

    def literal(self, var: Constant) -> Variable:
        return pt.constant(tensor_constant(var).data.reshape((1,) * self.ndim))

    def elementwise(self, op: ps.ScalarOp, *operands: Variable) -> list[Variable]:
        # A fused Op that runs in Python would compute ``~True``, which is -2.
        if op == ps.invert and operands[0].dtype == "bool":
            return elemwise(ps.xor, operands[0], self.number(True, "bool"))
        return elemwise(op, *operands)

    def raise_if(self, op: RaiseIf, failed: Variable, value: Variable) -> Variable:
        return CheckAndRaise(op.error, op.message)(value, ~failed.any())

    def look_up(self, table: Variable, indices: Sequence[Variable]) -> Variable:
        table = unwrapped(table)
        return with_spare_entry(table)[flat_position(table, indices)]

    def fill(self, value: Variable, models: list[Variable]) -> Variable:
        """Broadcast `value` against all of `models`."""
        for model in models:
            if not all(model.type.broadcastable):
                value = pt.second(model, value)
        return value

    def repeat(
        self,
        limits: Variable,
        step: Step[Variable],
        init: list[Variable],
        reads: list[Variable],
        name: str,
    ) -> list[Variable]:
        counter, first, *others = init
        first = self.fill(first, others + reads)
        init = [counter, first, *(pt.second(first, var) for var in others)]
        state, inner_reads = like(init), like(reads)
        update, goes_on = step(state, inner_reads)
        op = self.scan([], state, inner_reads, [], update, name, until=~goes_on.any())
        n_steps = pt.concatenate([limits.ravel(), [0]]).max()
        taken, *final = op.make_node(
            pt.minimum(n_steps, MAX_STEPS), *init, *map(unwrapped, reads)
        ).outputs
        has_ended = (taken < MAX_STEPS).all()
        return [taken, *(_check_ended(var, has_ended) for var in final)]

    def scan(
        self,
        elements: list[Variable],
        state: list[Variable],
        reads: list[Variable],
        emitted: list[Variable],
        update: list[Variable],
        name: str,
        until: Variable | None = None,
    ) -> Scan:
        """Build the `Scan` of one step. It returns all that is `emitted`, and then the last state.

        A `Scan` built directly stores no earlier states, in any mode. ``scan(...)[-1]`` would
        depend on a later rewrite to drop them.
        """
        info = ScanInfo(
            n_seqs=len(elements),
            mit_mot_in_slices=(),
            mit_mot_out_slices=(),
            mit_sot_in_slices=(),
            sit_sot_in_slices=(),
            n_nit_sot=len(emitted),
            n_untraced_sit_sot=len(state),
            n_non_seqs=len(reads),
            as_while=until is not None,
        )
        inputs, outputs = [*elements, *state, *map(unwrapped, reads)], [*emitted, *update]
        if until is not None:
            outputs.append(until)
        return Scan(inputs, outputs, info, mode=self.body_mode, name=_PREFIX + name)
