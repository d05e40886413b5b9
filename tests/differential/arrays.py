"""Programs whose loops hold whole arrays. NumPy gives their values and their slopes."""

import pickle
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import cloudpickle
import numpy as np
import pytensor
import pytensor.tensor as pt
import scipy
from hypothesis import strategies as st
from pytensor.gradient import pushforward
from pytensor.graph.replace import vectorize_graph
from pytensor.scan import until

import scalarscan as ss
from scalarscan._compat import Scan
from scalarscan.arrays.loop import ArrayLoop
from scalarscan.rewrites.routines import RoutineOp
from tests.differential.graph import LAYOUTS, in_layout, run_repeatedly, settings
from tests.differential.writer.arrays import CONSTRUCTS, ArrayWriter, Tensor
from tests.helpers import always_forward

#: Relative to the size of a result and of its slope: for values, for slopes, and for curvatures.
TOLERANCES = {"float64": (1e-10, 1e-6, 1e-3), "float32": (1e-4, 1e-3, 1e-2)}
#: Which of two sets of values each member of a batch has.
MEMBERS = [0, 1, 1, 0, 1, 0, 0, 0, 1]
HELPERS = """
def ramp(n):
    return pt.sin(pt.arange(n) + 1.0) / 7
def positive(a):
    return pt.tanh(a) @ pt.tanh(a).T / (a.shape[1] + 1) + pt.eye(a.shape[0])
def repeated(body):
    return ss.fori_loop(0, 2, body, real(pt.zeros(())), elementwise=True)
def folded(step, x):
    start = real(pt.zeros(()))
    return ss.fold(lambda s, r: step(s, *r), start, (x,), axis=0, reverse=False, elementwise=True)
def regular(a):
    return pt.tanh(a) / (a.shape[0] + 1) + pt.eye(a.shape[0])
"""


def _fold(step, state, xs, axis, reverse, elementwise):
    for rows in list(zip(*xs, strict=True))[:: -1 if reverse else 1]:
        state = step(state, rows)
    return state


def _accumulate(step, init, xs, axis, reverse, elementwise):
    states, order = [init], slice(None, None, -1 if reverse else 1)
    for rows in list(zip(*xs, strict=True))[order]:
        states.append(step(states[-1], rows))
    return [np.array(each)[1:][order] for each in zip(*states, strict=True)]


def _fori_loop(lower, upper, body, state, elementwise):
    for i in range(lower, upper):
        state = body(i, state)
    return state


def _while_loop(cond, body, state, max_steps, elementwise):
    while cond(state):
        state = body(state)
    return state


def _numpy_scan(step, sequences, starts, n_steps):
    given = [x if isinstance(x, dict) else {"initial": [x], "taps": [-1]} for x in starts]
    pasts = [
        list(x["initial"]) for x, start in zip(given, starts, strict=True) if start is not None
    ]
    steps = []
    for t in range(n_steps):
        taps = [past[tap] for past, x in zip(pasts, given, strict=False) for tap in x["taps"]]
        result = step(*(x[t] for x in sequences), *taps)
        outputs, stops = result if isinstance(result, tuple) else (result, False)
        steps.append(outputs)
        for past, y in zip(pasts, outputs, strict=False):
            past.append(y)
        if stops:
            break
    return list(map(np.array, zip(*steps, strict=True)))


def _pytensor_scan(step, sequences, starts, n_steps):
    """`Scan` wants each new value to have the static shape of the old one."""

    def shaped(*arguments):
        result = step(*arguments)
        outputs, *stop = result if isinstance(result, tuple) else (result,)
        n = sum(start is not None for start in starts)
        pairs = zip(outputs, arguments[-n:], strict=False)
        outputs = [*(pt.specify_shape(y, x.type.shape) for y, x in pairs), *outputs[n:]]
        return (outputs, *stop) if stop else outputs

    results = pytensor.scan(shaped, [*sequences], [*starts], n_steps=n_steps, return_updates=False)
    return results if isinstance(results, list) else [results]


def _written(write):
    def written(x, key, y):
        write(x := np.array(x), key, y)
        return x

    return written


IN_NUMPY = {
    "pt": SimpleNamespace(**vars(np), logsumexp=scipy.special.logsumexp),
    "special": scipy.special,
    "linalg": scipy.linalg,
    "put": _written(np.ndarray.__setitem__),
    "inc": _written(np.add.at),
    "real": np.float64,
    "scan": _numpy_scan,
    "until": bool,
    "ss": SimpleNamespace(
        fold=_fold,
        accumulate=_accumulate,
        fori_loop=_fori_loop,
        while_loop=_while_loop,
        cond=lambda test, if_true, if_false, elementwise: if_true() if test else if_false(),
    ),
}
IN_PYTENSOR = {
    "pt": pt,
    "special": pt.special,
    "linalg": pt.linalg,
    "put": lambda x, key, y: x[key].set(y),
    "inc": lambda x, key, y: x[key].inc(y),
    "real": lambda x: x.astype(pytensor.config.floatX),
    "scan": _pytensor_scan,
    "until": until,
    "ss": ss,
}


@dataclass(frozen=True)
class ArrayCase:
    source: str
    inputs: tuple[Tensor, ...]
    layouts: tuple[str, ...]
    lengths: dict[str, int]
    #: The axes whose lengths the graph knows.
    static: str
    dtype: str
    #: "value", "gradient", or what is done besides the gradient.
    use: str
    features: frozenset[str]
    kind = "arrays"

    def __str__(self):
        inputs = "".join(f"# {x!r}, {y}\n" for x, y in zip(self.inputs, self.layouts, strict=True))
        options = f"{self.lengths}, static: {self.static}, {self.dtype}, {self.use}"
        return f"{inputs}# {options}\n{self.source}"

    def program(self, meanings):
        exec(HELPERS + self.source, namespace := {"at": np.s_, **meanings})
        return namespace["program"]

    def length(self, axis):
        return int(self.lengths.get(axis, axis))

    def values(self, purpose):
        rng, arrays = np.random.default_rng(zlib.crc32(f"{self.source}{purpose}".encode())), []
        for x in self.inputs:
            shape, n = tuple(map(self.length, x.axes)), x.into and self.length(x.into)
            floats = np.asarray(rng.uniform(-1, 1, shape), self.dtype)
            arrays.append(np.asarray(rng.integers(-n, n or 1, shape)) if x.into else floats)
        return arrays


@st.composite
def array_cases(draw):
    writer = ArrayWriter(draw)
    choose = writer.choose
    if choose(False, False, True):  # Work before the loop, which may join its routine.
        writer.scope.append(writer.given(choose("n", "nn", "nm")))
        writer.statement()
    results = writer.loop(construct := choose(*CONSTRUCTS))
    if is_traced := construct in ("accumulate", "scan", "until"):
        lasts = [writer.named("v", y.axes, y.into) for y in results]
        writer.lines += [f"    {last} = {y}[-1]" for last, y in zip(lasts, results, strict=True)]
        writer.scope += lasts
        results = choose(results, results, lasts)
    results = results[: choose(3, 3, 1)]
    if choose(False, False, True):
        writer.statement()
        results = [*results, writer.scope[-1]]
    body = "\n".join([*writer.lines, f"    return [{', '.join(map(str, results))}]\n"])

    shapes = choose("small", "larger", "unknown", "small", "larger", "unknown", "partly known")
    options = {"small": (2, 3, 2, 1), "larger": (5, 8, 9, 13, 17, 4, 33), "partly known": (2, 3, 9)}
    sizes = options.get(shapes, (3, 8, 11, 2, 19, 1))
    lengths = {"n": choose(*sizes), "m": choose(*sizes, 2)}
    lengths["t"] = choose(3, 2, 4, 1, *[9] * ("taps=[-7" in body), *[0] * (not is_traced))
    static = {"unknown": "", "partly known": "n"}.get(shapes, "nm") + choose("", "", "t")
    inputs = tuple(x for x in writer.inputs if re.search(rf"\b{x}\b", body))
    use = choose("gradient", "value", "gradient", "curvature", "pushforward", "batch", "pickle")
    # PyTensor has no second derivative of it, and a pushforward takes two pullbacks.
    if use in ("curvature", "pushforward") and ".prod(" in body:
        use = "gradient"
    dtype = choose("float64", "float64", "float64", "float32")
    return ArrayCase(
        f"def program(n, m, t, {', '.join(map(str, inputs))}):\n{body}",
        inputs,
        tuple(choose(*LAYOUTS) for _ in inputs),
        lengths,
        static,
        dtype,
        use,
        frozenset([*writer.features, *(f"arrays: {x}" for x in (f"shapes {shapes}", use, dtype))]),
    )


def _pickled(graph):
    try:
        return pickle.dumps(graph)
    except (AttributeError, pickle.PicklingError) as error:
        if "OpFromGraph." not in str(error):
            raise
        return cloudpickle.dumps(graph)  # PyTensor's Op keeps a closure once it is differentiated.


def _cost(outputs, xp):
    return sum(xp.sin(y / 2 + j).sum() for j, y in enumerate(outputs) if "float" in str(y.dtype))


class ArrayExpectation:
    def __init__(self, case):
        self.case, self.tally = case, Counter()
        self.values, self.directions = case.values("values"), case.values("directions")
        self.floats = [i for i, x in enumerate(case.inputs) if not x.into]
        self._program = case.program(IN_NUMPY)

    def outputs(self, shift=0, moved=(), values=None):
        """What NumPy gives, with the inputs at the positions `moved` shifted."""
        arrays = [
            x.astype("float64") + shift * (i in moved) * self.directions[i].astype("float64")
            if i in self.floats
            else x
            for i, x in enumerate(values or self.values)
        ]
        arguments = [*self.case.lengths.values(), *(x[()] for x in arrays)]
        return list(map(np.asarray, self._program(*arguments)))

    def _differences(self, moved, h):
        """The slope and the curvature of the cost."""
        low, middle, high = (_cost(self.outputs(shift, moved), np) for shift in (-h, 0, h))
        return (high - low) / (2 * h), (low - 2 * middle + high) / h**2

    def _compare_derivative(self, name, got, moved, order):
        """There is none to compare if a test or an index changes within the differences."""
        tolerance = TOLERANCES[self.case.dtype][order]
        steps = (1e-5, 3e-5) if order == 1 else (3e-4, 1e-3)
        expected, other = (self._differences(moved, h)[order - 1] for h in steps)
        scale = 1 + abs(expected) + abs(_cost(self.outputs(), np)) / 100
        self.tally.update(array_derivatives=1)
        if abs(expected - other) < TOLERANCES["float64"][order] * scale:
            self.tally.update(array_derivatives_compared=1)
            assert abs(got - expected) <= tolerance * scale, f"{name} is {got}, not {expected}."

    def _compare_values(self, results, values=None):
        expected, near = (self.outputs(shift, self.floats, values) for shift in (0, 1e-7))
        for j, (got, want, other) in enumerate(zip(results, expected, near, strict=True)):
            scale = 1 + abs(want).max(initial=0) + abs(other - want).max(initial=0) / 1e-7
            assert got.shape == want.shape, (
                f"Output {j} has the shape {got.shape}, not {want.shape}."
            )
            tolerance = TOLERANCES[self.case.dtype][0] * min(scale, 1e3)
            np.testing.assert_allclose(got, want, 0, tolerance, err_msg=f"Output {j} is wrong.")

    def _graph(self):
        """The array for each input of the function, the inputs of the program, and its outputs."""
        case, feed = self.case, {}
        for x, array, layout in zip(case.inputs, self.values, case.layouts, strict=True):
            shape = [case.length(a) if a in case.static or a.isdigit() else None for a in x.axes]
            feed[pt.tensor(x.name, dtype=array.dtype, shape=shape)] = in_layout(array, layout)
        inputs, lengths = list(feed), []
        for axis, n in case.lengths.items():
            lengths.append(n if axis in case.static else pt.lscalar(axis))
            feed |= {} if axis in case.static else {lengths[-1]: np.array(n)}
        return feed, inputs, case.program(IN_PYTENSOR)(*lengths, *inputs)

    def _derivatives(self, inputs, outputs):
        """For each derivative of the cost: its name, its graph, the inputs it moves, its order."""
        cost, wrt = _cost(outputs, pt), [inputs[i] for i in self.floats]
        directions = [pt.constant(self.directions[i]) for i in self.floats]

        def slopes(y):
            gradients = pt.grad(y, wrt, disconnected_inputs="ignore")
            return [(g * d).sum() for g, d in zip(gradients, directions, strict=True)]

        if self.case.use == "pushforward":
            tangents = [x.zeros_like() + d for x, d in zip(wrt, directions, strict=True)]
            slope = pushforward(cost, wrt, tangents, disconnected_outputs="ignore")
            yield "The pushforward", slope, self.floats, 1
        elif self.case.use != "value":
            for i, slope in zip(self.floats, first := slopes(cost), strict=True):
                yield f"The slope in {inputs[i]}", slope, [i], 1
            if self.case.use == "curvature":
                yield "The curvature", sum(slopes(sum(first))), self.floats, 2

    def check(self, mode):
        self._check(mode)
        if self.case.use in ("gradient", "batch"):
            # With a gradient in a sequence, a loop along an axis stays in reverse mode.
            wanted = [i for i in self.floats if "t" not in self.case.inputs[i].axes][-2:]
            with always_forward() as chosen, patch.object(self, "tally", Counter()):
                self._check(mode, [[i] for i in wanted])
            self.tally.update(in_forward_mode=bool(chosen))

    def _check(self, mode, only=None):
        """Compare the outputs, and the derivatives that move `only` these inputs, or else all."""
        case = self.case
        is_scan = "scan(" in case.source
        with settings(enable=is_scan), pytensor.config.change_flags(floatX=case.dtype, cxx=""):
            feed, inputs, outputs = self._graph()
            derivatives = [
                x for x in self._derivatives(inputs, outputs) if only is None or x[2] in only
            ]
            results = [*outputs, *(each[1] for each in derivatives)]
            # The members of a batch cannot stop after different numbers of steps of a scan.
            if is_batch := case.use == "batch" and "until(" not in case.source:
                x = inputs[i := self.floats[0]]
                batch = pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape))
                others = [*self.values[:i], self.directions[i], *self.values[i + 1 :]]
                # There are enough members for a group of lanes, and one that is left over.
                feed[batch] = np.stack([feed.pop(x), others[i]])[MEMBERS]
                pairs = zip(results, vectorize_graph(results, {x: batch}), strict=True)
                results = [
                    y if y.ndim > old.ndim else pt.stack([y, y])[MEMBERS] for old, y in pairs
                ]
                # The gradient of a whole batch adds up its members' terms in what they share.
                if only is None and not is_scan and (shared := self.floats[1:][-1:]):
                    costs = vectorize_graph(_cost(outputs, pt), {x: batch})
                    total = costs.sum() if costs.ndim else costs * len(MEMBERS)
                    gradient = pt.grad(total, inputs[shared[0]], disconnected_inputs="ignore")
                    results.append((gradient * self.directions[shared[0]]).sum())
            variables = list(feed)
            if case.use == "pickle":
                variables, results = pickle.loads(_pickled((variables, results)))
            function = pytensor.function(variables, results, mode, on_unused_input="ignore")
            ops = [node.op for node in function.maker.fgraph.apply_nodes]
            is_left = any(isinstance(op, Scan) for op in ops)
            self.tally.update(scans=int(is_scan), taken_over=int(is_scan and not is_left))
            if is_left:  # It is not ours, and Numba may take minutes to compile it.
                return
            found = run_repeatedly(function, list(feed.values()))
            if len(found) > len(outputs) + len(derivatives):
                *found, summed = found
                scale = TOLERANCES[case.dtype][1] * (1 + abs(found[-1]).sum())
                assert abs(summed - found[-1].sum()) <= scale, "The slope of the batch is wrong."
            if is_batch:
                for member in (1, -1):
                    self._compare_values([y[member] for y in found[: len(outputs)]], others)
                found = [y[0] for y in found]
            self._compare_values(found[: len(outputs)])
            for (name, _, *which), got in zip(derivatives, found[len(outputs) :], strict=True):
                self._compare_derivative(name, got, *which)
        inner = (x.op for op in ops if isinstance(op, RoutineOp) for x in op.graph.toposort())
        is_whole = any(isinstance(op, ArrayLoop) for op in inner)
        self.tally.update(array_programs=1, with_whole_arrays=int(is_whole))
