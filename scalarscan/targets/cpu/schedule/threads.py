"""Run a kernel on several POSIX threads, which exist only for the length of the call.

A pool would be state that a fork can break, that concurrent calls share, and that is missing when
Numba loads a function from its cache. The calling thread takes tasks too. It starts its helpers
from inside the kernel, because only the kernel knows how many tasks there are.
"""

import sys
from collections.abc import Sequence
from enum import IntEnum
from functools import cache

from llvmlite import ir

from scalarscan.targets.cpu.schedule import tasks
from scalarscan.targets.cpu.simd import llvm_ir
from scalarscan.targets.cpu.simd.frame import ENTRY, numba_function_type, slot
from scalarscan.targets.cpu.simd.llvm_ir import FALSE, INT32, INT64, POINTER, TRUE, Value, int64

#: The least work, in multiplications, for a thread: several times the cost of starting and joining.
MIN_WORK_PER_THREAD = 10_000_000
#: The caller polls a helper this many times, for some hundred microseconds, before it sleeps.
MAX_POLLS = 1000

N_KERNEL_ARGUMENTS = 6
_KERNEL = numba_function_type(N_KERNEL_ARGUMENTS)
_RECRUIT = ir.FunctionType(ir.VoidType(), [POINTER, INT64])
NULL = ir.Constant(POINTER, None)


class _Team(IntEnum):
    """The 8-byte fields that the threads of a call share. `KERNEL` and the later are arguments."""

    RECRUIT, N_HELPERS, HELPERS, PYTHON_STATE, FAILED = range(5)
    KERNEL, ARRAYS, LAYOUT, FUNCTIONS, BOARD, SCRATCH_BYTES, THREADS, MAY_NEED_GIL = range(5, 13)


N_RUNNER_ARGUMENTS = 1 + len(_Team) - _Team.KERNEL


class _Helper(IntEnum):
    """The 8-byte fields of a helper's own memory. Its scratch space runs from the last field on."""

    THREAD, TEAM, SCRATCH = range(3)


class _Record:
    def __init__(self, builder: ir.IRBuilder, address: Value) -> None:
        self.builder, self.address = builder, address

    def at(self, field: int, kind: ir.Type = POINTER) -> Value:
        return slot(self.builder, self.address, int(field), kind)

    def get(self, field: int, kind: ir.Type = POINTER) -> Value:
        return self.builder.load(self.at(field, kind))

    def set(self, field: int, value: Value) -> None:
        self.builder.store(value, self.at(field, value.type))


def elements_per_thread(cost: int) -> int:
    """The fewest elements, each of `cost` multiplications, that are worth a thread."""
    return -(-MIN_WORK_PER_THREAD // cost)


def recruit(builder: ir.IRBuilder, team: Value, n_chunks: Value, size: Value, cost: int) -> None:
    """Start as many threads as `size` elements are worth, unless the kernel's `team` is null."""
    worth = builder.udiv(size, int64(elements_per_thread(cost)))
    with builder.if_then(_is_set(builder, team)):
        function = _Record(builder, team).get(_Team.RECRUIT, _RECRUIT.as_pointer())
        builder.call(function, [team, llvm_ir.minimum(builder, worth, n_chunks)])


def runner_arguments(
    builder: ir.IRBuilder,
    kernel: ir.Function,
    arguments: Sequence[Value],
    scratch_bytes: int,
    threads: int,
    may_need_gil: bool,
) -> list[Value]:
    """Turn the `arguments` that `kernel` would get on one thread into the arguments of `runner`."""
    *shared, scratch, _ = arguments
    numbers = scratch_bytes, min(threads, tasks.MAX_CHUNKS), int(may_need_gil)
    fields = [builder.inttoptr(int64(number), POINTER) for number in numbers]
    return [scratch, builder.bitcast(kernel, POINTER), *shared, *fields]


@cache
def runner() -> str:
    """The source of the function that runs a kernel on several threads.

    The function follows Numba's calling convention and takes `runner_arguments`. It returns what
    the kernel would return on one thread.
    """
    module = ir.Module()
    given = [field for field in _Team if field >= _Team.KERNEL]
    function, builder = llvm_ir.define(module, ENTRY, numba_function_type(N_RUNNER_ARGUMENTS), "")
    failure, exception, scratch, *arguments = function.args
    team = _Record(builder, builder.bitcast(builder.alloca(INT64, len(_Team)), POINTER))
    helpers = builder.bitcast(builder.alloca(POINTER, tasks.MAX_CHUNKS), POINTER)
    for field, value in zip(given, arguments, strict=True):
        team.set(field, value)
    for field in (_Team.N_HELPERS, _Team.PYTHON_STATE, _Team.FAILED):
        team.set(field, int64(0))
    team.set(_Team.HELPERS, helpers)
    team.set(_Team.RECRUIT, _define_recruit(module))

    status = _take_part(team, failure, exception, scratch, team.address)
    n_helpers = team.get(_Team.N_HELPERS, INT64)

    def join(i: Value) -> None:
        helper = builder.load(llvm_ir.element_pointer(builder, helpers, POINTER, i))
        _join(builder, _Record(builder, helper).get(_Helper.THREAD))
        llvm_ir.call(builder, "free", ir.VoidType(), helper)

    llvm_ir.for_range(builder, n_helpers, join)
    failed = builder.and_(_is_set(builder, team.get(_Team.FAILED)), _is_set(builder, n_helpers))
    with builder.if_then(_is_set(builder, state := team.get(_Team.PYTHON_STATE))):
        llvm_ir.call(builder, "PyEval_RestoreThread", ir.VoidType(), state)
        with builder.if_then(failed):
            llvm_ir.call(builder, "PyErr_Clear", ir.VoidType())
    # Which thread fails first is chance, and a Python exception is lost with its thread. So the
    # caller repeats the work alone, and meets the error of the first failing task itself.
    with builder.if_then(failed):
        tasks.reset(builder, team.get(_Team.BOARD))
        builder.ret(_take_part(team, failure, exception, scratch, NULL))
    builder.ret(status)
    return str(module)


def _is_set(builder: ir.IRBuilder, value: Value) -> Value:
    return builder.icmp_unsigned("!=", value, ir.Constant(value.type, None))


def _join(builder: ir.IRBuilder, thread: Value) -> None:
    """Wait for `thread` by polling, since its last chunk ends sooner than a sleeper would wake."""

    def poll(polls: Value, _: Value) -> tuple[list[Value], Value]:
        polls = builder.add(polls, int64(1))
        runs = _is_set(builder, llvm_ir.call(builder, "pthread_tryjoin_np", INT32, thread, NULL))
        with builder.if_then(runs):
            llvm_ir.call(builder, "sched_yield", INT32)
        return [polls, runs], builder.and_(runs, builder.icmp_signed("<", polls, int64(MAX_POLLS)))

    runs = TRUE
    if sys.platform == "linux":
        _, runs = llvm_ir.repeat(builder, TRUE, [int64(0), runs], poll)
    with builder.if_then(runs):
        llvm_ir.call(builder, "pthread_join", INT32, thread, NULL)


def _take_part(
    team: _Record, failure: Value, exception: Value, scratch: Value, led: Value
) -> Value:
    """Call the kernel and return its status. A failure cancels the chunks not yet claimed.

    `led` is the team's address if this call should start the helpers, and null otherwise.
    """
    builder = team.builder
    shared = map(team.get, (_Team.ARRAYS, _Team.LAYOUT, _Team.FUNCTIONS, _Team.BOARD))
    kernel = team.get(_Team.KERNEL, _KERNEL.as_pointer())
    status = builder.call(kernel, [failure, exception, *shared, scratch, led])
    failed = builder.or_(_is_set(builder, status), _is_set(builder, builder.load(failure)))
    with builder.if_then(failed):
        builder.atomic_rmw("or", team.at(_Team.FAILED, INT64), int64(1), "monotonic")
        tasks.cancel(builder, team.get(_Team.BOARD))
    return status


def _define_helper(module: ir.Module) -> ir.Function:
    function, builder = llvm_ir.define(module, "helper", ir.FunctionType(POINTER, [POINTER]))
    helper = _Record(builder, function.args[0])
    failure, exception = builder.alloca(INT64), builder.bitcast(builder.alloca(POINTER), POINTER)
    scratch = builder.bitcast(helper.at(_Helper.SCRATCH), POINTER)
    _take_part(_Record(builder, helper.get(_Helper.TEAM)), failure, exception, scratch, NULL)
    builder.ret(NULL)
    return function


def _define_recruit(module: ir.Module) -> ir.Function:
    """``recruit(team, n_threads)``. If the system refuses a thread, the others do its share."""
    function, builder = llvm_ir.define(module, "recruit", _RECRUIT)
    team, wanted = _Record(builder, function.args[0]), function.args[1]
    wanted = builder.sub(llvm_ir.minimum(builder, wanted, team.get(_Team.THREADS, INT64)), int64(1))
    any_wanted = builder.icmp_signed(">", wanted, int64(0))

    # The caller releases the GIL, or a helper that needs it would deadlock with the caller's join.
    with (
        builder.if_then(builder.and_(any_wanted, _is_set(builder, team.get(_Team.MAY_NEED_GIL)))),
        builder.if_then(_is_set(builder, llvm_ir.call(builder, "PyGILState_Check", INT32))),
    ):
        team.set(_Team.PYTHON_STATE, llvm_ir.call(builder, "PyEval_SaveThread", POINTER))

    def start(count: Value) -> tuple[list[Value], Value]:
        size = builder.add(team.get(_Team.SCRATCH_BYTES, INT64), int64(8 * _Helper.SCRATCH))
        helper = _Record(builder, llvm_ir.call(builder, "malloc", POINTER, size))

        def create() -> list[Value]:
            helper.set(_Helper.TEAM, team.address)
            arguments = helper.at(_Helper.THREAD), NULL, _define_helper(module), helper.address
            refused = _is_set(builder, llvm_ir.call(builder, "pthread_create", INT32, *arguments))
            with builder.if_then(refused):
                llvm_ir.call(builder, "free", ir.VoidType(), helper.address)
            return [builder.not_(refused)]

        has_memory = _is_set(builder, helper.address)
        [started] = llvm_ir.choose(builder, has_memory, create, lambda: [FALSE])
        entry = llvm_ir.element_pointer(builder, team.get(_Team.HELPERS), POINTER, count)
        builder.store(helper.address, entry)
        count = builder.add(count, builder.zext(started, INT64))
        return [count], builder.and_(started, builder.icmp_signed("<", count, wanted))

    team.set(_Team.N_HELPERS, *llvm_ir.repeat(builder, any_wanted, [int64(0)], start))
    builder.ret_void()
    return function
