"""Trace the user's callables into the dummy Ops. Every graph-building error is raised here."""

from scalarscan.frontend.functions import cond, custom_derivative
from scalarscan.frontend.loops import converge, fori_loop, while_loop
from scalarscan.frontend.root import root

__all__ = ["cond", "converge", "custom_derivative", "fori_loop", "root", "while_loop"]
