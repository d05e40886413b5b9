"""Programs whose loops hold whole arrays. The same source runs in NumPy and builds a graph."""

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from hypothesis import strategies as st

#: Each line is a signature, as for einsum, and an expression. In it, {0} is the first operand and
#: {i} the length of the axis i. "j@i" is a vector along j of indices into i. Results stay moderate,
#: and `ramp` parts entries that would tie.
OPERATIONS = {
    "elementwise": """
        *,*->*      {0} * pt.cos({1})
        *,*->*      ({0} - {1}) / 2
        *,->*       pt.tanh({0} + {1})
        *,*,*->*    pt.where({0} > 0.1234, {1}, {2})
        *->*        pt.log1p(pt.exp({0})) - 1
        *->*        pt.sin({0}) + ({0} < 0.1234)
        *->*        pt.zeros_like({0}) + 0.5
        ij,j->ij    {0} / (2 + pt.sin({1}))
        ij,i->ij    {0} * pt.tanh({1})[:, None]
        ij,jk->ijk  {0}[:, :, None] * {1}
    """,
    "products": """
        ij,j->i     {0} @ {1} / ({j} + 1)
        i,ij->j     {0} @ {1} / ({i} + 1)
        i,i->       {0} @ {1} / ({i} + 1)
        ij,jk->ik   {0} @ {1} / ({j} + 1)
        ji,kj->ik   {0}.T @ {1}.T / ({j} + 1)
        ij->ii      {0} @ {0}.T / ({j} + 1)
        i,j->ij     pt.outer({0}, {1})
        ijk,kj->ijj {0} @ {1} / ({k} + 1)
        ij->ij      pt.eye({i}, k=1) @ {0}
    """,
    "reductions": """
        *->         pt.sin({0}.sum() / 9)
        ij->i       {0}.mean(1)
        ij->j       {0}.sum(0) / ({i} + 1)
        ijk->j      {0}.mean((0, 2))
        ijk->ik     {0}.mean(1)
        ij->j       ({0}.T + ramp({i})).max(1)
        ij->j       ({0} + ramp({i})[:, None]).min(0)
        ij->i       pt.cos({0} / 3).prod(1)
        ij->j       pt.logsumexp({0}, axis=0) - 1
        i->         pt.logsumexp({0}, axis=0) - 1
        ij->ij      special.softmax({0}, axis=1)
        i->i        special.log_softmax({0}, axis=0) / 3
        ij->ij      {0}.cumsum(0) / {i}
        ij->ij      pt.cos({0}).cumprod(1)
        ij,i->i     {1} * ({0} > 0.4321).any(1) + ({0} > -0.4321).all(1)
        ij->j       ({0} > 0.1234).sum(0) / ({i} + 1)
        i->@i       ({0} + ramp({i})).argmax()
        ij->j@i     ({0} + ramp({i})[:, None]).argmin(0)
    """,
    "views": """
        ij->ji      {0}.T
        ijk->kij    {0}.transpose(2, 0, 1)
        i->i        {0}[::-1]
        ij->ij      {0}[::-1, ::-1]
        ij->j       {0}[-1]
        ij->i       {0}[:, 0]
        i,@i->      {0}[{1}]
        ij,@i->j    {0}[{1}]
        ij,@j->i    {0}[:, {1}]
        ij,@i,@j->  {0}[{1}, {2}]
        ii->i       pt.diag({0})
        ii->        pt.trace({0}) / ({i} + 1)
        j->ij       pt.broadcast_to({0}, ({i}, {j}))
        ij->ji      {0}.reshape(({j}, {i}))
        ji->ji      {0}.T.reshape(({j}, {i}))
        i,@i->      pt.exp({0}[:{1}]).sum() / {i}
        ij,i,@i->j  {1}[{2}:] @ pt.tanh({0}[{2}:]) / {i}
    """,
    "writes": """
        i,@i,->i    put({0}, at[{1}], {2})
        i,@i->i     inc({0}, at[{1}], -{0}[{1}] / 2)
        i->i        put({0}, at[0], {0}[-1])
        i->i        put({0}, at[1:], {0}[:-1])
        i,i->i      inc({0}, at[::-2], {1}[::2])
        i,->i       put({0}, at[:], {1})
        ij,@i,j->ij put({0}, at[{1}], {2})
        ij,@j,i->ij inc({0}, at[:, {1}], {2})
        ii,@i->ii   put({0}, at[{1}], {0}[:, {1}])
        ij,ij->ij   inc({0}, at[1:, :-1], {1}[:-1, 1:])
        i,@i,->i    put({0}, at[:{1}], {2})
        i,i->i      put({0}, {1} > 0.1234, 0.25)
        ij,i->ij    inc({0}, {1} > 0.1234, 0.25)
    """,
    "gathers": """
        i,j@i->j       {0}[{1}]
        ij,k@j->ik     {0}[:, {1}]
        ij,k@i,k@j->k  {0}[{1}, {2}]
        ijk,j@i,j@k->jj  {0}[{1}, :, {2}]
        i,j@i,j->i     inc({0}, at[{1}], {2} / 2)
        ij,k@i,kj->ij  inc({0}, at[{1}], {2} / 2)
        ij,k@j,->ij    inc({0}, at[:, {1}], {2} / 2)
        ii,i->ii       put({0}, (pt.arange({i}), pt.arange({i})), {1})
        i@j,@i->@j     {0}[{1}]
        i@j,@i,@j->i@j put({0}, at[{1}], {2})
        @i->@i         ({0} + 1) % {i}
    """,
    "look-ups": """
        i,j@i->j       repeated(lambda k, s: pt.sin(s) + {0}[({1} + k) % {i}] / 2)
        ij,k@i,k@j->k  repeated(lambda k, s: pt.cos(s + {0}[{1}, {2}] * {0}[k % {i}, {2}]))
        i,j->j         repeated(lambda k, s: {1} * pt.tanh({0}[pt.where(s < {1} + 0.1234, -1, 0)]))
        i,j@i->        folded(lambda s, k: pt.sin(s + {0}[k]), {1})
        ij,k@j,i@i->i  folded(lambda s, k: pt.cos(s) * pt.tanh({0}[{2}, k]), {1}[:, None])
        i,j@i,@j->     folded(lambda s, k: s / 2 + pt.sin({0}[{1}[k]]), pt.stack([{2}, 0]))
    """,
    "joins": """
        i,->i       pt.concatenate([{1}[None], {0}[:-1]])
        ij,i->ij    pt.concatenate([{0}[:, 1:], {1}[:, None]], axis=1)
        i,j->i      pt.concatenate([{0}, {1}])[::-1][:{i}]
        i,i->i      pt.stack([{0}, {1}], axis=1).ravel()[:{i}]
        ,,i->i      {2} * pt.stack([{0}, {1}]).prod()
        ij->ij      pt.roll({0}, 1, axis=1)
        i->ii       pt.diag({0})
        ij->ij      pt.tril({0}) - pt.eye({i}, {j}) / 2
    """,
    "linear algebra": """
        ij->ii      linalg.cholesky(positive({0}), lower=True)
        ij->ii      linalg.cholesky(positive({0}), lower=False)
        ii,i->i     linalg.solve_triangular(regular({0}), {1}, lower=True)
        ii,ij->ij   linalg.solve_triangular(regular({0}), {1}, lower=False)
        ii,i->i     linalg.solve_triangular(regular({0}), {1}, unit_diagonal=True)
        ij,ik->ik   linalg.cho_solve((linalg.cholesky(positive({0}), lower=True), True), {1})
        ij,i->i     linalg.solve(positive({0}), {1}, assume_a="pos")
        ii,i->i     linalg.solve(regular({0})[::-1], {1})
        ii,ij->ij   linalg.solve(regular({0})[::-1], {1})
        ii->ii      linalg.inv(regular({0})[:, ::-1])
        ii->        linalg.det(regular({0})[::-1])
        ii->        pt.linalg.slogdet(regular({0}))[1]
    """,
}
CONSTRUCTS = ("fold", "scan", "accumulate", "fori_loop", "scan", "while_loop", "cond", "until")


@dataclass(frozen=True)
class Tensor:
    name: str
    #: The name of each axis's length.
    axes: str
    #: For indices, the axis that they pick from.
    into: str = ""

    def __str__(self):
        return self.name


def _tuple(items):
    return f"({''.join(f'{each}, ' for each in items)})"


class ArrayWriter:
    def __init__(self, draw):
        self.draw, self._numbers = draw, count()
        self.inputs, self.scope, self.lines, self.features = [], [], [], set()
        self.depth, self._varying = 0, set()
        #: The sequence for each row of the step that is being written, if it may have any.
        self._rows = None

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def named(self, prefix, axes, into=""):
        return Tensor(f"{prefix}{next(self._numbers)}", axes, into)

    def given(self, axes, into=""):
        self.inputs.append(self.named("x", axes, into))
        return self.inputs[-1]

    def write(self, line):
        self.lines.append("    " * (self.depth + 1) + line)

    def tensor(self, axes, into=""):
        """One of these axes: most often the latest, so that statements form chains."""
        known = [x for x in self.scope if (x.axes, x.into) == (axes, into)]
        if known and self.choose(True, True, True, False):
            return self.choose(*known[-1:] * 2, *known)
        if self._rows is not None and self.choose(True, False):
            self.scope.append(row := self.named("r", axes, into))
            self._rows[row] = self.given(f"t{axes}", into)
            return row
        return self.given(axes, into)

    def statement(self):
        """Apply an operation to a tensor in scope, and to whatever else it needs."""
        x = self.choose(*self.scope[-2:] * 2, *self.scope)
        options = {}
        for group, lines in OPERATIONS.items():
            for line in lines.strip().splitlines():
                signature, template = line.split(maxsplit=1)
                if "*" in signature and x.into:
                    continue
                parts = signature.replace("*", "ijk"[: len(x.axes)]).replace("->", ",").split(",")
                for position, part in enumerate(parts[:-1]):
                    if (letters := _matched(part, x)) is not None:
                        options.setdefault(group, []).append((template, parts, position, letters))
        # Work that leaves the loop may be LAPACK's, whose callers Numba is slow to compile.
        if x not in self._varying:
            options.pop("linear algebra", None)
        group = self.choose(*options)
        template, parts, position, letters = self.choose(*options[group])
        letters = {letter: letters.get(letter) or self.choose("n", "n", "m") for letter in "ijk"}
        *types, result = (part.translate(str.maketrans(letters)).split("@") for part in parts)
        operands = [x if i == position else self.tensor(*each) for i, each in enumerate(types)]
        self.scope.append(y := self.named("v", *result))
        self.write(f"{y} = {template.format(*operands, **letters)}")
        self.features.add(f"arrays: {group}")
        self._varying |= {y} if x in self._varying else set()

    def _update(self, member, made):
        """The next value of `member`, which may be any tensor like it, even another member."""
        alike = [x for x in self.scope if (x.axes, x.into) == (member.axes, member.into)]
        y = self.choose(*alike[-1:] * 2, *alike)
        if member.into:
            return str(y)
        unused = [x for x in made if x != y and not x.into]
        if unused and self.choose(True, True, False):
            return f"real({y} * pt.cos({unused[-1]}.sum() / 9))"
        return f"real({y})"

    @contextmanager
    def _function(self, name, *, has_rows=False):
        """Write the body of a function, and give the list for its arguments' names."""
        outside, arguments = (self.scope, self._rows, len(self.lines)), []
        self.scope, self._rows = list(self.scope), {} if has_rows else None
        self.depth += 1
        yield arguments
        self.depth -= 1
        self.scope, self._rows, start = outside
        self.write(f"def {name}({', '.join(map(str, arguments))}):")
        self.lines.insert(start, self.lines.pop())

    def _step(self, members, *others):
        self.scope += [*others, *members]
        self._varying.update(members)
        first = len(self.scope)
        for _ in range(self.choose(2, 1, 3, 4) if self.depth == 1 else 1):
            if self.depth == 1 and self.choose(*[False] * 11, True):
                self.features.add("arrays: nested")
                self.loop(self.choose("fori_loop", "fold", "cond", "while_loop"))
            else:
                self.statement()
        return [self._update(member, self.scope[first:]) for member in members]

    def loop(self, construct):
        """Write one construct, and give the names of its results."""
        self.features.add(f"arrays: {construct}")
        types = [("n",), ("nn",), ("n",), ("nm",), ("m",), ("",), ("nn",), ("", "n"), ("m", "n")]
        first = [self.choose(*types[:5]), *(self.choose(*types) for _ in range(self.choose(0, 1)))]
        init = [self.tensor(*each) for each in first]
        members = [self.named("s", x.axes, x.into) for x in init]
        starts = [x if x.into else f"real({x})" for x in init]
        write = self._scan if construct in ("scan", "until") else self._construct
        call, traced = write(construct, f"f{next(self._numbers)}", members, starts)
        results = [self.named("y", x.axes, x.into) for x in traced or members]
        self.write(f"{_tuple(results)} = {call}")
        self.scope += [] if traced else results
        return results

    def _construct(self, construct, name, members, starts):
        if construct == "cond":
            test = f"{self.tensor('')} > 0.1234"
            for arm in "ab":
                with self._function(name + arm):
                    self.write(f"{_tuple(members)} = {_tuple(starts)}")
                    self.write(f"return {_tuple(self._step(members))}")
            return f"ss.cond({test}, {name}a, {name}b, elementwise=False)", None

        has_rows = construct in ("fold", "accumulate")
        with self._function(name, has_rows=has_rows) as arguments:
            self.write(f"{_tuple(members)} = state{'[1:]' * (construct == 'while_loop')}")
            others = []
            if construct == "fori_loop":
                others = [self.named("v", "", "n")]
                self.write(f"{others[0]} = i % n")
            start, update = len(self.lines), self._step(members, *others)
            if has_rows:
                rows = self._rows or {"_": self.given("t")}
                self.write(f"{_tuple(rows)} = rows")
                self.lines.insert(start, self.lines.pop())
            counter = ["state[0] + 1"] * (construct == "while_loop")
            self.write(f"return {_tuple([*counter, *update])}")
            arguments += ["i"] * (construct == "fori_loop") + ["state"] + ["rows"] * has_rows
        if construct == "fori_loop":
            return f"ss.fori_loop(1, t + 1, {name}, {_tuple(starts)}, elementwise=False)", None
        if construct == "while_loop":
            goes_on = "lambda s: (s[0] < t) & (pt.sin(s[1].sum()) < 0.8765)"
            given = f"{goes_on}, {name}, {_tuple([0, *starts])}, max_steps=t + 1"
            return f"ss.while_loop({given}, elementwise=False)[1:]", None
        given = f"{name}, {_tuple(starts)}, {_tuple(rows.values())}, axis=0"
        call = f"ss.{construct}({given}, reverse={self.choose(False, True)}, elementwise=False)"
        return call, members if construct == "accumulate" else None

    def _scan(self, construct, name, members, starts):
        """The first member may have an older tap, which is near or in a ring buffer."""
        first, older = members[0], []
        if tap := self.choose(0, 0, 0, 2, 3, 7):
            self.features.add("arrays: taps")
            older = [self.named("s", first.axes)]
            starts[0] = f"dict(initial={self.given(f'{tap}{first.axes}')}, taps=[-{tap}, -1])"
        with self._function(name, has_rows=True) as arguments:
            update = self._step(members, *older)
            emitted = self.scope[-1:] * self.choose(0, 1)
            stop = f", until(pt.sin({first}.sum()) > 0.4321)" * (construct == "until")
            self.write(f"return [{', '.join([*update, *map(str, emitted)])}]{stop}")
            arguments += [*(rows := self._rows), *older, *members]
        starts += ["None"] * len(emitted)
        call = f"scan({name}, {_tuple(rows.values())}, {_tuple(starts)}, t)"
        return call, [*members, *emitted]


def _matched(part, x):
    """The axis for each letter of `part` of a signature, if `x` fits it."""
    own = f"{x.axes}@{x.into}" if x.into else x.axes
    letters = dict(zip(part, own, strict=False))
    fits = "".join(letters.get(letter, "?") for letter in part) == own
    return letters if fits and part.find("@") == own.find("@") else None
