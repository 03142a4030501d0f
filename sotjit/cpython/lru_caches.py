"""Reads the entries of a `functools.lru_cache` without counting a hit or a miss."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from sotjit.cpython._objects import MISSING

CachedFunction: Any = type(functools.cache(len))


class _Link(ctypes.Structure):
    """The layout of `lru_list_elem`, a cache entry, in CPython's _functoolsmodule.c."""

    _fields_ = (
        ("header", ctypes.c_char * object.__basicsize__),
        ("neighbours", ctypes.c_void_p * 2),
        ("hash", ctypes.c_ssize_t),
        ("key", ctypes.py_object),
        ("result", ctypes.py_object),
    )


class _Cache(ctypes.Structure):
    """The first fields of `lru_cache_object` in CPython's _functoolsmodule.c."""

    _fields_ = (
        ("root", _Link),
        ("wrapper", ctypes.c_void_p),
        ("typed", ctypes.c_int),
        ("entries", ctypes.py_object),
        ("hits", ctypes.c_ssize_t),
        ("function", ctypes.py_object),
        ("maxsize", ctypes.c_ssize_t),
        ("misses", ctypes.c_ssize_t),
        ("keyword_mark", ctypes.py_object),
    )


def wrapped_function(function: object) -> object:
    """The function that an `lru_cache` calls on a miss, whatever its `__wrapped__` says."""
    return _Cache.from_address(id(function)).function if type(function) is CachedFunction else None


def cached_result(function: object, keywords: tuple[str, ...], *values: object) -> object:
    """The result that an `lru_cache` function has stored for these arguments, or MISSING.

    `values` has the positional arguments, and then one value for each of `keywords`.
    """
    if type(function) is not CachedFunction:
        return MISSING
    cache, count = _Cache.from_address(id(function)), len(values) - len(keywords)
    key: Any = values[:count]
    if keywords:
        key += (cache.keyword_mark, *(x for pair in zip(keywords, values[count:]) for x in pair))
    if cache.typed:
        key += tuple(map(type, values))
    elif len(key) == 1 and (type(key[0]) is int or type(key[0]) is str):
        key = key[0]
    found = cache.entries.get(key, MISSING)
    return found if found is MISSING or cache.maxsize < 0 else _Link.from_address(id(found)).result
