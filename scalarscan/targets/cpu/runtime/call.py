"""The part of a Numba function that checks shapes, allocates, and calls a kernel."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import pairwise
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.np import arrayobj

from scalarscan.kernel.access import Access
from scalarscan.ops.shapes import Origin, ShapeMismatch
from scalarscan.targets.cpu.schedule import tasks
from scalarscan.targets.cpu.schedule.program import Program
from scalarscan.targets.cpu.schedule.threads import N_KERNEL_ARGUMENTS, NULL, runner_arguments
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import Foreign, slot
from scalarscan.targets.cpu.simd.llvm_ir import INT32, INT64, POINTER, Value, int64

#: As NumPy does, ask Linux for huge pages from this size on: page faults would dominate otherwise.
HUGE_PAGES_FROM_BYTES = 4 << 20
MADV_HUGEPAGE, PAGE = 14, 4096
#: Enough for several outputs that are too small for huge pages.
KEPT_BYTES = 4 * HUGE_PAGES_FROM_BYTES


@cache
def keep_freed_outputs() -> None:
    """Free one large array, untouched, as most programs soon do anyway.

    glibc gives the top of its heap back to the system once that is twice the largest block freed
    so far. Until then, a kernel with two outputs would fault in their pages again on every call.
    """
    np.empty(KEPT_BYTES, "uint8")


def check_shapes(
    context: Any,
    builder: ir.IRBuilder,
    access: Access,
    shapes: Sequence[Sequence[Value]],
    origins: Sequence[Origin],
) -> None:
    """Make the call raise unless inputs of these `shapes` broadcast together."""
    if pairs := [pair for lengths in access.lengths(shapes) for pair in pairwise(lengths)]:
        differ = reduce(builder.or_, (builder.icmp_signed("!=", *pair) for pair in pairs))
        with builder.if_then(differ, likely=False):
            shown = [i for i, origin in enumerate(origins) if not all(origin.pattern)]
            lengths = cgutils.pack_array(builder, [n for i in shown for n in shapes[i]])
            context.call_conv.return_dynamic_user_exc(
                builder,
                ShapeMismatch,
                (access.shape_rule, tuple(origins[i] for i in shown), lengths),
                [types.UniTuple(types.intp, len(shown) * access.ndim)],
            )


@dataclass
class Call:
    """Emits, in a Numba function, one call of a kernel."""

    context: Any
    builder: ir.IRBuilder
    program: Program
    symbol: str
    #: That of `threads.runner`, or None for one thread.
    team_symbol: str | None
    threads: int

    def run(
        self,
        inputs: Sequence[Any],
        access: Access,
        shapes: Sequence[Sequence[Value]],
        results: Sequence[types.Array],
        functions: Sequence[Any],
    ) -> list[Value]:
        context, builder, convention = self.context, self.builder, self.context.call_conv
        shape = access.shape(shapes, int64(1))
        outputs = list(map(self._allocate, results, access.output_shapes(shape, int64(1))))
        n_bytes = self.program.board_bytes + self.program.scratch_bytes
        scratch_type = types.Array(types.uint8, 1, "C")
        scratch = self._allocate(scratch_type, [int64(n_bytes)])
        strides = [s for array in inputs for s in cgutils.unpack_tuple(builder, array.strides)]
        thunks = [self._thunk(*pair) for pair in zip(self.program.foreign, functions, strict=True)]
        tables = [
            self._table(POINTER, [array.data for array in (*inputs, *outputs)]),
            self._table(INT64, [*shape, *strides]),
            self._table(POINTER, thunks),
        ]
        status, failure = self._launch(tables, scratch.data)
        context.nrt.decref(builder, scratch_type, scratch._getvalue())

        values = [array._getvalue() for array in outputs]
        failed = builder.or_(status.is_error, builder.icmp_signed("!=", failure, int64(0)))
        with builder.if_then(failed, likely=False):
            for kind, value in zip(results, values, strict=True):
                context.nrt.decref(builder, kind, value)
            for number, message in enumerate(self.program.messages, start=1):
                with builder.if_then(builder.icmp_signed("==", failure, int64(number))):
                    convention.return_user_exc(builder, RuntimeError, (message,))
            convention.return_status_propagate(builder, status)
        return values

    def _launch(self, tables: list[Value], memory: Value) -> tuple[Any, Value]:
        """Call the kernel, with `memory` for its board and this thread's scratch space."""
        builder, program = self.builder, self.program
        board, scratch = memory, builder.gep(memory, [int64(program.board_bytes)])
        tasks.reset(builder, board)
        function = self._declare(self.symbol, N_KERNEL_ARGUMENTS)
        arguments = [*tables, board, scratch, NULL]
        if self.team_symbol is not None:
            arguments = runner_arguments(
                builder,
                function,
                arguments,
                program.scratch_bytes,
                self.threads,
                bool(program.foreign),
            )
            function = self._declare(self.team_symbol, len(arguments))
        pointers = [types.voidptr] * len(arguments)
        return self.context.call_conv.call_function(
            builder, function, types.int64, pointers, arguments
        )

    def _declare(self, symbol: str, n_pointers: int) -> ir.Function:
        kind = self.context.call_conv.get_function_type(types.int64, [types.voidptr] * n_pointers)
        return cgutils.get_or_insert_function(self.builder.module, kind, symbol)

    def _allocate(self, kind: types.Array, shape: Sequence[Value]) -> Any:
        builder = self.builder
        array = arrayobj._empty_nd_impl(self.context, builder, kind, shape)
        if sys.platform == "linux" and shape:
            size = builder.mul(array.nitems, array.itemsize)
            with builder.if_then(builder.icmp_signed(">=", size, int64(HUGE_PAGES_FROM_BYTES))):
                page = builder.and_(builder.ptrtoint(array.data, INT64), int64(-PAGE))
                start = builder.inttoptr(page, POINTER)
                llvm_ir.call(builder, "madvise", INT32, start, size, INT32(MADV_HUGEPAGE))
        return array

    def _table(self, kind: ir.Type, values: Sequence[Value]) -> Value:
        builder = self.builder
        table = cgutils.alloca_once(builder, kind, size=max(len(values), 1))
        for i, value in enumerate(values):
            builder.store(builder.bitcast(value, kind), builder.gep(table, [int64(i)]))
        return builder.bitcast(table, POINTER)

    def _thunk(self, foreign: Foreign, function: Any) -> Value:
        """A function that applies `function` to values in 8-byte slots, and leaves its results."""
        context, module = self.context, self.builder.module
        kind = context.call_conv.get_function_type(types.int64, [types.voidptr])
        thunk = ir.Function(module, kind, module.get_unique_name("lane"))
        thunk.linkage = "internal"
        builder = ir.IRBuilder(thunk.append_basic_block())
        [slots] = context.call_conv.get_arguments(thunk)
        inputs, outputs = (
            [numba.from_dtype(np.dtype(dtype)) for dtype in each]
            for each in (foreign.inputs, foreign.outputs)
        )

        def address(i: int, kind: types.Type) -> Value:
            return slot(builder, slots, i, context.get_data_type(kind))

        dispatcher = types.Dispatcher(function)
        signature = dispatcher.get_call_type(context.typing_context, inputs, {})
        args = [context.unpack_value(builder, t, address(i, t)) for i, t in enumerate(inputs)]
        if signature.args and isinstance(
            signature.args[-1], types.StarArgTuple | types.StarArgUniTuple
        ):
            fixed = len(signature.args) - 1
            args[fixed:] = [context.make_tuple(builder, signature.args[-1], args[fixed:])]
        result = context.get_function(dispatcher, signature)(builder, args)
        found = [(result, signature.return_type)]
        if isinstance(signature.return_type, types.BaseTuple):
            found = list(
                zip(cgutils.unpack_tuple(builder, result), signature.return_type, strict=True)
            )
        for i, ((value, source), target) in enumerate(zip(found, outputs, strict=True)):
            value = context.cast(builder, value, source, target)
            context.pack_value(builder, target, value, address(i, target))
        context.call_conv.return_value(builder, int64(0))
        return thunk
