"""Order the instructions of a stage so that few values wait in registers.

LLVM keeps close to the order that it is given, and spills whatever does not fit.
"""

from collections.abc import Sequence

from scalarscan._compat import Apply


def frugal_order(nodes: Sequence[Apply]) -> list[Apply]:
    """The topologically sorted `nodes` depth first, with each one's costliest operand first.

    The cheaper operands then need not be held while that one is computed. A node that can take over
    an operand's register runs as soon as it can, which keeps a tangent in step with its value.
    """
    operands: dict[Apply, list[Apply]] = {}
    readers: dict[Apply, list[Apply]] = {}
    needs: dict[Apply, int] = {}  # Each node and its ancestors, as bits.
    for position, node in enumerate(nodes):
        operands[node] = [*{var.owner: None for var in node.inputs if var.owner in needs}]
        readers[node], needs[node] = [], 1 << position
        for operand in operands[node]:
            readers[operand].append(node)
            needs[node] |= needs[operand]

    order, left = [], (1 << len(nodes)) - 1

    def work_left(node: Apply) -> int:
        return (needs[node] & left).bit_count()

    def frees_a_register(node: Apply) -> bool:
        return work_left(node) == 1 and any(len(readers[x]) == 1 for x in operands[node])

    stack = sorted((node for node in nodes if not readers[node]), key=work_left)
    while stack:
        if work_left(stack[-1]) > 1:
            stack.append(max(operands[stack[-1]], key=work_left))
        elif work_left(node := stack.pop()):
            order.append(node)
            left &= ~needs[node]
            for operand in operands[node]:
                readers[operand].remove(node)
            last_readers = (readers[x][0] for x in operands[node] if len(readers[x]) == 1)
            stack += filter(frees_a_register, [*readers[node], *last_readers])
    return order
