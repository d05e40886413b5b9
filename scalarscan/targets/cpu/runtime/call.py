"""The part of a Numba function that checks shapes, allocates, and calls a kernel."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.np import arrayobj

from scalarscan.kernel.access import Access, Read
from scalarscan.kernel.compile import Part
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


def numba_type(dtype: str) -> types.Type:
    return numba.from_dtype(np.dtype(dtype))


class Argument(NamedTuple):
    """An input or output as a kernel sees it."""

    data: Value
    shape: Sequence[Value]
    strides: Sequence[Value]
    #: Numba's value of an array that the call allocated.
    array: Value | None = None


@dataclass
class Call:
    """Emits, in a Numba function, the calls of the parts of one kernel."""

    context: Any
    builder: ir.IRBuilder
    #: PyTensor's Numba function for each Op that runs lane by lane.
    functions: Mapping[Foreign, Any]
    #: That of `threads.runner`, or None for one thread.
    team_symbol: str | None
    threads: int
    _allocated: list[tuple[types.Array, Value]] = field(default_factory=list)

    def argument(self, read: Read, kind: types.Type, value: Value) -> Argument:
        context, builder = self.context, self.builder
        no_strides = [int64(0)] * len(read.pattern)
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, value)
            has_axes = read.table_ndim or not read.is_uniform
            return self._view(array) if has_axes else Argument(array.data, (), no_strides)
        # Numba may have given a scalar a wider type than PyTensor's.
        declared = numba_type(read.dtype)
        value = context.cast(builder, value, kind, declared)
        cell = cgutils.alloca_once_value(
            builder, context.get_value_as_data(builder, declared, value)
        )
        return Argument(cell, (), no_strides)

    def _view(self, array: Any) -> Argument:
        shape, strides = (
            cgutils.unpack_tuple(self.builder, x) for x in (array.shape, array.strides)
        )
        return Argument(array.data, shape, strides)

    def check_shapes(
        self, access: Access, inputs: Sequence[Argument], origins: Mapping[int, Origin]
    ) -> None:
        """Make the call raise unless `inputs` broadcast together. The error names `origins`."""
        builder, lengths = self.builder, access.lengths([x.shape for x in inputs])
        if pairs := [pair for each in lengths for pair in pairwise(each)]:
            differ = reduce(builder.or_, (builder.icmp_signed("!=", *pair) for pair in pairs))
            with builder.if_then(differ, likely=False):
                shown = [length for i in origins for length in inputs[i].shape]
                self.context.call_conv.return_dynamic_user_exc(
                    builder,
                    ShapeMismatch,
                    (access.shape_rule, (*origins.values(),), cgutils.pack_array(builder, shown)),
                    [types.UniTuple(types.intp, len(shown))],
                )

    def run(
        self, symbol: str, part: Part[Program], inputs: list[Argument], kinds: Sequence[types.Type]
    ) -> list[Argument]:
        """Allocate outputs of these `kinds`, and fill them. If that fails, the call raises."""
        context, builder, program = self.context, self.builder, part.code
        access, shapes = part.access, [x.shape for x in inputs]
        layout = list(shape := access.shape(shapes, int64(1)))
        for read, x in zip(access.reads, inputs, strict=True):
            layout += [*x.strides, *x.shape] if read.table_ndim else x.strides
        outputs = list(map(self._allocate, kinds, access.output_shapes(shapes, int64(1))))
        partials = tasks.PartialTables(builder, shape, [shapes[i] for _, i in access.scatters])
        fixed = int64(program.scratch_bytes + program.board_bytes)
        memory = context.nrt.allocate(builder, builder.add(fixed, partials.bytes))
        tables = [
            self._table(POINTER, [x.data for x in (*inputs, *outputs)]),
            self._table(INT64, layout),
            self._table(POINTER, list(map(self._thunk, program.foreign))),
        ]
        status, failure = self._launch(symbol, program, tables, memory)
        context.nrt.free(builder, memory)
        self._raise_if_failed(status, failure, program.errors)
        return outputs

    def _raise_if_failed(
        self, status: Any, failure: Value, errors: Sequence[tuple[type[Exception], str]]
    ) -> None:
        context, builder = self.context, self.builder
        failed = builder.or_(status.is_error, builder.icmp_signed("!=", failure, int64(0)))
        with builder.if_then(failed, likely=False):
            self._release(kept=[])
            for number, (error, message) in enumerate(errors, start=1):
                with builder.if_then(builder.icmp_signed("==", failure, int64(number))):
                    context.call_conv.return_user_exc(builder, error, (message,))
            context.call_conv.return_status_propagate(builder, status)

    def finish(self, outputs: Sequence[Argument], kinds: Sequence[types.Type]) -> list[Value]:
        """Numba's values of `outputs`. All other arrays that were allocated are freed."""
        self._release(kept=[x.array for x in outputs])
        return [
            self.context.unpack_value(self.builder, kind, x.data) if x.array is None else x.array
            for x, kind in zip(outputs, kinds, strict=True)
        ]

    def _release(self, kept: Sequence[Value]) -> None:
        for kind, array in self._allocated:
            if not any(array is each for each in kept):
                self.context.nrt.decref(self.builder, kind, array)

    def _launch(
        self, symbol: str, program: Program, tables: list[Value], memory: Value
    ) -> tuple[Any, Value]:
        """Call the kernel, with `memory` for this thread's scratch space and then the board."""
        builder = self.builder
        scratch, board = memory, builder.gep(memory, [int64(program.scratch_bytes)])
        tasks.reset(builder, board)
        function = self._declare(symbol, N_KERNEL_ARGUMENTS)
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
        return self._call(function, arguments)

    def _call(self, function: ir.Function, arguments: Sequence[Value]) -> tuple[Any, Value]:
        pointers = [types.voidptr] * len(arguments)
        return self.context.call_conv.call_function(
            self.builder, function, types.int64, pointers, arguments
        )

    def _declare(self, symbol: str, n_pointers: int) -> ir.Function:
        kind = self.context.call_conv.get_function_type(types.int64, [types.voidptr] * n_pointers)
        return cgutils.get_or_insert_function(self.builder.module, kind, symbol)

    def _allocate(self, kind: types.Type, shape: Sequence[Value]) -> Argument:
        builder = self.builder
        if not isinstance(kind, types.Array):
            return Argument(cgutils.alloca_once(builder, self.context.get_data_type(kind)), (), ())
        array = arrayobj._empty_nd_impl(self.context, builder, kind, shape)
        if sys.platform == "linux" and shape:
            size = builder.mul(array.nitems, array.itemsize)
            with builder.if_then(builder.icmp_signed(">=", size, int64(HUGE_PAGES_FROM_BYTES))):
                page = builder.and_(builder.ptrtoint(array.data, INT64), int64(-PAGE))
                start = builder.inttoptr(page, POINTER)
                llvm_ir.call(builder, "madvise", INT32, start, size, INT32(MADV_HUGEPAGE))
        self._allocated.append((kind, value := array._getvalue()))
        return self._view(array)._replace(array=value)

    def _table(self, kind: ir.Type, values: Sequence[Value]) -> Value:
        builder = self.builder
        table = cgutils.alloca_once(builder, kind, size=max(len(values), 1))
        for i, value in enumerate(values):
            builder.store(builder.bitcast(value, kind), builder.gep(table, [int64(i)]))
        return builder.bitcast(table, POINTER)

    def _thunk(self, foreign: Foreign) -> Value:
        """A function that applies the Op to values in 8-byte slots, and leaves its results."""
        context, module = self.context, self.builder.module
        kind = context.call_conv.get_function_type(types.int64, [types.voidptr])
        thunk = ir.Function(module, kind, module.get_unique_name("lane"))
        thunk.linkage = "internal"
        builder = ir.IRBuilder(thunk.append_basic_block())
        [slots] = context.call_conv.get_arguments(thunk)
        inputs, outputs = (
            list(map(numba_type, each)) for each in (foreign.inputs, foreign.outputs)
        )

        def address(i: int, kind: types.Type) -> Value:
            return slot(builder, slots, i, context.get_data_type(kind))

        dispatcher = types.Dispatcher(self.functions[foreign])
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
