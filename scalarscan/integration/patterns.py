"""Match small tensor expressions."""

from pytensor.tensor.elemwise import DimShuffle, Elemwise

from scalarscan._compat import Constant, Variable, ps


def uncast(var: Variable) -> Variable:
    """`var` before any casts between floats, which float32 graphs put around our functions."""
    while (source := _inputs(var, ps.Cast)) and source[0].dtype[0] == var.dtype[0] == "f":
        [var] = source
    return var


def before_broadcasting(var: Variable) -> Variable:
    """`var` before any casts between floats and any new leading axes."""
    node = uncast(var).owner
    is_padded = node and isinstance(node.op, DimShuffle) and node.op.is_left_expand_dims
    return before_broadcasting(node.inputs[0]) if is_padded else uncast(var)


def _inputs(var: Variable, kind: type) -> list[Variable]:
    node = var.owner
    matches = node and isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, kind)
    return node.inputs if matches else []


def operands(var: Variable, kind: type) -> list[Variable]:
    """The inputs of the `Elemwise` of this `kind` that computes `var`, if one does."""
    return _inputs(uncast(var), kind)


def inside(var: Variable, *path: tuple[type, int]) -> Variable | None:
    """What is reached from `var` through the given operand of each given Op in turn."""
    for kind, position in path:
        if not (found := operands(var, kind)):
            return None
        var = found[position]
    return uncast(var)


def is_one(var: Variable) -> bool:
    if var.owner and isinstance(var.owner.op, DimShuffle):
        [var] = var.owner.inputs
    return isinstance(var, Constant) and var.data.size == 1 and var.data.item() == 1


def complemented(var: Variable) -> Variable | None:
    """The `p` of ``1 - p`` or ``1 + -p``."""
    match operands(var, ps.Sub), operands(var, ps.Add):
        case [one, p], _ if is_one(one):
            return uncast(p)
        case _, [one, negated] if is_one(one):
            return inside(negated, (ps.Neg, 0))
    return None


def terms(var: Variable) -> list[Variable]:
    """The terms of a sum."""
    return [term for part in operands(var, ps.Add) for term in terms(part)] or [var]
