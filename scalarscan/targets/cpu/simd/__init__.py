"""Scalar graphs as LLVM instructions on one group of lanes, held in registers."""
