"""Special functions written with scalarscan's loops, differentiable in every argument."""

from scalarscan.special.gamma import gammainc, gammaincc, log_gammainc, log_gammaincc

__all__ = ["gammainc", "gammaincc", "log_gammainc", "log_gammaincc"]
