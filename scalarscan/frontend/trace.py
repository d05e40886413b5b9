"""Turn calls on scalar dummies into one scalar Op over the tensors that they touch."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar, Token
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt

from scalarscan._compat import Constant, Variable, weak_python_numbers
from scalarscan.frontend import errors
from scalarscan.frontend.dtypes import Kind, convert
from scalarscan.frontend.escapes import noting_escapes
from scalarscan.frontend.history import History
from scalarscan.frontend.reader import Reader, dummy_makers, is_literal, now, postorder
from scalarscan.frontend.stabilize import stabilize
from scalarscan.ops.algebra import build, cast, placeholder
from scalarscan.ops.base import BodyOp
from scalarscan.ops.capacity import check_nesting_depth
from scalarscan.ops.contract import contract
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.graph import captured, freeze
from scalarscan.ops.primitives import is_float
from scalarscan.ops.subgraph import Subgraph
from scalarscan.ops.tensors import scalar_constant, scalarize, tensor_constant

_current: ContextVar["Trace | None"] = ContextVar("scalarscan_trace", default=None)


class Trace:
    """The tracing of one construct, such as one call of `while_loop`.

    Tensors that existed before it began become inputs of the Op, so that `pt.grad` sees them, and
    so do results of other than elementwise Ops. The elementwise nodes that it creates stay inside.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        outer = _current.get()
        self._nested = outer is not None
        self._depth: int = outer._depth + 1 if outer else 1
        check_nesting_depth(name, self._depth)
        self._reader: Reader = outer._reader if outer else Reader()
        self.history: History = outer.history.next_nested() if outer else History()
        self._start = now()
        self._token: Token[Trace | None]
        self._numbers = weak_python_numbers()
        self._scalars: dict[Variable, Variable] = {}
        self._inputs: dict[Variable, Variable] = {}
        #: What to call the tensors that were given or read, in an error.
        self._roles: dict[Variable, str] = {}
        self._list_role: str | None = None
        #: The most dimensions of anything that was read.
        self.ndim = 0

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        self._numbers.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._numbers.__exit__(None, None, None)
        _current.reset(self._token)

    def role(self, argument: str) -> str:
        return f"`{argument}` of {self.name}"

    def tensor(self, value: Any, role: str) -> Variable:
        """`value` as a tensor, which is weak if it is a Python number."""
        if isinstance(value, list):
            if any(isinstance(item, Variable) for item in value):
                raise TypeError(f"{role} is a list of tensors. {errors.LISTS}")
            self._list_role = role
        try:
            var = pt.as_tensor_variable(np.asarray(value) if np.isscalar(value) else value)
        except (TypeError, NotImplementedError, ValueError) as error:
            raise errors.not_a_tensor(role, value) from error
        errors.check_dtype(role, var)
        if not isinstance(value, Variable):
            var.tag.weak = type(value) in (int, float) and var.dtype != "uint64"
        self._roles.setdefault(var, role)
        return var

    def tensors(self, values: dict[str, Any], argument: str) -> list[Variable]:
        role = self.role(argument)
        return [
            self.tensor(value, role if path == argument else f"{path} from {role}")
            for path, value in values.items()
        ]

    def kind(self, var: Variable) -> Kind:
        return self._reader.kind(var)

    def dummy(self, kind: Kind, name: str) -> Variable:
        """A 0-d tensor that stands for one element of an argument of a callable."""
        var = pt.scalar(name, dtype=kind.dtype)
        var.tag.weak, var.tag.dummy_of = kind.weak, self._start
        self._scalars[var] = placeholder(kind.dtype)
        return var

    def call(self, argument: str, function: Callable[..., Any], *args: Any) -> Any:
        self.history.begin_call(argument)
        role = self.role(argument)
        return noting_escapes(
            self._reader, lambda: errors.call_traced(role, function, args, self._list_role)
        )

    def read(self, tensors: Sequence[Variable], argument: str = "") -> list[Variable]:
        """The scalar expressions for one element of `tensors`."""
        reader, scalars = self._reader, self._scalars
        self.ndim = max([self.ndim, *(var.ndim for var in tensors)])
        roots = [reader.unwrap(var, self._start) for var in tensors]
        for var in postorder(roots, lambda var: reader.operands(var, self._start), scalars):
            errors.check_dtype(f"A value in {self.role(argument)}", var)
            if operands := reader.operands(var, self._start):
                node = var.owner
                results = tuple(reader.kind(output).dtype for output in node.outputs)
                inputs = [
                    convert(scalars[x], reader.kind(x), dtype, node.op.scalar_op, results[0])
                    for x, dtype in zip(operands, reader.operand_dtypes[node], strict=True)
                ]
                scalars.update(zip(node.outputs, scalarize(node, inputs, results), strict=True))
            else:
                scalars[var] = self._leaf(var, argument)
        return contract(stabilize([scalars[var] for var in roots]))

    def read_as(
        self, tensors: Sequence[Variable], kinds: Sequence[Kind], argument: str = ""
    ) -> list[Variable]:
        scalars = self.read(tensors, argument)
        return [cast(var, kind.dtype) for var, kind in zip(scalars, kinds, strict=True)]

    def _leaf(self, var: Variable, argument: str) -> Variable:
        if is_literal(var, self._reader.start):
            return scalar_constant(var)
        if var.owner and self._start in dummy_makers(var):
            raise errors.not_elementwise(self.role(argument), var.owner)
        scalar = placeholder(self.kind(var).dtype)
        self._inputs[scalar] = tensor = var.astype(scalar.dtype)
        self._roles[tensor] = self._roles.get(var, f"a tensor in {self.role(argument)}")
        return scalar

    def label(self, var: Variable) -> str:
        """What an error calls a tensor that was given or read."""
        return self._roles[var] + (f" (`{var.name}`)" if var.name else "")

    def check_shapes(self, *others: Variable) -> None:
        """Raise if the static shapes of the tensors that were read, and of `others`, clash."""
        tensors = [*others, *self._inputs.values()]
        errors.check_shapes(tensors, lambda i: (self.label(tensors[i]), tensors[i]))

    def closed_over(self, outputs: Sequence[Variable]) -> list[Variable]:
        """The scalars that stand for the tensors from outside that `outputs` use."""
        return [var for var in captured(outputs, ()) if var in self._inputs]

    def operands(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Those, and the scalars for the tensors that give `outputs` only their shape."""
        shaped = [scalar for scalar, var in self._inputs.items() if var.ndim]
        return list(dict.fromkeys([*self.closed_over(outputs), *shaped]))

    def outside(self, scalar: Variable) -> Variable:
        """The tensor that `scalar`, an input or a constant, stands for."""
        if not isinstance(scalar, Constant):
            return self._inputs[scalar]
        var = tensor_constant(scalar)
        var.tag.weak = False
        return var

    def finish(self, outputs: Sequence[Variable], kinds: Sequence[Kind]) -> list[Variable]:
        """The tensors, all of the full broadcast shape, whose elements are `outputs`."""
        self.check_shapes()
        if not self._nested:
            outputs = [cast(var, kind.settled) for var, kind in zip(outputs, kinds, strict=True)]
        node = outputs[0].owner
        if not (
            node
            and isinstance(node.op, BodyOp)
            and all(var.owner is node for var in outputs)
            and all(var.owner is None for var in node.inputs)
            # `pt.grad` builds a term for each float input, even one that is a number.
            and not any(isinstance(var, Constant) and is_float(var.dtype) for var in node.inputs)
            and Counter(x for x in node.inputs if x in self._inputs) == Counter(list(self._inputs))
        ):
            # `Elemwise` needs an input even if the result is a constant.
            inputs = list(self._inputs) or self.read([pt.constant([0])[0]])
            op = Subgraph(freeze(inputs, outputs), self.name)
            outputs = build(op, inputs, op.output_dtypes)
            node = outputs[0].owner

        operands = [pt.atleast_Nd(self.outside(var), n=self.ndim) for var in node.inputs]
        tensors = elemwise(node.op, *operands)
        results = [tensors[var.index] for var in outputs]
        if self._nested:
            for var, kind in zip(results, kinds, strict=True):
                var.tag.weak = kind.weak
        return results
