"""The test of the guard on the inlined calls of a cached function: would hits give the same?

A result is written as a *pattern*, so that the guard builds no container that could be mistaken for
one that exists already:

    3, or an existing object x      (None, 3), (None, x)
    a new [3, (x,)]                 (list, (None, 3), (tuple, (None, x)))
    a new {"a": 3}                  (dict, (None, "a"), (None, 3))
"""

from __future__ import annotations

from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from sotjit.cpython._objects import MISSING
from sotjit.cpython.lru_caches import cached_result

Pattern: TypeAlias = tuple[Any, ...]
# The names of a call's keywords, all its arguments, and its result.
Entry: TypeAlias = tuple[tuple[str, ...], tuple[object, ...], Pattern]


def agree(function: object, mutated: tuple[object, ...], *entries: Entry) -> bool:
    """Whether these calls agree with the cache, and with each other where their keys are equal.

    `mutated` has the lists and dicts that the fragment changes. None may be part of a hit.
    """
    first_patterns: dict[object, Pattern] = {}
    for keywords, arguments, pattern in entries:
        first = first_patterns.setdefault((keywords, arguments), pattern)
        if first is not pattern and not _are_same(first, pattern):
            return False
        found = cached_result(function, keywords, *arguments)
        if found is not MISSING and not _matches(found, pattern, mutated):
            return False
    return True


def _are_same(left: Pattern, right: Pattern) -> bool:
    if left[0] is not right[0] or len(left) != len(right):
        return False
    if left[0] is None:
        return _is_same_leaf(left[1], right[1])
    return all(map(_are_same, left[1:], right[1:]))


def _is_same_leaf(left: Any, right: Any) -> bool:
    cls = type(left)
    if left is right or cls is not type(right):
        return left is right
    if cls is int or cls is str or cls is np.int64:
        return bool(left == right)
    return (cls is float or cls is np.float64) and left.hex() == right.hex()


def _matches(found: Any, pattern: Pattern, mutated: tuple[object, ...]) -> bool:
    cls, *parts = pattern
    if cls is None:
        return _is_same_leaf(found, parts[0])
    if type(found) is not cls or any(found is each for each in mutated):
        return False
    members = [x for pair in found.items() for x in pair] if cls is dict else found
    return len(members) == len(parts) and all(map(_matches, members, parts, repeat(mutated)))
