"""Writes random Python programs with control flow, mutation, aliasing and breaks."""

PRELUDE = """
import contextlib, itertools, paddle
from sotjit import psdb

G = 1

class Box:
    shared = 2
    def __init__(self, number, tensor):
        self.number, self.tensor = number, tensor
    @property
    def twice(self):
        self.number += 1
        return self.number * 2
    def scaled(self, t, by=2):
        return t * by + self.number
    def __enter__(self):
        self.number += 10
        return self
    def __exit__(self, kind, error, trace):
        self.number -= 7
        return kind is KeyError

class Slotted:
    __slots__ = ("number",)

@contextlib.contextmanager
def noting(items):
    items.append(7)
    try:
        yield len(items)
    finally:
        items.append(8)

def counting(items, limit):
    try:
        for at in range(limit):
            items.append(at)
            yield at
    except ValueError:
        yield 9
"""

INTS = ["n", "m", "G", "box.number", "other.number", "Box.shared"]
TENSORS = ["x", "y", "z", "box.tensor"]
LISTS = ["items", "more", "own"]
INT_FORMS = [
    "({I} + {I})", "({I} - {I})", "({I} * {I} % 11)", "({I} // {I})", "({I} % 5)", "(-{I})",
    "({I} if {B} else {I})", "len({L})", "{L}[{I} % 3]", "{L}[-1]", "{L}.pop()", "table[{K}]",
    "table.get({K}, {I})", "table.pop({K}, 3)", "table.setdefault({K}, {I})", "len(table)",
    "box.twice", "min({I}, {I})", "max({L}, default=0)", "sum(v for v in {L} if v % 2)",
    "{T}.shape[0]", "int({T}.argmax())", "({T} > 0).sum().item()", "helper({I}, {T})[0]",
    "next(stream, 4)", "(lambda v, w={I}: v + w + n)({I})", "int(str({I})[-1])", "({I} or {I})",
    "len(f'{{{I}:3}}{{{L}}}')", "getattr(slotted, 'number', 5)", "(m := {I})", "len(seen)",
    "sum(a * b for a, b in zip({L}, {L})) % 7", "sorted({L} + [0])[0]", "int({I} / 3 + 0.5)",
    "Box({I}, x).twice",
]  # fmt: skip
TENSOR_FORMS = [
    "({T} + {T})", "({T} - {T})", "({T} * 0.5)", "({T} + {I} % 9)", "{T}.tanh()", "{T}[::-1]",
    "{T}[:]", "{T}.clone()", "{T}.detach()", "box.scaled({T})", "({T} if {B} else {T})",
    "paddle.where({T} > 0, {T}, {T})", "helper({I}, {T})[1]", "({T} + paddle.rand([1]))",
    "({T} + {T}[{I} % 5])", "({T} + paddle.gather({T}, index))", "paddle.ones_like({T})",
    "sum([t * 0.5 for t in ({T}, {T})])", "({T} * paddle.to_tensor([{I} % 3 * 0.5]))",
    "{T}.reshape([1, -1])[0]", "({T} * float({T}.max() > 0))",
]  # fmt: skip
BOOL_FORMS = [
    "{I} > {I}", "{I} == {I}", "{I} % 2", "{T}.sum() > 0.123", "{L}", "not {L}", "{K} in table",
    "{I} in {L}", "{L} is {L}", "{T} is {T}", "({B} and {B})", "({B} or {B})", "0 < {I} < 4",
    "any(v > 3 for v in {L})", "hasattr(box, 'extra')", "{I} % 3 in seen", "box is other",
    "{L} == {L}", "paddle.is_grad_enabled()",
]  # fmt: skip
SIMPLE = [
    "{i} = {I} % 13", "{i} += {I} % 3", "{t} = {T}", "{t} = {T}", "{t} += {T}", "n, m = m, {I} % 5",
    "{L}.append({I} % 17)", "{L}.insert({I}, 1)", "{L}[{I} % 4] = 6", "{L}.reverse()",
    "del {L}[:1]", "own = {L}", "own = [v + n for v in {L}[:4]]", "own += [{I} % 5]",
    "table[{K}] = {I} % 19", "del table[{K}]", "table.update(a={I} % 3)", "box.extra = 1",
    "del box.extra", "slotted.number = {I} % 5", "seen.add({I} % 3)", "seen.discard({I} % 3)",
    "{t}.scale_(0.5)", "{t}[{I} % 2] = 1.5", "{t}[1:].add_({T}[1:].clone())", "n, *own = {L}",
    "psdb.breakgraph()", "psdb.breakgraph()", "print({I}, {L})", "stream = iter({L}[:])",
    "stream = counting({L}, 3)", "stream = iter({L})", "kept.append({T})", "kept.append({L})",
    "kept.append(lambda: n)", "kept.append(Box({I}, {T}))", "assert {B}, {I}", "del m",
    "if {B}: psdb.fallback()", "paddle.seed({I} % 3)", "kept.append(dict(table))",
]  # fmt: skip
LOOPS = [
    "for n in range({I} % 4):", "for m in {L}[:3]:", "for n, m in enumerate({L}[:3]):",
    "for n, m in zip(range(3), {L}):", "for key, m in list(table.items()):", "for key in table:",
    "for m in counting({L}, 2):", "for n in itertools.islice(stream, 2):", "for z in ({T}, {T}):",
    "for m in reversed({L}[:3]):", "while (turns := turns + 1) < 6 and {B}:",
]  # fmt: skip
MANAGERS = ["box", "Box(1, x) as other", "noting({L}) as m", "paddle.no_grad()"]
ERRORS = ["KeyError", "ValueError", "IndexError", "ZeroDivisionError", "Exception"]


class Writer:
    def __init__(self, random):
        self.random, self.in_helper = random, False

    def fill(self, form, depth=2):
        return form.format_map(_Holes(self, depth))

    def expression(self, kind, depth):
        pick = self.random.choice
        if kind in "itLK":
            return pick({"i": INTS, "t": TENSORS, "L": LISTS, "K": ["'a'", "'b'", "n", "1"]}[kind])
        if depth <= 0 or (kind != "B" and self.random.random() < 0.45):
            return pick({"I": [*INTS, "0", "1", "3"], "T": TENSORS, "B": ["n", "m > 1"]}[kind])
        forms = {"I": INT_FORMS, "T": TENSOR_FORMS, "B": BOOL_FORMS}[kind]
        allowed = [form for form in forms if not (self.in_helper and "helper" in form)]
        text = self.fill(pick(allowed), depth - 1)
        return f"({text})" if kind == "B" else text

    def block(self, depth, in_loop=False):
        count = self.random.randint(1, 2 + depth)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        pick, kind = self.random.choice, self.random.randrange(16 if depth else 10)
        inner = lambda: self.block(depth - 1, in_loop)
        if kind < 9:
            return [self.fill(pick(SIMPLE))]
        if kind == 9:
            leaves = ["return {I}, {T}", f"raise {pick(ERRORS)}({{I}})"]
            return [self.fill("if {B}: " + pick(leaves + ["break", "continue"] * 2 * in_loop))]
        if kind < 12:
            return [self.fill("if {B}:"), *inner(), "else:", *inner()]
        if kind < 14:
            return [self.fill(pick(LOOPS)), *self.block(depth - 1, in_loop=True)]
        if kind == 14:
            return [self.fill(f"with {pick(MANAGERS)}:"), *inner()]
        note = pick(["pass", "kept.append(type(error).__name__)", "kept.append(error)"])
        handler = [f"except {pick(ERRORS)} as error:", f"    {note}", *inner()]
        handler += ["    raise"] * (self.random.random() < 0.2)
        return [
            "try:",
            *inner(),
            *pick([handler, ["finally:", *inner()], handler + ["else:", *inner()]]),
        ]

    def program(self):
        self.in_helper = True
        helper = [
            "def helper(n, x):",
            "    global G",
            "    nonlocal m, z, turns, stream, own, other",
            *self.block(1),
            "    return n, x",
        ]
        self.in_helper = False
        if self.random.random() < 0.4:  # With no closure, the variables are plain locals.
            helper = ["helper = lambda n, x: (n + 1, x * 2)"]
        body = [
            "global G",
            "z, own, turns, stream, slotted = x + 1, [1, 2], 0, iter(range(3)), Slotted()",
            *helper,
        ]
        header = "def program(x, y, n, m, items, more, table, seen, box, other, index, kept):"
        lines = [
            header,
            *(f"    {line}" for line in body),
            *self.block(3),
            "    return n, x, z, own",
        ]
        return "\n".join(lines)


class _Holes(dict):
    def __init__(self, writer, depth):
        self.writer, self.depth = writer, depth

    def __missing__(self, kind):
        return self.writer.expression(kind, self.depth)
