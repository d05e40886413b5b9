"""Carry the reason for leaving a `Scan` alone through PyTensor's rewrites, for `explain`.

Those rewrites keep nothing of a scan but its name, which a merge joins to others by "&".
"""

import re
from copy import copy

from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor.blockwise import Blockwise

from scalarscan._compat import FunctionGraph, OpFromGraph, Scan


class LeftAlone(Exception):
    """Why a `Scan` stays as it is, and what its author could change."""


def noted(fgraph: FunctionGraph) -> dict[Scan, str]:
    """The reason for each scan that was left alone, as the rewrites have recorded them so far."""
    return vars(fgraph).setdefault("scans_left_alone", {})


def tell_apart(reasons: dict[Scan, str]) -> dict[Scan, Scan]:
    """Number the scans that share a name but not a reason, in `reasons` too. Gives their copies."""
    numbered = {}
    for scan, reason in reasons.items():
        known = [*dict.fromkeys(why for op, why in reasons.items() if op.name == scan.name)]
        if len(known) > 1:
            numbered[scan] = copy(scan)
            numbered[scan].name += f"#{len(known) - known.index(reason)}"
    reasons.update({new: reasons.pop(old) for old, new in numbered.items()})
    return numbered


@graph_rewriter
def tag_reasons(fgraph: FunctionGraph) -> None:
    """Move the reasons from the graph to its nodes, since `Function.copy` keeps only those."""
    reasons = {op.name: why for op, why in vars(fgraph).pop("scans_left_alone", {}).items()}
    for node in fgraph.apply_nodes if reasons else ():
        if isinstance(node.op, Scan | OpFromGraph | Blockwise):
            node.tag.scans_left_alone = reasons


def why_left_alone(fgraph: FunctionGraph, op: Scan) -> str:
    """Why a compiled graph holds `op`, at any depth, and what to change."""
    tagged = (getattr(node.tag, "scans_left_alone", None) for node in fgraph.apply_nodes)
    reasons: dict[str, str] = next(filter(None, tagged), {})

    def reason(name: str) -> str:
        # The reason for a scan is that for its gradient too, whose name lacks the scan's number.
        forward = re.sub(r"^(grad_of_)+", "", name)
        matches = (why for each, why in reasons.items() if re.sub(r"#\d+$", "", each) == forward)
        return "; or ".join(matches) or reasons.get(name, "")

    found = filter(None, map(reason, [op.name, *op.name.split("&")]))
    return "; ".join(dict.fromkeys(found)) or (
        "pytensor.scan did not build it under ss.enable(); call that before you build the graph"
    )
