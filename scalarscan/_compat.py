"""The PyTensor internals that move between releases, imported in one place."""

import scalarscan._requirements  # noqa: F401  Explains what would be an obscure ImportError below.

# isort: split
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.graph.basic import Apply, Constant, FrozenApply, NominalVariable, Variable
from pytensor.graph.fg import FrozenFunctionGraph as Graph
from pytensor.graph.fg import FunctionGraph, Output
from pytensor.graph.op import HasMultipleInnerGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar.loop import ScalarLoop as UpstreamLoop
from pytensor.scan.op import Scan, ScanInfo

__all__ = [
    "Apply",
    "Constant",
    "FrozenApply",
    "FunctionGraph",
    "Graph",
    "HasMultipleInnerGraph",
    "NominalVariable",
    "OpFromGraph",
    "Output",
    "Scan",
    "ScanInfo",
    "SymbolicOp",
    "UpstreamLoop",
    "Variable",
    "ancestors",
    "ps",
    "toposort",
]
