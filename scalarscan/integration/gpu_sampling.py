"""Let `pm.sample` run nutpie in ``ss.mode("cuda")``. By itself it would drop the mode.

The patches act only on that mode, but for a warning that nutpie drops the CPU's threads too.
"""

import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np
import pymc as pm
from pymc.blocking import DictToArrayBijection
from pymc.initial_point import make_initial_point_fn
from pymc.model.transform.optimization import freeze_dims_and_data
from pymc.pytensorf import join_nonshared_inputs
from pymc.sampling import mcmc
from pytensor.compile.mode import Mode, get_mode
from wrapt import register_post_import_hook, wrap_function_wrapper

from scalarscan.link.cuda.linker import CudaLinker
from scalarscan.link.cuda.threads import HOST_STATE
from scalarscan.targets.cpu.linker import ThreadedLinker


def _is_for_gpu(mode: object) -> bool:
    return isinstance(mode, Mode) and isinstance(mode.linker, CudaLinker)


def _sample(upstream: Callable[..., Any], _: None, args: Any, kwargs: dict[str, Any]) -> Any:
    options = kwargs["compile_kwargs"]
    mode = get_mode(kwargs["nuts_kwargs"].get("backend", options.get("mode")))  # As PyMC does.
    if isinstance(mode.linker, ThreadedLinker):
        warnings.warn(
            f"The sampler {kwargs['sampler']!r} compiles in a mode of its own, so threads="
            f"{mode.linker.threads} has no effect. Pass nuts_sampler='pymc' to use the threads.",
            stacklevel=3,
        )
    if not _is_for_gpu(mode):
        return upstream(*args, **kwargs)
    if (sampler := kwargs["sampler"]) != "nutpie":
        raise ValueError(
            f"The sampler {sampler!r} runs on JAX, and cannot use ss.mode('cuda'). Pass "
            "nuts_sampler='nutpie', or leave the mode out."
        )
    return upstream(*args, **kwargs | {"compile_kwargs": options | {"backend": mode}})


def _compile(upstream: Callable[..., Any], _: None, args: Any, kwargs: dict[str, Any]) -> Any:
    return (compile_for_nutpie if _is_for_gpu(kwargs.get("backend")) else upstream)(*args, **kwargs)


def compile_for_nutpie(
    model: pm.Model,
    *,
    backend: Mode,
    var_names: Iterable[str] | None = None,
    initial_points: dict[Any, Any] | None = None,
    jitter_rvs: set[Any] | None = None,
    default_initialization_strategy: str = "support_point",
    freeze_model: bool | None = None,
) -> Any:
    """As `nutpie.compile_pymc_model`. The chains are threads, which share the two functions."""
    from nutpie.compiled_pyfunc import from_pyfunc

    if discrete := [var.name for var in model.discrete_value_vars]:
        raise ValueError(
            f"nutpie cannot sample the discrete variables {discrete}. Marginalise them, or call "
            "pm.sample with this mode, no nuts_sampler and cores=1."
        )
    model = freeze_dims_and_data(model) if freeze_model else model
    if jitter_rvs is None and default_initialization_strategy == "support_point":
        jitter_rvs = set(model.free_RVs)
    draw_point = make_initial_point_fn(
        model=model,
        overrides=initial_points,
        jitter_rvs=jitter_rvs,
        default_strategy=default_initialization_strategy,
    )
    point, free = draw_point(0), [var.name for var in model.value_vars]
    density = model.logp_dlogp_function(ravel_inputs=True, initial_point=point, mode=backend)
    density.set_extra_values({})

    wanted = None if var_names is None else {*free, *var_names}
    recorded = [x for x in model.unobserved_value_vars if wanted is None or x.name in wanted]
    outputs, joined = join_nonshared_inputs(point, recorded, model.value_vars)
    with model:
        record = pm.compile([joined], outputs, mode=backend)
    names = [var.name for var in recorded]

    def start(seed: int) -> np.ndarray:
        with HOST_STATE:  # The function is PyTensor's own, which only one thread may run.
            drawn = draw_point(seed)
        return DictToArrayBijection.map({name: drawn[name] for name in free}).data.astype(float)

    def logp_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        logp, gradient = density(x.astype(joined.dtype, copy=False))
        return float(logp), gradient.astype(float, copy=False)

    def expand(x: np.ndarray) -> dict[str, np.ndarray]:
        values = record(x.astype(joined.dtype, copy=False))
        return {name: np.asarray(y, float, "C") for name, y in zip(names, values, strict=True)}

    first = start(0)
    shapes = {name: y.shape for name, y in expand(first).items()}
    coords, dims = _coords_and_dims(model, shapes)
    return from_pyfunc(
        len(first),
        lambda: logp_and_gradient,
        lambda *seeds_and_chain: expand,
        [np.dtype(float)] * len(names),
        list(shapes.values()),
        names,
        coords=coords,
        dims=dims,
        make_initial_point_fn=start,
        reparameterized_names=[name for name in free if name not in model.named_vars],
    )


def _coords_and_dims(
    model: pm.Model, names: Iterable[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    import pandas as pd

    coords = {
        dim: pd.Index(range(int(model.dim_lengths[dim].eval())) if labels is None else labels)
        for dim, labels in model.coords.items()
    }
    return coords, {name: dims for name, dims in model.named_vars_to_dims.items() if name in names}


def _extend_nutpie(nutpie: ModuleType) -> None:
    wrap_function_wrapper(nutpie, "compile_pymc_model", _compile)


wrap_function_wrapper(mcmc, "_sample_external_nuts", _sample)
register_post_import_hook(_extend_nutpie, "nutpie")
