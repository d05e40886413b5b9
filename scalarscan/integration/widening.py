"""Work in float64 for a float32 graph, and give back the gradient that PyTensor would."""

from collections.abc import Sequence

from pytensor.tensor.elemwise import Elemwise

from scalarscan._compat import Variable, ps


class Widening(Elemwise):
    """A cast whose gradient has its input's dtype. A plain cast's could not update a parameter."""

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        return [grads[0].astype(inputs[0].dtype)]


def as_float64(x: Variable) -> Variable:
    return Widening(ps.convert_to_float64)(x) if x.dtype == "float32" else x.astype("float64")
