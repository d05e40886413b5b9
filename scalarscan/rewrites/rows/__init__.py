"""Rewrites that put large elementwise work in kernels even if it has no loop, as a likelihood's."""
