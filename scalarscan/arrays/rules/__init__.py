"""The rule for each of PyTensor's Ops that a step may hold. Importing this registers them."""

from scalarscan.arrays.rules import elementwise, indexing, linear_algebra, loops, products, shapes

__all__ = ["elementwise", "indexing", "linear_algebra", "loops", "products", "shapes"]
