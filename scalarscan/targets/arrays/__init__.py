"""Targets that evaluate a kernel on whole arrays, under a mask: JAX, and PyTensor's `Scan`."""
