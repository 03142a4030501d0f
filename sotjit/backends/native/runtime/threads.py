"""How many threads the runner's parallel loops may use."""

from __future__ import annotations

import os

from sotjit import config
from sotjit.backends.native.runtime import _runner

_is_forked = False


def _after_fork() -> None:
    """A child has none of its parent's helpers, and usually has siblings on the other cores."""
    global _is_forked
    _is_forked = True
    _runner.work_alone()


os.register_at_fork(after_in_child=_after_fork)


def available(wanted: int | None = None) -> int:
    """How many threads a program that is compiled now may use."""
    return 1 if _is_forked else wanted or config.num_threads()
