"""Time a workload's compiled functions from 10 to 1e7 elements."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.compile import Function

from benchmarks.harness import Applied, Call, Workload, check, median_seconds, timed, to_numpy
from scalarscan.ops.axis import AxisKernel

SIZES = [10**exponent for exponent in range(1, 8)]
#: A size is left out if one call would take longer than this, for ours and for a peer.
OUR_LIMIT_SECONDS, PEER_LIMIT_SECONDS = 5.0, 0.5


def is_elementwise(workload: Workload, ours: Call) -> bool:
    """Whether cutting or repeating the arguments does the same to the results."""
    return (
        isinstance(ours, Applied)
        and isinstance(ours.function, Function)
        and all(np.shape(value) in ((), (workload.size,)) for value in ours.values)
        and not any(isinstance(n.op, AxisKernel) for n in ours.function.maker.fgraph.apply_nodes)
    )


def sweep(
    workload: Workload,
    calls: dict[str, Call],
    seconds: dict[str, float],
    expected: Sequence[Any],
    progress: Callable[[str], None],
) -> dict[str, dict[int, float]]:
    """A call's seconds, by contender and size, on the workload's data cut short or repeated."""
    calls = {name: call for name, call in calls.items() if isinstance(call, Applied)}
    limits = dict.fromkeys(calls, PEER_LIMIT_SECONDS) | {next(iter(calls)): OUR_LIMIT_SECONDS}
    found: dict[str, dict[int, float]] = {name: {} for name in calls}
    for size in SIZES:
        progress(f"{size:,} elements")
        # A result with one element is a sum, which changes with the size.
        wanted = [np.ravel(want)[: size if np.size(want) > 1 else 0] for want in expected]
        quick = {}
        for name, call in calls.items():
            known = {workload.size: seconds[name], **found[name]}
            if size * min(time / n for n, time in known.items()) > limits[name]:
                continue
            resized = call.on([_resize(value, size) for value in call.values])
            results, first = timed(resized)
            check(f"{name} at {size:,} elements", results, wanted, workload)
            del results
            if first > PEER_LIMIT_SECONDS:
                found[name][size] = timed(resized)[1]
            else:
                quick[name] = resized
        for name, median in median_seconds(quick, rounds=3).items():
            found[name][size] = median
    return found


def _resize(value: Any, size: int) -> Any:
    return np.resize(to_numpy(value), size) if np.ndim(value) else value
