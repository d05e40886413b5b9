"""Rewrites of tensor graphs, which put dummy Ops and the work around them in kernels."""
