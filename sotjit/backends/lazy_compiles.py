"""Times what a backend compiles on first use, after the translation: mostly backward passes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from sotjit.host import locks

_seconds = 0.0


@contextlib.contextmanager
def timed() -> Iterator[None]:
    """Hold the compile lock during the block, and add the block's time to `total_seconds`."""
    global _seconds
    started = time.perf_counter()
    with locks.COMPILE:
        yield
        _seconds += time.perf_counter() - started


def total_seconds() -> float:
    """The time that this process has spent in such compiles so far."""
    return _seconds
