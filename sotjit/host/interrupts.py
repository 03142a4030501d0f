"""Tells the exceptions of signal handlers from those of the code that they interrupt."""

from __future__ import annotations

import signal
import traceback


def is_signalled(error: BaseException) -> bool:
    """Whether an exception came from a signal handler, as Ctrl-C's does, and not from the code."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {id(getattr(handler, "__code__", None)) for handler in handlers}
    frames = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or any(id(x.f_code) in codes for x, _ in frames)


def reraise_if_signalled(error: BaseException) -> None:
    if is_signalled(error):
        raise error
