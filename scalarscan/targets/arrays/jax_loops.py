"""Scalar graphs in JAX: `lax.while_loop` over whole arrays, which `jax.grad` can differentiate."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from pytensor.link.jax.dispatch import jax_funcify

from scalarscan._compat import Constant, Graph, ps
from scalarscan.autodiff import Derivative
from scalarscan.autodiff.derivative import Slot, Undefined
from scalarscan.autodiff.entries import change_op, shifted
from scalarscan.autodiff.expand import expansion
from scalarscan.autodiff.orders import plus
from scalarscan.kernel.access import Read, Write
from scalarscan.kernel.body import Body
from scalarscan.kernel.compile import optimize
from scalarscan.kernel.description import Kernel
from scalarscan.ops.base import nested_nodes
from scalarscan.ops.checks import Check
from scalarscan.ops.elemwise import elemwise
from scalarscan.ops.primitives import RaiseIf, is_float
from scalarscan.ops.shapes import CheckRows
from scalarscan.targets.arrays.masked import MaskedArrays, Step

type Array = Any


class Table(NamedTuple):
    """An input that is read whole. Among the arrays that broadcast, it counts as a scalar."""

    entries: Array

    @property
    def shape(self) -> tuple[()]:
        return ()

    def at(self, indices: Sequence[Array]) -> Array:
        """The entries at `indices`, and 0 where those are outside."""
        indices = jnp.broadcast_arrays(*indices)
        if not self.entries.size:
            return jnp.zeros(indices[0].shape, self.entries.dtype)
        pairs = list(zip(indices, self.entries.shape, strict=True))
        is_inside = reduce(jnp.logical_and, ((i >= 0) & (i < n) for i, n in pairs))
        entries = self.entries[tuple(jnp.where(is_inside, i, 0) for i in indices)]
        return jnp.where(is_inside, entries, jnp.zeros_like(entries))


@jax_funcify.register(CheckRows)
def jax_funcify_CheckRows(op: CheckRows, **kwargs: Any) -> Callable[..., Array]:
    def check(rows: Array, condition: Array) -> Array:
        if len(rows) < op.count:  # A shape is known while JAX traces, though `condition` is not.
            raise ValueError(op.msg)
        return rows

    return check


@lru_cache(maxsize=64)
def _optimized(op: Derivative, passes: frozenset[str]) -> Graph:
    graph = expansion(op)
    body = Body(graph.inputs, graph.outputs, [Write.DENSE] * len(graph.outputs))
    reads = [Read(dtype, ()) for dtype in op.input_dtypes]
    [part] = optimize(Kernel.of(body, reads, ndim=0), passes - {"expand"})
    graph = part.code.graph
    for node in nested_nodes(graph):
        if isinstance(node.op, Undefined):
            raise NotImplementedError(f"JAX cannot differentiate this loop: {node.op.reason}.")
    return graph


def differentiable(op: Derivative, passes: frozenset[str]) -> Callable[..., list[Array]]:
    """Turn `op` into a JAX function that has its own rule for derivatives.

    `jax.grad` cannot transpose a `while_loop`. So the rule computes the partial derivatives in
    another such function, and JAX transposes only their products with the tangents.
    """

    @jax.custom_jvp
    def function(*inputs: Array) -> list[Array]:
        shape = jnp.broadcast_shapes(*(x.shape for x in inputs))
        outputs = _Arrays().evaluate(_optimized(op, passes), inputs)
        return [jnp.broadcast_to(y, shape) for y in outputs]

    def jvp(inputs: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        moved = {
            i: tangent
            for i, tangent in enumerate(tangents)
            if is_float(op.input_dtypes[i])
            and not isinstance(getattr(tangent, "entries", tangent), SymbolicZero)
        }
        active = {i: dx for i, dx in moved.items() if not isinstance(dx, Table)}
        of_tables = [
            _along_table(op, passes, inputs, i, moved[i]) for i in moved if i not in active
        ]
        orders = [*op.orders, *(plus(order, i) for order in op.orders for i in active)]
        higher = Derivative(op.base, orders)
        found = dict(zip(higher.slots, differentiable(higher, passes)(*inputs), strict=True))

        def tangent_of(order: tuple[int, ...], j: int) -> Array:
            y = found[order, j]
            if not is_float(y.dtype.name):
                return np.zeros(y.shape, jax.dtypes.float0)
            terms = [(found[plus(order, i), j] * dx).astype(y.dtype) for i, dx in active.items()]
            terms += [each[order, j].astype(y.dtype) for each in of_tables]
            return sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)

        return [found[slot] for slot in op.slots], [tangent_of(*slot) for slot in op.slots]

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _along_table(
    op: Derivative, passes: frozenset[str], inputs: Sequence[Array], i: int, tangent: Table
) -> dict[Slot, Array]:
    """The tangents that one of table `i` gives the float outputs, by a derivative in each entry."""
    shape, ndim = tangent.entries.shape, len(jnp.broadcast_shapes(*(x.shape for x in inputs)))
    at = [k.reshape(k.shape + (1,) * ndim) for k in jnp.indices(shape, sparse=True)]
    base = change_op(op.base, [i], [*["int64"] * len(at), op.input_dtypes[i]], shifted)
    orders = {plus(order, base.nin - 1): order for order in op.orders}
    higher = Derivative(base, orders)
    slopes = differentiable(higher, passes)(*inputs, *at, jnp.zeros((), tangent.entries.dtype))
    return {
        (orders[order], j): jnp.tensordot(tangent.entries, slope, len(shape))
        for (order, j), slope in zip(higher.slots, slopes, strict=True)
    }


@lru_cache(maxsize=1024)
def _scalar_function(op: ps.ScalarOp, dtypes: tuple[str, ...]) -> tuple[Any, str]:
    [output] = elemwise(op, *(pt.vector(dtype=dtype) for dtype in dtypes))
    return jax_funcify(op, node=output.owner), output.dtype


@custom_vmap
def _any_in_batch(flags: Array) -> Array:
    """Whether any flag is set, in any member of an enclosing `jax.vmap` too.

    With a batched predicate, `lax.cond` would run both of its branches.
    """
    return jnp.any(flags)


@_any_in_batch.def_vmap
def _over_the_batch(size: int, batched: Sequence[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(flags), False


def _raise(op: RaiseIf) -> None:
    raise op.error(op.message)


class _Arrays(MaskedArrays[Array]):
    def literal(self, var: Constant) -> Array:
        return np.asarray(var.data, jax.dtypes.canonicalize_dtype(var.dtype))

    def elementwise(self, op: ps.ScalarOp, *operands: Array) -> list[Array]:
        function, dtype = _scalar_function(op, tuple(x.dtype.name for x in operands))
        return [jnp.asarray(function(*operands), jax.dtypes.canonicalize_dtype(dtype))]

    def once(self, value: Array) -> Array:
        # XLA would recompute the value for each use, and fuse multiply-adds in only some copies.
        return jax.lax.optimization_barrier(value)

    def raise_if(self, op: RaiseIf, failed: Array, value: Array) -> Array:
        if isinstance(op, Check):
            return value  # Under JAX, PyTensor and PyMC skip a check outside a loop too.
        # An exception is a side effect, which `pure_callback` must not have. `io_callback` may have
        # one, but JAX refuses that callback in a batched `while_loop`, as in vectorised chains.
        report = partial(jax.debug.callback, partial(_raise, op))
        jax.lax.cond(_any_in_batch(failed), report, lambda: None)
        return jnp.where(failed, np.nan, value) if is_float(value.dtype.name) else value

    def look_up(self, table: Table, indices: Sequence[Array]) -> Array:
        return table.at(indices)

    def repeat(
        self, limits: Array, step: Step[Array], init: list[Array], reads: list[Array], name: str
    ) -> list[Array]:
        counter, running, *state = init
        shape = jnp.broadcast_shapes(*(x.shape for x in (*init, *reads)))
        start = [jnp.asarray(counter), *(jnp.broadcast_to(x, shape) for x in (running, *state))]

        def body(carried: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            update, goes_on = step(carried[0], reads)
            return update, jnp.any(goes_on)

        with jax.named_scope(name):
            final, _ = jax.lax.while_loop(lambda pair: pair[1], body, (start, jnp.any(start[1])))
        return final
