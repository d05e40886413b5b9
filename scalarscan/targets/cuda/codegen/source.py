"""One element's computation as C++ statements, which a host compiler can also run."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import count

from scalarscan._compat import Apply, Constant, Graph, ps
from scalarscan.ops.branch import Branch
from scalarscan.ops.graph import walk
from scalarscan.ops.loop import ScalarLoop
from scalarscan.ops.primitives import RaiseIf, is_float
from scalarscan.ops.tables import Lookup
from scalarscan.targets.maths import PORTABLE, instructions

C_TYPES = {
    "bool": "bool", "float32": "float", "float64": "double",
    "int8": "signed char", "int16": "short", "int32": "int", "int64": "long long",
    "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned int",
    "uint64": "unsigned long long",
}  # fmt: skip

_IN_CUDA_LIBRARY = {ps.Erfinv: "erfinv", ps.Erfcinv: "erfcinv", ps.J0: "j0", ps.J1: "j1"}
DEFINITIONS = PORTABLE | {op: instructions.library(name) for op, name in _IN_CUDA_LIBRARY.items()}

PRELUDE = """\
template <class To, class From> __device__ inline To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Chooses between integers by a mask, so that the compiler sees no minimum or maximum. The
// assembler of CUDA 13.0 fuses those wrongly: after a clip to [0, n], a comparison with n can fail.
template <class T> __device__ inline T choose(bool condition, T a, T b) {
  long long mask = -(long long)condition;
#ifdef __CUDA_ARCH__
  asm("" : "+l"(mask));
#endif
  return b ^ ((a ^ b) & (T)mask);
}

// An input that is read at any index. A thread goes on after a check has failed, so an index may be
// out of range here. It then reads nothing.
template <class T, int NDIM> struct Table {
  const char* data;
  long long shape[NDIM], strides[NDIM];

  template <class... Indices> __device__ T operator()(Indices... indices) const {
    const unsigned long long at[NDIM] = {(unsigned long long)indices...};
    long long offset = 0;
    bool is_inside = true;
#pragma unroll
    for (int axis = 0; axis < NDIM; ++axis) {
      offset += at[axis] * strides[axis];
      is_inside &= at[axis] < shape[axis];
    }
    return is_inside ? *(const T*)(data + offset) : T();
  }
};

// Sums a term from each thread by a fixed tree, so that the sum has the same bits in every run.
template <int MOST, class T> __device__ inline void store_block_sum(double term, T* sum) {
  __shared__ double terms[MOST];
  terms[threadIdx.x] = term;
  __syncthreads();
  for (unsigned half = MOST / 2; half > 0; half /= 2) {
    if (threadIdx.x < half && threadIdx.x + half < blockDim.x)
      terms[threadIdx.x] += terms[threadIdx.x + half];
    __syncthreads();
  }
  if (threadIdx.x == 0) *sum = terms[0];
  __syncthreads();
}
"""

#: The errors of a kernel are numbered down from this, and the highest that occurs is raised. That
#: is the earliest in the code, of which the others may be mere consequences.
FIRST_ERROR = 2**31 - 1

#: Integers must wrap around in these Ops. Signed overflow is undefined in C++, so they go unsigned.
_WRAPPING = {ps.Add: "{} + {}", ps.Sub: "{} - {}", ps.Mul: "{} * {}", ps.Neg: "-{}"}
_WRAPPING[instructions.ShiftLeft] = "{} << {}"
_OPERATORS = {
    ps.TrueDiv: "{} / {}", ps.AND: "{} & {}", ps.OR: "{} | {}", ps.XOR: "{} ^ {}",
    ps.LT: "{} < {}", ps.LE: "{} <= {}", ps.GT: "{} > {}", ps.GE: "{} >= {}", ps.EQ: "{} == {}",
    ps.NEQ: "{} != {}", ps.Switch: "{} ? {} : {}", ps.Cast: "{}",
    instructions.TruncatedDiv: "{} / {}", instructions.ShiftRight: "{} >> {}",
}  # fmt: skip
_FUNCTIONS = {
    ps.Abs: "fabs", ps.Sqrt: "sqrt", ps.Floor: "floor", ps.Ceil: "ceil", ps.Trunc: "trunc",
    ps.RoundHalfToEven: "rint", instructions.CopySign: "copysign", instructions.Fma: "fma",
    instructions.FastFma: "fma",
}  # fmt: skip


def header(name: str) -> str:
    return files(__package__).joinpath(f"{name}.cuh").read_text()


def constants(**values: int) -> str:
    """The declarations that a header needs, with their names in capitals."""
    return "\n".join(f"constexpr int {name.upper()} = {int(n)};" for name, n in values.items())


def literal(var: Constant) -> str:
    if not is_float(var.dtype):
        return f"({C_TYPES[var.dtype]}){int(var.data) % 2**64}ull"
    if math.isfinite(var.data):
        return f"({float(var.data).hex()}{'f' * (var.dtype == 'float32')})"
    unsigned = var.dtype.replace("float", "uint")
    return f"bit_cast<{C_TYPES[var.dtype]}>(({C_TYPES[unsigned]}){var.data.view(unsigned)}ull)"


def expression(node: Apply, operands: Sequence[str]) -> str:
    op, kind, dtype = node.op, type(node.op), node.outputs[0].dtype
    if kind in _WRAPPING:
        unsigned = C_TYPES["uint64" if dtype.endswith("64") else "uint32"]
        prefix = "" if is_float(dtype) else f"({unsigned})"
        return _WRAPPING[kind].format(*(prefix + x for x in operands))
    if kind is ps.Switch and "int" in dtype:
        return f"choose({', '.join(operands)})"
    if kind in _OPERATORS:
        return _OPERATORS[kind].format(*operands)
    if kind is ps.Invert:
        return ("!" if dtype == "bool" else "~") + operands[0]
    if kind is Lookup:
        return f"{operands[-1]}({', '.join(operands[:-1])})"
    if kind is instructions.Bitcast:
        return f"bit_cast<{C_TYPES[dtype]}>({operands[0]})"
    if kind in _FUNCTIONS:
        op = instructions.LibraryCall(_FUNCTIONS[kind])
    if isinstance(op, instructions.LibraryCall):
        return f"{op.name_for(dtype)}({', '.join(operands)})"
    raise NotImplementedError(
        f"The CUDA target has no implementation of {op}. Apply it outside the loop, use its "
        "counterpart in scalarscan.special if there is one, or compile with ss.mode('cpu')."
    )


class Writer:
    """Collects statements. A failed check leaves the number of its error in `*failure`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.errors: list[tuple[type[Exception], str]] = []
        self._depth = 0
        self._numbers = count()

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def braces(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + tail)

    def declare(self, dtype: str, value: str | None = None, *, mutable: bool = False) -> str:
        name = f"v{next(self._numbers)}"
        qualifier = "" if mutable or value is None else "const "
        self.line(f"{qualifier}{C_TYPES[dtype]} {name}{'' if value is None else f' = {value}'};")
        return name

    def assign(self, names: Sequence[str], values: Sequence[str]) -> None:
        for name, value in zip(names, values, strict=True):
            self.line(f"{name} = {value};")

    def run(self, graph: Graph, inputs: Sequence[str]) -> list[str]:
        return walk(graph, inputs, self.visit, literal)

    def visit(self, node: Apply, operands: list[str]) -> list[str]:
        op = node.op
        if isinstance(op, ScalarLoop):
            is_short = isinstance(limit := node.inputs[0], Constant) and 0 <= limit.data < 2**31
            return self._loop(op, operands, "int" if is_short else "long long")
        if isinstance(op, Branch):
            results = [self.declare(dtype) for dtype in op.output_dtypes]
            for head, arm in zip((f"if ({operands[0]})", "else"), op.arms, strict=True):
                with self.braces(head):
                    self.assign(results, self.run(arm, operands[1:]))
            return results
        if isinstance(op, RaiseIf):
            if (error := (op.error, op.message)) not in self.errors:
                self.errors.append(error)
            number = FIRST_ERROR - self.errors.index(error)
            self.line(f"if ({operands[0]}) atomicMax(failure, {number});")
            return [operands[1]]
        return [self.declare(node.outputs[0].dtype, expression(node, operands))]

    def _loop(self, op: ScalarLoop, operands: list[str], counter: str) -> list[str]:
        n_steps, init, constant = op.split_inputs(operands)
        dtypes, _ = op.split_outputs(op.output_dtypes)
        state = [self.declare(t, x, mutable=True) for t, x in zip(dtypes, init, strict=True)]
        done = [self.declare("bool", "true", mutable=True)] if op.is_while else []
        with self.braces(f"for ({counter} left = {n_steps}; left > 0; --left)"):
            # The body reads copies, so that its results can be assigned in any order.
            before = [self.declare(t, x) for t, x in zip(dtypes, state, strict=True)]
            self.assign(state + done, self.run(op.fgraph, before + constant))
            if done:
                self.line(f"if ({done[0]}) break;")
        return state + done
