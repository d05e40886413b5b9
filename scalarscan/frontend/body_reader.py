"""Read the graph that a user's callable built, in which Python numbers are weak."""

from collections.abc import Sequence

from scalarscan._compat import Apply, Variable
from scalarscan.frontend.dtypes import Kind, kind_of, kind_of_literal, signature
from scalarscan.frontend.provenance import is_literal, made_since, skip_ahead
from scalarscan.frontend.reader import Reader, Reading, fits
from scalarscan.ops.primitives import Dtypes
from scalarscan.ops.tensors import scalar_constant


class BodyReader(Reader):
    """Reads the tensors that were made since one construct began. Older ones are its sources."""

    def __init__(self, outer: "BodyReader | None") -> None:
        if outer is None:
            skip_ahead()
        super().__init__()
        #: The readers of the constructs around this one, the outermost first.
        self.around: list[BodyReader] = [*outer.around, outer] if outer else []
        #: Tensors that a callable made, but that are used outside it too.
        self.escaped: set[Variable] = outer.escaped if outer else set()

    def enters(self, var: Variable) -> bool:
        return super().enters(var) and made_since(var, self.start) and var not in self.escaped

    def is_literal(self, var: Variable) -> bool:
        return is_literal(var, (self.around or [self])[0].start)

    def leaf(self, var: Variable) -> Reading:
        if self.is_literal(var) and fits(var):
            return Reading(scalar_constant(var), kind_of_literal(var), literal=var)
        if self.around:
            # PyTensor may have given it a wider dtype than the body around this one will.
            return Reading.of_source(var, self.around[-1].read([var])[0].kind)
        return Reading.of_source(var, kind_of(var))

    def signature(self, node: Apply, operands: Sequence[Reading]) -> tuple[Dtypes, list[Kind]]:
        return signature(node, [x.kind for x in operands], [x.literal for x in operands])
