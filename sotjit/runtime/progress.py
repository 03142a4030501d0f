"""A line on the terminal that says why the program is waiting."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

PATIENCE = 2.0  # Seconds.
_TICK = 0.5
_ERASE_LINE = "\r\x1b[K"


@contextlib.contextmanager
def shown(name: str) -> Iterator[None]:
    """Show progress if the block is slow and standard error is a terminal."""
    if not _is_terminal(sys.stderr):
        yield
        return
    done = threading.Event()
    ticker = threading.Thread(target=_tick, args=(sys.stderr, name, done), daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # There is none, or it is closed.
        return False


def _tick(stream: TextIO, name: str, done: threading.Event) -> None:
    started = time.monotonic()
    if done.wait(PATIENCE):
        return
    with contextlib.suppress(OSError, ValueError):
        while True:
            line = f"sotjit: compiling {name}, {time.monotonic() - started:.0f} s"
            print(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1], end="", file=stream)
            stream.flush()
            if done.wait(_TICK):
                break
        print(_ERASE_LINE, end="", file=stream, flush=True)
