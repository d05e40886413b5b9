"""Sort a block's elements by the branches that they will take, so that a warp runs one arm.

The threads of a warp run every arm that any of them takes. So each block first evaluates the
predicates of the costly branches for a tile of elements, and then hands out the elements sorted by
those predicates. This changes only which thread computes an element, and not its result.
"""

from collections import Counter
from functools import reduce
from operator import or_

from scalarscan._compat import Apply, Constant, Graph, Variable, ps, toposort
from scalarscan.ops.algebra import constant, rebuild
from scalarscan.ops.branch import Branch, Unlikely
from scalarscan.ops.cost import is_speculable, op_cost
from scalarscan.ops.graph import dependents, freeze, inline, placeholders
from scalarscan.ops.tables import OutOfRange

KEY_BITS = 7
#: The most elements that a thread takes from one tile.
MAX_SHARE = 32
#: For a branch of fewer multiplications than this, sorting costs more than running both arms.
MIN_BRANCH_COST = 100
#: A predicate is computed twice, for the key and for its branch, so it must cost less than this.
MAX_PREDICATE_COST = 150


def sorting_key(graph: Graph, inputs_vary: tuple[bool, ...]) -> Graph | None:
    """A graph from the same inputs to an integer, with a bit for each branch that is worth one.

    Outer branches have the higher bits, and a branch that an element never reaches gives 0.
    """
    inputs = placeholders(graph.inputs)
    varying = {var for var, varies in zip(inputs, inputs_vary, strict=True) if varies}
    taken: dict[Variable, list[Variable]] = {}
    weights: Counter[Variable] = Counter()

    def explore(arm: Graph, operands: list[Variable], reached: Variable) -> list[Variable]:
        def visit(node: Apply, operands: list[Variable]) -> list[Variable]:
            op = node.op
            if isinstance(op, OutOfRange):
                return operands[1:]  # A `Table` is safe at any index, so a key needs no check.
            if isinstance(op, Branch) and not isinstance(op, Unlikely):
                pred, *args = operands
                when = [reached, reached]
                if op_cost(op) >= MIN_BRANCH_COST and _is_foreseeable(pred, varying):
                    when = [reached & pred, reached & ~pred]
                    taken.setdefault(pred, []).append(when[0])
                    weights[pred] += op_cost(op)
                for inner, condition in zip(op.arms, when, strict=True):
                    explore(inner, args, condition)
            return rebuild(node, operands)

        return inline(arm, operands, visit)

    explore(graph, inputs, constant(True, "bool"))
    heaviest = {pred for pred, _ in weights.most_common(KEY_BITS)}
    key = constant(0, "int32")
    for pred in filter(heaviest.__contains__, taken):
        key = key + key + ps.cast(reduce(or_, taken[pred]), "int32")
    return None if isinstance(key, Constant) else freeze(inputs, [key])


def _is_foreseeable(pred: Variable, varying_inputs: set[Variable]) -> bool:
    """Whether `pred` differs between elements, and is safe and cheap to compute for any of them."""
    nodes = list(toposort([pred]))
    varying = dependents(nodes, varying_inputs)
    total = sum(op_cost(node.op) for node in nodes if node.outputs[0] in varying)
    is_safe = all(is_speculable(node.op) for node in nodes)
    return pred in varying and total <= MAX_PREDICATE_COST and is_safe


def sorter_source(block: int) -> str:
    """The C++ of a counting sort. It uses no atomics, so its order is the same in every run."""
    keys, tile = 2**KEY_BITS, block * MAX_SHARE
    return f"""\
template <class KeyOf> __device__ inline const unsigned short* sort_tile(int n, KeyOf key_of) {{
  __shared__ unsigned short order[{tile}], ranks[{tile}];
  __shared__ unsigned char keys[{tile}];
  __shared__ unsigned short counts[{keys}][{block // 32}], totals[{keys}];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __syncthreads();
  for (int key = threadIdx.x; key < {keys}; key += blockDim.x)
    for (int w = 0; w < {block // 32}; ++w) counts[key][w] = 0;
  #pragma unroll 4
  for (int i = threadIdx.x; i < n; i += blockDim.x) keys[i] = key_of(i);
  __syncthreads();
  for (int i = threadIdx.x; i - lane < n; i += blockDim.x) {{
    const int key = i < n ? keys[i] : -1;
    const unsigned peers = __match_any_sync(~0u, key);
    const int ahead = __popc(peers & ((1u << lane) - 1));
    if (i < n) ranks[i] = counts[key][warp] + ahead;
    __syncwarp();
    if (i < n && ahead == 0) counts[key][warp] += __popc(peers);
    __syncwarp();
  }}
  __syncthreads();
  for (int key = threadIdx.x; key < {keys}; key += blockDim.x) {{
    int total = 0;
    for (int w = 0; w < {block // 32}; ++w) total += counts[key][w];
    totals[key] = total;
  }}
  __syncthreads();
  for (int key = threadIdx.x; key < {keys}; key += blockDim.x) {{
    if (!totals[key]) continue;
    int start = 0;
    for (int lower = 0; lower < key; ++lower) start += totals[lower];
    for (int w = 0; w < {block // 32}; ++w) {{
      const int count = counts[key][w];
      counts[key][w] = start;
      start += count;
    }}
  }}
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) order[counts[keys[i]][warp] + ranks[i]] = i;
  __syncthreads();
  return order;
}}
"""
