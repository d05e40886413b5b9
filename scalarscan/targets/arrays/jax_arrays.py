"""Lower a loop over arrays to `jax.vmap`, `lax.scan` or `lax.while_loop`.

JAX must know every shape while it traces. So where values decide the number of steps, each trace
has a row for the most steps that there can be, and a loop that reads it takes only the first rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import JAX, Mode
from pytensor.graph.rewriting.basic import get_active_mode
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from scalarscan._compat import Apply, Constant, FunctionGraph, Graph, Variable, ps, toposort
from scalarscan.arrays.batches import is_batch, without_sums
from scalarscan.arrays.builder import MISMATCH
from scalarscan.arrays.limit import Limit
from scalarscan.arrays.loop import ArrayLoop, Loop, in_python, is_small_constant
from scalarscan.ops.graph import captured
from scalarscan.ops.primitives import is_float
from scalarscan.rewrites.routines import RoutineOp, has_array_loops
from scalarscan.targets.arrays.jax_loops import Array

type Arrays = list[Array]

#: A larger limit, such as `sys.maxsize`, counts as none.
MAX_PADDED_STEPS = 10**7
_UNLIMITED = pt.constant(MAX_PADDED_STEPS + 1, dtype="int64")
NO_LIMIT = (
    "JAX must know how many states to keep for the gradient of {name} with elementwise=False. Give "
    f"it a constant number of steps, or a constant `max_steps` of at most {MAX_PADDED_STEPS:,}. "
    "A fori_loop whose bounds vary can be written as such a while_loop."
)
IS_RAGGED = (
    "Under JAX no shape can depend on values, but here they decide the number of steps of {name}, "
    "and with it the length of a result. Give the loop a constant number of steps, or one that is "
    "the length of an array. If this is a batch of gradients, take the gradient of the whole "
    "batch, after pt.vectorize."
)


class JaxLoop(ArrayLoop):
    """Its step is rewritten for JAX. It has one more input, which is the most steps it can take."""

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [var.type() for var in super().make_node(*inputs[:-1]).outputs])


class FromShapes(RoutineOp):
    """An integer that NumPy computes while JAX traces, since it reads only shapes."""


def _known_from_shapes(outputs: Sequence[Variable]) -> Callable[[Variable], bool]:
    known: set[Variable] = set()

    def is_known(var: Variable) -> bool:
        return var in known or isinstance(var, Constant)

    for node in toposort(outputs):
        if isinstance(node.op, Shape | Shape_i | FromShapes) or all(map(is_known, node.inputs)):
            known.update(() if isinstance(node.op, ArrayLoop) else node.outputs)
    return is_known


def _static(count: Variable) -> Variable | None:
    """`count` as a number that is known while JAX traces, if it can be."""
    if isinstance(count, Constant) or isinstance(count.owner_op, Shape_i | FromShapes):
        return count
    if not (is_known := _known_from_shapes([count]))(count):
        return None
    readers = (x for x in toposort([count]) if isinstance(x.op, Shape | Shape_i | FromShapes))
    sized = {var for node in readers for var in node.inputs if not is_known(var)}
    inputs = captured([count], sized)
    return FromShapes(Graph.from_io(inputs, [count]))(*inputs)


def _most_steps(count: Variable) -> Variable:
    if (number := _static(count)) is not None:
        return number
    if count.owner and isinstance(count.owner.op, JaxLoop):
        return count.owner.inputs[-1]
    if count.owner and isinstance(getattr(count.owner.op, "scalar_op", None), ps.Cast):
        return _most_steps(count.owner.inputs[0])
    if count.owner and isinstance(getattr(count.owner.op, "scalar_op", None), ps.Maximum):
        match count.owner.inputs:
            case [n, Constant(data=0)] | [Constant(data=0), n]:
                return _most_steps(n)
    return pt.constant(1, dtype="int64") if count.dtype == "bool" else _UNLIMITED


def _only_loops_read(fgraph: FunctionGraph, trace: Variable) -> bool:
    """Whether no Op would take the rows that pad `trace` for results."""
    return all(
        (isinstance(client.op, ArrayLoop) and i in client.op.split_inputs(range(i + 1)).sequences)
        or (isinstance(client.op, Elemwise) and _only_loops_read(fgraph, client.outputs[0]))
        for client, i in fgraph.clients[trace]
    )


def lower(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    if isinstance(node.op, ArrayLoop):
        return _lower_loop(fgraph, node)
    if isinstance(node.op, Limit) or not has_array_loops(fgraph):
        return None
    # The arrays that a loop steps over, such as zero cotangents, need static lengths too.
    first = len(node.inputs) - node.outputs[0].ndim
    lengths = [n if (known := _static(n)) is None else known for n in node.inputs[first:]]
    if lengths and _only_loops_read(fgraph, node.outputs[0]):
        most = _most_steps(lengths[0])
        lengths[0] = lengths[0] if most is _UNLIMITED else most
    return node.op.make_node(*node.inputs[:first], *lengths).outputs


def _lower_loop(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    loop, exact = node.op.opened(node.inputs), _static(node.inputs[0])
    traces = node.op.split_outputs(node.outputs).traces
    if (loop.is_while or exact is None) and not all(_only_loops_read(fgraph, x) for x in traces):
        return None
    if exact is None:
        return _in_jax(fgraph, loop)
    return without_sums(replace(loop, n_steps=exact), partial(_in_jax, fgraph))


def _in_jax(fgraph: FunctionGraph, loop: Loop) -> list[Variable]:
    # PyTensor's rewrites for JAX must see where the lengths in the step come from.
    is_known = _known_from_shapes(loop.outputs)
    node = loop.node(
        lambda x: is_small_constant(x) or (is_known(x) and not is_float(getattr(x, "dtype", "")))
    )
    op = JaxLoop.like(node.op, _rewritten(node.op.step, get_active_mode(fgraph)))
    return op.make_node(*node.inputs, _most_steps(loop.n_steps)).outputs


def _rewritten(graph: Graph, mode: Mode) -> Graph:
    fgraph = graph.unfreeze()
    fgraph._compile_mode = mode
    mode.optimizer.rewrite(fgraph)
    return Graph.from_io(fgraph.inputs, fgraph.outputs)


@jax_funcify.register(Limit)
def jax_funcify_Limit(op: Limit, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    """JAX's own derivatives are those of the steps in which the next two orders settle."""

    def in_jax(graph: Graph) -> Callable[..., Arrays]:
        own = [var.type() for var in graph.inputs]
        max_steps = node.inputs[0] if isinstance(node.inputs[0], Constant) else own[0]
        graph = Graph.from_io(own, graph.bind([max_steps, *own[1:]]))
        with jax.ensure_compile_time_eval():  # Its constants must outlive the present trace.
            function = jax_funcify(_rewritten(graph, JAX).unfreeze())
        return lambda *inputs: _typed(function(*inputs), graph.outputs)

    private = cache(lambda: in_jax(op.private_graph(op.order + 2)))
    function = jax.custom_jvp(in_jax(op.graph))

    @function.defjvp
    def jvp(inputs: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        _, slopes = jax.jvp(private(), inputs, tangents)
        return function(*inputs), [*slopes, *[np.zeros((), jax.dtypes.float0)] * (not op.order)]

    def limit(*inputs: Array) -> Any:
        outputs = function(*_typed(inputs, node.inputs))
        return outputs if len(outputs) > 1 else outputs[0]

    return limit


@jax_funcify.register(ArrayLoop)
def jax_funcify_ArrayLoop(op: ArrayLoop, **kwargs: Any) -> None:
    raise NotImplementedError(IS_RAGGED.format(name=op.name))


@jax_funcify.register(FromShapes)
def jax_funcify_FromShapes(op: FromShapes, node: Apply, **kwargs: Any) -> Callable[..., int]:
    def from_shapes(*arrays: Array) -> int:
        pairs = zip(arrays, node.inputs, strict=True)
        blanks = (np.broadcast_to(np.zeros((), var.dtype), jnp.shape(x)) for x, var in pairs)
        return int(in_python(op.graph)(*blanks)[0])

    return from_shapes


@jax_funcify.register(JaxLoop)
def jax_funcify_JaxLoop(op: JaxLoop, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    function = jax_funcify(op.step.unfreeze())

    def step(invariants: Sequence[Array], state: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
        results = _typed(function(*state, *rows, *invariants), op.step.outputs)
        if [x.shape for x in results[: op.n_state]] != [x.shape for x in state]:
            raise ValueError(MISMATCH)
        return results[: op.n_state], results[op.n_state :]

    def loop(*inputs: Array) -> Any:
        count, init, sequences, invariants = op.split_inputs(inputs[:-1])
        init, sequences = _typed(init, op.step.inputs), list(sequences)
        is_exact = isinstance(count, int)
        length = len(sequences[0]) if sequences and not is_exact else max(inputs[-1], 0)
        if any(len(sequence) != length for sequence in sequences):
            raise ValueError(MISMATCH)
        if op.is_while or not is_exact:
            final, traces, count = _padded(op, step, length)(count, init, sequences, invariants)
        elif is_batch(op):
            final, traces = jax.vmap(partial(step, invariants, []))(sequences)
        else:
            final, traces = jax.lax.scan(
                partial(step, invariants), init, sequences, length, op.reverse
            )
        outputs = [*final, *traces, length if is_exact and not op.is_while else count]
        return outputs if len(outputs) > 1 else outputs[0]

    return jax.named_scope(op.name)(loop)


def _typed(arrays: Sequence[Array], variables: Sequence[Variable]) -> Arrays:
    pairs = zip(arrays, variables, strict=False)
    return [jnp.asarray(x, jax.dtypes.canonicalize_dtype(var.dtype)) for x, var in pairs]


def _padded(op: JaxLoop, step: Callable[..., Any], length: int) -> Callable[..., Any]:
    """The loop for a `count` of at most `length` steps, as a function that JAX can differentiate.

    `jax.grad` cannot transpose a `while_loop`, so its rule is a `scan` that skips the last steps.
    """
    has_limit = length <= MAX_PADDED_STEPS
    if len(op.step.outputs) > op.n_state and not has_limit:
        raise NotImplementedError(NO_LIMIT.format(name=op.name))

    def run(repeat: Any, count: Array, init: Arrays, sequences: Arrays, invariants: Arrays) -> Any:
        def goes_on(carried: Any) -> Array:
            state, _, turn = carried
            return (turn < count) & ~state[-1] if op.is_while else turn < count

        def advance(carried: Any) -> Any:
            state, traces, turn = carried
            t = count - 1 - turn if op.reverse else turn
            state, rows = step(invariants, state, [jnp.asarray(x)[t] for x in sequences])
            return state, [x.at[t].set(row) for x, row in zip(traces, rows, strict=True)], turn + 1

        rows = [jnp.zeros(x.shape[1:], x.dtype) for x in sequences]
        _, emitted = jax.eval_shape(partial(step, invariants), init, rows)
        start = init, [jnp.zeros((length, *x.shape), x.dtype) for x in emitted], jnp.zeros((), int)
        return repeat(goes_on, advance, start) if length else start

    def skipping(goes_on: Any, advance: Any, start: Any) -> Any:
        def turn(carried: Any, _: None) -> tuple[Any, None]:
            return jax.lax.cond(goes_on(carried), advance, lambda x: x, carried), None

        return jax.lax.scan(turn, start, length=length)[0]

    if not has_limit:
        return partial(run, jax.lax.while_loop)
    function = jax.custom_jvp(lambda *inputs: run(jax.lax.while_loop, *inputs))
    function.defjvp(partial(jax.jvp, partial(run, skipping)))
    return function
