"""Rewrites of tensor graphs, which put dummy Ops and the work around them in kernels."""

from pytensor.graph.rewriting.db import SequenceDB

OPTIONAL = ("fast_run", "fast_compile")
REQUIRED = (*OPTIONAL, "minimum_compile")

#: `scalarscan.pipeline` fills it.
rewrites = SequenceDB()
