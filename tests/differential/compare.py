"""Build a case's graph, run it on a target, and compare with the expectation."""

import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.link.numba.linker import NumbaLinker

import scalarscan as ss
from tests.differential.writer import FLOATS
from tests.dirty_memory import FILLS, new_memory_filled_with


def check(expectation, mode):
    case = expectation.case
    with pytensor.config.change_flags(floatX="float64"):
        feed, outputs, gradients = _build(expectation)
        _compare_dtypes(outputs, case.outputs)
        before = [array.copy() for array in feed.values()]
        # An element that is undefined may overflow on its way.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            function = pytensor.function(
                list(feed), outputs + gradients, mode, on_unused_input="ignore"
            )
            results = [np.asarray(result) for result in function(*feed.values())]
            if isinstance(function.maker.linker, NumbaLinker):
                _repeat_on_dirty_memory(function, feed.values(), results)
    for array, copy in zip(feed.values(), before, strict=True):
        np.testing.assert_array_equal(array, copy, "An input was overwritten.")
    # Not of the gradients: under JAX, PyTensor's own sum of float32 gives float64.
    _compare_dtypes(results[: len(outputs)], outputs)

    for j, (output, expected) in enumerate(zip(case.outputs, expectation.outputs, strict=True)):
        got = np.broadcast_to(_axis_last(case, results[j], output.is_row), expected.value.shape)
        _compare(f"Output {j}", got, expected.value, expected.tolerance, expectation.is_defined)
    for positions, got, expected in zip(
        case.derivatives, results[len(outputs) :], expectation.derivatives, strict=True
    ):
        _compare_derivative(expectation, positions, got, expected)


def _repeat_on_dirty_memory(function, inputs, results):
    for byte in FILLS:
        with new_memory_filled_with(byte):
            repeated = function(*inputs)
        for got, first in zip(repeated, results, strict=True):
            np.testing.assert_array_equal(got, first, f"New memory of {byte:#x} changed a result.")


def _build(expectation):
    case, feed = expectation.case, {}

    def tensor(array, name):
        var = pt.tensor(name, dtype=array.dtype, shape=[1 if n == 1 else None for n in array.shape])
        feed[var] = array
        return var

    def as_given(array, each):
        return _axis_in_place(case, array) if each.is_row else array.reshape(each.shape)

    inputs = [
        tensor(_in_layout(as_given(array, each), each.layout), each.name)
        for array, each in zip(case.values(), case.inputs, strict=True)
    ]
    outputs = case.program(ss, pt, lambda f, *rows: f(*rows))(*inputs)
    terms = [
        (y * tensor(_axis_in_place(case, w) if output.is_row else w[..., 0], "weights")).sum()
        for y, output, w in zip(outputs, case.outputs, expectation.weights, strict=True)
        if case.derivatives and output.dtype in FLOATS
    ]
    gradients = []
    for positions in case.derivatives:
        cost = pt.add(*terms)
        for i in positions:
            gradient = pt.grad(cost, inputs[i], disconnected_inputs="ignore")
            cost = (gradient * as_given(case.directions()[i], case.inputs[i])).sum()
        gradients.append(gradient)
    return feed, outputs, gradients


def _axis_in_place(case, array):
    return np.moveaxis(array, -1, case.axis)


def _axis_last(case, array, is_row):
    return np.moveaxis(array, case.axis, -1) if is_row else array[..., None]


def _in_layout(array, layout):
    if not array.ndim or layout in "CF":
        return np.array(array, order=layout if array.ndim else "C")
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    return np.repeat(array, 2, axis=-1)[..., ::2]


def _compare_dtypes(got, expected):
    got, expected = ([str(each.dtype) for each in group] for group in (got, expected))
    assert got == expected, f"The dtypes are {got}, and should be {expected}."


def _compare_derivative(expectation, positions, gradient, expected):
    case, i = expectation.case, positions[-1]
    direction = case.directions()[i]
    along = _axis_last(case, gradient, case.inputs[i].is_row).reshape(direction.shape) * direction
    got = along.sum(-1, keepdims=True)
    shared = tuple(dimension for dimension, n in enumerate(got.shape) if n == 1)
    value, tolerance, n_rough = (
        array.sum(shared, keepdims=True)
        for array in (expected.value, expected.tolerance, ~expectation.is_smooth[..., None])
    )
    # Outside our Ops, a weight of zero does not stop the NaN of an element that was left out.
    counts = (n_rough == 0) | np.isfinite(got)
    _compare(f"The derivative in inputs {positions}", got, value, tolerance, counts[..., 0])


def _compare(what, got, value, tolerance, counts):
    agrees = got == value
    if got.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            agrees |= (abs(got - value) <= tolerance) | (np.isnan(got) & np.isnan(value))
    if len(wrong := np.argwhere(~agrees & counts[..., None])):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what} is wrong in {len(wrong)} of {got.size} places. At {at} it is {got[at]!r}, "
            f"and should be {value[at]!r} within {tolerance[at]:.2g}."
        )
