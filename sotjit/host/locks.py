"""Locks that a fork waits for.

A forked child has only the thread that forked. A lock that another thread held would stay held in
the child, and whatever that thread was changing would stay half changed. So a fork first takes
each of these locks, and both processes release them afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sotjit.host import system

_locks: list[Any] = []


def fork_safe_lock() -> threading.RLock:
    """A new reentrant lock that a fork waits for.

    To avoid deadlock, take locks in the order of their creation.
    """
    _locks.append(lock := threading.RLock())
    return lock


# Held while anything is traced, compiled or linked. None of that waits for the user's threads.
COMPILE = fork_safe_lock()


def _before_fork() -> None:
    for lock in _locks:
        lock.acquire()


def _after_fork(in_child: bool) -> None:
    for lock in _locks:
        try:
            lock.release()
        except RuntimeError:  # A signal handler raised during the wait, and Python forked anyway.
            if in_child:
                lock._at_fork_reinit()


system.register_at_fork(
    before=_before_fork,
    after_in_parent=functools.partial(_after_fork, False),
    after_in_child=functools.partial(_after_fork, True),
)

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """`functools.cached_property` without Python 3.11's lock, which a fork could leave held."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            super().__init__(function)
            self.lock = contextlib.nullcontext()
