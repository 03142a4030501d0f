"""Python's constructs and built-in functions are traced with no break."""

import abc
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
import os
import sys
import types
import typing
import warnings

import numpy as np
import paddle
import pytest
from support.case_values import vec
from support.tracing import check

import sotjit


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Point(typing.NamedTuple):
    x: int
    y: int = 5


@dataclasses.dataclass(frozen=True, order=True)
class Frozen:
    size: int
    tags: tuple = ()


@dataclasses.dataclass
class Output(collections.OrderedDict):
    logits: object = None

    def __post_init__(self):
        for field in dataclasses.fields(self):
            self[field.name] = getattr(self, field.name)


class Doubling:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner):
        return getattr(instance, self.name) * 2

    def __set__(self, instance, value):
        setattr(instance, self.name, value)


class Base(abc.ABC):
    value = Doubling()

    @abc.abstractmethod
    def describe(self):
        return ["base"]

    @classmethod
    def make(cls):
        return cls()

    @staticmethod
    def unit():
        return 1

    @functools.cached_property
    def cached(self):
        return 3


class Left(Base):
    def describe(self):
        return ["left", *super().describe()]


class Right(Base):
    def describe(self):
        return ["right", *super().describe()]


class Both(Left, Right):
    def __getattribute__(self, name):
        return super().__getattribute__({"alias": "value"}.get(name, name))


class Stack(list):
    def top(self):
        return self[-1]


class Fallback(dict):
    def __missing__(self, key):
        return key * 2


class Indexed:
    def __getitem__(self, index):
        return (1, 2, 3)[index]


@contextlib.contextmanager
def noting(log):
    log.append("in")
    try:
        yield len(log)
    finally:
        log.append("out")


def every_convention(a, /, b, c=3, *rest, d, e=5, **more):
    return a, b, c, rest, d, e, more


def calls():
    return every_convention(1, 2, d=4, a=0), every_convention(*range(5), **{"d": 1}, z=2)


def unpacking():
    first, *middle, (left, right) = 1, 2, 3, "ab"
    return first, middle, left, right, [*middle, *"c"], {**{"a": 1}, "b": 2}, {*middle}


def strings():
    name, width = "x", 7
    return (
        f"{name!r:>{width}} {1 / 3:.2f}",
        "%s-%d" % (name, 2),  # noqa: UP031
        "-".join(c for c in "ab"),
        str([1]),
    )


def exceptions():
    log = []
    try:
        try:
            {}["absent"]
        except (TypeError, KeyError) as error:
            raise ValueError("bad", 2) from error
        finally:
            log.append("finally")
    except ValueError as error:
        log.append((error.args, type(error.__cause__).__name__, sys.exception() is error))
    else:
        log.append("never")
    return log, sys.exc_info()


def managers():
    log = []
    with noting(log) as size, contextlib.nullcontext(2) as two, contextlib.suppress(IndexError):
        log.append(size + two)
        log[9]
    return log


def generators():
    def inner():
        received = yield 1
        return received * 2

    def outer():
        yield (yield from inner())
        yield from [7, 8]

    stream = outer()
    return next(stream), stream.send(4), list(stream), next(stream, "done")


def closures():
    count = 0

    def bump(by=1):
        nonlocal count
        count += by
        return count

    return bump(), bump(by=2), count, [f() for f in [lambda k=k: k + count for k in range(2)]]


def matching():
    def kind(subject):
        match subject:
            case Point(0, y) | [0, y]:
                return y
            case {"key": int(value), **rest}:
                return value, rest
            case Mode.FAST:
                return "fast"
            case str() | None:
                return "plain"

    return [kind(s) for s in (Point(0), [0, 2], {"key": 1, "z": 2}, Mode.FAST, None, 2.5)]


def imports():
    import os.path as paths
    from math import pi

    return pi, paths.sep, os.environ.get("SOTJIT_STRICT"), os.getenv("SOTJIT_ABSENT", "no")


def classes():
    both = Both.make()
    both.value = 4
    checks = isinstance(both, Right | int), issubclass(Both, Base), callable(both)
    return both.describe(), both.alias, both.unit(), checks, vars(both), type(both).__name__


def class_statement():
    class Shape:
        __slots__ = ("size",)
        unit = 2

        def __init__(self, size):
            self.size = size

        @property
        def area(self):
            return self.size * self.unit

    class Square(Shape):
        @classmethod
        def of(cls, size):
            return cls(size)

        def __init__(self, size):
            super().__init__(size * size)

    return (
        Square.of(3).area,
        isinstance(Square(1), Shape),
        isinstance(Shape(1), typing.Sized.__origin__),
    )


def records():
    frozen = dataclasses.replace(Frozen(1), tags=("a",))
    return frozen < Frozen(2), frozen == Frozen(1), frozen.tags, Output(3), Point(1)._asdict()


def enums():
    return (
        Mode.FAST.name,
        Mode(2) is Mode.EXACT,
        {Mode.FAST: 1}[Mode.FAST],
        Level.HIGH + 1 > Level.LOW,
    )


def subclasses():
    stack, groups = Stack([1, 2]), collections.defaultdict(list)
    stack.append(3)
    groups["k"].append(stack.top())
    window = collections.deque(range(4), maxlen=3)
    window.appendleft(9)
    return stack, Fallback(a=1)["bc"], groups, window, types.SimpleNamespace(a=1).a, list(Indexed())


def sets():
    seen = {3, 1} | {2}
    seen.discard(9)
    return (
        sorted(seen - {1}),
        2 in seen,
        seen >= {1},
        {k % 3 for k in range(9)},
        len(frozenset("aab")),
    )


def builtins():
    words = ["bb", "a", "ccc"]
    return (
        (sorted(words, key=len, reverse=True), min(words), max(words, key=len), sum([0.1] * 10)),
        (list(zip(words, range(9))), dict(enumerate(words, 1)), list(reversed(words))),
        (list(map(len, filter(None, words))), any(w == "a" for w in words), all([]), words[::-1]),
        (round(2.675, 2), divmod(-7, 2), abs(-1), pow(2, 5, 7), int("12"), hash(3), bool(words)),
    )


def library():
    add = functools.partial(operator.add, 1)
    pairs = itertools.pairwise(itertools.islice(itertools.count(2), 1, 6, 2))
    return (
        (functools.reduce(operator.mul, [1, 2, 3]), add(2), operator.itemgetter(1, 0)("ab")),
        (list(pairs), list(itertools.chain("a", [1])), list(itertools.product("ab", repeat=2))),
        (list(itertools.accumulate([1, 2, 3])), list(itertools.zip_longest("ab", "c"))),
        (list(itertools.permutations("abc", 2)), list(itertools.dropwhile(bool, [1, 0, 2]))),
        (list(itertools.compress("ab", [0, 1])), operator.attrgetter("x", "y")(Point(4))),
        (list(itertools.combinations(range(4), 2)), list(itertools.repeat(0, 2))),
        (math.sqrt(2), math.prod([2, 3]), copy.copy([1]), operator.attrgetter("x")(Point(4))),
    )


def numpy_on_constants():
    table = np.arange(6).reshape(2, 3).astype("float32") * np.sqrt(2.0)
    return paddle.to_tensor(table) + float(np.prod([2, 3])), np.float32(2) + 1, table


def warns():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return vec().to(dtype="float64")


@pytest.mark.parametrize(
    "construct",
    [
        *(calls, unpacking, strings, exceptions, managers, generators, closures, matching, imports),
        *(classes, class_statement, records, enums, subclasses, sets, builtins, library),
        *(numpy_on_constants, warns),
    ],
)
def test_a_construct_is_traced_whole(construct):
    check(lambda x: (x + 1, construct(), x * 2), vec())


def test_cycles_and_shared_parts_are_built_once():
    def fn(x):
        inner = [x + 1]
        outer = {"a": inner, "b": (inner, lambda: outer)}
        inner.append(outer)
        return outer

    report = sotjit.explain(fn, vec())
    outer = report.result
    assert outer["a"] is outer["b"][0] and outer["a"][1] is outer is outer["b"][1]()
    assert not report.breaks


def test_a_class_that_outlives_the_graph_is_made_by_cpython():
    def fn(x):
        class Local:
            gain = 2

        return x * Local.gain, Local

    report = sotjit.explain(fn, vec())
    assert report.result[1].gain == 2 and len(report.breaks) == len(report.graphs) == 1


def test_a_warning_that_is_an_error_stops_later_effects():
    def fn(x, log):
        log.append(x + 1)
        warnings.warn("careful", stacklevel=1)
        log.append("after")

    compiled, log = sotjit.symbolic_translate(fn), []
    with pytest.warns(UserWarning, match="careful"):
        compiled(vec(), log)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="careful"):
        warnings.simplefilter("error")
        compiled(vec(), log)
    assert [type(item).__name__ for item in log] == ["Tensor", "str", "Tensor"]


KINDS = frozenset({int, paddle.Tensor})


def test_a_frozenset_of_classes_is_asked_with_a_guard(monkeypatch):
    def fn(x):
        return x + (type(x) in KINDS) + 2 * (str in KINDS)

    check(fn, paddle.ones([2]))
    compiled = sotjit.symbolic_translate(fn, backend="eager")
    assert compiled(paddle.ones([1])).item() == 2
    monkeypatch.setitem(globals(), "KINDS", frozenset({str}))
    assert compiled(paddle.ones([1])).item() == 3
