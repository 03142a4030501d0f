"""Keeps Python's cycle collector from running in the middle of a translation."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

_threshold = 0  # The youngest generation's, while a pause has replaced it with 0.


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A trace's values refer to each other and to the call's objects. They all go at its end.

    `gc.enable` and `gc.disable` stay the program's own, as its other threads may use them now.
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
    """Python's own collections also reach the older generations, where dropped functions wait with
    their compiled code. Explicit ones alone would keep those from ever being due."""
    if _is_paused():
        gc.set_threshold(1)
        _ = set[int](), set[int]()  # New containers start one.
        gc.set_threshold(0)
    gc.collect(0)


def _is_paused() -> bool:
    """False if the program has chosen a threshold meanwhile, or had 0 before."""
    return bool(_threshold) and gc.get_threshold()[0] <= 1


def _resume() -> None:
    global _threshold
    if _is_paused():
        gc.set_threshold(_threshold)
    _threshold = 0


# Other threads wait for a translation's end, but a custom backend may fork workers within one.
os.register_at_fork(after_in_child=_resume)
