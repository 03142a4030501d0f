"""Describes a result as plain data, so that the results of two processes can be compared.

It shares no code with sotjit's own comparison, so that a fault there cannot hide one here.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import paddle

RTOL, ATOL = 1e-4, 1e-5


class Fact(NamedTuple):
    path: str  # Where in the result.
    kind: str  # The type, with the dtype and shape, the length or the keys.
    value: np.ndarray | str = ""


def describe(value: object, path: str) -> Iterator[Fact]:
    kind = type(value).__name__
    match value:
        case paddle.Tensor():
            data = (value.cast("float32") if value.dtype == paddle.bfloat16 else value).numpy()
            kind = f"{kind} {value.dtype} {list(value.shape)} is_leaf={value.is_leaf}"
            yield Fact(path, kind, data)
        case np.ndarray() | np.generic():
            yield Fact(path, f"{kind} {value.dtype} {list(value.shape)}", np.array(value))
        case dict():
            yield Fact(path, f"{kind} with keys {list(value)}")
            for key, item in value.items():
                yield from describe(item, f"{path}[{key!r}]")
        case list() | tuple() | deque():
            yield Fact(path, f"{kind} of {len(value)}")
            for index, item in enumerate(value):
                yield from describe(item, f"{path}[{index}]")
        case set() | frozenset():
            yield Fact(path, kind, str(sorted(map(repr, value))))
        case float() | complex():
            yield Fact(path, kind, np.array(value))
        case _:
            yield Fact(path, kind, repr(value))


def _equal(want: np.ndarray | str, got: np.ndarray | str) -> bool:
    if isinstance(want, str):
        return want == got
    if want.dtype.kind in "fc":
        return np.allclose(got, want, RTOL, ATOL, equal_nan=True)
    return np.array_equal(got, want)


def shorten(value: np.ndarray | str, limit: int = 90) -> str:
    text = " ".join(str(value.tolist() if isinstance(value, np.ndarray) else value).split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_difference(eager: Iterable[Fact], decorated: Iterable[Fact]) -> str | None:
    for want, got in zip_longest(eager, decorated, fillvalue=Fact("the end", "nothing")):
        if (want.path, want.kind) != (got.path, got.kind):
            return f"{want.path}: eager {shorten(want.kind)}, sotjit {shorten(got.kind)}"
        if not _equal(want.value, got.value):
            return f"{want.path}: eager {shorten(want.value)}, sotjit {shorten(got.value)}"
    return None
