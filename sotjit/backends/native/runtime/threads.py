"""Finds the OpenMP pool that the runner's parallel loops use, which Paddle's libraries use too."""

from __future__ import annotations

import ctypes
import os

from paddle.base import libpaddle

from sotjit import config
from sotjit.backends.native.runtime import _runner


def _find_pool() -> int:
    """As the loader does for Paddle: among the process's symbols, then in what Paddle links to."""
    for library in (None, libpaddle.__file__):
        if function := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


def _use(pool: int) -> None:
    global _has_pool
    _has_pool = bool(pool)
    _runner.set_pool(pool)


_has_pool = False
_use(_find_pool())
# A forked child has none of the pool's threads, and OpenMP would wait for them for ever.
os.register_at_fork(after_in_child=lambda: _use(0))


def available(wanted: int | None = None) -> int:
    """How many threads a program that is compiled now may use."""
    return (wanted or config.num_threads()) if _has_pool else 1
