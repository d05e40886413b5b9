"""Calls of `pytensor.scan`, which run along axis 0."""

import re

from tests.differential.writer.axis import AxisWriter
from tests.differential.writer.expressions import DTYPES, FLOATS, INTEGERS, as_tuple

SEQUENCE_TAPS = ([0], [0], [0], [0], [-1, 0], [0, 1], [-2, 0], [1, -1], [-1], [2])
STATE_TAPS = ([-1], [-1], [-1], [-2, -1], [-2, -1], [-3, -1], [-1, -2], [-2])
#: The next value of a state from its taps and an expression. It must have the shape of the state.
UPDATES = {
    "f": ("{0} * 0.5 + pt.sin({2}) - {1} * 0.3", "pt.tanh({1} - {2})", "{0} * pt.cos({2} + {1})"),
    "i": ("{0} + {1} + {2}", "{1} * 3 - {2}", "pt.maximum({0}, {2}) - {1}"),
    "u": ("{0} + {1} + {2}", "{1} * 3 - {2}"),
    "b": ("{0} ^ {2}", "({0} & {2}) | ~{1}"),
}


class ScanWriter(AxisWriter):
    def __init__(self, draw, length):
        super().__init__(draw, 0, length)
        #: The rows that have every dimension, so that other tensors broadcast against each step.
        self.whole_rows = {}
        #: The lengths of the rows that scans have made.
        self.lengths = {}
        #: What the last scan has too few of: "elements", "initial values" or nothing.
        self.lacks = None

    def statement(self):
        if self.lacks:
            return
        sequences = self.sequences()
        lengths = [self.steps_in(row, taps) for row, taps in sequences.items()]
        n_states = self.choose(1, 1, 2, 3, 0, 0) if sequences else self.choose(1, 2)
        states = [(self.choose(*DTYPES), self.choose(*STATE_TAPS)) for _ in range(n_states)]
        untapped = [self.choose(*DTYPES) for _ in range(self.choose(0, 0, 1, 2) or not states)]
        candidates = [*self.small, *self.shape_only, *self.scope]
        others = list(dict.fromkeys(self.choose(*candidates) for _ in range(self.between(0, 2))))
        outputs = [*states, *((dtype, None) for dtype in untapped)]
        shift = self.between(0, len(outputs) - 1)
        outputs = outputs[shift:] + outputs[:shift]

        if any(taps != [0] for taps in sequences.values()):
            self.features.add("scan: taps of a sequence")
        if any(taps != [-1] for _, taps in states):
            self.features.add("scan: taps of a state")
        if any(dtype in INTEGERS for dtype, _ in states):
            self.features.add("scan: integer state")

        step, operands = self.step(sequences, outputs, others)
        options = {
            "sequences": _list(_with_taps("input", *each) for each in sequences.items()),
            "outputs_info": _list(self.initial_values(outputs, operands)),
            "non_sequences": _list(others),
            "n_steps": (n_steps := self.n_steps(lengths)),
            "go_backwards": self.choose(False, False, True),
        }
        arguments = ", ".join(f"{name}={value}" for name, value in options.items())
        call = f"scan({step}, {arguments}, return_list=True, return_updates=False)"
        for row, dtype in self.unpack_rows([dtype for dtype, _ in outputs], call).items():
            if self.lacks or self.choose(True, True, False):
                self.rows[row], self.lengths[row] = dtype, n_steps or min(lengths)
            else:
                self.assign([dtype], f"{row}[-1],")

    def steps_in(self, row, taps):
        return self.lengths.get(row, self.length) - max(0, *taps) + min(0, *taps)

    def sequences(self):
        """Rows with their taps. With no step at all, upstream has no shape for some outputs."""
        rows = [*reversed(self.rows), *self.shape_only_rows]
        drawn = {
            self.choose(*rows): self.choose(*SEQUENCE_TAPS)
            for _ in range(self.choose(1, 1, 2, 2, 3, 0))
        }
        return {row: taps if self.steps_in(row, taps) > 0 else [0] for row, taps in drawn.items()}

    def n_steps(self, lengths):
        """Never 1, for which upstream builds no `Scan`, and forgets `go_backwards`."""
        if not lengths:
            return self.between(2, 9)
        if self.between(0, 24) == 23:
            self.lacks = self.lacks or "elements"
            return min(lengths) + 1
        if min(lengths) > 1 and self.choose(False, False, True):
            return self.between(2, min(lengths))
        return None

    def step(self, sequences, outputs, others):
        """The name of the step, and tensors whose broadcast shape holds all that it mentions."""
        dtypes = self.rows | self.shape_only_rows | self.scope | self.shape_only
        elements = {self.name("e"): row for row, taps in sequences.items() for _ in taps}
        histories = [self.names("s", [dtype] * len(taps or ())) for dtype, taps in outputs]
        taps = {name: dtype for history in histories for name, dtype in history.items()}
        passed = {self.name("p"): name for name in others}
        operands = {name: name for name in self.scope | self.shape_only} | passed
        operands |= {name: f"{row}[0]" for name, row in elements.items()}

        start = len(self.lines)
        with self.function("step", *elements, *taps, *passed, is_body=False) as step:
            for name, source in (passed | elements).items():
                if source in self.shape_only | self.shape_only_rows:
                    self.shape_only = self.shape_only | {name: dtypes[source]}
                else:
                    self.scope[name] = dtypes[source]
                if source in self.small:
                    self.small.append(name)
            self.scope |= taps
            if self.choose(False, False, False, True):
                self.construct()
            if self.choose(False, False, False, True):
                self.look_up()
            # Outputs that share no operand are left to PyTensor, so most share this one.
            shared = next(reversed(taps), None) or self.variable(self.choose(*FLOATS))
            results = [
                self.output(dtype, list(history), shared)
                for (dtype, _), history in zip(outputs, histories, strict=True)
            ]
            self.emit(f"return {_list(results)}")
        self.small = [name for name in self.small if name not in passed]
        return step, _mentioned(operands, self.lines[start + 1 :])

    def output(self, dtype, history, shared):
        text = self.result(dtype)
        if dtype in FLOATS and self.small and self.choose(False, True):
            # The gradient in an integer is other than zero only where it meets a float at once.
            text = f"({text} * (0.25 * {self.small[-1]}.astype({dtype!r})))"
        if self.choose(True, True, True, True, False):
            leaf = self.converted(shared, self.scope[shared], dtype)
            text = self.choose(*UPDATES[dtype[0]]).format(leaf, leaf, text)
        if history:
            update = self.choose(*UPDATES[dtype[0]], "pt.second({0}, {2})")
            text = update.format(history[0], history[-1], f"({text})")
        return f"({text}).astype({dtype!r})"

    def initial_values(self, outputs, operands):
        """`outputs_info`. Upstream wants each state to start at the shape that its step returns."""
        starts, everything = {}, {name: name for name in self.scope | self.shape_only}
        for i, (dtype, taps) in enumerate(outputs):
            if taps and taps != [-1] and self.length >= -min(taps) and self.choose(True, False):
                starts[i] = self.choose(*self.whole_rows)
                operands = [*operands, f"{starts[i]}[0]"]
            elif taps:
                starts[i] = [self.expression(dtype, 1) for _ in range(-min(taps))]
                operands = [*operands, *_mentioned(everything, starts[i])]
        like = self.name("like")
        if starts:
            self.emit(f"{like} = pt.broadcast_arrays{as_tuple(dict.fromkeys(operands))}[0]")
        return [
            _with_taps("initial", self.initial(like, starts[i], dtype, taps), taps)
            if taps
            else None
            for i, (dtype, taps) in enumerate(outputs)
        ]

    def initial(self, like, start, dtype, taps):
        if isinstance(start, list):
            values = [f"pt.second({like}, {text})" for text in start]
            return values[0] if taps == [-1] else f"pt.stack({_list(values)})"
        value = f"pt.second({like}, {self.converted('e', self.whole_rows[start], dtype)})"
        row = f"along(lambda e: ({value},), {start})[0]"
        if len(taps) > 1 and self.between(0, 5) == 4:
            self.lacks = "initial values"
            return f"{row}[:{-min(taps) - 1}]"
        return self.choose(f"{row}[:{-min(taps)}]", row)


def _mentioned(operands, lines):
    words = set(re.findall(r"\w+", " ".join(lines)))
    return [operand for name, operand in operands.items() if name in words]


def _with_taps(key, tensor, taps):
    is_default = taps == ([0] if key == "input" else [-1])
    return tensor if is_default else f"dict({key}={tensor}, taps={taps})"


def _list(members):
    return f"[{', '.join(map(str, members))}]"
