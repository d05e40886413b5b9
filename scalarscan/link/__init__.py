"""Linkers, which run a whole graph around its kernels."""
