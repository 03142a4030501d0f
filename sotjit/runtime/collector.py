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
            gc.collect(0)
        finally:
            _resume()


def _resume() -> None:
    global _threshold
    if _threshold and not gc.get_threshold()[0]:
        gc.set_threshold(_threshold)
    _threshold = 0


# Other threads wait for a translation's end, but a custom backend may fork workers within one.
os.register_at_fork(after_in_child=_resume)
