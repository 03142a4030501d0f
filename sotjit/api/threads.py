"""The number of threads that native code uses."""

from __future__ import annotations

import operator
from typing import SupportsIndex

from sotjit.backends.native.runtime import threads
from sotjit.directives import graph_breaks
from sotjit.semantics.python.builtin_rules import always_breaks


def set_num_threads(n: SupportsIndex) -> None:
    """Use up to `n` threads from now on. Nothing has to compile again."""
    if isinstance(n, bool) or not isinstance(n, SupportsIndex):
        raise TypeError(f"the number of threads must be an integer, not {n!r}")
    count = operator.index(n)
    if not 1 <= count <= threads.MOST:
        raise ValueError(f"the number of threads must be from 1 to {threads.MOST}, not {count}")
    threads.choose(count)


def get_num_threads() -> int:
    """The most threads that a call uses, unless it is a predictor's that has its own setting."""
    return threads.count()


always_breaks(graph_breaks.DISABLED, set_num_threads, get_num_threads)
