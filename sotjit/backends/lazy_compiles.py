"""How a backend tells the layers above how long a backward pass took to compile, when it ran."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from sotjit.host import locks

LISTENERS: list[Callable[[float], None]] = []


@contextlib.contextmanager
def timed() -> Iterator[None]:
    """Around a compile that no translation covers."""
    started = time.perf_counter()
    with locks.COMPILE:
        yield
    seconds = time.perf_counter() - started
    for listener in tuple(LISTENERS):
        listener(seconds)
