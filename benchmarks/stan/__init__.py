"""Stan as a peer, through stanli. The programs beside this file match the PyMC models.

Each declares its parameters in the order of the model's, with the same transforms, so the two take
the same vector. Each is the fastest of the forms that its comment names.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Call
from benchmarks.whole_models import Data


def is_installed() -> bool:
    return find_spec("stanli") is not None


def path_of(program: str) -> Path:
    return Path(__file__).with_name(f"{program.replace('-', '_')}.stan")


def log_density_and_gradient(program: str, data: Data) -> Callable[..., Any]:
    """The program is also given `rows`, the length of `y`. Indices in `data` start from zero."""
    import stanli

    data = data | {"rows": len(data["y"])}
    return stanli.Model(stan_file=path_of(program), data=data, fast_math=True).log_prob_grad


def empty_call() -> Call:
    """A call of a program that has nothing to compute."""
    import stanli

    model = stanli.Model(stan_code="parameters { real x; } model { }", fast_math=True)
    return partial(model.log_prob_grad, np.zeros(1))
