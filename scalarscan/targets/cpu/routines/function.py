"""The Numba function of a routine."""

from collections.abc import Sequence
from itertools import count, islice
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.np import arrayobj
from pytensor.link.numba.dispatch.basic import get_numba_type

from scalarscan._compat import Apply
from scalarscan.kernel.access import Read
from scalarscan.kernel.cache import digest, generator_digest
from scalarscan.targets.cpu.routines.emitter import N_ARGUMENTS, Code
from scalarscan.targets.cpu.routines.statements import BLOCK, GROW, NO_BLOCK, field
from scalarscan.targets.cpu.runtime.call import Argument, Call, keep_freed_outputs
from scalarscan.targets.cpu.runtime.function import lane_function
from scalarscan.targets.cpu.runtime.native import link
from scalarscan.targets.cpu.schedule.columns import CACHE_LINE
from scalarscan.targets.cpu.schedule.threads import N_RUNNER_ARGUMENTS, NULL, runner
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import slot
from scalarscan.targets.cpu.simd.llvm_ir import INT64, POINTER, Value, int64


def numba_function(node: Apply, code: Code) -> tuple[Any, str | None]:
    """The function that runs `code` on the inputs of `node`, and its key in Numba's cache."""
    keep_freed_outputs()
    symbol = link(code.source)
    team_symbol = link(runner()) if code.threads > 1 else None
    foreign = {each: lane_function(each) for each in code.foreign}
    functions = {each: function for each, (function, _) in foreign.items()}
    results = [get_numba_type(var.type, "C") for var in node.outputs]
    result = types.Tuple(results) if len(results) > 1 else results[0]
    dtypes = [var.dtype for var in node.inputs]

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        builder.function.attributes.add("noinline")
        call = _RoutineCall(context, builder, functions, team_symbol, code.threads)
        inputs = map(call.dense, dtypes, signature.args[0], cgutils.unpack_tuple(builder, args[0]))
        values = call.run_routine(symbol, code, list(inputs), results)
        return context.make_tuple(builder, result, values) if len(values) > 1 else values[0]

    @numba.extending.intrinsic
    def cpu_routine(typing_context: Any, *inputs: types.Type) -> Any:
        return result(types.StarArgTuple.from_types(inputs)), codegen

    keys = [key for _, key in foreign.values()]
    sizes = code.scratch_bytes, code.n_blocks
    described = symbol, team_symbol, sizes, code.errors, dtypes, str(result), keys
    return cpu_routine, None if None in keys else digest(*described, generator_digest())


class _RoutineCall(Call):
    def dense(self, dtype: str, kind: types.Type, value: Value) -> Argument:
        """An input in C order, which is a copy if it was in any other."""
        if isinstance(kind, types.Array) and kind.ndim and kind.layout != "C":
            signature = kind.copy(layout="C", readonly=False)(kind)
            value = arrayobj._as_layout_array(self.context, self.builder, signature, [value], "C")
            self._allocated.append((kind := signature.return_type, value))
        return self.argument(Read(dtype, (), getattr(kind, "ndim", 0)), kind, value)

    def run_routine(
        self, symbol: str, code: Code, inputs: Sequence[Argument], kinds: Sequence[types.Type]
    ) -> list[Value]:
        context, builder = self.context, self.builder
        given = [length for x in inputs for length in x.shape]
        numbers = self._table(INT64, given + [int64(0)] * sum(getattr(x, "ndim", 1) for x in kinds))
        blocks = self._table(BLOCK, [NO_BLOCK] * code.n_blocks)
        scratch = context.nrt.meminfo_alloc_aligned(builder, int64(code.scratch_bytes), CACHE_LINE)
        team = self._declare(self.team_symbol, N_RUNNER_ARGUMENTS) if self.team_symbol else NULL
        arguments = [
            self._table(POINTER, [x.data for x in inputs]),
            numbers,
            self._table(POINTER, list(map(self._thunk, code.foreign))),
            blocks,
            context.nrt.meminfo_data(builder, scratch),
            builder.bitcast(self._grow(), POINTER),
            builder.bitcast(team, POINTER),
        ]
        status, failure = self._call(self._declare(symbol, N_ARGUMENTS), arguments)

        positions = count(len(given))
        records = (
            llvm_ir.element_pointer(builder, blocks, BLOCK, int64(j)) for j in range(code.n_blocks)
        )

        def output(kind: types.Type) -> Value:
            if not isinstance(kind, types.Array):
                place = slot(builder, numbers, next(positions), context.get_data_type(kind))
                return context.unpack_value(builder, kind, place)
            shape = [builder.load(slot(builder, numbers, i)) for i in islice(positions, kind.ndim)]
            return self._array(kind, shape, next(records))

        outputs = list(map(output, kinds))
        for owner in (scratch, *(builder.load(field(builder, record, 2)) for record in records)):
            _free(context, builder, owner)
        self._raise_if_failed(status, failure, code.errors)
        self._release(kept=outputs)
        return outputs

    def _array(self, kind: types.Array, shape: Sequence[Value], record: Value) -> Value:
        """The array that owns the block of `record`."""
        context, builder = self.context, self.builder
        array = context.make_array(kind)(context, builder)
        itemsize = int64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
        strides = [llvm_ir.product(builder, [itemsize, *shape[i + 1 :]]) for i in range(kind.ndim)]
        data, _, owner = cgutils.unpack_tuple(builder, builder.load(record), 3)
        data = builder.bitcast(data, array.data.type)
        arrayobj.populate_array(array, data, shape, strides, itemsize, owner)
        self._allocated.append((kind, value := array._getvalue()))
        return value

    def _grow(self) -> ir.Function:
        """A block at least doubles, so that one which grows by steps is seldom copied."""
        context, module = self.context, self.builder.module
        function, builder = llvm_ir.define(module, module.get_unique_name("grow"), GROW)
        record, wanted = function.args
        places = [field(builder, record, number) for number in range(3)]
        old_data, old_size, old_owner = map(builder.load, places)
        with builder.if_then(builder.icmp_signed("<", wanted, int64(0))):
            _free(context, builder, old_owner)
            builder.ret(llvm_ir.TRUE)
        size = llvm_ir.maximum(builder, wanted, builder.add(old_size, old_size))
        owner = context.nrt.meminfo_alloc_aligned_unchecked(builder, size, CACHE_LINE)
        with builder.if_then(cgutils.is_null(builder, owner), likely=False):
            builder.ret(llvm_ir.FALSE)
        data = context.nrt.meminfo_data(builder, owner)
        cgutils.raw_memcpy(builder, data, old_data, llvm_ir.maximum(builder, old_size, int64(0)), 1)
        _free(context, builder, old_owner)
        for value, place in zip((data, size, owner), places, strict=True):
            builder.store(value, place)
        builder.ret(llvm_ir.TRUE)
        return function


def _free(context: Any, builder: ir.IRBuilder, owner: Value) -> None:
    context.nrt.decref(builder, types.MemInfoPointer(types.voidptr), owner)
