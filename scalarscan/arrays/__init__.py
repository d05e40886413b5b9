"""Loops whose steps see whole arrays: their Op, its gradient, and what a step is read as."""

from scalarscan.arrays import gradient, rules  # noqa: F401  These register themselves.
