"""Finds the OpenMP pool that the runner's parallel loops use, which Paddle's oneDNN uses too."""

from __future__ import annotations

import ctypes
import os

from sotjit import config
from sotjit.backends.native.runtime import _runner


def _find_pool() -> int:
    try:
        return ctypes.cast(ctypes.CDLL("libgomp.so.1").GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


def _use(pool: int) -> None:
    global _has_pool
    _has_pool = bool(pool)
    _runner.set_pool(pool)


_has_pool = False
_use(_find_pool())
# A forked child has none of the pool's threads, and libgomp would wait for them for ever.
os.register_at_fork(after_in_child=lambda: _use(0))


def available() -> int:
    """How many threads a program that is compiled now may use."""
    return config.num_threads() if _has_pool else 1
