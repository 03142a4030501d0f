"""Keeps Python's cycle collector from running in the middle of a translation."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from sotjit.host import system

_threshold = 0  # The youngest generation's, while a pause has replaced it with 0.


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Suspend automatic garbage collection during the block, and collect once at its end.

    A trace's values form cycles that hold the call's objects, and that collection frees them. The
    pause sets the threshold, as the program's other threads may be using `gc.enable` and
    `gc.disable`.
    """
    global _threshold
    try:
        _threshold = gc.get_threshold()[0] or _threshold
        gc.set_threshold(0)
        yield
    finally:
        try:
            _collect()
        finally:
            _resume()


def _collect() -> None:
    """Collect the youngest generation, and any older one that is due.

    Only an automatic collection moves on to the older generations, where dropped functions wait
    with their compiled code. So this provokes one before the explicit collection.
    """
    if _is_paused():
        gc.set_threshold(1)
        _ = set[int](), set[int]()  # New containers start one.
        gc.set_threshold(0)
    gc.collect(0)


def _is_paused() -> bool:
    """Whether our pause is in force: the collector was on, and nobody has set a threshold since."""
    return bool(_threshold) and gc.get_threshold()[0] <= 1


def _resume() -> None:
    global _threshold
    if _is_paused():
        gc.set_threshold(_threshold)
    _threshold = 0


# Other threads wait for a translation's end, but a custom backend may fork workers within one.
system.register_at_fork(after_in_child=_resume)
