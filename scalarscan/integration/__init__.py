"""`enable` and `disable`. This is the only layer that changes anything of PyTensor's or PyMC's."""

from importlib import import_module
from types import ModuleType
from typing import Self

from wrapt import register_post_import_hook

from scalarscan.integration import scans, state, takeover


class _Enabled:
    """What `enable` returns: leaving it as a context restores the state from before the call."""

    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._was_enabled:
            disable()

    def __repr__(self) -> str:
        return "<scalarscan is enabled>"


def enable() -> _Enabled:
    """Make unchanged PyTensor and PyMC code use scalarscan, in graphs built from now on.

    PyTensor's incomplete gamma and beta functions, their logarithms and inverses, `hyp2f1`, its
    modified Bessel functions and their logarithms, `owens_t`, its own `ScalarLoop` and its `scan`
    then run in our kernels and have all their derivatives, the Bessel functions' order too, and
    PyMC's log-CDFs are accurate in both tails. A scan's step may index, reduce and multiply arrays,
    as a Kalman filter's or an HMM's does. `pm.ode` runs on `solve_ode`. On the CPU, large work with
    no loop, such as a regression's log-density and gradient with their look-ups by group, becomes a
    kernel too where that pays, in functions that are compiled while this is on.
    `scalarscan.explain` says what became of a model. PyMC may be imported before or after.

    It can be repeated, and used as ``with ss.enable():``, which nests. It holds for the process.
    """
    was_enabled, state.enabled = state.enabled, True
    takeover.install()
    scans.install()
    register_post_import_hook(_extend_pymc, "pymc")
    return _Enabled(was_enabled)


def disable() -> None:
    """Restore PyTensor's and PyMC's own behaviour. Graphs and functions made so far still work."""
    state.enabled = False
    takeover.uninstall()


def _extend_pymc(pymc: ModuleType) -> None:
    import_module(f"{__name__}.pymc")  # Importing registers its methods, once.
    # `ss.mode` does this too late if it is called in the arguments of `nutpie.compile_pymc_model`.
    import_module(f"{__name__}.gpu_sampling")
